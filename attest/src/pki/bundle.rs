//! The files that hold certificates and revocation lists: DER, PEM and the GHCB certificate table.

use super::{Certificate, Crl};
use evidence::bundle::{der_items, is_table, table_certificates};
use evidence::input::{self, InputError, bail};

/// DER, PEM with any number of certificates, or a table. There is at least one.
pub fn read_certificates(bytes: &[u8]) -> Result<Vec<Certificate>, InputError> {
    input::check_size(bytes)?;
    let items = if is_table(bytes) { table_certificates(bytes)? } else { der_items(bytes, "CERTIFICATE")? };
    parse_each(&items, "certificate", "DER, PEM or a GHCB certificate table", Certificate::from_der)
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
