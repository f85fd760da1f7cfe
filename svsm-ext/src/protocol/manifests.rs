//! What the attestation protocol says about each service.
//!
//! The TPM supplies only the numbers of its keys. All else is fixed here, so that a TPM which L1 has taken over cannot
//! have a VMPL0 report made over a manifest of the SVSM's signing key.

use crate::Unavailable;
use crate::error::require;
use crate::state::Cpu;
use alloc::vec::Vec;
use snp_abi::chain::{self, Manifest};
use snp_abi::program::{Operation, Role};
use snp_abi::svsm::SvsmStatus;
use snp_abi::tpm::{self, EndorsementManifest, QuotingManifest};
use zerocopy::IntoBytes;

type Guid = [u8; 16];

/// 63849ebb-3d92-4670-a1ff-58f9c94b87bb, in UEFI's byte order.
const SERVICES_GUID: Guid =
    [0xbb, 0x9e, 0x84, 0x63, 0x92, 0x3d, 0x70, 0x46, 0xa1, 0xff, 0x58, 0xf9, 0xc9, 0x4b, 0x87, 0xbb];

const SERVICES: [Guid; 3] = [chain::SERVICE_GUID, tpm::SERVICE_GUID, tpm::QUOTING_GUID];

/// The table's header, and each of its entries: a GUID and two numbers.
const ROW: usize = 24;

/// More than any manifest takes.
const ROOM: usize = 1024;

/// The manifest of one service. A `version` of 0 is every service's first.
pub fn single(cpu: Cpu<'_>, service: Guid, version: u32) -> Result<Vec<u8>, SvsmStatus> {
    let mut manifest = reserve()?;
    append(cpu, service, version, &mut manifest).map(|()| manifest)
}

/// A table of the services, and then their manifests. A TPM that has failed is left out.
pub fn all(cpu: Cpu<'_>) -> Result<Vec<u8>, SvsmStatus> {
    let mut manifests = reserve()?;
    let places = SERVICES.map(|service| {
        let start = manifests.len();
        append(cpu, service, 0, &mut manifests).ok().map(|()| (service, start..manifests.len()))
    });
    let count = places.iter().flatten().count();
    let after_table = |offset: usize| count.saturating_add(1).saturating_mul(ROW).saturating_add(offset);
    let mut table = reserve()?;
    let mut add_row = |guid: &Guid, numbers: [usize; 2]| {
        table.extend_from_slice(guid);
        table.extend_from_slice(numbers.map(|number| number as u32).as_bytes());
    };
    add_row(&SERVICES_GUID, [after_table(manifests.len()), count]);
    for (service, place) in places.iter().flatten() {
        add_row(service, [after_table(place.start), place.len()]);
    }
    table.extend_from_slice(&manifests);
    Ok(table)
}

fn reserve() -> Result<Vec<u8>, SvsmStatus> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(ROOM).map_err(|_| SvsmStatus::PROTOCOL_ERROR)?;
    Ok(bytes)
}

#[inline(never)]
fn append(cpu: Cpu<'_>, service: Guid, version: u32, to: &mut Vec<u8>) -> Result<(), SvsmStatus> {
    let has_tpm = cpu.platform.programs().is_some();
    if service == chain::SERVICE_GUID && version <= Manifest::VERSION {
        to.extend_from_slice(cpu.svsm.chip.manifest.as_bytes());
    } else if service == tpm::SERVICE_GUID && version == 0 && has_tpm {
        let mut manifest = EndorsementManifest::new([0; _]);
        ask_tpm(cpu, Operation::ENDORSEMENT_KEY, &mut manifest.modulus)?;
        to.extend_from_slice(manifest.as_bytes());
    } else if service == tpm::QUOTING_GUID && version <= QuotingManifest::VERSION && has_tpm {
        let mut manifest = QuotingManifest::new([0; _]);
        ask_tpm(cpu, Operation::QUOTING_KEY, &mut manifest.point)?;
        to.extend_from_slice(manifest.as_bytes());
    } else {
        return Err(SvsmStatus::INVALID_PARAMETER);
    }
    Ok(())
}

fn ask_tpm(cpu: Cpu<'_>, operation: Operation, key: &mut [u8]) -> Result<(), SvsmStatus> {
    let size =
        cpu.call_program(Role::Tpm, operation, key, 0).map_err(|Unavailable| SvsmStatus::PROTOCOL_ERROR)?;
    require(size == key.len(), SvsmStatus::PROTOCOL_ERROR)
}
