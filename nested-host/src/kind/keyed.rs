//! A `keyed` guest has addresses from 0. L1 lends it any memory, and the real AMD-SP measures its pages.

use super::{Kind, Launch, MemoryMap, huge_page};
use crate::Error;
use crate::device::{self, extent};
use igvm_images::PlannedPage;
use rustix::io::Errno;
use snp_abi::{Gpa, HUGE_PAGE_SIZE, PAGE_SIZE, Page};
use std::ops::Range;

#[derive(Debug)]
pub struct OwnKey;

impl OwnKey {
    /// The bytes that a guest takes from L1's pool. The last 2 MiB hold its VMSAs and its context.
    pub fn footprint(memory: &[Range<Gpa>]) -> u64 {
        memory.iter().map(|range| extent(range)[1]).sum::<u64>() + HUGE_PAGE_SIZE as u64
    }
}

impl Kind for OwnKey {
    fn take_memory(&self, launch: &Launch<'_>, wanted: &[Range<Gpa>]) -> Result<MemoryMap, Error> {
        let size = Self::footprint(wanted);
        let created = launch.device.call(device::KEYED_CREATE, "create the guest", [0, size]);
        let [mut next, _] = created.map_err(|error| match error.errno() {
            Some(Errno::OPNOTSUPP) => Error::NoNestedSnp,
            Some(Errno::NOSPC) => launch.pool_full(size, None),
            _ => error,
        })?;
        Ok(MemoryMap::new(wanted, |range| {
            let start = Gpa(next);
            next += extent(range)[1];
            start
        }))
    }

    fn add_pages(&self, launch: &Launch<'_>, memory: &MemoryMap) -> Result<(), Error> {
        for range in &memory.ranges {
            let fields = [range.guest.0, range.l1.0, range.pages * PAGE_SIZE as u64];
            launch.device.call(device::KEYED_MAP, "map the guest's memory", fields)?;
        }
        let mut pages = launch.pages;
        while let Some(page) = pages.first() {
            let address = page.frame.start();
            let place = page.vcpu.map(|_| self.vmsa_place(memory, page)).or_else(|| memory.backing(address));
            let place = place.ok_or_else(|| Error::Image(format!("the VMSA at {address} is no vCPU's")))?;
            let add = |run: &[PlannedPage]| {
                let contents: Vec<Page> = run.iter().map(|page| *launch.contents(page)).collect();
                launch.device.add_keyed_page(page, place, &contents).map(|()| run.len())
            };
            let added = match huge_page(pages).map(add) {
                // The host may have no 2 MiB page there.
                Some(Err(error)) if error.errno() == Some(Errno::MSGSIZE) => add(&pages[..1]),
                Some(added) => added,
                None => add(&pages[..1]),
            };
            pages = &pages[added?..];
        }
        Ok(())
    }

    /// After the guest's memory, and one page on, since no VMSA may lie on a 2 MiB boundary.
    fn vmsa_place(&self, memory: &MemoryMap, vmsa: &PlannedPage) -> Gpa {
        let end = memory.ranges.last().map_or(0, |last| last.l1.0 + last.pages * PAGE_SIZE as u64);
        Gpa(end + (u64::from(vmsa.vcpu.unwrap_or(0)) + 1) * PAGE_SIZE as u64)
    }

    fn starts_shared(&self) -> bool {
        true
    }
}
