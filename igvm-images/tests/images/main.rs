//! The crate from outside, with the `igvm` crate as the reference for the format and the digest.

mod builders;
mod corrupt;
mod reference;
mod samples;
mod tools;
