//! What a container's builder, its init, L1 and a verifier agree on. See docs/reference/containers.md.

#![deny(missing_docs)]

mod description;
pub mod protocol;
mod secrets;
mod statement;

pub use description::{Description, Error, Image, Initdata, Process, Root, User};
pub use secrets::{SecretName, Secrets};
pub use statement::{Channel, Digester, Receipt, Statement, Stream};

/// The file of a built app's folder that holds its [`Initdata`].
pub const INITDATA_FILE: &str = "initdata.toml";
/// The file that holds its [`Root`].
pub const ROOT_FILE: &str = "root.img";
/// The file that holds the generic guest that it was built for.
pub const GUEST_FILE: &str = "guest.igvm";
/// The argument on its kernel's command line by which that guest is told from other Linux images.
pub const GUEST_MARK: &str = "nested_svsm.container";
