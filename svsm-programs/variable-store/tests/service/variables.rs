//! Ordinary variables, their policies and their stored form.

use crate::client::*;
use snp_abi::program::Operation;
use uefi::Status;
use variable_store::Failure;

const A: Id = (SHIM, "A");
const B: Id = (SHIM, "B");
const MOK_LIST: Id = (SHIM, "MokList");

#[test]
fn only_real_changes_of_non_volatile_variables_are_stored() {
    let mut vm = Vm::new();
    let empty = vm.state.clone();
    vm.put(A, LASTING, b"one");
    vm.put(A, LASTING, b"one");
    vm.put(A, LASTING | APPEND, b"");
    vm.put(B, BS | RT, b"volatile");
    assert_eq!(vm.set(A, NV | BS, b"two"), Status::INVALID_PARAMETER);
    assert_eq!(vm.stores, 1);
    let mut next = vm.reboot();
    assert_eq!(next.state, vm.state);
    assert_eq!(next.get(A).unwrap(), b"one");
    assert_eq!(next.get(B), None);
    next.put(A, 0, b"");
    assert_eq!(next.state, empty);
}

#[test]
fn appending_and_deleting_follow_uefi() {
    let mut vm = Vm::new();
    vm.put(A, LASTING | APPEND, b"");
    assert_eq!(vm.get(A), None);
    vm.put(A, LASTING | APPEND, b"one");
    vm.put(A, LASTING | APPEND, b"two");
    assert_eq!(vm.reboot().get(A).unwrap(), b"onetwo");
    for (attributes, data) in [(0, &b""[..]), (0, b"ignored"), (LASTING, b"")] {
        vm.put(A, LASTING, b"one");
        assert_eq!(vm.set(A, BS, b""), Status::INVALID_PARAMETER);
        vm.put(A, attributes, data);
        assert_eq!(vm.reboot().get(A), None);
        assert_eq!(vm.set(A, attributes, data), Status::NOT_FOUND);
    }
    for attributes in [NV, RT, NV | RT, APPEND, LASTING | 8, LASTING | 0x80] {
        assert_eq!(vm.set(A, attributes, b"x"), Status::INVALID_PARAMETER, "{attributes:#x}");
    }
    assert_eq!(vm.set(A, KEY, &update(b"x")), Status::UNSUPPORTED);
    assert_eq!(vm.set((SHIM, ""), LASTING, b"x"), Status::INVALID_PARAMETER);
}

#[test]
fn a_small_buffer_gets_the_size_that_is_needed() {
    let mut vm = Vm::new();
    vm.put(A, LASTING, b"12345");
    for (room, expected) in [(4, Status::BUFFER_TOO_SMALL), (5, Status::SUCCESS), (99, Status::SUCCESS)] {
        let (status, reply) = vm.call(1, &access(A, 0, &vec![0; room]));
        assert_eq!((status, number(reply, 16), reply[32]), (expected, 5, 7));
    }
    vm.put(MOK_LIST, LASTING, b"x");
    for (room, expected) in [(15, Status::BUFFER_TOO_SMALL), (16, Status::SUCCESS)] {
        let (status, reply) = vm.call(2, &named(A, room));
        assert_eq!((status, number(reply, 16)), (expected, 16));
    }
    assert_eq!(vm.call(2, &named(B, 512)).0, Status::INVALID_PARAMETER);
    assert_eq!(number(vm.call(11, &[0; 8]).1, 0), 65536 - 40);
}

#[test]
fn the_operating_system_reaches_only_what_is_meant_for_it() {
    let mut vm = Vm::new();
    vm.put(MOK_LIST, NV | BS, b"keys");
    vm.put(B, BS | RT, b"volatile");
    vm.exit_boot_services();
    // Neither takes the boot back.
    vm.send(&message(END_OF_DXE, &[]));
    vm.send(&call(5, &[]));
    for id in [MOK_LIST, (SHIM, "MokList\0x"), B] {
        for attributes in 0..0x80 {
            assert_eq!(vm.set(id, attributes, b""), Status::WRITE_PROTECTED);
            assert_eq!(vm.set(id, attributes, b"x"), Status::WRITE_PROTECTED);
        }
    }
    assert_eq!(vm.get(MOK_LIST), None);
    assert_eq!(vm.call(2, &named(MOK_LIST, 512)).0, Status::INVALID_PARAMETER);
    for attributes in [BS, BS | RT, NV | BS] {
        assert_eq!(vm.set(A, attributes, b"x"), Status::INVALID_PARAMETER);
    }
    vm.put(A, LASTING, b"x");
    assert_eq!(vm.names(), ["SetupMode", "SignatureSupport", "SecureBoot", "VendorKeys", "B", "A"]);
    assert_eq!(vm.reboot().get(MOK_LIST).unwrap(), b"keys");
}

#[test]
fn locks_and_policies_bind_from_the_end_of_dxe() {
    let mut vm = Vm::new();
    let switch = (SHIM, "Switch");
    assert_eq!(vm.send(&policy_call(2, &[0]))[36..], [0, 0, 0, 0, 0, 0, 0, 0, 1]);
    for _ in 0..2 {
        assert_eq!(vm.call(8, &named(A, 4)).0, Status::SUCCESS);
    }
    assert_eq!(vm.register(&policy(B, 2, switch)), Status::SUCCESS);
    assert_eq!(vm.register(&policy(B, 2, switch)), Status::ALREADY_STARTED);
    vm.put(A, LASTING, b"x");
    vm.send(&message(END_OF_DXE, &[]));
    for data in [&b"x"[..], b"y", b""] {
        assert_eq!(vm.set(A, LASTING, data), Status::WRITE_PROTECTED);
    }
    assert_eq!(vm.set(B, LASTING, b"x"), Status::INVALID_PARAMETER);
    vm.put(B, LASTING, b"xx");
    vm.put(B, 0, b"");
    assert_eq!(vm.call(8, &named(B, 4)).0, Status::ACCESS_DENIED);
    assert_eq!(vm.register(&policy(MOK_LIST, 0, switch)), Status::WRITE_PROTECTED);
    vm.put(switch, BS, &[1]);
    vm.exit_boot_services();
    assert_eq!(Status(number(vm.send(&policy_call(1, &[])), 36)), Status::UNSUPPORTED);
    assert_eq!(vm.set(B, LASTING, b"xx"), Status::WRITE_PROTECTED);
}

#[test]
fn the_first_stored_form_opens_and_a_damaged_one_fails() {
    let header = b"NSVSMVAR\x01\0\0\0\0\0\0\0";
    let record = |(guid, name): Id, attributes: u32, data: &[u8]| {
        let numbers =
            [attributes, utf16(name).len() as u32, data.len() as u32].map(u32::to_le_bytes).concat();
        [&guid.to_bytes()[..], &numbers, &utf16(name), data].concat()
    };
    let good = record(A, LASTING, b"one");
    let state = [&header[..], &good].concat();
    let mut vm = Vm::start(&[], &state).unwrap();
    assert_eq!(vm.get(A).unwrap(), b"one");
    assert_eq!(vm.state, state);
    assert_eq!(vm.enter(Operation::START, &[]), Err(Failure::Contract));

    let cut = (1..state.len()).filter(|size| *size != header.len()).map(|size| state[..size].to_vec());
    let changed = [0, 8, 12].map(|offset| {
        let mut state = state.clone();
        state[offset] = 2;
        state
    });
    let extended = [
        good,
        record(B, BS, b"x"),
        record(B, LASTING, b""),
        record((SHIM, ""), LASTING, b"x"),
        record((GLOBAL, "SecureBoot"), LASTING, b"x"),
        record((GLOBAL, "PK"), LASTING, b"x"),
    ];
    for bad in cut.chain(changed).chain(extended.map(|record| [&state[..], &record].concat())) {
        assert_eq!(Vm::start(&[], &bad).err(), Some(Failure::State), "{bad:?}");
    }
}
