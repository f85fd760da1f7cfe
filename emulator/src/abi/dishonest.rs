//! Two GHCB MSR requests with which a test makes the hypervisor misuse its powers. They exist only when
//! the launch asks for them, and AMD defines neither.

use snp_abi::ghcb::MsrCode;
use snp_abi::{Frame, Permissions};

/// Swaps the host pages behind two addresses below 256 GiB, and leaves the RMP as it is.
pub const EXCHANGE: MsrCode = MsrCode(0xd00);
/// The response, if both addresses have memory.
pub const EXCHANGED: MsrCode = MsrCode(0xd01);

/// Reads the RMP. The data is a frame number. The response has a byte for each VMPL: what a private
/// access to that address may do. A fifth byte is 1 if the page is shared, so that the host can read it.
pub const INSPECT: MsrCode = MsrCode(0xd02);
/// The response, if the address has memory.
pub const INSPECTED: MsrCode = MsrCode(0xd03);

const FRAME_BITS: u32 = 26;

/// The MSR value of an [`EXCHANGE`].
pub const fn exchange_request(first: Frame, second: Frame) -> u64 {
    EXCHANGE.with(first.number() | second.number() << FRAME_BITS)
}

/// The two addresses in the data of that request.
pub fn exchanged_frames(data: u64) -> Option<(Frame, Frame)> {
    Frame::from_number(data & ((1 << FRAME_BITS) - 1)).zip(Frame::from_number(data >> FRAME_BITS))
}

/// The MSR value that answers an [`INSPECT`].
pub fn inspect_response(permissions: [Permissions; 4], is_shared: bool) -> u64 {
    INSPECTED.with(u64::from(u32::from_le_bytes(permissions.map(|mask| mask.0))) | u64::from(is_shared) << 32)
}

/// The masks by VMPL, and whether the page is shared. `None` if the MSR holds no such answer.
pub fn inspected(response: u64) -> Option<([Permissions; 4], bool)> {
    let masks = ((response >> 12) as u32).to_le_bytes().map(Permissions);
    (MsrCode::of(response) == INSPECTED).then_some((masks, response >> 44 == 1))
}
