//! Turns a container image into a read-only root with a dm-verity tree.

#![deny(missing_docs)]
