//! Asks the SVSM which calls it has, and demands that the seeded search makes each succeed.

use crate::running;
use snp_abi::firmware::{Command, Status};
use snp_abi::keyed::GuestKind;
use snp_abi::nested::{NestedCall, PROTOCOL};
use snp_abi::svsm::{SvsmStatus, call_id};
use std::collections::BTreeSet;
use svsm_model::{COPY_PROTOCOL, Guest, Options, Refusal, Registers, Replies, Success, Vm, address};

/// No call takes this for an address, so asking changes nothing.
const NOWHERE: u64 = !0xfff;

fn machine() -> Vm {
    Vm::boot(Options { nested_snp: true, programs: Some(Replies::ECHO), ..Options::default() })
}

fn calls() -> BTreeSet<Success> {
    let vm = machine();
    let l1 = vm.cpu(0);
    let guest = running(l1, 0);
    let unknown = [SvsmStatus::UNSUPPORTED_PROTOCOL, SvsmStatus::UNSUPPORTED_CALL].map(Refusal::Svsm);
    let protocols = (0..16).chain(PROTOCOL..PROTOCOL + 16).filter(|&protocol| protocol != COPY_PROTOCOL);
    let mut found = BTreeSet::new();
    for (protocol, number) in protocols.flat_map(|protocol| (0..64).map(move |number| (protocol, number))) {
        let registers = Registers::new(protocol, number, [NOWHERE; 3]);
        for (by_guest, result) in [(false, l1.call(registers)), (true, guest.call(l1, registers))] {
            if !result.is_err_and(|refusal| unknown.contains(&refusal)) {
                found.insert(Success::Call { rax: registers.rax, by_guest });
            }
        }
    }
    found
}

/// A command that names a guest must succeed for each kind that takes it.
fn commands() -> BTreeSet<Success> {
    let vm = machine();
    let l1 = vm.cpu(0);
    let unknown = [Status::INVALID_COMMAND, Status::UNSUPPORTED, Status::INVALID_PLATFORM_STATE];
    let mut found = BTreeSet::new();
    for command in (0..0x200).map(Command) {
        let refusal = |first: u64| match l1.command(command, &[first, NOWHERE, NOWHERE, 0, 0, 0, 0, 0]) {
            Err(Refusal::Firmware(status)) => Some(status),
            _ => None,
        };
        let without_guest = refusal(address(Guest::new(0).context).0 + 0x10_0000);
        if without_guest.is_some_and(|status| unknown.contains(&status)) {
            continue;
        }
        found.insert(Success::Command { command, is_keyed: false });
        if without_guest == Some(Status::INVALID_GUEST) {
            let context = Vm::FREE + found.len() as u64;
            l1.create(context, GuestKind::KEYED).unwrap();
            if refusal(address(context).0) != Some(Status::UNSUPPORTED) {
                found.insert(Success::Command { command, is_keyed: true });
            }
        }
    }
    found
}

pub fn assert_all_among(successes: &BTreeSet<Success>) {
    let offered = &calls() | &commands();
    let samples = [
        Success::Call { rax: call_id(PROTOCOL, NestedCall::TRAP_VCPU.0), by_guest: false },
        Success::Call { rax: call_id(PROTOCOL, NestedCall::HOST_CALL.0), by_guest: true },
        Success::Command { command: Command::LAUNCH_START, is_keyed: true },
    ];
    assert!(samples.iter().all(|sample| offered.contains(sample)), "{offered:x?}");
    let missing = &offered - successes;
    assert!(missing.is_empty(), "give these a generator in svsm-ext/model/src/explore: {missing:x?}");
}
