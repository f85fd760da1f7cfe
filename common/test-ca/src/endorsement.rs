//! What a VCEK or VLEK certificate says about its key: AMD's private extensions (57230).

use snp_abi::report::TcbVersion;
use std::ops::Range;
use x509_cert::der::Encode;
use x509_cert::der::asn1::{Ia5StringRef, OctetString};
use x509_cert::ext::Extension;

/// From 2020 to 2049, in Unix time.
pub(crate) const LONG_VALIDITY: Range<u64> = 1_577_836_800..2_493_072_000;

/// A generation of EPYC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "AMD's code names")]
pub enum Product {
    Milan,
    Genoa,
    Turin,
    Venice,
}

/// The contents of a leaf certificate. Start from a constructor and change what the test needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Endorsement {
    /// Decides the layout of the TCB and the product name.
    pub product: Product,
    /// The versions for which the key was derived.
    pub tcb: TcbVersion,
    /// The bytes of the hwID extension, which only a VCEK has.
    pub hardware_id: Option<Vec<u8>>,
    /// The cloud provider's name, which only a VLEK has.
    pub provider: Option<String>,
    /// In Unix time.
    pub validity: Range<u64>,
}

impl Endorsement {
    /// For the key of one chip, valid from 2020 to 2049.
    pub fn vcek(product: Product, tcb: TcbVersion, hardware_id: &[u8]) -> Self {
        let hardware_id = Some(hardware_id.to_vec());
        Self { product, tcb, hardware_id, provider: None, validity: LONG_VALIDITY }
    }

    /// For a cloud provider's key, valid as long.
    pub fn vlek(product: Product, tcb: TcbVersion, provider: &str) -> Self {
        Self { product, tcb, hardware_id: None, provider: Some(provider.into()), validity: LONG_VALIDITY }
    }

    /// snpguest compares the chip id only if this name has "VCEK" and none of "ARK", "ASK" and "SEV". It then panics
    /// on Turin's short id, which AMD's own name, SEV-VCEK, spares it.
    pub(crate) fn common_name(&self) -> &'static str {
        match (&self.provider, self.product) {
            (Some(_), _) => "TEST-VLEK",
            (None, Product::Turin) => "TEST-SEV-VCEK",
            (None, _) => "TEST-VCEK",
        }
    }

    pub(crate) fn extensions(&self) -> Vec<Extension> {
        // The last arc of each component's identifier with its byte in the TCB, in AMD's order.
        const ZEN3: [(u8, usize); 8] = [(1, 0), (2, 1), (4, 2), (5, 3), (6, 4), (7, 5), (3, 6), (8, 7)];
        const ZEN5: [(u8, usize); 8] = [(9, 0), (1, 1), (2, 2), (3, 3), (5, 4), (6, 5), (7, 6), (8, 7)];
        const ZEN6: [(u8, usize); 3] = [(9, 0), (2, 1), (3, 2)];
        let (version, name, components): (_, _, &[_]) = match self.product {
            Product::Milan => (0, "Milan-B0", &ZEN3),
            Product::Genoa => (0, "Genoa", &ZEN3),
            Product::Turin => (1, "Turin", &ZEN5),
            Product::Venice => (1, "Venice", &ZEN6),
        };
        let mut all = vec![extension("1", integer(version)), extension("2", text(name))];
        all.extend(
            components
                .iter()
                .map(|&(arc, byte)| extension(&format!("3.{arc}"), integer(self.tcb.bytes[byte]))),
        );
        all.extend(self.hardware_id.clone().map(|raw| extension("4", raw)));
        all.extend(self.provider.as_ref().map(|name| extension("5", text(name))));
        all
    }
}

fn extension(arcs: &str, value: Vec<u8>) -> Extension {
    Extension {
        extn_id: format!("1.3.6.1.4.1.3704.1.{arcs}").parse().expect("the arcs are numbers"),
        critical: false,
        extn_value: OctetString::new(value).expect("the value is short"),
    }
}

fn integer(value: u8) -> Vec<u8> {
    value.to_der().expect("a byte has an encoding")
}

fn text(value: &str) -> Vec<u8> {
    Ia5StringRef::new(value).and_then(|text| text.to_der()).expect("the name is ASCII")
}
