//! A key broker. It speaks Trustee's KBS protocol over TLS, and releases a secret to a guest whose evidence meets that
//! secret's policy. See docs/reference/broker.md.

#![deny(missing_docs)]

mod answer;
mod audit;
mod exchange;
mod keys;
mod ledger;
mod limits;
mod meter;
mod server;
mod store;
mod token;
mod vault;

pub use exchange::Broker;
pub use keys::Keys;
pub use limits::Limits;
pub use server::serve;
pub use store::Store;
pub use vault::{Entry, Vault};
