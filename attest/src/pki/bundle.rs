//! The files that hold certificates and revocation lists: DER, PEM and the GHCB certificate table.

use super::{Certificate, Crl};
use evidence::bundle::{der_items, file_certificates};
use evidence::input::{self, InputError, bail};

/// DER, PEM with any number of certificates, or a table. There is at least one.
pub fn read_certificates(bytes: &[u8]) -> Result<Vec<Certificate>, InputError> {
    input::check_size(bytes)?;
    parse_each(
        &file_certificates(bytes)?,
        "certificate",
        "DER, PEM or a GHCB certificate table",
        Certificate::from_der,
    )
}

/// The same, or any other form in which certificates come with a report. No root is ever read so.
pub fn read_offered(bytes: &[u8]) -> Result<Vec<Certificate>, InputError> {
    let forms = "DER, PEM, a GHCB certificate table or Azure's THIM JSON";
    parse_each(&evidence::forms::certificates(bytes)?, "certificate", forms, Certificate::from_der)
}

/// DER or PEM. There is at least one.
pub fn read_crls(bytes: &[u8]) -> Result<Vec<Crl>, InputError> {
    input::check_size(bytes)?;
    parse_each(&der_items(bytes, "X509 CRL")?, "revocation list", "DER or PEM", Crl::from_der)
}

fn parse_each<T>(
    items: &[Vec<u8>],
    what: &str,
    forms: &str,
    parse: fn(&[u8]) -> Result<T, String>,
) -> Result<Vec<T>, InputError> {
    if items.is_empty() {
        bail!("it holds no {what}: expected {forms}");
    }
    let numbered = |(der, number): (&Vec<u8>, usize)| {
        parse(der).or_else(|error| bail!("{what} {number} of {} is malformed: {error}", items.len()))
    };
    items.iter().zip(1..).map(numbered).collect()
}
