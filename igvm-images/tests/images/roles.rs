//! Telling what an image is.

use crate::samples::{self, SECTIONS, svsm_plan};
use igvm_images::{DEFAULT_POLICY, GuestImage, KernelHashes, OvmfLaunch, Plan, PlannedPage, Role};
use nested_guest_abi::board::Description;
use snp_abi::digest::PageType;
use snp_abi::image::PARAMETERS_PAGE;
use snp_abi::nested::MemoryMapPage;
use snp_abi::{Gpa, PAGE_SIZE, Vmpl};

fn starting_with(pages: &[&[u8]]) -> Plan {
    let mut plan = Plan::new(DEFAULT_POLICY);
    for (bytes, number) in pages.iter().zip(0..) {
        let mut page = [0; PAGE_SIZE];
        page[..bytes.len()].copy_from_slice(bytes);
        plan.pages.push(PlannedPage::new(Gpa(number << 12).frame(), PageType::NORMAL, &page));
    }
    plan
}

fn with_hashes() -> Plan {
    svsm_plan(|image| image.kernel_hashes = Some(KernelHashes::new(b"k", b"i", "c"))).unwrap()
}

fn unmeasured(mut plan: Plan, address: Gpa) -> Plan {
    plan.pages.iter_mut().find(|page| page.frame == address.frame()).unwrap().page_type =
        PageType::UNMEASURED;
    plan
}

fn svsm(l1_vmpl: Vmpl, kernel_hashes: bool) -> Role {
    Role::Svsm { l1_vmpl, kernel_hashes }
}

const BOARD: &[u8] = b"nested-svsm guest board\0";

#[test]
fn each_kind_of_image_has_its_role() {
    assert!(Description::is_in(BOARD));
    for (plan, role) in [
        (svsm_plan(|image| image.l1_vmpl = Vmpl::Vmpl2).unwrap(), svsm(Vmpl::Vmpl2, false)),
        (with_hashes(), svsm(Vmpl::Vmpl1, true)),
        (GuestImage::new(&samples::guest_elf(0x410_0000), 4 << 20).plan().unwrap(), Role::CooperatingGuest),
        (starting_with(&[&MemoryMapPage::TAG, BOARD]), Role::VmplLinux),
        (starting_with(&[BOARD]), Role::KeyedLinux),
        (starting_with(&[b"other", BOARD]), Role::Firmware),
        (starting_with(&[]), Role::Firmware),
        (Plan::from_ovmf(&samples::ovmf(&SECTIONS, 0x81_0c00), &OvmfLaunch::new(1)).unwrap(), Role::Firmware),
    ] {
        assert_eq!(plan.role(), role);
    }
}

#[test]
fn a_page_that_is_not_measured_gives_no_role() {
    assert_eq!(unmeasured(starting_with(&[BOARD]), Gpa(0)).role(), Role::Firmware);
    assert_eq!(unmeasured(with_hashes(), PARAMETERS_PAGE).role(), Role::Firmware);
    assert_eq!(unmeasured(with_hashes(), Gpa(0x81_0000)).role(), svsm(Vmpl::Vmpl1, false));
    assert_eq!(unmeasured(with_hashes(), Gpa(0xffff_c000)).role(), svsm(Vmpl::Vmpl1, false));
}
