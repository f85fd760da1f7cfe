//! A variable's name as UEFI has it: in UTF-16, with a terminator.

use alloc::string::String;
use uefi::Guid;
use virtfw_libefi::efivar::types::EfiVarId;
use zerocopy::FromBytes;
use zerocopy::little_endian::U16;

/// In bytes. Linux stops listing variables at a longer one.
const MAX_SIZE: usize = 512;

/// The name at the start of `bytes`, in the namespace `guid`. It ends at the first terminator, as it does for edk2.
pub fn parse(guid: [u8; 16], bytes: &[u8]) -> Option<EfiVarId> {
    let (units, _) = <[U16]>::ref_from_prefix(bytes).ok()?;
    let units = units.iter().take(MAX_SIZE / 2).map(|unit| unit.get());
    let length = units.clone().position(|unit| unit == 0)?;
    let name: Result<String, _> = char::decode_utf16(units.take(length)).collect();
    Some(EfiVarId::new(name.ok()?, Guid::from_bytes(guid)))
}

/// The bytes that [`parse`] reads.
pub fn bytes(id: &EfiVarId) -> impl Iterator<Item = u8> {
    id.name().encode_utf16().chain([0]).flat_map(u16::to_le_bytes)
}

/// Their number.
pub fn size(id: &EfiVarId) -> usize {
    bytes(id).count()
}
