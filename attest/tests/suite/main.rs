//! The library's tests, as one program so that they share their slow RSA keys.

mod fixture;
mod fuzz;

mod certificates;
mod chain;
mod container;
mod corim;
mod formats;
mod judges;
#[cfg(feature = "fetch")]
mod kds;
mod keyed;
mod peers;
mod platform;
mod policy;
mod real;
mod required;
mod tpm;
