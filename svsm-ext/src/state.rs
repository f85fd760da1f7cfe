//! The state that all CPUs share, and the lock over it.
//!
//! The lock is held for bounded steps only. Stopping a vCPU, running one, asking the AMD-SP, signing and
//! calling a program all happen outside it.

use crate::chip::Chip;
use crate::error::PageError;
use crate::guest::{Domain, Guest};
use crate::pages::{Memory, Owner, Table};
use crate::parking::{SpareVmpl, SpareVmpls};
use crate::seats::Seats;
use crate::vcpu::{Call, Vcpu};
use crate::{Platform, Unavailable};
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use snp_abi::keyed::GuestKind;
use snp_abi::program::{Operation, Role};
use snp_abi::svsm::SvsmStatus;
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Frame, Gpa, Vmpl};
use spin::mutex::SpinMutex;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The state that all CPUs share. It is `Sync`.
pub struct Svsm {
    pub(crate) settings: Settings,
    pub(crate) chip: Chip,
    pub(crate) shared: SpinMutex<Shared>,
    /// It may be taken under the other lock, and never the other way round.
    pub(crate) seats: SpinMutex<Seats>,
}

pub struct Settings {
    pub l1_vmpl: Vmpl,
    pub l1_features: SevFeatures,
    pub apic_ids: Vec<u32>,
    /// The SVSM's own.
    pub memory: Range<Gpa>,
}

pub struct Shared {
    pub table: Table,
    pub l1_vcpus: Vec<Vcpu>,
    pub vmpls: SpareVmpls,
    /// The working copy of the one context that the lock's holder has loaded.
    context: Box<Guest>,
}

impl Svsm {
    pub(crate) fn new(
        settings: Settings,
        chip: Chip,
        table: Table,
        l1_vcpus: Vec<Vcpu>,
        vmpls: Vec<SpareVmpl>,
        seats: Seats,
    ) -> Option<Self> {
        let context = Guest::new_box_zeroed().ok()?;
        let shared = SpinMutex::new(Shared { table, l1_vcpus, vmpls: SpareVmpls::new(vmpls), context });
        Some(Self { settings, chip, shared, seats: SpinMutex::new(seats) })
    }
}

/// Who makes a call. It follows from the VMSA alone (rule 8).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    L1,
    /// By its context page.
    Guest(Frame),
}

/// Serves a call of one protocol, or of any.
pub type Handler = fn(Cpu<'_>, Caller, &mut Call) -> Result<(), SvsmStatus>;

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

    pub fn with_vmpls<R>(self, action: impl FnOnce(&mut Memory<'_>, &mut SpareVmpls) -> R) -> R {
        let shared = &mut *self.svsm.shared.lock();
        action(&mut Memory::new(&mut shared.table, self.platform), &mut shared.vmpls)
    }

    pub fn with_memory<R>(self, action: impl FnOnce(&mut Memory<'_>) -> R) -> R {
        self.with_vmpls(|memory, _| action(memory))
    }

    pub fn read_l1<T: FromBytes + IntoBytes>(self, address: Gpa) -> Result<T, PageError> {
        self.with_memory(|memory| memory.read(self.l1(), address))
    }

    #[inline(never)]
    pub fn read_l1_into(self, address: Gpa, bytes: &mut [u8]) -> Result<(), PageError> {
        self.with_memory(|memory| memory.read_into(self.l1(), address, bytes))
    }

    /// See [`crate::Programs::call`].
    pub fn call_program(
        self,
        role: Role,
        operation: Operation,
        message: &mut [u8],
        size: usize,
    ) -> Result<usize, Unavailable> {
        self.platform.programs().ok_or(Unavailable)?.call(role, operation, message, size)
    }

    pub fn write_l1(self, address: Gpa, bytes: &[u8]) -> Result<(), PageError> {
        self.with_memory(|memory| memory.write(self.l1(), address, bytes))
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
        kind: GuestKind,
        action: impl FnOnce(&mut Memory<'_>, &mut SpareVmpls, &mut Guest) -> R,
    ) -> Result<R, PageError> {
        let Shared { table, vmpls, context: guest, .. } = &mut *self.svsm.shared.lock();
        let mut memory = Memory::new(table, self.platform);
        memory.load_context(context, kind, guest.as_mut_bytes())?;
        let result = action(&mut memory, vmpls, guest);
        store(&mut memory, vmpls, context, guest).map(|()| result)
    }

    pub fn with_caller<R, E: From<PageError>>(
        self,
        caller: Caller,
        action: impl FnOnce(&mut Memory<'_>, Domain<'_>) -> Result<R, E>,
    ) -> Result<R, E> {
        match caller {
            Caller::L1 => self.with_l1(action),
            Caller::Guest(context) => {
                self.with_guest(context, GuestKind::VMPL, |memory, _, guest| action(memory, guest.domain()))?
            }
        }
    }
}

/// Not inlined, since every handler ends in it.
#[inline(never)]
fn store(memory: &mut Memory<'_>, vmpls: &mut SpareVmpls, at: Frame, guest: &Guest) -> Result<(), PageError> {
    memory.store_context(at, guest.as_bytes()).inspect_err(|_| vmpls.abandon(at))?;
    vmpls.pin(at, guest.acquired_vcpu().is_some());
    Ok(())
}
