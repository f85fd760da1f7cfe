//! Taking certificates out of DER, PEM and the GHCB certificate table, without parsing them.

use crate::input::{self, InputError, bail};
use snp_abi::cert_table::{self, Entry};
use zerocopy::FromBytes;

/// The most certificates in one file or table.
pub const MAX_CERTIFICATES: usize = 32;

/// The entries of a table that hold certificates, leaves first.
pub(crate) const TABLE_ORDER: [cert_table::Guid; 4] =
    [cert_table::VCEK, cert_table::VLEK, cert_table::ASK, cert_table::ARK];

const DER_SEQUENCE: u8 = 0x30;

/// Whether `bytes` look like a table with certificates.
pub fn is_table(bytes: &[u8]) -> bool {
    TABLE_ORDER.iter().any(|guid| bytes.chunks(size_of::<Entry>()).any(|entry| entry.starts_with(guid)))
}

/// The DER certificates in DER, PEM or a table.
pub fn file_certificates(bytes: &[u8]) -> Result<Vec<Vec<u8>>, InputError> {
    if is_table(bytes) { table_certificates(bytes) } else { der_items(bytes, "CERTIFICATE") }
}

/// The contents of a GHCB table's entries of one kind.
pub fn table_items(table: &[u8], guid: cert_table::Guid) -> Result<Vec<&[u8]>, InputError> {
    entries(table)?.iter().filter(|entry| entry.guid == guid).map(|entry| contents(table, entry)).collect()
}

pub(crate) fn entries(table: &[u8]) -> Result<Vec<Entry>, InputError> {
    let mut entries = Vec::new();
    let mut rest = table;
    while !table.is_empty() {
        let Ok((entry, after)) = Entry::read_from_prefix(rest) else {
            bail!("the certificate table is cut short before its last entry");
        };
        if entry == Entry::default() {
            break;
        } else if entries.len() == MAX_CERTIFICATES {
            bail!("the certificate table has more than {MAX_CERTIFICATES} entries");
        }
        entries.push(entry);
        rest = after;
    }
    Ok(entries)
}

pub(crate) fn contents<'a>(
    table: &'a [u8],
    &Entry { offset, length, .. }: &Entry,
) -> Result<&'a [u8], InputError> {
    match table.get(offset as usize..).and_then(|tail| tail.get(..length as usize)) {
        Some(item) => Ok(item),
        None => bail!("the certificate table has {} bytes but lists {length} at {offset}", table.len()),
    }
}

/// The DER certificates of a GHCB table, leaves first. Entries of other kinds are passed over.
pub fn table_certificates(table: &[u8]) -> Result<Vec<Vec<u8>>, InputError> {
    let mut certificates = Vec::new();
    for guid in TABLE_ORDER {
        for item in table_items(table, guid)? {
            certificates.extend(item_certificates(item)?);
            if certificates.len() > MAX_CERTIFICATES {
                bail!("the certificate table holds more than {MAX_CERTIFICATES} certificates");
            }
        }
    }
    Ok(certificates)
}

/// Hosts put PEM into a table too, and some pad an entry with zeros.
pub(crate) fn item_certificates(item: &[u8]) -> Result<Vec<Vec<u8>>, InputError> {
    let unpadded = item.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    der_items(if item.first() == Some(&DER_SEQUENCE) { item } else { &item[..unpadded] }, "CERTIFICATE")
}

/// DER values that follow one another, or the PEM blocks with `label`.
pub fn der_items(bytes: &[u8], label: &str) -> Result<Vec<Vec<u8>>, InputError> {
    let items = match text::decode(bytes) {
        _ if matches!(bytes, [DER_SEQUENCE, 0x82, ..]) => der_sequences(bytes)?,
        Some(text) => pem_blocks(&text, label)?,
        None => Vec::new(),
    };
    if items.len() > MAX_CERTIFICATES {
        bail!("it holds {} items, and the limit is {MAX_CERTIFICATES}", items.len());
    }
    Ok(items)
}

/// Anything signed with RSA is long enough to have a two-byte length.
fn der_sequences(mut bytes: &[u8]) -> Result<Vec<Vec<u8>>, InputError> {
    let mut items = Vec::new();
    while let &[DER_SEQUENCE, 0x82, high, low, ..] = bytes {
        let size = 4 + usize::from(u16::from_be_bytes([high, low]));
        let Some(item) = bytes.split_off(..size) else {
            bail!("its DER is cut short: {} of {size} bytes are there", bytes.len());
        };
        items.push(item.to_vec());
    }
    if bytes.iter().any(|&byte| byte != 0 && !byte.is_ascii_whitespace()) {
        bail!("{} stray bytes follow its DER", bytes.len());
    }
    Ok(items)
}

/// Unlike a strict RFC 7468 parser, this takes any line length, indentation and text between blocks.
fn pem_blocks(text: &str, label: &str) -> Result<Vec<Vec<u8>>, InputError> {
    let begin = format!("-----BEGIN {label}-----");
    let end = format!("-----END {label}-----");
    let block = |(block, number): (&str, usize)| match block.split_once(&end) {
        Some((body, _)) => input::base64_bytes(body).or_else(|error| bail!("PEM block {number}: {error}")),
        None => bail!("PEM block {number} is cut short: it has no {end}"),
    };
    text.split(&begin).skip(1).zip(1..).map(block).collect()
}
