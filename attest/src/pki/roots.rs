//! The roots of trust: AMD's, known by their digests, and those that the caller names.

use super::{Certificate, read_certificates};
use crate::Product;
use evidence::input::{InputError, bail};
use sev::certs::snp::builtin::{genoa, milan, turin};
use std::sync::LazyLock;

/// The organization in every certificate that the emulator's test CA issues.
const TEST_ORGANIZATION: &str = "nested-svsm test CA (not AMD)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Amd(Product),
    /// Named by the caller, and by its own account the emulator's.
    Test,
    /// Named by the caller.
    Named,
}

#[derive(Clone, Debug)]
pub struct Root {
    pub certificate: Certificate,
    pub origin: Origin,
}

impl Root {
    /// The self-signed authorities in a file. There is at least one.
    pub fn read(bytes: &[u8]) -> Result<Vec<Self>, InputError> {
        let certificates = read_certificates(bytes)?;
        let is_root = |candidate: &Certificate| candidate.may_issue(1) && candidate.is_signed_by(candidate);
        let roots: Vec<_> = certificates.into_iter().filter(is_root).map(Self::named).collect();
        if roots.is_empty() {
            bail!("it holds no root: an authority, self-signed with RSA-PSS and a key of 2048 bits or more");
        }
        Ok(roots)
    }

    fn named(certificate: Certificate) -> Self {
        let is_test = certificate.organization().as_deref() == Some(TEST_ORGANIZATION);
        Self { certificate, origin: if is_test { Origin::Test } else { Origin::Named } }
    }
}

/// The SHA-256 of the ARK's DER. It alone decides whom we trust, whatever a new `sev` may bring.
fn pin(product: Product) -> &'static str {
    match product {
        Product::Milan => "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
        Product::Genoa => "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
        Product::Turin => "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
        Product::Venice => "46ef2eb7664175c7e9d3923ea0d275e572366d755556a30e229634592dce5903",
    }
}

/// AMD's roots among `certificates`, wherever those came from.
pub fn amd_roots(certificates: &[&Certificate]) -> Vec<Root> {
    let root = |certificate: &&Certificate| {
        let fingerprint = certificate.fingerprint();
        let product = Product::ALL.into_iter().find(|&product| pin(product) == fingerprint)?;
        Some(Root { certificate: (*certificate).clone(), origin: Origin::Amd(product) })
    };
    certificates.iter().filter(|certificate| certificate.names_issuer(certificate)).filter_map(root).collect()
}

/// The ARKs and ASKs that `sev` has. They are checked like any other certificate.
pub fn amd_certificates() -> &'static [Certificate] {
    static ALL: LazyLock<Vec<Certificate>> = LazyLock::new(|| {
        let files = [milan::ARK, genoa::ARK, turin::ARK, milan::ASK, genoa::ASK, turin::ASK];
        files.into_iter().filter_map(|file| read_certificates(file).ok()?.pop()).collect()
    });
    &ALL
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_root_is_pinned_and_signs_its_ask() {
        let all: Vec<_> = amd_certificates().iter().collect();
        let roots = amd_roots(&all);
        let origins: Vec<_> = roots.iter().map(|root| root.origin).collect();
        assert_eq!(origins, [Product::Milan, Product::Genoa, Product::Turin].map(Origin::Amd));
        for (root, ask) in roots.iter().zip(&all[3..]) {
            assert!(ask.is_signed_by(&root.certificate), "{}", ask.name());
        }
    }
}
