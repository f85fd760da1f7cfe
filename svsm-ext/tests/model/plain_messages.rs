//! GUEST_MESSAGE: a guest asks the SVSM itself for reports and keys.

use crate::dedicated::call;
use crate::{running, svsm};
use snp_abi::firmware::Status;
use snp_abi::message::{KeyFields, KeyRequest, KeyResponse, MessageType, ReportRequest, ReportResponse};
use snp_abi::nested::NestedCall;
use snp_abi::secrets::{SecretsPage, Vmpck};
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, Permissions, Vmpl};
use std::mem::offset_of;
use svsm_model::{Channel, Guest, Party, Refusal, Registers, Vm, address};
use zerocopy::{FromBytes, IntoBytes};

const REPORT: MessageType = MessageType::REPORT_REQUEST;
const KEY: MessageType = MessageType::KEY_REQUEST;

/// A guest at VMPL2 on CPU 1, and its encrypted channel.
fn guest(vm: &Vm) -> (Guest, Channel) {
    let guest = running(vm.cpu(0), 0);
    let channel = Channel::open(&guest, vm.cpu(0)).unwrap();
    guest.dedicate(vm.cpu(0), &[1]).unwrap();
    (guest, channel)
}

fn vmpck(guest: &Guest, index: usize) -> u64 {
    let offset = offset_of!(SecretsPage, vmpck) + index * size_of::<Vmpck>();
    address(guest.page(Guest::SECRETS)).0 + offset as u64
}

/// With the request in the guest's data page.
fn message(guest: &Guest, kind: MessageType) -> Registers {
    let arguments = [kind.0.into(), address(guest.page(Guest::DATA)).0, vmpck(guest, 2)];
    Registers::nested(NestedCall::GUEST_MESSAGE, arguments)
}

fn send(vm: &Vm, guest: &Guest, registers: Registers) -> Result<(), Refusal> {
    call(vm.cpu(1), guest.page(Guest::CALLING_AREA), registers).map(drop)
}

fn ask<T: FromBytes>(vm: &Vm, guest: &Guest, kind: MessageType, request: &[u8]) -> T {
    let page = address(guest.page(Guest::DATA));
    vm.cpu(1).run_bound(|cpu| cpu.write(page, request));
    send(vm, guest, message(guest, kind)).unwrap();
    vm.cpu(1).run_bound(|cpu| cpu.read(page)).flatten().unwrap()
}

#[test]
fn a_plain_message_gets_the_report_and_keys_of_an_encrypted_one() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let (guest, mut channel) = guest(&vm);
    let request = ReportRequest { report_data: [8; 64], vmpl: 2, ..ReportRequest::default() };
    let plain = ask::<ReportResponse>(&vm, &guest, REPORT, request.as_bytes()).report;
    assert_eq!(plain.signed_bytes(), channel.report(l1, [8; 64]).unwrap().signed_bytes());
    assert_eq!(l1.vouches_for(&plain), Ok(true));

    let own = KeyRequest { vmpl: 2, ..KeyRequest::default() };
    for request in
        [own, KeyRequest { root_key_select: 1, ..own }, KeyRequest { fields: KeyFields::IMAGE_ID, ..own }]
    {
        let plain: KeyResponse = ask(&vm, &guest, KEY, request.as_bytes());
        assert_eq!(Ok(plain), channel.request(l1, KEY, request.as_bytes()));
    }
}

#[test]
fn a_plain_message_never_speaks_for_a_more_privileged_vmpl() {
    let vm = Vm::default();
    let (guest, _) = guest(&vm);
    for vmpl in [0, 1] {
        let report: ReportResponse =
            ask(&vm, &guest, REPORT, ReportRequest { vmpl, ..ReportRequest::default() }.as_bytes());
        assert_eq!(report, ReportResponse { status: Status::INVALID_PARAM, ..ReportResponse::default() });
        let key: KeyResponse = ask(&vm, &guest, KEY, KeyRequest { vmpl, ..KeyRequest::default() }.as_bytes());
        assert_eq!((key.status, key.key), (Status::INVALID_PARAM, [0; 32]));
    }
}

#[test]
fn a_plain_message_needs_the_guests_vmpck() {
    let vm = Vm::default();
    let (guest, _) = guest(&vm);
    let good = message(&guest, KEY);
    assert_eq!(send(&vm, &guest, good), Ok(()));
    for r8 in [vmpck(&guest, 0), vmpck(&guest, 3), good.r8 + 1] {
        assert_eq!(send(&vm, &guest, Registers { r8, ..good }), svsm(SvsmStatus::INVALID_REQUEST));
    }
    vm.cpu(1).run_bound(|cpu| cpu.write(Gpa(good.r8), &Vmpck::default()));
    assert_eq!(send(&vm, &guest, good), svsm(SvsmStatus::INVALID_REQUEST));
}

#[test]
fn rule_9_a_plain_message_uses_only_the_callers_pages() {
    let vm = Vm::default();
    let (guest, channel) = guest(&vm);
    let other = running(vm.cpu(0), 1);
    // A page of L1's that the guest can use, and that even holds its key.
    vm.cpu(0).write(address(Vm::FREE), &channel.key);
    assert!(vm.hardware().share(Party::L1, Vmpl::Vmpl1, Vm::FREE, Vmpl::Vmpl2, Permissions::all()));
    let good = message(&guest, KEY);
    let own = [Guest::VMSA, Guest::UNLAUNCHED].map(|index| guest.page(index));
    let foreign = [Vm::FREE, guest.context, other.page(Guest::SECRETS), vm.svsm_page()];
    for page in own.into_iter().chain(foreign).map(|page| address(page).0).chain([good.rdx | 1 << 47]) {
        for registers in [Registers { rdx: page, ..good }, Registers { r8: page, ..good }] {
            assert_eq!(send(&vm, &guest, registers), svsm(SvsmStatus::INVALID_ADDRESS), "{registers:x?}");
        }
    }
    assert_eq!(vm.cpu(0).read(address(Vm::FREE)), Some(channel.key));
}

#[test]
fn a_plain_message_is_only_a_guests_request_for_a_report_or_a_key() {
    let vm = Vm::default();
    let (guest, _) = guest(&vm);
    let good = message(&guest, KEY);
    for rcx in [0, 1, 4, 6, 7, 17, 0x100 | good.rcx] {
        assert_eq!(send(&vm, &guest, Registers { rcx, ..good }), svsm(SvsmStatus::INVALID_PARAMETER));
    }
    for rcx in [good.rcx, address(guest.context).0] {
        assert_eq!(vm.cpu(0).call(Registers { rcx, ..good }), svsm(SvsmStatus::UNSUPPORTED_CALL));
    }
}

#[test]
fn a_plain_message_uses_no_sequence_number() {
    let vm = Vm::default();
    let (guest, mut channel) = guest(&vm);
    for sequence in [2, 4] {
        send(&vm, &guest, message(&guest, KEY)).unwrap();
        assert!(channel.report(vm.cpu(0), [0; 64]).is_ok());
        assert_eq!(channel.sequence, sequence);
    }
}
