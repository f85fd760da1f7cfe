//! AMD's certificates: reading them, and finding a path from a chip's key to a trusted root.

mod bundle;
mod certificate;
mod crl;
mod endorsement;
mod path;
mod roots;
mod signed;

pub use bundle::{read_certificates, read_crls, read_offered};
pub use certificate::Certificate;
pub use crl::Crl;
pub use endorsement::{Endorsement, KeyKind};
pub use path::{Path, Search};
pub use roots::{Origin, Root, amd_certificates, amd_roots};
