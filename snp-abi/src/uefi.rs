//! The UEFI MM protocol, which carries edk2's requests for variables. Its number is not yet AMD's: it is the one that
//! edk2 and COCONUT-SVSM use.

/// The high half of RAX.
pub const PROTOCOL: u32 = 4;

/// The one call. RCX is the page-aligned address of a buffer, and RDX its size. The reply overwrites the request.
pub const REQUEST: u32 = 1;

wire_struct! {
    /// EFI_MM_COMMUNICATE_HEADER, which starts the buffer.
    MmHeader[24] {
        guid: [u8; 16],
        /// The bytes after the header.
        size: u64,
    }
}
