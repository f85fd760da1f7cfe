//! A small `keyed` guest: what differs from a `vmpl` guest's life.

use crate::{L1, Party, Refusal, Vm, address, frame, secret_word};
use snp_abi::firmware::LaunchStart;
use snp_abi::keyed::GuestKind;
use snp_abi::nested_snp::RmpEntry;
use snp_abi::report::GuestPolicy;
use snp_abi::{Gpa, PageSize};
use std::ops::Range;

/// The last page of its window becomes the real AMD-SP's.
#[derive(Clone)]
pub struct KeyedGuest {
    /// The number of its context page.
    pub context: u64,
    /// By page numbers.
    pub window: Range<u64>,
}

impl KeyedGuest {
    /// GCTX_CREATE, in a page that holds a secret of L1's.
    pub fn create(&self, l1: L1<'_>) -> Result<(), Refusal> {
        l1.write(secret_word(self.context), &Party::L1.secret());
        l1.create(self.context, GuestKind::KEYED)
    }

    /// The usual buffer of LAUNCH_START.
    pub fn start_command(&self) -> LaunchStart {
        LaunchStart { context: address(self.context), policy: GuestPolicy(0x30000), ..LaunchStart::default() }
    }

    /// While the guest lives, L1 assigns it a page of its window, in which it leaves a secret.
    pub fn work_on(&self, vm: &Vm, page: u64, size: PageSize) {
        let mut hardware = vm.hardware();
        let referee = &hardware.referee;
        let Some(&guest) = referee.contexts.get(&frame(self.context)) else { return };
        let is_its_own =
            (page..page + size.pages()).all(|page| referee.owners[page as usize] == Party::Guest(guest));
        if is_its_own && referee.guests[guest].keyed && !referee.guests[guest].ending {
            hardware.assign_to_keyed(guest, page, RmpEntry::guest(1, Gpa(0), size));
        }
    }
}
