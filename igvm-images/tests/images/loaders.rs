//! QEMU's loader beside the file's order. The expected orders are worked out from QEMU's source.

use crate::corrupt::edited;
use crate::samples::{self, NATIVE_MASK, SNP_MASK, reference_digest, snp_file, svsm_plan};
use igvm::IgvmDirectiveHeader as Directive;
use igvm::snp_defs::SevVmsa;
use igvm_defs::{IGVM_VHS_PARAMETER, IGVM_VHS_PARAMETER_INSERT, IgvmPageDataFlags, IgvmPageDataType};
use igvm_images::{
    GuestImage, KernelHashes, Launches, Loader, Plan, Signer, SvsmImage, VmsaPlacement, ZeroPages,
};
use p384::ecdsa::SigningKey;
use snp_abi::digest::PageType;
use snp_abi::image::{STUB_CODE, SVSM_VIRTUAL_BASE, VMSA_PAGE};
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, Vmsa};
use snp_abi::{Gpa, PAGE_SIZE};
use zerocopy::{FromBytes, IntoBytes};

const FIXED: u64 = LAUNCH_VMSA_GPA.0 >> 12;
const PARAMETER: IGVM_VHS_PARAMETER = IGVM_VHS_PARAMETER { parameter_area_index: 9, byte_offset: 0 };

fn page_with(number: u64, compatibility_mask: u32, flags: IgvmPageDataFlags, data: &[u8]) -> Vec<Directive> {
    let data_type = IgvmPageDataType::NORMAL;
    vec![Directive::PageData { gpa: number << 12, compatibility_mask, flags, data_type, data: data.to_vec() }]
}

fn page(number: u64) -> Vec<Directive> {
    page_with(number, SNP_MASK, IgvmPageDataFlags::new(), b"data")
}

/// One page, with the page's number as its index.
fn area(number: u64, parameters: &[Directive]) -> Vec<Directive> {
    let parameter_area_index = number as u32;
    let declare =
        Directive::ParameterArea { number_of_bytes: 4096, parameter_area_index, initial_data: vec![] };
    let gpa = number << 12;
    let insert = IGVM_VHS_PARAMETER_INSERT { gpa, compatibility_mask: SNP_MASK, parameter_area_index };
    [&[declare], parameters, &[Directive::ParameterInsert(insert)]].concat()
}

fn vmsa(number: u64, vp_index: u16) -> Vec<Directive> {
    let vmsa = Box::new(SevVmsa::read_from_prefix(Vmsa::at_reset().as_bytes()).unwrap().0);
    vec![Directive::SnpVpContext { gpa: number << 12, compatibility_mask: SNP_MASK, vp_index, vmsa }]
}

fn read(file: &[u8]) -> Launches {
    Launches::read(file, ZeroPages::Normal).unwrap()
}

fn signer() -> Signer {
    Signer::new(SigningKey::from_slice(&[1; 48]).unwrap())
}

#[test]
fn a_parameter_area_overtakes_exactly_the_run_of_pages_before_it() {
    let plain = IgvmPageDataFlags::new();
    let empty = page_with(2, SNP_MASK, plain, b"");
    let unmeasured = page_with(2, SNP_MASK, plain.with_unmeasured(true), b"data");
    let foreign = page_with(7, NATIVE_MASK, plain, b"data");
    let cases: [(&[Vec<Directive>], &[u64]); 10] = [
        (&[area(9, &[]), page(1), page(2)], &[9, 1, 2]),
        (&[page(1), page(2), area(9, &[]), page(3)], &[9, 1, 2, 3]),
        (&[page(1), area(8, &[]), area(9, &[])], &[8, 9, 1]),
        // A gap, a lack of data, another flag and a header in between each start a new run.
        (&[page(1), page(3), page(4), area(9, &[])], &[1, 9, 3, 4]),
        (&[page(1), empty, area(9, &[])], &[1, 9, 2]),
        (&[page(1), unmeasured, area(9, &[])], &[1, 9, 2]),
        (&[page(1), foreign, page(2), area(9, &[])], &[1, 9, 2]),
        (&[page(1), area(8, &[]), page(2), area(9, &[])], &[8, 1, 9, 2]),
        // A VMSA in memory ends the run and keeps its place. One at the fixed address goes last.
        (&[page(1), vmsa(5, 0), area(9, &[]), page(2)], &[1, 5, 9, 2]),
        (&[vmsa(FIXED, 0), page(1), page(3)], &[1, 3, FIXED]),
    ];
    for (directives, order) in cases {
        let file = snp_file(directives.concat());
        let launches = read(&file);
        let numbers = |loader| launches.plan(loader).pages.iter().map(|page| page.frame.number());
        assert_eq!(numbers(Loader::Qemu).collect::<Vec<_>>(), order);
        assert_eq!(launches.plan(Loader::File).measure(), reference_digest(&file, SNP_MASK));
        assert_eq!(launches.difference().is_none(), numbers(Loader::File).eq(order.iter().copied()));
    }
}

#[test]
fn kvm_measures_fixed_vmsas_by_vcpu() {
    let plan = read(&snp_file([page(1), vmsa(FIXED, 1), vmsa(FIXED, 0)].concat())).into_plan(Loader::Qemu);
    assert_eq!(plan.pages.iter().map(|page| page.vcpu).collect::<Vec<_>>(), [None, Some(0), Some(1)]);
}

#[test]
fn qemu_measures_a_shared_page_as_a_private_one() {
    let file = |flags| snp_file([page_with(1, SNP_MASK, flags, b"data"), vmsa(FIXED, 0)].concat());
    let private = file(IgvmPageDataFlags::new());
    assert_eq!(read(&private).qemu_problems(), [""; 0]);
    let shared = read(&file(IgvmPageDataFlags::new().with_shared(true)));
    assert_eq!(shared.plan(Loader::Qemu).measure(), reference_digest(&private, SNP_MASK));
    assert!(shared.qemu_problems()[0].ends_with("the second a NORMAL page at 0x1000"));
}

#[test]
fn qemu_gets_only_the_first_4_kib_of_a_2_mib_page() {
    let huge = page_with(512, SNP_MASK, IgvmPageDataFlags::new().with_is_2mb_page(true), b"data");
    let filler = |n: u64| page_with(n, NATIVE_MASK, IgvmPageDataFlags::new(), n.as_bytes());
    let launches = read(&snp_file(huge.into_iter().chain((1..512).flat_map(filler)).collect()));
    let blank =
        |loader| launches.plan(loader).pages.iter().filter(|it| it.contents() == &[0; PAGE_SIZE]).count();
    assert_eq!([Loader::File, Loader::Qemu].map(blank), [0, 511]);
    assert!(launches.plan(Loader::Qemu).pages.iter().all(|page| page.page_type == PageType::NORMAL));
}

#[test]
fn each_header_that_qemu_has_no_handler_for_is_named() {
    let refusals =
        |directive| read(&snp_file([area(9, &[directive]), vmsa(FIXED, 0)].concat())).qemu_refusals();
    let error_range = Directive::ErrorRange { gpa: 0, compatibility_mask: NATIVE_MASK, size_bytes: 4096 };
    for (directive, name) in [
        (Directive::CommandLine(PARAMETER), "IGVM_VHT_COMMAND_LINE (0x30e)"),
        (Directive::Srat(PARAMETER), "IGVM_VHT_SRAT (0x308)"),
        (Directive::Slit(PARAMETER), "IGVM_VHT_SLIT (0x30f)"),
        (Directive::Pptt(PARAMETER), "IGVM_VHT_PPTT (0x310)"),
        (Directive::MmioRanges(PARAMETER), "IGVM_VHT_MMIO_RANGES (0x30a)"),
        (Directive::DeviceTree(PARAMETER), "IGVM_VHT_DEVICE_TREE (0x312)"),
        (error_range, "IGVM_VHT_ERROR_RANGE (0x30d)"),
    ] {
        assert_eq!(refusals(directive), [format!("QEMU's loader refuses the header {name}")]);
    }
    for known in [Directive::Madt, Directive::MemoryMap, Directive::VpCount, Directive::EnvironmentInfo] {
        assert_eq!(refusals(known(PARAMETER)), [""; 0]);
    }
}

/// QEMU parses with the `igvm` crate, so that is the judge here.
#[test]
fn what_qemus_parser_refuses_is_named() {
    const PLATFORM: usize = 24;
    const POLICY: usize = 48;
    const PAGE: usize = 72;
    let file = snp_file([page(1), area(8, &[]), area(9, &[]), vmsa(FIXED, 0)].concat());
    let second_area = PAGE + 32 + 48;
    type Edit<'a> = &'a dyn Fn(&mut [u8]);
    let cases: [(Edit, &str); 7] = [
        (&|file| file[PLATFORM + 12] = 1, "PLATFORM (0x1) with a reserved value"),
        (&|file| file[PLATFORM + 14] = 2, "PLATFORM (0x1) with a reserved value"),
        (&|file| file[POLICY + 20] = 1, "POLICY (0x101) with a reserved value"),
        (&|file| file[PAGE + 30] = 1, "DATA (0x302) with a reserved value"),
        (&|file| file[PAGE + 3] = 0x80, "DATA (0x302) with the optional bit"),
        (&|file| file[POLICY..PAGE + 32].rotate_left(24), "not in the order"),
        (&|file| [16, 44].iter().for_each(|at| file[second_area + at] = 8), "two parameter areas"),
    ];
    for (edit, reason) in cases {
        let file = edited(&file, edit);
        assert!(igvm::IgvmFile::new_from_binary(&file, None).is_err(), "{reason}");
        let refusals = read(&file).qemu_refusals();
        assert!(refusals.len() == 1 && refusals[0].contains(reason), "{refusals:?}");
    }
}

#[test]
fn qemu_takes_one_id_block_and_only_with_a_policy() {
    let signed = signer().sign(&snp_file([page(1), vmsa(FIXED, 0)].concat())).unwrap();
    assert_eq!(read(&signed).qemu_problems(), [""; 0]);
    let for_another_platform = edited(&signed, |file| file[48 + 16] = NATIVE_MASK as u8);
    assert!(read(&for_another_platform).qemu_refusals()[0].ends_with("without a guest policy"));
    let mut directives = igvm::IgvmFile::new_from_binary(&signed, None).unwrap().directives().to_vec();
    directives.push(directives.last().unwrap().clone());
    assert!(read(&snp_file(directives)).qemu_refusals()[0].ends_with("a second ID block"));
}

#[test]
fn every_svsm_image_has_one_digest() {
    for placement in [VmsaPlacement::Fixed, VmsaPlacement::Memory] {
        for hashes in [None, Some(KernelHashes::new(b"k", b"i", "c"))] {
            let plan = svsm_plan(|image| {
                image.vmsa = placement;
                image.kernel_hashes = hashes;
            });
            let file = plan.unwrap().to_igvm().unwrap();
            let launches = read(&file);
            assert_eq!(launches.qemu_problems(), [""; 0]);
            assert_eq!(launches.plan(Loader::Qemu).measure(), reference_digest(&file, 1));
            assert_eq!(launches.plan(Loader::Qemu).vmsa_placement(), Some(placement));
        }
    }
}

#[test]
fn a_vmsa_in_memory_has_a_page_of_the_svsms_to_itself() {
    let plan = svsm_plan(|image| image.vmsa = VmsaPlacement::Memory).unwrap();
    let address = plan.pages.last().unwrap().frame.start();
    assert!(address == VMSA_PAGE && plan.required_memory[0].contains(&address));

    let text = SVSM_VIRTUAL_BASE + 0x4000;
    let segments = [STUB_CODE.0, text].map(|address| (address, samples::CODE, b"code".as_slice(), 4));
    let elf = samples::elf(STUB_CODE.0, &segments);
    let ovmf = samples::ovmf(&samples::SECTIONS, 0);
    let mut image = SvsmImage::new(&elf, &ovmf);
    assert!(image.plan().is_ok());
    image.vmsa = VmsaPlacement::Memory;
    assert!(image.plan().unwrap_err().to_string().contains("no page for a VMSA"));
}

#[test]
fn a_nested_guest_keeps_the_files_order_under_either_loader() {
    let mut plan = GuestImage::new(&samples::guest_elf(0x410_0000), 4 << 20).plan().unwrap();
    let vmsa = plan.pages.pop().unwrap();
    plan.pages.insert(2, vmsa);
    plan.pages[2].frame = Gpa(FIXED << 12).frame();
    let file = plan.to_igvm().unwrap();
    assert_eq!(read(&file).plan(Loader::Qemu).measure(), reference_digest(&file, 1));
    assert_eq!(read(&file).qemu_problems(), [""; 0]);
    let signed = Plan::from_igvm(&signer().sign(&file).unwrap()).unwrap();
    assert_eq!(signed.identity().unwrap().block.measurement, plan.measure());
}

#[test]
fn the_signed_digest_is_the_chosen_loaders() {
    let file = snp_file([page(1), area(9, &[]), vmsa(FIXED, 0)].concat());
    let as_qemu_launches = snp_file([area(9, &[]), page(1), vmsa(FIXED, 0)].concat());
    let signed = |signer: Signer| Plan::from_igvm(&signer.sign(&file).unwrap()).unwrap().id_block.unwrap().ld;
    assert_eq!(signed(signer()), reference_digest(&as_qemu_launches, SNP_MASK));
    let mut in_file_order = signer();
    in_file_order.loader = Loader::File;
    assert_eq!(signed(in_file_order), reference_digest(&file, SNP_MASK));
}
