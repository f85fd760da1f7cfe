//! Policies as CoRIM, the IETF's format for reference values, under AMD's profile for SEV-SNP
//! (draft-deeglaze-amd-sev-snp-corim-profile).

mod cbor;
mod implied;
mod measurement;
mod reader;
mod writer;

pub use reader::read;
pub use writer::write;

/// The most reference triples in one CoRIM.
const MAX_TRIPLES: usize = 1024;

/// The key of our extension in the `corim-map`. Negative keys are for private use, so the value names itself: it is
/// the list of this name, this version and the text of a policy file.
const EXTENSION_KEY: i128 = -1;
const EXTENSION_NAME: &str = "nested-svsm-policy";
const EXTENSION_VERSION: i128 = 1;

/// The classes 1.3.6.1.4.1.3704.3.1 and .2: reports that a VCEK signs, and those that a VLEK does.
const BY_CHIP: &[u8] = &[0x2b, 6, 1, 4, 1, 0x9c, 0x78, 3, 1];
const BY_PROVIDER: &[u8] = &[0x2b, 6, 1, 4, 1, 0x9c, 0x78, 3, 2];
