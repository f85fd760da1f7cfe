//! The library's tests, as one program so that they share their slow RSA keys.

mod fixture;

mod certificates;
mod chain;
mod formats;
#[cfg(feature = "fetch")]
mod kds;
mod keyed;
mod policy;
mod real;
mod required;
