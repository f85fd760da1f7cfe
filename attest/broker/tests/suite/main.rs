//! The broker over real TLS on loopback, with a test chip's evidence.

mod fuzz;
mod guest;
mod hostile;
mod judges;
mod releases;
mod rig;
mod store;
mod tokens;
