//! The state that all CPUs share, and the one lock over it.
//!
//! The lock is held for bounded steps only. Stopping a vCPU, running one, asking the AMD-SP and signing
//! all happen outside it.

use crate::Platform;
use crate::amd_sp::Chip;
use crate::error::PageError;
use crate::nested::{Guest, Level, Levels};
use crate::pages::{Memory, Owner, Table};
use crate::vcpu::Vcpu;
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Frame, Gpa, Vmpl};
use spin::mutex::SpinMutex;
use zerocopy::{FromZeros, IntoBytes};

/// The state that all CPUs share. It is `Sync`.
pub struct Svsm {
    pub(crate) settings: Settings,
    pub(crate) chip: Chip,
    shared: SpinMutex<Shared>,
}

pub struct Settings {
    pub l1_vmpl: Vmpl,
    pub l1_features: SevFeatures,
    pub apic_ids: Vec<u32>,
    /// The SVSM's own.
    pub memory: Range<Gpa>,
}

struct Shared {
    table: Table,
    l1_vcpus: Vec<Vcpu>,
    levels: Levels,
    /// The working copy of the one context that the lock's holder has loaded.
    context: Box<Guest>,
}

impl Svsm {
    pub(crate) fn new(
        settings: Settings,
        chip: Chip,
        table: Table,
        l1_vcpus: Vec<Vcpu>,
        levels: Vec<Level>,
    ) -> Option<Self> {
        let context = Guest::new_box_zeroed().ok()?;
        let shared = SpinMutex::new(Shared { table, l1_vcpus, levels: Levels::new(levels), context });
        Some(Self { settings, chip, shared })
    }
}

/// Who makes a call. It follows from the VMSA alone (rule 8).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    L1,
    /// By its context page.
    Guest(Frame),
}

/// What a core call may act on.
pub struct Domain<'a> {
    pub owner: Owner<'a>,
    pub features: SevFeatures,
    pub vcpus: &'a mut [Vcpu],
}

/// One CPU's way into the shared state.
#[derive(Clone, Copy)]
pub struct Cpu<'a> {
    pub svsm: &'a Svsm,
    pub platform: &'a dyn Platform,
}

impl Cpu<'_> {
    pub fn l1(self) -> Owner<'static> {
        Owner::l1(self.svsm.settings.l1_vmpl)
    }

    pub fn with_levels<R>(self, action: impl FnOnce(&mut Memory<'_>, &mut Levels) -> R) -> R {
        let shared = &mut *self.svsm.shared.lock();
        action(&mut Memory::new(&mut shared.table, self.platform), &mut shared.levels)
    }

    pub fn with_memory<R>(self, action: impl FnOnce(&mut Memory<'_>) -> R) -> R {
        self.with_levels(|memory, _| action(memory))
    }

    pub fn with_l1<R>(self, action: impl FnOnce(&mut Memory<'_>, Domain<'_>) -> R) -> R {
        let shared = &mut *self.svsm.shared.lock();
        let features = self.svsm.settings.l1_features;
        let domain = Domain { owner: self.l1(), features, vcpus: &mut shared.l1_vcpus };
        action(&mut Memory::new(&mut shared.table, self.platform), domain)
    }

    /// Loads the guest in `context`, and stores it again whatever `action` returns. The outer error is
    /// about the context page.
    pub fn with_guest<R>(
        self,
        context: Frame,
        action: impl FnOnce(&mut Memory<'_>, &mut Levels, &mut Guest) -> R,
    ) -> Result<R, PageError> {
        let Shared { table, levels, context: guest, .. } = &mut *self.svsm.shared.lock();
        let mut memory = Memory::new(table, self.platform);
        memory.load_context(context, guest.as_mut_bytes())?;
        let result = action(&mut memory, levels, guest);
        memory.store_context(context, guest.as_bytes()).inspect_err(|_| levels.abandon(context))?;
        levels.pin(context, guest.acquired_vcpu().is_some());
        Ok(result)
    }

    pub fn with_caller<R, E: From<PageError>>(
        self,
        caller: Caller,
        action: impl FnOnce(&mut Memory<'_>, Domain<'_>) -> Result<R, E>,
    ) -> Result<R, E> {
        match caller {
            Caller::L1 => self.with_l1(action),
            Caller::Guest(context) => {
                self.with_guest(context, |memory, _, guest| action(memory, guest.domain()))?
            }
        }
    }
}
