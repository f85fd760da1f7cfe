//! A software reverse map table for one guest (APM 15.36), used by the emulator and by tests that run natively.
//!
//! The table is indexed by system page. The caller plays the nested page table: it says which system
//! page an address leads to, and the table says whether hardware would agree.

#![no_std]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

extern crate alloc;

use alloc::{vec, vec::Vec};
use core::fmt;
use core::ops::Range;
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::{Frame, PageSize, Permissions, Vmpl};

/// A 4 KiB page of the host's memory, by its index in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SystemPage(pub usize);

/// A page that is assigned to the guest. Each part of a 2 MiB entry has one, alike but for `frame`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// The only guest address at which the page can be used.
    pub frame: Frame,
    /// That of the whole entry.
    pub size: PageSize,
    /// Set by the launch or by PVALIDATE, and lost with a new assignment.
    pub validated: bool,
    /// Only such a page can be entered.
    pub vmsa: bool,
    /// Some CPU is running this VMSA.
    pub busy: bool,
    /// Indexed by VMPL.
    pub permissions: [Permissions; 4],
}

/// Why hardware stops an access or an instruction. All but `NotValidated`, a #VC, go to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A private access to a page that belongs to the host.
    NotAssigned,
    /// A shared access to a page that belongs to the guest.
    Assigned,
    /// The page is assigned at another guest address.
    WrongAddress,
    /// A 4 KiB instruction met a 2 MiB entry. The host must smash it.
    SizeMismatch,
    /// A private access to a page that the guest has not validated.
    NotValidated,
    /// The VMPL's mask, given here, does not allow the access.
    Permission(Permissions),
    /// A write to, or a second entry into, a VMSA that is running.
    Busy,
    /// An entry into a page that is not a VMSA.
    NotVmsa,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotAssigned => "the page is shared, and the access private",
            Self::Assigned => "the page is private, and the access shared",
            Self::WrongAddress => "the page is assigned at another address, or to another guest",
            Self::SizeMismatch => "the page is part of a 2 MiB entry",
            Self::NotValidated => "the page is not validated",
            Self::Permission(mask) if mask.is_empty() => "that VMPL has no permission for it",
            Self::Permission(mask) => return write!(f, "that VMPL has only the permissions {:#x}", mask.0),
            Self::Busy => "the page is a VMSA that is running",
            Self::NotVmsa => "the page is not a VMSA",
        })
    }
}

/// Why the host could not change an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateError {
    /// Misaligned, or outside the table.
    Input,
    /// The page is a running VMSA.
    InUse,
    /// 4 KiB and 2 MiB entries would cover the same page.
    Overlap,
}

/// The outcome of an instruction that ran to its end.
pub type Completion<T> = Result<T, RmpStatus>;

/// An entry for each page of the host's memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rmp {
    entries: Vec<Option<Entry>>,
}

impl Rmp {
    /// A table in which the host owns every page.
    pub fn new(pages: usize) -> Self {
        Self { entries: vec![None; pages] }
    }

    /// `None` if the host owns the page.
    pub fn entry(&self, page: SystemPage) -> Option<Entry> {
        self.entries.get(page.0).copied().flatten()
    }

    /// Those of `pages` that the guest owns. Over many pages this is several times as fast as [`Rmp::entry`], which copies.
    pub fn entries(&self, pages: Range<usize>) -> impl Iterator<Item = (SystemPage, &Entry)> {
        let entries = self.entries.iter().enumerate().take(pages.end).skip(pages.start);
        entries.filter_map(|(page, entry)| Some((SystemPage(page), entry.as_ref()?)))
    }

    fn span(&mut self, page: SystemPage, size: PageSize) -> Option<&mut [Option<Entry>]> {
        let pages = size.pages() as usize;
        self.entries.get_mut(page.0..)?.get_mut(..pages).filter(|_| page.0.is_multiple_of(pages))
    }

    fn change(&mut self, page: SystemPage, size: PageSize, change: impl FnMut(&mut Entry)) {
        self.span(page, size).into_iter().flatten().flatten().for_each(change);
    }

    /// RMPUPDATE: gives the page to the guest at `frame`, or with `None` to the host. A new assignment
    /// is not validated and is open to VMPL0 alone.
    pub fn update(
        &mut self,
        page: SystemPage,
        size: PageSize,
        frame: Option<Frame>,
    ) -> Result<(), UpdateError> {
        if frame.is_some_and(|frame| !frame.is_aligned(size)) {
            return Err(UpdateError::Input);
        }
        let span = self.span(page, size).ok_or(UpdateError::Input)?;
        if span.iter().flatten().any(|entry| entry.busy) {
            return Err(UpdateError::InUse);
        }
        if span.iter().flatten().any(|entry| entry.size != size) {
            return Err(UpdateError::Overlap);
        }
        if span[0].map(|entry| entry.frame) == frame {
            return Ok(());
        }
        let none = Permissions::empty();
        for (slot, index) in span.iter_mut().zip(0..) {
            *slot = frame.and_then(|frame| frame.checked_add(index)).map(|frame| Entry {
                frame,
                size,
                validated: false,
                vmsa: false,
                busy: false,
                permissions: [Permissions::all(), none, none, none],
            });
        }
        Ok(())
    }

    /// PSMASH: splits the 2 MiB entry that covers `page`, if there is one, and keeps its state.
    pub fn smash(&mut self, page: SystemPage) {
        if self.entry(page).is_some_and(|entry| entry.size == PageSize::Size2M) {
            let first = SystemPage(page.0 & !511);
            self.change(first, PageSize::Size2M, |entry| entry.size = PageSize::Size4K);
        }
    }

    /// What SNP_LAUNCH_UPDATE does to a page: assigns it, validates it and perhaps marks it a VMSA.
    pub fn launch(
        &mut self,
        page: SystemPage,
        frame: Frame,
        size: PageSize,
        vmsa: bool,
    ) -> Result<(), UpdateError> {
        self.update(page, size, Some(frame))?;
        self.change(page, size, |entry| {
            entry.validated = true;
            entry.vmsa = vmsa;
        });
        Ok(())
    }

    fn owned(&self, page: SystemPage, frame: Frame) -> Result<Entry, Fault> {
        let entry = self.entry(page).ok_or(Fault::NotAssigned)?;
        if entry.frame == frame { Ok(entry) } else { Err(Fault::WrongAddress) }
    }

    /// The checks on an access with the C-bit, an instruction fetch or a page walk.
    pub fn check_private(
        &self,
        page: SystemPage,
        frame: Frame,
        vmpl: Vmpl,
        access: Permissions,
    ) -> Result<Entry, Fault> {
        let entry = self.owned(page, frame)?;
        let mask = entry.permissions[vmpl.index()];
        if !entry.validated {
            Err(Fault::NotValidated)
        } else if !mask.contains(access) {
            Err(Fault::Permission(mask))
        } else if entry.busy && access.contains(Permissions::WRITE) {
            Err(Fault::Busy)
        } else {
            Ok(entry)
        }
    }

    /// The check on an access without the C-bit. Hardware lets a read through, to ciphertext.
    pub fn check_shared(&self, page: SystemPage) -> Result<(), Fault> {
        self.entry(page).map_or(Ok(()), |_| Err(Fault::Assigned))
    }

    /// The checks that PVALIDATE and RMPADJUST share.
    fn operand(&self, page: SystemPage, frame: Frame, size: PageSize) -> Result<Completion<Entry>, Fault> {
        if !frame.is_aligned(size) {
            return Ok(Err(RmpStatus::FAIL_INPUT));
        }
        let entry = self.owned(page, frame)?;
        match (size, entry.size) {
            (PageSize::Size4K, PageSize::Size2M) => Err(Fault::SizeMismatch),
            (PageSize::Size2M, PageSize::Size4K) => Ok(Err(RmpStatus::FAIL_SIZEMISMATCH)),
            _ => Ok(Ok(entry)),
        }
    }

    /// PVALIDATE, which only VMPL0 may run. Completes with whether the state changed. The masks stay.
    pub fn pvalidate(
        &mut self,
        page: SystemPage,
        frame: Frame,
        size: PageSize,
        validate: bool,
    ) -> Result<Completion<bool>, Fault> {
        let entry = match self.operand(page, frame, size)? {
            Ok(entry) if entry.busy => return Err(Fault::Busy),
            Ok(entry) => entry,
            Err(status) => return Ok(Err(status)),
        };
        self.change(page, size, |entry| entry.validated = validate);
        Ok(Ok(entry.validated != validate))
    }

    /// RMPADJUST, run at `caller`.
    pub fn rmpadjust(
        &mut self,
        page: SystemPage,
        frame: Frame,
        size: PageSize,
        caller: Vmpl,
        adjustment: Adjustment,
    ) -> Result<Completion<()>, Fault> {
        let entry = match self.operand(page, frame, size)? {
            Ok(entry) => entry,
            Err(status) => return Ok(Err(status)),
        };
        if !entry.validated {
            return Err(Fault::NotValidated);
        }
        // The instruction translates its operand like a load.
        let own = entry.permissions[caller.index()];
        if !own.contains(Permissions::READ) {
            return Err(Fault::Permission(own));
        }
        let Adjustment { target, permissions, vmsa } = adjustment;
        let vmsa = if caller == Vmpl::Vmpl0 { vmsa } else { entry.vmsa };
        Ok(if !permissions.is_legal() || (vmsa && size == PageSize::Size2M) {
            Err(RmpStatus::FAIL_INPUT)
        } else if target <= caller || !own.contains(permissions) {
            Err(RmpStatus::FAIL_PERMISSION)
        } else if entry.busy {
            Err(RmpStatus::FAIL_INUSE)
        } else {
            self.change(page, size, |entry| {
                entry.permissions[target.index()] = permissions;
                entry.vmsa = vmsa;
            });
            Ok(())
        })
    }

    /// VMRUN's checks on a VMSA, which is busy from now until [`Self::leave_vmsa`].
    pub fn enter_vmsa(&mut self, page: SystemPage, frame: Frame) -> Result<(), Fault> {
        let entry = self.owned(page, frame)?;
        if !entry.vmsa {
            return Err(Fault::NotVmsa);
        }
        if entry.busy {
            return Err(Fault::Busy);
        }
        self.change(page, PageSize::Size4K, |entry| entry.busy = true);
        Ok(())
    }

    /// The VMSA has exited, and is no longer busy.
    pub fn leave_vmsa(&mut self, page: SystemPage) {
        self.change(page, PageSize::Size4K, |entry| entry.busy = false);
    }
}
