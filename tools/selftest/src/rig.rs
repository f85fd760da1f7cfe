//! What a scenario works with: L1's powers, pages of the pool, and the probe's executable.

use crate::check::Refusal;
use crate::l1::L1;
use anyhow::{Context, Result, ensure};
use emulator::abi::dishonest::{INSPECT, inspected};
use igvm_images::{GuestImage, Plan};
use nested_guest_abi::POOL;
use snp_abi::firmware::{Command, Status};
use snp_abi::nested::{NestedCall, PROTOCOL};
use snp_abi::report::GuestPolicy;
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::svsm::{CORE_PROTOCOL, CoreCall, PvalidateEntry};
use snp_abi::{Gpa, HUGE_PAGE_SIZE, PAGE_SIZE, PageSize, Permissions, Vmpl};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PAGE: u64 = PAGE_SIZE as u64;

/// Small, so that a launch is quick. The executable ends at about 1.2 MiB.
pub const WINDOW_SIZE: u64 = 3 << 19;

/// Windows come from the start of the pool, and single pages from here up.
const SINGLE_PAGES: u64 = POOL.end - (16 << 20);

/// A party that can touch memory and call the SVSM: L1 or a guest.
pub trait Actor {
    fn read_bytes(&self, address: Gpa, bytes: &mut [u8]) -> Result<()>;
    fn write_bytes(&self, address: Gpa, bytes: &[u8]) -> Result<()>;
    fn call(&self, protocol: u32, call: u32, arguments: [u64; 3]) -> Result<()>;
    fn rmpadjust(&self, page: Gpa, adjustment: Adjustment) -> Result<RmpStatus>;
    /// Asks the RMP, since a forbidden read would end the VM.
    fn can_read(&self, page: Gpa) -> Result<bool>;
    /// Room of its own for the list or command of one call.
    fn buffer(&self) -> Result<Gpa>;

    fn read<T: FromBytes + IntoBytes>(&self, address: Gpa) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(address, value.as_mut_bytes())?;
        Ok(value)
    }

    fn write<T: IntoBytes + Immutable>(&self, address: Gpa, value: T) -> Result<()> {
        self.write_bytes(address, value.as_bytes())
    }

    fn core(&self, call: CoreCall, arguments: [u64; 3]) -> Result<()> {
        self.call(CORE_PROTOCOL, call.0, arguments)
    }

    fn nested(&self, call: NestedCall, arguments: [u64; 3]) -> Result<()> {
        self.call(PROTOCOL, call.0, arguments)
    }

    fn pvalidate(&self, page: Gpa, validate: bool) -> Result<()> {
        let list = self.buffer()?;
        self.write(list, [1, PvalidateEntry::new(page.frame(), PageSize::Size4K, validate).0])?;
        self.core(CoreCall::PVALIDATE, [list.0, 0, 0])
    }

    fn grant(&self, page: Gpa, target: Vmpl, permissions: Permissions) -> Result<RmpStatus> {
        self.rmpadjust(page, Adjustment { target, permissions, vmsa: false })
    }
}

pub struct Rig {
    pub l1: L1,
    probe_elf: Vec<u8>,
    windows: Bump,
    pages: Bump,
    command_page: Gpa,
}

struct Bump {
    /// What lies below may be unusable.
    floor: AtomicU64,
    next: AtomicU64,
    end: u64,
}

impl Bump {
    fn new(start: u64, end: u64) -> Self {
        Self { floor: start.into(), next: start.into(), end }
    }

    fn take(&self, bytes: u64) -> Result<Gpa> {
        let start = self.next.fetch_add(bytes, Ordering::Relaxed);
        ensure!(start + bytes <= self.end, "the self-test has used up the pool");
        Ok(Gpa(start))
    }
}

impl Rig {
    pub fn open(probe_elf: Vec<u8>) -> Result<Self> {
        let windows = Bump::new(POOL.start, SINGLE_PAGES);
        let pages = Bump::new(SINGLE_PAGES, POOL.end);
        Ok(Self { l1: L1::open()?, probe_elf, command_page: pages.take(PAGE)?, windows, pages })
            .inspect(Self::spoil)
    }

    /// Keeps all that has been handed out from later scenarios.
    pub fn spoil(&self) {
        for bump in [&self.windows, &self.pages] {
            bump.floor.store(bump.next.load(Ordering::Relaxed), Ordering::Relaxed);
        }
    }

    pub fn reset(&mut self, failed: bool) {
        if failed {
            self.spoil();
        }
        for bump in [&mut self.windows, &mut self.pages] {
            *bump.next.get_mut() = *bump.floor.get_mut();
        }
    }

    /// A page of L1's, zeroed, and not on a 2 MiB boundary.
    pub fn page(&self) -> Result<Gpa> {
        let page = self.pages.take(PAGE)?;
        if page.0.is_multiple_of(HUGE_PAGE_SIZE as u64) {
            return self.page();
        }
        self.write(page, [0u8; PAGE_SIZE])?;
        Ok(page)
    }

    /// Every page that this scenario has been handed.
    pub fn used_pages(&self) -> impl Iterator<Item = Gpa> {
        let used = |bump: &Bump| bump.floor.load(Ordering::Relaxed)..bump.next.load(Ordering::Relaxed);
        used(&self.windows).step_by(PAGE_SIZE).chain(used(&self.pages).step_by(PAGE_SIZE)).map(Gpa)
    }

    pub fn page_with<T: IntoBytes + Immutable>(&self, value: T) -> Result<Gpa> {
        let page = self.page()?;
        self.write(page, value)?;
        Ok(page)
    }

    /// The probe's launch, in a window that nothing else uses.
    pub fn plan(&self) -> Result<Plan> {
        self.plan_with(GuestPolicy::empty())
    }

    /// The same, built for a policy with these further bits.
    pub fn plan_with(&self, policy: GuestPolicy) -> Result<Plan> {
        let mut image = GuestImage::new(&self.probe_elf, WINDOW_SIZE);
        image.policy |= policy;
        image.base = Some(self.windows.take(WINDOW_SIZE)?.0);
        Ok(image.plan()?)
    }

    /// Whether a VMPL has any permission on a page, as the hypervisor reads it in the RMP.
    pub fn is_open(&self, page: Gpa, vmpl: u8) -> Result<bool> {
        Ok(!self.inspect(page)?.0[usize::from(vmpl)].is_empty())
    }

    /// Each VMPL's mask, and whether the page is shared.
    pub fn inspect(&self, page: Gpa) -> Result<([Permissions; 4], bool)> {
        let response = self.l1.ask_hypervisor(INSPECT.with(page.frame().number()))?;
        inspected(response).context("the hypervisor did not read the RMP")
    }

    pub fn command<T: IntoBytes + Immutable>(&self, command: Command, buffer: T) -> Result<()> {
        self.write(self.command_page, buffer)?;
        self.command_at(command, self.command_page)
    }

    pub fn command_at(&self, command: Command, buffer: Gpa) -> Result<()> {
        let [status, ..] = self.l1.call(PROTOCOL, NestedCall::COMMAND.0, [command.0.into(), buffer.0, 0])?;
        Refusal::unless_success(Status(status as u32))
    }
}

impl Actor for Rig {
    fn read_bytes(&self, address: Gpa, bytes: &mut [u8]) -> Result<()> {
        Ok(self.l1.0.read_exact_at(bytes, address.0)?)
    }

    fn write_bytes(&self, address: Gpa, bytes: &[u8]) -> Result<()> {
        Ok(self.l1.0.write_all_at(bytes, address.0)?)
    }

    fn call(&self, protocol: u32, call: u32, arguments: [u64; 3]) -> Result<()> {
        self.l1.call(protocol, call, arguments).map(drop)
    }

    fn rmpadjust(&self, page: Gpa, adjustment: Adjustment) -> Result<RmpStatus> {
        self.l1.rmpadjust(page, adjustment)
    }

    fn can_read(&self, page: Gpa) -> Result<bool> {
        self.is_open(page, 1)
    }

    fn buffer(&self) -> Result<Gpa> {
        Ok(self.command_page)
    }
}
