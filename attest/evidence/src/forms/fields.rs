//! Rebuilding a report from a form that lists its fields.

use crate::input::{InputError, bail};
use snp_abi::report::AttestationReport;

/// Finds some bytes of a report.
pub type Field = fn(&mut AttestationReport) -> &mut [u8];

macro_rules! field {
    ($($name:ident).+) => {
        |report| zerocopy::IntoBytes::as_mut_bytes(&mut report.$($name).+)
    };
}
pub(super) use field;

pub fn set_bytes(field: &mut [u8], name: &str, bytes: &[u8]) -> Result<(), InputError> {
    if bytes.len() != field.len() {
        bail!("its {name} has {} bytes, not {}", bytes.len(), field.len());
    }
    field.copy_from_slice(bytes);
    Ok(())
}

pub fn set_number(field: &mut [u8], name: &str, number: u64) -> Result<(), InputError> {
    match number.to_le_bytes().split_at_checked(field.len()) {
        Some((low, high)) if high.iter().all(|&byte| byte == 0) => set_bytes(field, name, low),
        Some(_) => bail!("its {name} is {number}, which does not fit into {} bits", 8 * field.len()),
        None => bail!("its {name} is a number, and not {} bytes", field.len()),
    }
}
