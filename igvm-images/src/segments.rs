//! The flat segments that images start with.

use snp_abi::vmsa::Segment;

const fn flat(selector: u16, attributes: u16) -> Segment {
    Segment { selector, attributes, limit: u32::MAX, base: 0 }
}

pub(crate) const CODE_64: Segment = flat(0x08, 0xa9b);
pub(crate) const CODE_32: Segment = flat(0x08, 0xc9b);
pub(crate) const DATA: Segment = flat(0x10, 0xc93);

/// The table that holds [`CODE_64`] and [`DATA`].
pub(crate) const GDT: [u64; 3] = [0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
