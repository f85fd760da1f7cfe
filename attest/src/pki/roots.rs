//! The roots of trust: AMD's, which are built in, and those that the caller names.

use super::{Certificate, read_certificates};
use crate::Product;
use crate::input::{InputError, bail};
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

/// The ARK, the SHA-256 of its DER, and the ASK. The digest keeps a new `sev` from changing whom we trust.
fn built_in(product: Product) -> (&'static [u8], &'static str, &'static [u8]) {
    match product {
        Product::Milan => {
            (milan::ARK, "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd", milan::ASK)
        }
        Product::Genoa => {
            (genoa::ARK, "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1", genoa::ASK)
        }
        Product::Turin => {
            (turin::ARK, "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a", turin::ASK)
        }
    }
}

pub fn amd_roots() -> &'static [Root] {
    static ROOTS: LazyLock<Vec<Root>> = LazyLock::new(|| {
        let root = |product| {
            let (ark, pin, _) = built_in(product);
            let certificate = read_certificates(ark).ok()?.pop().filter(|ark| ark.fingerprint() == pin)?;
            Some(Root { certificate, origin: Origin::Amd(product) })
        };
        Product::ALL.into_iter().filter_map(root).collect()
    });
    &ROOTS
}

/// The ASKs. They are checked against their root like any other intermediate.
pub fn amd_intermediates() -> &'static [Certificate] {
    static ASKS: LazyLock<Vec<Certificate>> = LazyLock::new(|| {
        let ask = |product| read_certificates(built_in(product).2).ok()?.pop();
        Product::ALL.into_iter().filter_map(ask).collect()
    });
    &ASKS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_product_has_a_pinned_root_that_signs_its_ask() {
        assert_eq!((amd_roots().len(), amd_intermediates().len()), (3, 3));
        for (root, ask) in amd_roots().iter().zip(amd_intermediates()) {
            assert!(ask.is_signed_by(&root.certificate), "{}", ask.name());
        }
    }
}
