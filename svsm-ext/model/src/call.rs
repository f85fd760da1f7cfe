//! The registers of an SVSM call, and its refusals.

use snp_abi::firmware::Status;
use snp_abi::nested::{NestedCall, PROTOCOL};
use snp_abi::svsm::{CORE_PROTOCOL, CoreCall, PvalidateEntry, PvalidateHeader, SvsmStatus, call_id};
use zerocopy::IntoBytes;

/// Before a call or after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the CPU's own names")]
pub struct Registers {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub r8: u64,
}

impl Registers {
    /// Any call of any protocol.
    pub fn new(protocol: u32, call: u32, [rcx, rdx, r8]: [u64; 3]) -> Self {
        Self { rax: call_id(protocol, call), rcx, rdx, r8 }
    }

    /// A call of the core protocol.
    pub fn core(call: CoreCall, arguments: [u64; 3]) -> Self {
        Self::new(CORE_PROTOCOL, call.0, arguments)
    }

    /// A call of the nested protocol.
    pub fn nested(call: NestedCall, arguments: [u64; 3]) -> Self {
        Self::new(PROTOCOL, call.0, arguments)
    }

    /// RAX, after a call.
    pub fn status(self) -> SvsmStatus {
        SvsmStatus(self.rax as u32)
    }

    /// An error unless the status is success.
    pub fn result(self) -> Result<Self, Refusal> {
        if self.rax == 0 { Ok(self) } else { Err(Refusal::Svsm(self.status())) }
    }
}

/// Why a call did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// In RAX.
    Svsm(SvsmStatus),
    /// In RCX, from a firmware command.
    Firmware(Status),
    /// The call could not be made, or the vCPU did not come back from it.
    Unanswered,
}

/// A list for PVALIDATE or DEPOSIT_MEM.
pub(crate) fn page_list(entries: &[PvalidateEntry]) -> Vec<u8> {
    let header = PvalidateHeader { count: entries.len() as u16, ..PvalidateHeader::default() };
    [header.as_bytes(), entries.as_bytes()].concat()
}
