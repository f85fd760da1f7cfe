//! Reading a secret, and the key of a broker.

use super::input::read;
use crate::failure::{Failure, OrBadInput};
use anyhow::anyhow;
use broker::Store;
use container_abi::Secrets;
use nsvsm_attest::MAX_INPUT_SIZE;
use std::path::Path;
use wire::tls::{self, KeyHash};

/// Its exact bytes.
pub fn read_secret(path: &Path) -> Result<Vec<u8>, Failure> {
    let secret = read(path, Secrets::MAX_SIZE as u64)?;
    if secret.is_empty() { Err(anyhow!("it is empty")).or_cannot("read", path) } else { Ok(secret) }
}

/// The key in a broker's certificate, or in that of the broker whose folder this is.
pub fn read_key(path: &Path) -> Result<KeyHash, Failure> {
    let path = if path.is_dir() { path.join(Store::CERTIFICATE_FILE) } else { path.into() };
    tls::key_hash(&read(&path, MAX_INPUT_SIZE as u64)?).or_cannot("read", &path)
}
