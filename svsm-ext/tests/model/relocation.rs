//! Relocatable images: what L1 may choose, and what it may not.

use crate::{firmware, svsm};
use snp_abi::digest::PageType;
use snp_abi::firmware::{Command, Status};
use snp_abi::keyed::GuestKind;
use snp_abi::nested::{MemoryMapPage, NestedCall, RELOCATION_LIMIT, WindowRange};
use snp_abi::svsm::SvsmStatus;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, PageSize};
use svsm_model::{Channel, Guest, Options, Refusal, Vm, address};
use zerocopy::FromBytes;

fn machine() -> Vm {
    Vm::boot(Options { huge_pages: 3, nested_snp: true, ..Options::default() })
}

fn reported(vm: &Vm, guest: &Guest) -> [u8; 48] {
    Channel::open(guest, vm.cpu(0)).unwrap().report(vm.cpu(0), [0; 64]).unwrap().measurement
}

/// Starts a launch whose first page is `map`, at the start of `guest`.
fn offer(guest: &Guest, map: &MemoryMapPage) -> Result<(), Refusal> {
    let vm = machine();
    guest.load(vm.cpu(0));
    assert!(vm.cpu(0).write(address(guest.base), map));
    guest.open(vm.cpu(0)).unwrap();
    guest.update(vm.cpu(0), Guest::MAP, PageType::NORMAL)
}

#[test]
fn replicas_share_a_digest_and_each_finds_its_own_window() {
    let vm = machine();
    let l1 = vm.cpu(0);
    let replicas = [Guest::relocatable(0, 512), Guest { more: 1536..2048, ..Guest::relocatable(1, 1024) }];
    for guest in &replicas {
        guest.launch(l1).unwrap();
        let vmsa = Vmsa::read_from_bytes(&*vm.hardware().contents(guest.page(Guest::VMSA))).unwrap();
        let offset = address(guest.base).0.wrapping_sub(Guest::FILE_START.0);
        assert_eq!(vmsa.rip, guest.vmsa.rip.wrapping_add(offset));
        assert_eq!(vmsa.rsp, guest.vmsa.rsp.wrapping_add(offset));
        assert_eq!(guest.run(l1, |cpu| cpu.read(address(guest.base))), Ok(Some(guest.memory_map())));
        assert_eq!(reported(&vm, guest), guest.true_measurement(&vm));
    }
    assert_eq!(replicas[0].true_measurement(&vm), replicas[1].true_measurement(&vm));
}

#[test]
fn an_image_that_is_not_relocatable_cannot_be_moved() {
    let fixed = Guest { relocatable: false, ..Guest::relocatable(0, 512) };
    assert_eq!(offer(&fixed, &fixed.memory_map()), Ok(()));
    let moved = Guest { base: 1024, ..fixed.clone() };
    assert_eq!(offer(&moved, &fixed.memory_map()), firmware(Status::INVALID_PARAM));
}

#[test]
fn a_relocatable_image_must_lie_whole_in_its_window_at_a_2_mib_boundary() {
    let guest = Guest { more: 521..1024, ..Guest::relocatable(0, 512) };
    assert_eq!(offer(&guest, &guest.first_page()), Ok(()));
    let changes: [fn(&mut MemoryMapPage); 10] = [
        // It would span the hole in the window.
        |map| map.ranges[0].pages = 16,
        |map| map.ranges[0].pages = 0,
        |map| map.ranges[0].pages = u64::MAX,
        |map| map.ranges[0].start.0 += 0x1000,
        |map| map.ranges[0].start = RELOCATION_LIMIT,
        |map| map.ranges[1] = WindowRange { start: Gpa(0), pages: 1 },
        |map| map.range_count = 2,
        // That is in the window, but not in the image.
        |map| map.calling_area.0 += 0x10_000,
        |map| map.reserved[9] = 1,
        |map| map.version = 3,
    ];
    for change in changes {
        let mut map = guest.first_page();
        change(&mut map);
        assert_eq!(offer(&guest, &map), firmware(Status::INVALID_PARAM), "{:x?}", &map.ranges[..2]);
    }
    let debug = MemoryMapPage { debug_only: 1, ..guest.first_page() };
    assert_eq!(offer(&guest, &debug), firmware(Status::POLICY_FAILURE));
    let misaligned = Guest::relocatable(0, 513);
    assert_eq!(offer(&misaligned, &misaligned.first_page()), firmware(Status::INVALID_PARAM));
}

#[test]
fn every_page_of_a_relocatable_image_has_the_first_pages_offset() {
    let vm = machine();
    let l1 = vm.cpu(0);
    let guest = Guest { more: 1024..1536, ..Guest::relocatable(0, 512) };
    guest.prepare(l1).unwrap();
    assert_eq!(guest.update(l1, 512, PageType::NORMAL), firmware(Status::INVALID_ADDRESS));
    assert_eq!(guest.page_call(l1, NestedCall::LAUNCH_MEMORY, 1024..1536), svsm(SvsmStatus::INVALID_ADDRESS));
    assert_eq!(guest.update(l1, Guest::MAP, PageType::UNMEASURED), firmware(Status::INVALID_PAGE_STATE));
    guest.finish(l1).unwrap();

    // A second declaration is only data, and a page in another place gives another digest.
    let shuffled = Guest::relocatable(1, 1536);
    shuffled.load(l1);
    l1.write(address(shuffled.page(Guest::UNLAUNCHED)), &shuffled.first_page());
    shuffled.open(l1).and(shuffled.update_all(l1)).unwrap();
    shuffled.update(l1, Guest::UNLAUNCHED, PageType::NORMAL).and(shuffled.finish(l1)).unwrap();
    let second = shuffled.run(l1, |cpu| cpu.read(address(shuffled.page(Guest::UNLAUNCHED))));
    assert_eq!(second, Ok(Some(shuffled.first_page())));
    assert_eq!(reported(&vm, &shuffled), shuffled.true_measurement(&vm));
    assert_ne!(shuffled.true_measurement(&vm), reported(&vm, &guest));
}

#[test]
fn memory_that_was_never_private_is_validated_in_whole_2_mib_pages() {
    let vm = machine();
    let l1 = vm.cpu(0);
    // A `keyed` guest leaves the pages with the host, as they are above 4 GiB at boot.
    l1.create(Vm::FREE, GuestKind::KEYED).unwrap();
    l1.give(Vm::FREE, 1024..1536).unwrap();
    l1.command(Command::DECOMMISSION, &address(Vm::FREE)).unwrap();
    l1.take(1024..1536).unwrap();
    assert!(vm.hardware().entry(1024).is_none());

    let guest = Guest { more: 1024..1536, ..Guest::relocatable(0, 512) };
    guest.launch(l1).unwrap();
    assert_eq!(guest.pvalidate(l1, 1024, PageSize::Size2M, true), Ok(()));
    assert_eq!(guest.run(l1, |cpu| cpu.read(address(1535))), Ok(Some([0u8; 4096])));
}

#[test]
fn the_page_just_after_a_relocatable_image_cannot_be_launched() {
    let vm = machine();
    let l1 = vm.cpu(0);
    let guest = Guest::relocatable(0, 512);
    let after = guest.page(Guest::PAGES);
    guest.load(l1);
    guest.create(l1).and(l1.give(guest.context, guest.base..after + 1)).and(guest.start(l1)).unwrap();
    guest.update_all(l1).and(guest.update(l1, Guest::PAGES - 1, PageType::ZERO)).unwrap();
    assert_eq!(guest.update(l1, Guest::PAGES, PageType::ZERO), firmware(Status::INVALID_ADDRESS));
}
