//! The calls that no guest's life needs. They are well-formed here, since stray ones hardly ever are.

use super::Explorer;
use crate::call::page_list;
use crate::{Guest, L1, Refusal, Registers, address, frame};
use snp_abi::firmware::Command;
use snp_abi::nested::NestedCall;
use snp_abi::svsm::{AttestCall, CoreCall, PvalidateEntry};
use snp_abi::tpm::{self, SEND_COMMAND, TpmCall};
use snp_abi::uefi;
use zerocopy::IntoBytes;

impl Explorer<'_, '_> {
    /// One that any caller may make.
    pub(super) fn query(&self) -> Registers {
        self.choices.pick(&[
            Registers::nested(NestedCall::QUERY, [0; 3]),
            Registers::core(CoreCall::QUERY_PROTOCOL, [self.choices.below(6) << 32 | 1, 0, 0]),
            Registers::core(CoreCall::CONFIGURE_VTOM, [1, 0, 0]),
        ])
    }

    pub(super) fn errand(&self, l1: L1<'_>) -> Result<(), Refusal> {
        let guest = &self.slot().guest;
        // Where a reply goes, which need not be L1's.
        let out = address(self.choices.pick(&[l1.scratch(1), self.page()]));
        let size = u32::from(self.choices.byte()) * 17;
        match self.choices.below(12) {
            0 => l1.call(self.query()).map(drop),
            1 => l1.command(Command::PLATFORM_STATUS, &out),
            2 => l1.command(Command::GUEST_STATUS, &[address(guest.context), out]),
            3 => l1.command(Command::PAGE_RECLAIM, &address(self.page())),
            4 => {
                let remap =
                    |l1: L1<'_>, to| l1.call(Registers::core(CoreCall::REMAP_CA, [address(to).0, 0, 0]));
                remap(l1, l1.scratch(3))?;
                remap(L1 { calling_area: l1.scratch(3), ..l1 }, l1.calling_area).map(drop)
            }
            5 => {
                l1.write(out, &[SEND_COMMAND.as_bytes(), &[0], size.as_bytes()].concat()[..]);
                let call = self.choices.pick(&[TpmCall::COMMAND, TpmCall::QUERY]);
                l1.call(Registers::new(tpm::PROTOCOL, call.0, [out.0, 0, 0])).map(drop)
            }
            6 => {
                l1.write(out, &[0, 0, u64::from(size)]);
                l1.call(Registers::new(uefi::PROTOCOL, uefi::REQUEST, [out.0, 0x2000, 0])).map(drop)
            }
            7 => l1.attest(AttestCall(self.choices.below(2) as u32), &l1.attest_request()).map(drop),
            8 => {
                let page = self.page();
                let entry = PvalidateEntry::new(frame(page), self.size_for(page), !self.choices.one_in(4));
                l1.call_with(CoreCall::PVALIDATE, &page_list(&[entry | PvalidateEntry::IGNORE_UNCHANGED]))
            }
            _ => {
                let call = self.choices.pick(&[NestedCall::SHARE_MEMORY, NestedCall::UNSHARE_MEMORY]);
                let page = guest.page(Guest::PAGES - 1);
                guest.page_call(l1, call, page..page + 1)
            }
        }
    }
}
