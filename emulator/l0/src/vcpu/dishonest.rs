//! What a test can make the hypervisor do that an honest one never would.

use super::Vcpu;
use crate::hw::launcher::boot_info;
use emulator::abi::dishonest::{EXCHANGE, EXCHANGED, INSPECT, exchanged_frames, inspect_response};
use snp_abi::ghcb::MsrCode;
use snp_abi::{Frame, Permissions, Vmpl};

impl Vcpu {
    /// The response, or `None` if this is no such request or the launch did not allow it.
    pub(super) fn serve_dishonestly(&self, code: MsrCode, data: u64) -> Option<u64> {
        match code {
            _ if boot_info().dishonest == 0 => None,
            EXCHANGE => {
                let (first, second) = exchanged_frames(data)?;
                self.guest.memory.write().exchange(first, second).map(|()| EXCHANGED.with(0))
            }
            INSPECT => {
                let memory = self.guest.memory.read();
                let frame = Frame::from_number(data)?;
                let page = memory.backing(frame)?;
                let entry = memory.rmp().check_private(page, frame, Vmpl::Vmpl0, Permissions::READ);
                let masks = entry.map(|entry| entry.permissions).unwrap_or_default();
                Some(inspect_response(masks, memory.shared(frame).is_some()))
            }
            _ => None,
        }
    }
}
