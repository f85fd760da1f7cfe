//! Digests and round trips.

use crate::samples::{self, SECTIONS, SNP_MASK, generated, reference_digest, svsm_plan};
use igvm_images::{FileInfo, GuestImage, KernelHashes, OvmfLaunch, Plan, ZeroPages};
use snp_abi::digest::{LaunchDigest, PageType};
use snp_abi::{Gpa, PAGE_SIZE};
use std::{fs, path::Path};

#[test]
fn our_images_read_back_and_measure_as_the_igvm_crate_says() {
    let guest = GuestImage::new(&samples::guest_elf(0x410_0000), 4 << 20).plan().unwrap();
    let measured = svsm_plan(|image| image.kernel_hashes = Some(KernelHashes::new(b"k", b"i", "c"))).unwrap();
    for plan in [svsm_plan(|_| {}).unwrap(), measured, guest] {
        let file = plan.to_igvm().unwrap();
        assert_eq!(plan.measure(), reference_digest(&file, 1));
        let read = Plan::from_igvm(&file).unwrap();
        assert_eq!((&read.pages, &read.required_memory), (&plan.pages, &plan.required_memory));
        assert_eq!(read.to_igvm().unwrap(), file);
        assert_eq!(Plan::from_igvm_with(&file, ZeroPages::Native).unwrap().measure(), plan.measure());
    }
}

#[test]
fn generated_files_measure_as_the_igvm_crate_says() {
    for seed in 0..40 {
        let file = generated(seed);
        let plan = Plan::from_igvm(&file).unwrap();
        assert_eq!(plan.measure(), reference_digest(&file, SNP_MASK), "seed {seed}");
        assert_eq!(plan.measure(), reference_digest(&plan.to_igvm().unwrap(), 1), "seed {seed}");
        assert_eq!(plan.policy.0, 0x13_0000);
        let info = FileInfo::read(&file).unwrap();
        assert_eq!(
            (info.format_version, info.platforms.join(" ")),
            (1 + seed as u32 % 2, "native SEV-SNP".into())
        );
    }
}

#[test]
fn native_zero_pages_replace_exactly_the_normal_pages_without_data() {
    let mut replaced = 0;
    for file in (0..8).map(generated) {
        let native = Plan::from_igvm_with(&file, ZeroPages::Native).unwrap();
        for (normal, native) in Plan::from_igvm(&file).unwrap().pages.iter().zip(&native.pages) {
            let empty = normal.page_type == PageType::NORMAL && normal.contents() == &[0; PAGE_SIZE];
            assert_eq!(native.page_type, if empty { PageType::ZERO } else { normal.page_type });
            replaced += usize::from(empty);
        }
    }
    assert!(replaced > 0);
}

#[test]
fn parameters_are_filled_in_without_changing_the_digest() {
    let mut plan = svsm_plan(|_| {}).unwrap();
    let digest = plan.measure();
    plan.fill_parameters(3, &[Gpa(1 << 32)..Gpa(5 << 32), Gpa(0)..Gpa(1 << 31)]).unwrap();
    assert_eq!(plan.measure(), digest);
    let words = |address: Gpa| -> [u64; 512] {
        zerocopy::transmute!(
            *plan.pages.iter().find(|page| page.frame == address.frame()).unwrap().contents()
        )
    };
    assert_eq!(words(snp_abi::image::VCPU_COUNT_PAGE)[0], 3);
    assert_eq!(words(snp_abi::image::MEMORY_MAP_PAGE)[..8], [0, 1 << 19, 0, 1 << 20, 4 << 20, 0, 0, 0]);
}

#[test]
fn a_madt_lists_each_vcpu() {
    let mut plan = Plan::from_igvm(&generated(0)).unwrap();
    plan.fill_parameters(3, &[]).unwrap();
    let page = plan.pages.iter().find(|page| page.frame == Gpa(0x10_1000).frame()).unwrap().contents();
    assert_eq!(plan.madt_address(), Some(Gpa(0x10_1000)));
    let table = &page[..page[4].into()];
    assert_eq!((&table[..4], table.iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte))), (&b"APIC"[..], 0));
    let cpus: Vec<_> = table[44..].chunks(8).take_while(|entry| entry[0] == 0).map(|cpu| cpu[3]).collect();
    assert_eq!(cpus, [0, 1, 2]);
}

/// The vector comes from a launch on hardware, with an OVMF whose sections are [`SECTIONS`].
#[test]
fn plain_ovmf_and_kernel_hashes_are_laid_out_as_in_a_hardware_launch() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared");
    if !shared.is_dir() {
        return println!("SKIPPED: needs ../shared, which has a launch on hardware");
    }
    let hashes = fs::read(shared.join("data/digest-vector/kernel-hashes.page")).unwrap();
    let plan = Plan::from_ovmf(&samples::ovmf(&SECTIONS, 0x81_0c00), &OvmfLaunch::new(2)).unwrap();
    let start =
        "ffb57e393469a497c0e3b07bd1c97d8611e555f464d14491837665893ac642b263a71f9507ff100a847897fe0c3f8c6f";
    let mut digest = LaunchDigest(hex::decode(start).unwrap().try_into().unwrap());
    for page in &plan.pages[4..] {
        let mut page_type = page.page_type;
        let mut contents = *page.contents();
        if page.frame.start() == Gpa(0x81_0000) {
            page_type = PageType::NORMAL;
            contents = hashes.clone().try_into().unwrap();
        } else if page.vcpu.is_some() {
            // That guest's CPU was an EPYC-v4.
            contents[0x310..0x314].copy_from_slice(&0x80_0f12u32.to_le_bytes());
        }
        digest.extend(page_type, page.frame.start(), &contents);
    }
    assert!(hex::encode(digest.0).starts_with("7f51e17f72a04d5422cb2c0099816653"));

    let ours = svsm_plan(|image| image.kernel_hashes = Some(KernelHashes::new(b"", b"", ""))).unwrap();
    let ours = ours.pages.iter().find(|page| page.frame.start() == Gpa(0x81_0000)).unwrap().contents();
    let without_hashes = |page: &[u8]| {
        let mut page = page.to_vec();
        (0..3).for_each(|entry| page[0xc24 + 50 * entry..][..32].fill(0));
        page
    };
    assert_eq!(without_hashes(ours), without_hashes(&hashes));
}
