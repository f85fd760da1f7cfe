//! Secrets and channels, as far as they need no VM. `containers/secrets.rs` has the rest.

mod channels;
mod commands;
#[path = "../attest/broker/tests/suite/guest.rs"]
mod guest;
