//! Where a real host is awkward: policies, APIC ids, throttling, the first VMSA's place and the HPET.

use crate::messages::read;
use crate::run::{Host, check};
use conformance::layout::{FREE, shared};
use conformance::{Flag, Guest};
use emulator::Throttle;
use snp_abi::Vmpl::{Vmpl0, Vmpl1};
use snp_abi::firmware::Status;
use snp_abi::ghcb::{ExitCode, Field};
use snp_abi::report::GuestPolicy;
use snp_abi::rmp::RmpStatus;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, Permissions};
use std::iter;
use std::mem::offset_of;

/// From `snp_launch_start` in KVM, and SNP_LAUNCH_START in AMD's published firmware.
pub const REFUSED_POLICIES: [(u64, &str); 12] = [
    (0, "bit 17"),
    (0x1_0000, "bit 17"),
    (0x7_0000, "migration agent"),
    (0x23_0000, "CXL"),
    (0x43_0000, "AES-256-XTS"),
    (0x83_0000, "RAPL"),
    (0x103_0000, "ciphertext hiding"),
    (0x203_0000, "page swapping"),
    (0x403_0000, "bit 26 is reserved"),
    (1 << 63 | 0x3_0000, "bit 63 is reserved"),
    (0x3_0138, "needs firmware 1.56"),
    (0x3_0200, "needs firmware 2.0"),
];

#[test]
fn only_a_policy_that_the_host_can_keep_is_launched() {
    let folder = tempfile::tempdir().unwrap();
    let with = |policy| Guest { policy: GuestPolicy(policy), ..Guest::new() };
    for (policy, reason) in REFUSED_POLICIES {
        let error = Host::default().prepare(&with(policy), folder.path()).err().unwrap().to_string();
        assert!(error.contains(&format!("policy {policy:#x}")) && error.contains(reason), "{error}");
    }
    // A minor version counts only with the firmware's own major one.
    Host::default().prepare(&with(0x3_00ff), folder.path()).unwrap();
    // Debugging, one socket, no SMT, and this very firmware.
    check(&with(0x1a_0137).finishes_at(Vmpl0));
}

/// QEMU gives each unit of the topology whole bits of the id, and KVM finds a vCPU by that id.
#[test]
fn vcpus_are_listed_and_started_by_apic_ids_with_gaps() {
    let host = Host { topology: Some("6,sockets=2,cores=3"), madt: Some(FREE + 0x1000), ..Host::default() };
    let mut guest = Guest { vcpus: 6, ..Guest::new() };
    let mut last = guest.add(Vmpl0);
    let first = &mut guest.programs[0];
    // Processor Local APIC structures, enabled.
    for (index, apic_id) in (0..).zip([0u64, 1, 2, 4, 5, 6]) {
        first.load(FREE + 0x1000 + 44 + 8 * index).gives(1 << 32 | apic_id << 24 | index << 16 | 8 << 8);
    }
    // xor eax, eax; mov edx, [rcx + 4]; again: add al, [rcx + rdx - 1]; dec edx; jnz again
    let checksum = [0x31, 0xc0, 0x8b, 0x51, 4, 0x02, 0x44, 0x11, 0xff, 0xff, 0xca, 0x75, 0xf8];
    first.step(&checksum, [0, FREE + 0x1000, 0]).gives(0u64);
    first.request(ExitCode::APIC_ID_LIST, [FREE, 0], &[(Field::Rax, 1)]);
    for (offset, words) in [(0, [6, 0]), (8, [1, 2]), (16, [4, 5]), (24, [6u64, 0])] {
        first.load(shared(FREE + offset)).gives(words[1] << 32 | words[0]);
    }
    first.create(6, Vmpl0, last.vmsa);
    first.raise(Flag(0));
    first.rest();

    last.request(ExitCode::CPUID, [0; 2], &[(Field::Rax, 0xb), (Field::Rcx, 0)]);
    last.reply(Field::Rdx).gives(6u64);
    last.await_flag(Flag(0));
    last.finish();
    guest.further.push(last);
    let ending = host.check(&guest).ending;
    assert!(ending.contains("(vCPU 5 at VMPL0"), "{ending}");
}

#[test]
fn a_machine_with_other_vcpus_than_the_launch_is_named() {
    for (topology, found) in [("1", 1), ("17", 17)] {
        let host = Host { topology: Some(topology), ..Host::default() };
        let guest = Guest { vcpus: 2, ..Guest::new() };
        host.check(&guest.ends_with(&format!("QEMU has {found} vCPUs, but the launch is for 2")));
    }
}

/// KVM answers with SNP_GUEST_VMM_ERR_BUSY, 2, in the upper half of SW_EXITINFO2, and no firmware status.
#[test]
fn requests_beyond_the_burst_are_answered_busy() {
    let mut host = Host::default();
    host.options.throttle = Throttle { burst: 2, interval_ms: u32::MAX };
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    let certificates = [(Field::Rax, FREE + 0x2000), (Field::Rbx, 4)];
    // A request of zeros that reaches the AMD-SP is refused there.
    let reached = u64::from(Status::INVALID_PARAM.0);
    for answer in [reached, 2 << 32] {
        for code in [ExitCode::GUEST_REQUEST, ExitCode::EXTENDED_GUEST_REQUEST] {
            program.request(code, [FREE, FREE + 0x1000], &certificates);
            program.reply(Field::ExitInfo1).gives(0u64);
            program.reply(Field::ExitInfo2).gives(answer);
        }
    }
    host.check(&guest.finishes_at(Vmpl0));
}

/// As under QEMU's `hpet=off`, fw_cfg's item counts 255 of them, and no ACPI table describes one.
#[test]
fn the_guest_finds_no_hpet() {
    const BYTES: u64 = 0x1_0000;
    let buffer = |index: u64| FREE + (index + 1) * BYTES;
    for vcpus in [1, 2] {
        let mut guest = Guest { vcpus, ..Guest::new() };
        let program = &mut guest.programs[0];
        // That item and the first files, each by a DMA request that selects and reads it.
        for (index, item) in (0..).zip([0x8004].into_iter().chain(0x20..0x28)) {
            program.store(shared(FREE), (item << 48 | 0xa << 32 | BYTES).swap_bytes());
            program.store(shared(FREE + 8), buffer(index).swap_bytes());
            let address = (FREE as u32).swap_bytes().into();
            program.request(ExitCode::IOIO, [0x518 << 16 | 1 << 6, 0], &[(Field::Rax, address)]);
        }
        program.load(shared(buffer(0))).gives(0xffu64);
        program.load(shared(buffer(0) + 8)).gives(0u64);
        let ram = check(&guest.finishes_at(Vmpl0)).ram;
        let first = (1..9).map(buffer).find(|address| read::<[u8; 4]>(&ram, *address) == *b"FACS");
        let next =
            |table: &u64| Some(table + u64::from(read::<u32>(&ram, table + 4))).filter(|next| next != table);
        let signatures =
            Vec::from_iter(iter::successors(first, next).map(|table| read::<[u8; 4]>(&ram, table)));
        assert!(signatures.contains(b"RSDT") && !signatures.contains(b"HPET"), "{signatures:?}");
    }
}

/// Under SEV, QEMU leaves the header alone. OVMF before 2025.02 hashes this item and the rest of the kernel.
#[test]
fn the_setup_part_of_a_kernel_is_as_in_its_file() {
    let mut kernel = [0x11; 0x1000];
    kernel[0x1f1] = 1;
    kernel[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kernel).unwrap();
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.store(shared(FREE), (0x18_u64 << 48 | 0xa << 32 | 0x400).swap_bytes());
    program.store(shared(FREE + 8), (FREE + 0x1000).swap_bytes());
    program.load(shared(FREE + 0x1000));
    let address = (FREE as u32).swap_bytes().into();
    program.request(ExitCode::IOIO, [0x518 << 16 | 1 << 6, 0], &[(Field::Rax, address)]);
    let host = Host { kernel: Some(file.path().into()), ..Host::default() };
    let ram = host.check(&guest.finishes_at(Vmpl0)).ram;
    assert_eq!(read::<[u8; 0x400]>(&ram, FREE + 0x1000), kernel[..0x400]);
}

/// With KVM's direct VMSA, QEMU copies the VMSA into guest memory, and the launch validates it there.
#[test]
fn a_first_vmsa_at_a_real_address_takes_up_that_page() {
    let address = FREE + 0x1000;
    let mut guest = Guest { launch_vmsa: Gpa(address), ..Guest::new() };
    let program = &mut guest.programs[0];
    program.load(address + offset_of!(Vmsa, cr4) as u64).gives(0x660u64);
    program.rmpadjust(address, Vmpl1, Permissions::READ, false).gives(RmpStatus::FAIL_INUSE.0);
    check(&guest.finishes_at(Vmpl0));
}

/// OVMF does this each time that it starts a vCPU again, and gives up on one whose VMSA is in use.
#[test]
fn a_destroyed_vcpus_vmsa_is_free_at_once() {
    let mut guest = Guest::new();
    let mut other = guest.add_vcpu();
    other.raise(Flag(0));
    other.spin().never_completes();
    let first = &mut guest.programs[0];
    first.await_flag(Flag(0));
    let destroy = snp_abi::ghcb::ApRequest::DESTROY.exit_info(1, Vmpl0);
    first.request(ExitCode::AP_CREATION, [destroy, other.vmsa], &[]);
    first.rmpadjust(other.vmsa, Vmpl1, Permissions::empty(), false).gives(0u64);
    guest.further.push(other);
    check(&guest.finishes_at(Vmpl0));
}
