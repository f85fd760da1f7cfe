//! The vTPM and UEFI MM protocols, and the TPM's manifests. The requests are laid out as Linux and edk2 write them.

use crate::{running, svsm};
use snp_abi::chain::{self, Manifest};
use snp_abi::program::{Operation, Role};
use snp_abi::report::AttestationReport;
use snp_abi::svsm::{AttestCall, CoreCall, SvsmStatus};
use snp_abi::{Gpa, tpm};
use svsm_model::{L1, Options, Refusal, Registers, Replies, Vm, address};
use zerocopy::IntoBytes;

const BUFFER: u64 = 40;
const FAILURE: [u8; 14] = [10, 0, 0, 0, 0x80, 1, 0, 0, 0, 10, 0, 0, 1, 1];

fn boot(replies: Replies) -> Vm {
    Vm::boot(Options { programs: Some(replies), ..Options::default() })
}

fn send(l1: L1<'_>, at: Gpa, [command, locality, size]: [u32; 3]) -> Result<Registers, Refusal> {
    l1.write(at, &[command.as_bytes(), &[locality as u8], size.as_bytes()].concat()[..]);
    l1.call(Registers::new(2, 1, [at.0, 0, 0]))
}

fn request_variable(l1: L1<'_>, page: u64, size: u64, room: u64) -> Result<Registers, Refusal> {
    l1.write(address(page), &[1, 2, size]);
    l1.call(Registers::new(4, 1, [address(page).0, room, 0]))
}

/// The manifest, once the report is seen to cover it.
fn attest(l1: L1<'_>, call: AttestCall, service: [u8; 16], version: u32) -> Result<Vec<u8>, Refusal> {
    let mut request = l1.attest_request();
    request.service = service;
    request.manifest_version = version;
    let size = l1.attest(call, &request)?.result()?.rcx as usize;
    let manifest = l1.read::<[u8; 1024]>(request.buffers.manifest.address).unwrap()[..size].to_vec();
    let report: AttestationReport = l1.read(request.buffers.report.address).unwrap();
    assert_eq!(report.report_data, chain::anchor_report_data(&[0; 64], &manifest));
    Ok(manifest)
}

#[test]
fn only_l1_of_an_image_with_programs_has_their_protocols() {
    let query = |protocol: u64| Registers::core(CoreCall::QUERY_PROTOCOL, [protocol << 32 | 1, 0, 0]);
    let with = boot(Replies::ECHO);
    let without = Vm::default();
    let guest = running(with.cpu(0), 0);
    for protocol in [2, 4] {
        assert_eq!(with.cpu(0).call(query(protocol)).unwrap().rcx, 1 << 32 | 1);
        assert_eq!(without.cpu(0).call(query(protocol)).unwrap().rcx, 0);
        assert_eq!(guest.call(with.cpu(0), query(protocol)).unwrap().rcx, 0);
        let call = Registers::new(protocol as u32, 1, [address(guest.base).0, 4096, 0]);
        assert_eq!(guest.call(with.cpu(0), call), svsm(SvsmStatus::UNSUPPORTED_PROTOCOL));
        assert_eq!(without.cpu(0).call(call), svsm(SvsmStatus::UNSUPPORTED_PROTOCOL));
        assert_eq!(with.cpu(0).call(call), svsm(SvsmStatus::INVALID_ADDRESS));
    }
    let offered = with.cpu(0).call(Registers::new(2, 0, [!0; 3])).unwrap();
    assert_eq!((offered.rcx, offered.rdx), (1 << 8, 0));
    for service in [tpm::SERVICE_GUID, tpm::QUOTING_GUID] {
        let refusal = attest(without.cpu(0), AttestCall::SINGLE_SERVICE, service, 0);
        assert_eq!(refusal, svsm(SvsmStatus::INVALID_PARAMETER));
    }
}

#[test]
fn a_tpm_command_is_answered_in_place_and_only_at_locality_0() {
    let vm = boot(Replies(|role, _, message| (role == Role::Tpm).then(|| message.repeat(2))));
    let l1 = vm.cpu(0);
    let at = address(BUFFER);
    l1.write(Gpa(at.0 + 9), b"abc");
    for header in [[9, 0, 3], [8, 1, 3], [8, 4, 3], [8, 0, 4097], [8, 0, !0]] {
        assert_eq!(send(l1, at, header), svsm(SvsmStatus::INVALID_PARAMETER));
    }
    send(l1, at, [8, 0, 3]).unwrap();
    assert_eq!(l1.read(at), Some(*b"\x06\0\0\0abcabc"));

    // Its response would reach into the next page.
    l1.write(address(BUFFER + 1), &7u64);
    send(l1, at, [8, 0, 2048]).unwrap();
    assert_eq!((l1.read(at), l1.read(address(BUFFER + 1))), (Some(FAILURE), Some(7u64)));
    let last = Gpa(address(Vm::VALID).0 - 9);
    assert_eq!(send(l1, last, [8, 0, 3]), svsm(SvsmStatus::INVALID_ADDRESS));
}

#[test]
fn a_request_for_a_variable_stays_within_its_buffer() {
    let vm = boot(Replies(|role, _, message| (role == Role::Variables).then(|| vec![9; message.len()])));
    let l1 = vm.cpu(0);
    for (size, room) in [(9, 32), (65513, !0), (!0, !0), (!0 - 23, 4096)] {
        assert_eq!(request_variable(l1, BUFFER, size, room), svsm(SvsmStatus::INVALID_PARAMETER));
    }
    assert_eq!(request_variable(l1, Vm::VALID - 1, 4096, 65536), svsm(SvsmStatus::INVALID_ADDRESS));
    request_variable(l1, BUFFER, 4096, 65536).unwrap();
    assert_eq!(l1.read(Gpa(address(BUFFER + 1).0 + 22)), Some([9u8, 9, 0, 0]));

    let vm = boot(Replies(|_, _, message| Some(vec![9; message.len() + 1])));
    assert_eq!(request_variable(vm.cpu(0), BUFFER, 8, 65536), svsm(SvsmStatus::PROTOCOL_ERROR));
}

#[test]
fn the_tpms_keys_are_attested_alone_and_in_the_table() {
    let vm = boot(Replies::ECHO);
    let single = |service, version| attest(vm.cpu(0), AttestCall::SINGLE_SERVICE, service, version);
    let endorsement = single(tpm::SERVICE_GUID, 0).unwrap();
    assert_eq!(endorsement, [&tpm::ENDORSEMENT_KEY[..], &[1, 0], &[3; 256]].concat());
    assert_eq!(single(tpm::QUOTING_GUID, 1).unwrap(), tpm::QuotingManifest::new([4; 64]).as_bytes());
    assert_eq!(single(tpm::SERVICE_GUID, 1), svsm(SvsmStatus::INVALID_PARAMETER));

    let table = attest(vm.cpu(0), AttestCall::SERVICES, [0; 16], 0).unwrap();
    let number = |offset: usize| u32::from_le_bytes(table[offset..][..4].try_into().unwrap()) as usize;
    assert_eq!([number(16), number(20)], [table.len(), 3]);
    for row in [24, 48, 72] {
        let alone = single(table[row..][..16].try_into().unwrap(), 0).unwrap();
        assert_eq!(table[number(row + 16)..][..number(row + 20)], alone);
    }
}

#[test]
fn a_tpm_that_is_taken_over_cannot_vouch_for_a_signing_key() {
    let vm = boot(Replies(|_, _, _| Some(Manifest::new([4; 97]).as_bytes().into())));
    for service in [tpm::SERVICE_GUID, tpm::QUOTING_GUID] {
        assert_eq!(
            attest(vm.cpu(0), AttestCall::SINGLE_SERVICE, service, 0),
            svsm(SvsmStatus::PROTOCOL_ERROR)
        );
    }
}

#[test]
fn a_failed_tpm_says_so_and_all_else_goes_on() {
    let vm = boot(Replies(|role, operation, message| {
        (role == Role::Variables && operation == Operation::REQUEST).then(|| message.into())
    }));
    let l1 = vm.cpu(0);
    send(l1, address(BUFFER), [8, 0, 10]).unwrap();
    assert_eq!(l1.read(address(BUFFER)), Some(FAILURE));
    request_variable(l1, BUFFER, 8, 4096).unwrap();
    assert_eq!(attest(l1, AttestCall::SERVICES, [0; 16], 0).unwrap().len(), 48 + size_of::<Manifest>());
    running(l1, 0).destroy(l1).unwrap();
}
