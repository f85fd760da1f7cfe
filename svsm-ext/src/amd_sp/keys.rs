//! Derived keys. Each depends on the SVSM's measurement and policy, and on the guest's.

use crate::error::require;
use crate::nested::Identity;
use crate::state::Cpu;
use hkdf::Hkdf;
use sha2::Sha384;
use snp_abi::firmware::{FinishFlags, Status};
use snp_abi::message::{KeyFields, KeyRequest};
use zerocopy::IntoBytes;

/// A new label would change every guest's keys.
const LABEL: &[u8] = b"nested-svsm derived key 1";

const ROOT_IS_VMRK: u32 = 1;

/// Checks a request's choice of key. The SVSM's key stands in for the VCEK, and there is no VLEK.
pub fn check_key_select(guest: &Identity, select: u32) -> Result<(), Status> {
    require(select <= 3, Status::INVALID_PARAM)?;
    require(select <= 1 && !guest.flags.contains(FinishFlags::VCEK_DISABLED), Status::INVALID_KEY)
}

/// Checks that a request names the guest's own level or a less privileged one, and so never VMPL0.
pub fn check_vmpl(guest: &Identity, vmpl: u32) -> Result<(), Status> {
    require((guest.vmpl..=3).contains(&vmpl), Status::INVALID_PARAM)
}

/// The VMPL is not mixed in: the same image may get another one at its next launch.
pub fn derive(
    cpu: Cpu<'_>,
    guest: &Identity,
    vmrk: &[u8; 32],
    request: &KeyRequest,
) -> Result<[u8; 32], Status> {
    let well_formed =
        request.reserved == 0 && request.root_key_select <= 7 && KeyFields::all().contains(request.fields);
    require(well_formed && request.guest_svn <= guest.guest_svn, Status::INVALID_PARAM)?;
    check_vmpl(guest, request.vmpl)?;

    let root = if request.root_key_select & ROOT_IS_VMRK != 0 {
        *vmrk
    } else {
        check_key_select(guest, request.root_key_select >> 1)?;
        hardware_root(cpu, request)?
    };

    // The fields come first and fix the length of all that follows.
    let chosen = |field, bytes| if request.fields.contains(field) { bytes } else { [].as_slice() };
    let has_author = guest.flags.contains(FinishFlags::AUTHOR_KEY);
    let info = [
        LABEL,
        request.fields.as_bytes(),
        &guest.measurement,
        guest.policy.as_bytes(),
        &guest.host_data,
        if has_author { &guest.author_key_digest } else { &guest.id_key_digest },
        chosen(KeyFields::IMAGE_ID, guest.image_id.as_slice()),
        chosen(KeyFields::FAMILY_ID, guest.family_id.as_slice()),
        chosen(KeyFields::GUEST_SVN, request.guest_svn.as_bytes()),
        chosen(KeyFields::TCB_VERSION, request.tcb_version.as_bytes()),
    ];
    let mut key = [0; 32];
    Hkdf::<Sha384>::new(None, &root)
        .expand_multi_info(&info, &mut key)
        .map_err(|_| Status::HWERROR_PLATFORM)?;
    Ok(key)
}

/// The VMPL0 key that is bound to the SVSM's measurement and policy, and to a TCB version if asked.
fn hardware_root(cpu: Cpu<'_>, request: &KeyRequest) -> Result<[u8; 32], Status> {
    let mut root = KeyRequest { fields: KeyFields::MEASUREMENT | KeyFields::POLICY, ..KeyRequest::default() };
    if request.fields.contains(KeyFields::TCB_VERSION) {
        let limit = cpu.svsm.chip.hardware(cpu.platform).map_err(|_| Status::HWERROR_PLATFORM)?.committed_tcb;
        let reached = request.tcb_version.bytes.iter().zip(&limit.bytes).all(|(asked, limit)| asked <= limit);
        require(reached, Status::INVALID_PARAM)?;
        (root.fields, root.tcb_version) = (root.fields | KeyFields::TCB_VERSION, request.tcb_version);
    }
    cpu.platform.derived_key(&root).map_err(|_| Status::HWERROR_PLATFORM)
}
