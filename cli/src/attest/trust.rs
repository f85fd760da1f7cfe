//! The options that say whose signatures count.

use super::load;
use crate::failure::Failure;
use clap::Args;
use nsvsm_attest::Verifier;
use std::path::PathBuf;
use std::time::SystemTime;

#[derive(Args)]
pub struct Trust {
    /// Certificates to use but not to trust: DER, PEM, a GHCB certificate table or Azure's THIM JSON. May be repeated.
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// A root to trust as well as AMD's, such as the emulator's. May be repeated.
    #[arg(long, value_name = "FILE")]
    trust_root: Vec<PathBuf>,
    /// A revocation list, DER or PEM. May be repeated.
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
}

impl Trust {
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.cert, &self.trust_root, &self.crl].into_iter().flatten()
    }

    pub fn is_amd_alone(&self) -> bool {
        self.trust_root.is_empty()
    }

    pub fn verifier(&self, now: SystemTime) -> Result<Verifier, Failure> {
        let mut verifier = Verifier::new(now);
        for path in &self.trust_root {
            verifier = load(path, |bytes| verifier.trust_root(bytes))?;
        }
        for path in &self.cert {
            verifier = load(path, |bytes| verifier.certificates(bytes))?;
        }
        for path in &self.crl {
            verifier = load(path, |bytes| verifier.revocation_list(bytes))?;
        }
        Ok(verifier)
    }
}
