//! Test roots and chip certificates in the format of AMD's key service.
//!
//! [`Chip`] is the whole identity of one emulated chip. [`Authority`] and [`Endorsement`] are its parts,
//! for tests that need a faulty chain. Every name says that it belongs to a test, and no key here is
//! protected in any way.

#![deny(missing_docs)]

mod authority;
mod chip;
mod endorsement;
mod model;
mod reports;
pub mod tpm;

pub use authority::{Authority, Role};
pub use chip::{Chip, LoadError};
pub use endorsement::{Endorsement, Product};
pub use model::Model;
pub use reports::{Boot, sign, signing_key};

use snp_abi::cert_table::{Entry, Guid};
use x509_cert::der::pem::{self, LineEnding};
use zerocopy::IntoBytes;

/// A DER certificate as PEM text.
pub fn pem(certificate: &[u8]) -> String {
    pem::encode_string("CERTIFICATE", LineEnding::LF, certificate).expect("the label is valid")
}

/// The table that a host returns from an extended guest request.
pub fn certificate_table(items: &[(Guid, &[u8])]) -> Vec<u8> {
    let mut table = vec![0; (items.len() + 1) * size_of::<Entry>()];
    for (index, &(guid, bytes)) in items.iter().enumerate() {
        let entry = Entry { guid, offset: table.len() as u32, length: bytes.len() as u32 };
        table[index * size_of::<Entry>()..][..size_of::<Entry>()].copy_from_slice(entry.as_bytes());
        table.extend_from_slice(bytes);
    }
    table
}
