//! Secure Boot's keys and modes.

use crate::client::*;
use sha2::{Digest, Sha256};
use uefi::{Status, guid};
use variable_store::Failure;
use virtfw_libefi::efivar::sigdb::EfiSigDB;
use virtfw_libefi::sb::certs::{MICROSOFT_DB_UEFI_2011, MICROSOFT_DB_UEFI_2023};

const PK: Id = (GLOBAL, "PK");
const KEK: Id = (GLOBAL, "KEK");
const DB: Id = (DATABASES, "db");
const DBX: Id = (DATABASES, "dbx");
const DBT: Id = (DATABASES, "dbt");

/// SetupMode and SecureBoot.
fn modes(vm: &mut Vm) -> [u8; 2] {
    ["SetupMode", "SecureBoot"].map(|name| vm.get((GLOBAL, name)).unwrap()[0])
}

fn assert_allows(vm: &mut Vm, certificates: &[&[u8]]) {
    assert_eq!(EfiSigDB::new_from_bytes(&vm.get(DB).unwrap()).unwrap().get_x509_list(), certificates);
}

fn enrolled() -> Vm {
    let mut vm = Vm::new();
    vm.exit_boot_services();
    for id in [DB, KEK, PK] {
        assert_eq!(modes(&mut vm), [1, 0]);
        vm.put(id, KEY, &update(&list(X509, &[b"own"])));
    }
    vm
}

fn assert_unchangeable(vm: &mut Vm, ids: &[Id]) {
    for &id in ids {
        let before = vm.get(id);
        for attributes in 0..0x80 {
            for data in [vec![], vec![0], update(&[]), update(&list(X509, &[b"other"]))] {
                assert_ne!(vm.set(id, attributes, &data), Status::SUCCESS, "{id:?} {attributes:#x}");
            }
        }
        assert_eq!(vm.get(id), before);
    }
}

#[test]
fn l1_enrols_its_own_keys_once() {
    let mut vm = enrolled();
    assert_eq!(modes(&mut vm), [0, 0]);
    assert_unchangeable(&mut vm, &[PK, KEK, DB, DBX, DBT]);
    let mut next = vm.reboot();
    assert_eq!(modes(&mut next), [0, 1]);
    assert_allows(&mut next, &[b"own"]);
    assert_unchangeable(&mut next, &[PK, KEK, DB, DBX, DBT]);
}

#[test]
fn setup_mode_takes_only_signature_lists() {
    let mut vm = Vm::new();
    let one = list(X509, &[b"one"]);
    for id in [PK, KEK, DB, DBX, DBT] {
        assert_eq!(vm.set(id, LASTING, &one), Status::INVALID_PARAMETER);
        assert_eq!(vm.set(id, KEY, &one), Status::SECURITY_VIOLATION);
        assert_eq!(vm.set(id, KEY, &update(&one[..one.len() - 1])), Status::INVALID_PARAMETER);
    }
    assert_eq!(vm.set(PK, KEY, &update(&list(X509, &[b"one", b"two"]))), Status::INVALID_PARAMETER);
    assert_eq!(vm.set(DBT, KEY, &update(&one)), Status::UNSUPPORTED);
    assert_eq!(vm.stores, 0);

    let first = list(SHA384, &[&[1; 48]]);
    vm.put(DB, KEY | APPEND, &update(&first));
    vm.put(DB, KEY | APPEND, &update(&first));
    vm.put(DB, KEY | APPEND, &update(&[list(SHA384, &[&[1; 48], &[2; 48]]), one.clone()].concat()));
    assert_eq!(vm.stores, 2);
    assert_eq!(vm.reboot().get(DB).unwrap(), [first, list(SHA384, &[&[2; 48]]), one].concat());
    vm.put(DB, KEY, &update(&[]));
    assert_eq!(vm.reboot().get(DB), None);
}

#[test]
fn nothing_forges_the_modes() {
    let global = ["SecureBoot", "SetupMode", "AuditMode", "DeployedMode", "VendorKeys", "dbDefault"];
    let switches = [
        (guid!("f0a30bc7-af08-4556-99c4-001009c93a44"), "SecureBootEnable"),
        (guid!("c076ec0c-7028-4399-a072-71ee5c448b9f"), "CustomMode"),
    ];
    let ids = [&global.map(|name| (GLOBAL, name))[..], &switches].concat();
    for argument in [vec![], secure_boot(&[])] {
        let mut vm = Vm::start(&argument, &[]).unwrap();
        assert_unchangeable(&mut vm, &ids);
        vm.exit_boot_services();
        assert_unchangeable(&mut vm, &ids);
    }
}

#[test]
fn the_images_keys_hide_the_states_and_stay_out_of_it() {
    let own = enrolled().state;
    for state in [&[][..], &own] {
        let mut vm = Vm::start(&secure_boot(&[b"first", b"second"]), state).unwrap();
        assert_eq!(modes(&mut vm), [0, 1]);
        assert_allows(&mut vm, &[b"first", b"second"]);
        assert_eq!(vm.get(KEK), None);
        assert_unchangeable(&mut vm, &[PK, KEK, DB, DBX, DBT]);
        assert_eq!(vm.reboot().state, Vm::start(&[], state).unwrap().state);
    }
}

#[test]
fn shims_variables_count_only_if_written_under_secure_boot() {
    let switch = (SHIM, "MokSBState");
    let order = (GLOBAL, "BootOrder");
    for (argument, expected) in [(vec![], None), (secure_boot(&[]), Some(vec![1]))] {
        let mut vm = Vm::start(&argument, &[]).unwrap();
        vm.put(switch, NV | BS, &[1]);
        vm.put(order, LASTING, &[1, 0]);
        let mut next = Vm::start(&secure_boot(&[]), &vm.state).unwrap();
        assert_eq!(next.get(switch), expected);
        assert_eq!(next.get(order).unwrap(), [1, 0]);
    }
}

/// A new release of `virtfw-libefi` may change them. That changes PCR 7, so users must be told to seal again.
#[test]
fn the_default_keys_keep_their_bytes() {
    let mut vm = Vm::start(&secure_boot(&[]), &[]).unwrap();
    assert_allows(&mut vm, &[MICROSOFT_DB_UEFI_2011, MICROSOFT_DB_UEFI_2023]);
    let values = [PK, DB, DBX].map(|id| vm.get(id).unwrap());
    assert_eq!(
        (values.each_ref().map(Vec::len), format!("{:x}", Sha256::digest(values.concat())).as_str()),
        ([45, 3092, 21388], "90690a0c02f22c301dec07dae5dadbeb5b445044318bd3f445af9acd7b2e6675")
    );
}

#[test]
fn a_bad_argument_fails_the_start() {
    let good = secure_boot(&[b"first"]);
    let cut = (1..good.len()).map(|size| good[..size].to_vec());
    let others = [[&[2], &good[1..]].concat(), [&good[..], &[0]].concat(), secure_boot(&[b""])];
    for bad in cut.chain(others).chain([secure_boot(&[&[1; 65411]])]) {
        assert_eq!(Vm::start(&bad, &[]).err(), Some(Failure::Argument));
    }
    assert_allows(&mut Vm::start(&secure_boot(&[&[1; 65410]]), &[]).unwrap(), &[&[1; 65410]]);
}
