//! Where a broker looks a name up.

use anyhow::Result;
use container_abi::SecretName;
use nsvsm_attest::Policy;
use std::collections::BTreeMap;

/// What a name stands for.
#[derive(Clone)]
pub struct Entry {
    /// Which guests it is for.
    pub policy: Policy,
    /// `None` if the policy serves only for tokens.
    pub secret: Option<Vec<u8>>,
}

/// It is asked at each request, so a change holds at once.
pub trait Vault: Send + Sync + 'static {
    /// An error holds nothing of a secret.
    fn entry(&self, name: &SecretName) -> Result<Option<Entry>>;
}

/// Secrets that never reach a disk.
impl Vault for BTreeMap<SecretName, Entry> {
    fn entry(&self, name: &SecretName) -> Result<Option<Entry>> {
        Ok(self.iter().find(|(own, _)| own.resource() == name.resource()).map(|(_, entry)| entry.clone()))
    }
}
