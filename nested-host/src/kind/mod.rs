//! What differs between the kinds of guest in a launch: how their memory moves.

mod keyed;
mod vmpl;

pub use keyed::OwnKey;
pub use vmpl::Window;

use crate::Error;
use crate::device::{self, Device};
use crate::pool::Pool;
use igvm_images::PlannedPage;
use nested_guest_abi::dedicated::DEDICATION_OFFSET;
use snp_abi::digest::PageType;
use snp_abi::nested_run::Range as MemoryRange;
use snp_abi::{Gpa, PAGE_SIZE, Page, PageSize};
use std::fmt::Debug;
use std::ops::Range;

/// The steps are in the order of a launch.
pub trait Kind: Debug + Sync {
    /// Takes memory from L1's pool for the guest's addresses `wanted`, creates the context and gives the memory up.
    fn take_memory(&self, launch: &Launch<'_>, wanted: &[Range<Gpa>]) -> Result<MemoryMap, Error>;

    /// Has every page measured, in order. The launch has started.
    fn add_pages(&self, launch: &Launch<'_>, memory: &MemoryMap) -> Result<(), Error>;

    /// L1's address of a vCPU's first VMSA.
    fn vmsa_place(&self, memory: &MemoryMap, vmsa: &PlannedPage) -> Gpa;

    /// Whether the pages that the launch does not add start out shared with L1.
    fn starts_shared(&self) -> bool;
}

/// A launch in progress.
pub struct Launch<'a> {
    pub device: &'a Device,
    pub pages: &'a [PlannedPage],
    pub cpuid: Page,
    pub dedication: Option<Page>,
    pub relocation: Option<Relocation>,
}

/// What a relocatable `vmpl` image is to get.
#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    /// In bytes, without the slice.
    pub memory: u64,
    /// Linux needs one below 1 MiB.
    pub slice: bool,
}

impl Launch<'_> {
    /// The error for a guest that finds no room for `size` bytes, `low` of them below 4 GiB.
    fn pool_full(&self, size: u64, low: Option<u64>) -> Error {
        let pool = self.device.call(device::POOL_STATUS, "look at the pool", Pool::default());
        pool.map_or_else(|error| error, |pool| Error::PoolFull { size, low, pool })
    }

    /// An image leaves its CPUID page to the VMM, and the one that names its dedicated vCPUs.
    fn contents<'a>(&'a self, page: &'a PlannedPage) -> &'a Page {
        let offset = page.frame.start().0.wrapping_sub(self.pages[0].frame.start().0);
        match (page.page_type, &self.dedication) {
            (PageType::CPUID, _) => &self.cpuid,
            (PageType::UNMEASURED, Some(dedication)) if offset == DEDICATION_OFFSET => dedication,
            _ => page.contents(),
        }
    }
}

/// The guest's addresses that have memory, in ascending order, and L1's addresses behind them.
#[derive(Debug)]
pub struct MemoryMap {
    pub ranges: Vec<MemoryRange>,
    /// From the file's addresses to the guest's, modulo 2^64.
    offset: u64,
}

impl MemoryMap {
    /// `place` gives L1's address for each range's start.
    fn new(ranges: &[Range<Gpa>], mut place: impl FnMut(&Range<Gpa>) -> Gpa) -> Self {
        let pages = |range: &Range<Gpa>| (range.end.0 - range.start.0) / PAGE_SIZE as u64;
        let backed =
            |range: &Range<Gpa>| MemoryRange { guest: range.start, l1: place(range), pages: pages(range) };
        Self { ranges: ranges.iter().map(backed).collect(), offset: 0 }
    }

    /// The guest's address of a page of its image.
    fn address_of(&self, page: &PlannedPage) -> Gpa {
        Gpa(page.frame.start().0.wrapping_add(self.offset))
    }

    /// L1's address of one of the guest's.
    pub fn backing(&self, address: Gpa) -> Option<Gpa> {
        self.ranges.iter().find_map(|range| {
            let offset = address.0.checked_sub(range.guest.0)?;
            (offset / (PAGE_SIZE as u64) < range.pages).then(|| Gpa(range.l1.0 + offset))
        })
    }
}

/// The start of `pages`, if it is a whole 2 MiB page of ordinary or of unmeasured memory. Launching that as one
/// gives the same digest in a 512th of the commands.
fn huge_page(pages: &[PlannedPage]) -> Option<&[PlannedPage]> {
    let is_bulk = |page: &PlannedPage| matches!(page.page_type, PageType::NORMAL | PageType::UNMEASURED);
    let first = pages.first().filter(|page| page.frame.is_aligned(PageSize::Size2M) && is_bulk(page))?;
    let huge = pages.get(..PageSize::Size2M.pages() as usize)?;
    let mut frames = first.frame.span(PageSize::Size2M.pages());
    let fits = |page: &PlannedPage| {
        frames.next() == Some(page.frame) && page.page_type == first.page_type && !page.shared
    };
    huge.iter().all(fits).then_some(huge)
}
