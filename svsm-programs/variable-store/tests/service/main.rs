//! The store as the kernel and edk2 see it: through the mailbox.

mod client;
mod limits;
mod secure_boot;
mod variables;
