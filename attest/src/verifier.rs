//! What a relying party brings to verification: roots, certificates, revocation lists and the time.

use crate::InputError;
use crate::pki::{self, Certificate, Crl, Root};
use std::time::SystemTime;

/// Verifies evidence offline. It trusts AMD's roots, and no other unless one is named.
#[derive(Clone, Debug)]
pub struct Verifier {
    pub(crate) now: SystemTime,
    pub(crate) named_roots: Vec<Root>,
    pub(crate) certificates: Vec<Certificate>,
    pub(crate) crls: Vec<Crl>,
}

impl Verifier {
    /// A verifier that judges dates as of `now`.
    pub fn new(now: SystemTime) -> Self {
        Self { now, named_roots: Vec::new(), certificates: Vec::new(), crls: Vec::new() }
    }

    /// The same verifier as of another time. A service that keeps one calls this for each request.
    #[must_use]
    pub fn at(&self, now: SystemTime) -> Self {
        Self { now, ..self.clone() }
    }

    /// Trusts the self-signed certificates in `file`, DER or PEM, as well as AMD's roots.
    ///
    /// Whoever holds such a key can forge any evidence. Never pass a root that came with the evidence.
    pub fn trust_root(mut self, file: &[u8]) -> Result<Self, InputError> {
        self.named_roots.extend(Root::read(file)?);
        Ok(self)
    }

    /// Offers certificates, without trusting them: DER, PEM in any order, a GHCB certificate table or Azure's
    /// THIM JSON. Each may be in hex or base64.
    pub fn certificates(mut self, file: &[u8]) -> Result<Self, InputError> {
        self.certificates.extend(pki::read_offered(file)?);
        Ok(self)
    }

    /// Adds a revocation list, DER or PEM. From then on, evidence needs a current list from its root.
    pub fn revocation_list(mut self, file: &[u8]) -> Result<Self, InputError> {
        self.crls.extend(pki::read_crls(file)?);
        Ok(self)
    }
}
