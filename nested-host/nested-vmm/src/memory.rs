//! The guest's memory as the VMM may see it: only the pages that are shared now.
//!
//! A [`GuestAddress`] is the guest's and a [`Gpa`] is L1's. Only a [`Region`] leads from one to the other.

use crate::backend::Backend;
use snp_abi::{Gpa, PAGE_SIZE};
use std::ops::Range;
use vm_memory::guest_memory::Result;
use vm_memory::{
    Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryRegion, GuestMemoryRegionBytes,
    MemoryRegionAddress, MmapRegion, VolatileMemory, VolatileSlice,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub struct Region {
    start: GuestAddress,
    backing: Gpa,
    mapping: MmapRegion,
    /// For each page. The driver has at least these as shared, so no access through here can fault.
    shared: Vec<bool>,
}

impl Region {
    pub fn new(start: GuestAddress, backing: Gpa, mapping: MmapRegion) -> Self {
        Self { start, backing, shared: vec![false; mapping.size() / PAGE_SIZE], mapping }
    }

    /// For a region that starts out shared, as a `keyed` guest's does but for the pages of its launch.
    pub fn shared_but(mut self, private: impl IntoIterator<Item = GuestAddress>) -> Self {
        self.shared.fill(true);
        for page in private {
            if let Some(offset) = self.to_region_addr(page) {
                self.shared[offset.0 as usize / PAGE_SIZE] = false;
            }
        }
        self
    }

    fn backing_of(&self, page: usize) -> Gpa {
        Gpa(self.backing.0 + (page * PAGE_SIZE) as u64)
    }
}

impl GuestMemoryRegion for Region {
    type B = ();

    fn len(&self) -> u64 {
        self.mapping.size() as u64
    }

    fn start_addr(&self) -> GuestAddress {
        self.start
    }

    fn bitmap(&self) {}

    fn get_slice(&self, offset: MemoryRegionAddress, count: usize) -> Result<VolatileSlice<'_>> {
        let offset = offset.0 as usize;
        let slice = self.mapping.get_slice(offset, count)?;
        match self.shared[offset / PAGE_SIZE..(offset + count).div_ceil(PAGE_SIZE)].contains(&false) {
            true => Err(GuestMemoryError::InvalidBackendAddress),
            false => Ok(slice),
        }
    }
}

impl GuestMemoryRegionBytes for Region {}

/// Changing a page's state takes `&mut self`, so no access is in progress meanwhile.
pub struct Memory(pub Vec<Region>);

impl GuestMemoryBackend for Memory {
    type R = Region;

    fn iter(&self) -> impl Iterator<Item = &Region> {
        self.0.iter()
    }
}

impl Memory {
    pub fn get<T: FromBytes + IntoBytes>(&self, address: GuestAddress) -> Option<T> {
        let mut value = T::new_zeroed();
        self.read_slice(value.as_mut_bytes(), address).ok().map(|()| value)
    }

    /// Writes all of `value` or nothing.
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, address: GuestAddress, value: &T) -> Option<()> {
        let bytes = value.as_bytes();
        self.check_range(address, bytes.len()).then(|| self.write_slice(bytes, address).ok())?
    }

    /// L1's address of a page of the guest, shared or not.
    pub fn backing(&self, address: GuestAddress) -> Option<Gpa> {
        let (region, offset) = self.to_region_addr(address)?;
        region.backing.checked_add(offset.0)
    }

    /// Changes the state of the pages with these numbers, which must lie in one region.
    pub fn set_shared(&mut self, backend: &dyn Backend, pages: Range<u64>, shared: bool) -> Option<()> {
        let (region, range) = self.0.iter_mut().find_map(|region| {
            let first = region.start.0 / PAGE_SIZE as u64;
            let range = pages.start.checked_sub(first)? as usize..pages.end.checked_sub(first)? as usize;
            region.shared.get(range.clone()).is_some().then_some((region, range))
        })?;
        let backing = region.backing_of(range.start)..region.backing_of(range.end);
        let states = &mut region.shared[range];
        if states.contains(&!shared) {
            // After a failure the pages may be in either state.
            states.fill(false);
            backend.set_shared(backing, shared).ok()?;
            states.fill(shared);
        }
        Some(())
    }
}
