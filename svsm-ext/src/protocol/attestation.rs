//! The attestation protocol (58019 section 7): the only path to a VMPL0 report.

use super::manifests;
use crate::error::require;
use crate::state::Cpu;
use crate::vcpu::Call;
use crate::{MAX_CERTIFICATES, Unavailable};
use snp_abi::chain::{self, NONCE_SIZE};
use snp_abi::svsm::{AttestCall, AttestRequest, AttestSingleRequest, Buffer, SvsmStatus};
use snp_abi::{Gpa, cert_table};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub fn attest(cpu: Cpu<'_>, call: &mut Call) -> Result<(), SvsmStatus> {
    let address = Gpa(call.rcx);
    let (request, manifest) = match AttestCall(call.number) {
        AttestCall::SERVICES => (cpu.read_l1(address)?, manifests::all(cpu)?),
        AttestCall::SINGLE_SERVICE => {
            let request: AttestSingleRequest = cpu.read_l1(address)?;
            require(request.reserved == 0, SvsmStatus::INVALID_PARAMETER)?;
            (request.buffers, manifests::single(cpu, request.service, request.manifest_version)?)
        }
        _ => return Err(SvsmStatus::UNSUPPORTED_CALL),
    };
    answer(cpu, call, &request, &manifest)
}

fn answer(cpu: Cpu<'_>, call: &mut Call, request: &AttestRequest, manifest: &[u8]) -> Result<(), SvsmStatus> {
    let buffers = [request.report, request.nonce, request.manifest, request.certificates];
    let well_formed = buffers.iter().all(|buffer| buffer.reserved == 0);
    require(well_formed && request.nonce.size as usize == NONCE_SIZE, SvsmStatus::INVALID_PARAMETER)?;
    let nonce = cpu.read_l1(request.nonce.address)?;

    let room = if request.certificates.size == 0 { 0 } else { MAX_CERTIFICATES };
    let mut certificates = u8::new_vec_zeroed(room).map_err(|_| SvsmStatus::PROTOCOL_ERROR)?;
    let report = cpu
        .platform
        .report(&chain::anchor_report_data(&nonce, manifest), &mut certificates)
        .map_err(|Unavailable| SvsmStatus::PROTOCOL_ERROR)?;
    certificates.truncate(table_size(&certificates));

    // The sizes also go out with a refusal, so that the caller can grow its buffers.
    call.rcx = manifest.len() as u64;
    call.rdx = certificates.len() as u64;
    call.r8 = size_of_val(&report) as u64;
    let outputs: [(Buffer, &[u8]); 3] = [
        (request.report, report.as_bytes()),
        (request.manifest, manifest),
        (request.certificates, &certificates),
    ];
    let fits = outputs.iter().all(|(buffer, bytes)| bytes.len() <= buffer.size as usize);
    require(fits, SvsmStatus::INVALID_PARAMETER)?;
    cpu.with_memory(|memory| {
        outputs.iter().try_for_each(|(buffer, bytes)| Ok(memory.write(cpu.l1(), buffer.address, bytes)?))
    })
}

/// Where the last certificate ends, by the host's word. 0 for an empty table.
fn table_size(table: &[u8]) -> usize {
    table
        .chunks_exact(size_of::<cert_table::Entry>())
        .map_while(|bytes| cert_table::Entry::read_from_bytes(bytes).ok())
        .take_while(|entry| *entry != cert_table::Entry::default())
        .map(|entry| entry.offset.saturating_add(entry.length) as usize)
        .max()
        .unwrap_or(0)
}
