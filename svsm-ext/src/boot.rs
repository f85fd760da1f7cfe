//! The state of the machine before L1 first runs.

use crate::chip::Chip;
use crate::error::PageError;
use crate::pages::{Memory, Owner, Span, Table};
use crate::parking::SpareVmpl;
use crate::seats::{Seat, Seats};
use crate::state::Settings;
use crate::vcpu::{self, Vcpu};
use crate::{Platform, Svsm};
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use snp_abi::cpuid::CpuidPage;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Frame, Gpa, PAGE_SIZE, Vmpl};
use zerocopy::FromZeros;

/// Linux makes a CPU's new VMSA before it deletes the old one, and never deletes the firmware's. Stubs take
/// up to three.
const VMSAS_PER_CPU: usize = 8;

/// The machine. `ram` and `apic_ids` may come straight from the host; the rest must be trusted.
pub struct Config<'a> {
    /// L1's VMPL.
    pub l1_vmpl: Vmpl,
    /// The VMPLs for nested guests, all less privileged than L1's.
    pub guest_vmpls: &'a [Vmpl],
    /// The position of the C-bit. No page at or above that address is ever touched.
    pub c_bit: u32,
    /// All of the SVSM's own memory. It is cut out of `ram`.
    pub svsm: Range<Gpa>,
    /// L1's RAM, in any order. Overlaps are merged and partial pages dropped.
    pub ram: &'a [Range<Gpa>],
    /// Every range that will be passed to [`Boot::grant_launched`] or [`Boot::grant_zeroed`], in RAM or not.
    pub firmware: &'a [Range<Gpa>],
    /// The CPUs that will call [`Svsm::serve`].
    pub apic_ids: &'a [u32],
    /// The SVSM's own CPUID page, as the AMD-SP checked it.
    pub cpuid: &'a CpuidPage,
}

/// Why L1 cannot be started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant has its message")]
pub enum BootError {
    #[error("bad configuration: {0}")]
    Config(&'static str),
    #[error("the SVSM's heap is too small for this much RAM")]
    OutOfMemory,
    #[error("page {0} is not in the state that the launch image gives it")]
    Page(Frame),
    #[error("no random numbers for the signing key")]
    NoRandomness,
}

/// Builds the [`Svsm`], on the boot CPU.
///
/// Every page outside the SVSM's memory that the launch validated must go through
/// [`Self::grant_launched`]. All others are taken to be invalid.
pub struct Boot<'a> {
    platform: &'a dyn Platform,
    table: Table,
    l1_vmpl: Vmpl,
    vmpls: Vec<SpareVmpl>,
    apic_ids: Vec<u32>,
    cpuid: Box<CpuidPage>,
    svsm: Range<Gpa>,
}

impl<'a> Boot<'a> {
    /// Checks `config`, and records all RAM as L1's and invalid.
    pub fn new(platform: &'a dyn Platform, config: &Config<'_>) -> Result<Self, BootError> {
        config.check().map_err(BootError::Config)?;
        let limit = 1u64.checked_shl(config.c_bit).map_or(0, |limit| Gpa(limit).frame().number());
        let memory = config.ram.iter().chain(config.firmware).map(whole_pages);
        let memory = collect(memory.map(|pages| pages.start..pages.end.min(limit)))?;
        let svsm = config.svsm.start.frame().number()..config.svsm.end.0.div_ceil(PAGE_SIZE as u64);
        let mut cpuid = CpuidPage::new_box_zeroed().map_err(|_| BootError::OutOfMemory)?;
        *cpuid = *config.cpuid;
        Ok(Self {
            platform,
            table: Table::new(platform, memory, svsm).map_err(|_| BootError::OutOfMemory)?,
            l1_vmpl: config.l1_vmpl,
            vmpls: collect(config.guest_vmpls.iter().copied().map(SpareVmpl::new))?,
            apic_ids: collect(config.apic_ids.iter().copied())?,
            cpuid,
            svsm: config.svsm.clone(),
        })
    }

    /// Sets how much more heap the page records may take from now on. Beyond that, a call asks L1 to
    /// deposit memory.
    pub fn limit_record_heap(&mut self, bytes: usize) {
        self.table.limit_heap(bytes);
    }

    /// Records pages that the launch validated, and grants them to L1 as they are. Write L1's secrets and
    /// CPUID pages first. No page may be granted twice.
    pub fn grant_launched(&mut self, pages: Range<Gpa>) -> Result<(), BootError> {
        self.grant(pages, |memory, owner, frame| memory.adopt(owner, frame))
    }

    /// Validates, zeroes and grants pages that the launch did not cover. The host must already have made
    /// them private. The SVSM may write to them afterwards, until [`Self::finish`].
    pub fn grant_zeroed(&mut self, pages: Range<Gpa>) -> Result<(), BootError> {
        self.grant(pages, |memory, owner, frame| memory.validate(owner, Span::small(frame)))
    }

    fn grant(
        &mut self,
        pages: Range<Gpa>,
        grant: impl Fn(&mut Memory<'_>, Owner<'_>, Frame) -> Result<(), PageError>,
    ) -> Result<(), BootError> {
        if pages.start.page_offset() != 0 || pages.end.page_offset() != 0 {
            return Err(BootError::Config("a granted range is not page-aligned"));
        }
        let mut memory = Memory::new(&mut self.table, self.platform);
        whole_pages(&pages).filter_map(Frame::from_number).try_for_each(|frame| {
            grant(&mut memory, Owner::l1(self.l1_vmpl), frame).map_err(|error| match error {
                PageError::NoMemory => BootError::OutOfMemory,
                _ => BootError::Page(frame),
            })
        })
    }

    /// Makes the signing key and this CPU's L1 vCPU, which the caller then registers with the host.
    ///
    /// `frame` is a validated 4 KiB page of the SVSM's memory, off a 2 MiB boundary. It becomes a runnable
    /// VMSA with the contents of `vmsa`, at L1's VMPL. `calling_area` is a page granted before.
    pub fn finish(mut self, frame: Frame, vmsa: &Vmsa, calling_area: Frame) -> Result<Svsm, BootError> {
        let apic_id = self.platform.apic_id();
        if !self.apic_ids.contains(&apic_id) {
            return Err(BootError::Config("the boot CPU is not among the APIC ids"));
        }
        let chip = Chip::new(self.platform, self.cpuid).map_err(|_| BootError::NoRandomness)?;
        let slots = self.apic_ids.len().saturating_mul(VMSAS_PER_CPU);
        let mut vcpus = collect(core::iter::repeat_n(Vcpu::new_zeroed(), slots))?;
        if let Some(slot) = vcpus.first_mut() {
            *slot = Vcpu::new(frame, calling_area, apic_id);
        }

        if !Memory::new(&mut self.table, self.platform).owns(Owner::l1(self.l1_vmpl), calling_area) {
            return Err(BootError::Page(calling_area));
        }
        if !self.svsm.contains(&frame.start()) || !vcpu::can_hold_vmsa(frame) {
            return Err(BootError::Page(frame));
        }
        vcpu::install_boot_vmsa(self.platform, frame, vmsa, self.l1_vmpl).ok_or(BootError::Page(frame))?;

        let seats = Seats(collect(self.apic_ids.iter().map(|&id| Seat::new(id, id == apic_id)))?);
        let settings = Settings {
            l1_vmpl: self.l1_vmpl,
            l1_features: vmsa.sev_features,
            apic_ids: self.apic_ids,
            memory: self.svsm,
        };
        Svsm::new(settings, chip, self.table, vcpus, self.vmpls, seats).ok_or(BootError::OutOfMemory)
    }
}

impl Config<'_> {
    fn check(&self) -> Result<(), &'static str> {
        let listed = |vmpl| self.guest_vmpls.iter().filter(|&&other| other == vmpl).count();
        let in_svsm = |range: &Range<Gpa>| range.start < self.svsm.end && self.svsm.start < range.end;
        if self.l1_vmpl == Vmpl::Vmpl0 {
            Err("L1 cannot run at VMPL0")
        } else if self.guest_vmpls.iter().any(|&vmpl| vmpl <= self.l1_vmpl || listed(vmpl) > 1) {
            Err("the VMPLs of nested guests must differ and be less privileged than L1's")
        } else if !(32..=52).contains(&self.c_bit) {
            Err("the C-bit must lie between bits 32 and 52")
        } else if self.svsm.is_empty() {
            Err("the SVSM has no memory")
        } else if self.firmware.iter().any(in_svsm) {
            Err("L1's firmware overlaps the SVSM")
        } else {
            Ok(())
        }
    }
}

/// The numbers of the pages that lie wholly inside `range`.
fn whole_pages(range: &Range<Gpa>) -> Range<u64> {
    range.start.0.div_ceil(PAGE_SIZE as u64)..range.end.frame().number()
}

fn collect<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>, BootError> {
    let mut list = Vec::new();
    list.try_reserve_exact(items.size_hint().0).map_err(|_| BootError::OutOfMemory)?;
    list.extend(items);
    Ok(list)
}
