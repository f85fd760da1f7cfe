//! The crate from outside, with the `igvm` crate as the reference for the format and the digest.

mod builders;
mod corrupt;
mod explain;
mod loaders;
mod reference;
mod roles;
mod samples;
mod tools;
