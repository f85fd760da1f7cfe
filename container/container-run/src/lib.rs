//! Runs a built app as a nested guest, from L1.

#![deny(missing_docs)]
