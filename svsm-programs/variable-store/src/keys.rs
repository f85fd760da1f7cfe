//! Secure Boot's variables: which they are, and the keys that an image enrols.

use crate::{name, quota};
use alloc::vec::Vec;
use snp_abi::program::SecureBoot;
use virtfw_libefi::arch::EfiArch;
use virtfw_libefi::efivar::ids;
use virtfw_libefi::efivar::sigdb::EfiSigDB;
use virtfw_libefi::efivar::types::{EfiVar, EfiVarAttr, EfiVarId};
use virtfw_libefi::guids;
use virtfw_libefi::sb::certs::profiles::SecureBootProfile;
use virtfw_libefi::sb::dbx::get_dbx_merged;
use zerocopy::FromBytes;

/// Every key is non-volatile, visible at run time, and authenticated with a time.
pub const ATTRIBUTES: EfiVarAttr = EfiVarAttr::from_bits(0x27);

/// Global variables that report on Secure Boot. Those that the store lacks must not be made up either.
const REPORTS: [&str; 13] = [
    "AuditMode",
    "DeployedMode",
    "KEKDefault",
    "PKDefault",
    "SecureBoot",
    "SetupMode",
    "SignatureSupport",
    "VendorKeys",
    "VendorKeysNv",
    "dbDefault",
    "dbrDefault",
    "dbtDefault",
    "dbxDefault",
];

/// Whether only the store itself may write it.
pub fn is_read_only(id: &EfiVarId) -> bool {
    let report = *id.guid() == guids::EfiGlobalVariable && REPORTS.contains(&id.name());
    report || id == ids::CUSTOM_MODE || id == ids::SECURE_BOOT_ENABLE
}

/// Whether it is PK, KEK, or one of the databases such as db, dbx and dbt.
pub fn is_key(id: &EfiVarId) -> bool {
    id == ids::PK || id == ids::KEK || *id.guid() == guids::EfiImageSecurityDatabase
}

/// The keys for an image's argument: none if it is empty.
pub fn of_image(argument: &[u8]) -> Option<Vec<EfiVar>> {
    if argument.is_empty() {
        return Some(Vec::new());
    }
    let keys = [
        (ids::DB, allowed(argument)?),
        // Also beside the image's own certificates, which may include Microsoft's.
        (ids::DBX, get_dbx_merged(EfiArch::X64)),
        // A placeholder that ends setup mode. It is no key, so nobody can sign for it.
        (ids::PK, EfiSigDB::new_pk_external_mgmt()),
    ];
    let keys = keys.map(|(id, lists)| EfiVar::new_with_vec(id.into(), ATTRIBUTES, lists.into()));
    let readable = |key: &EfiVar| name::size(key) + key.data().len() <= quota::MAX_VARIABLE;
    keys.iter().all(readable).then(|| keys.into())
}

fn allowed(argument: &[u8]) -> Option<EfiSigDB> {
    let (header, mut rest) = SecureBoot::read_from_prefix(argument).ok()?;
    let mut db = if header.certificates == 0 { SecureBootProfile::Uefi11.sigdb() } else { EfiSigDB::new() };
    for _ in 0..header.certificates {
        let (size, after_size) = u32::read_from_prefix(rest).ok().filter(|(size, _)| *size != 0)?;
        let (certificate, after) = after_size.split_at_checked(size as usize)?;
        db.add_x509_from_der(&guids::OvmfEnrollDefaultKeys, certificate);
        rest = after;
    }
    (header.version == SecureBoot::VERSION && rest.is_empty()).then_some(db)
}
