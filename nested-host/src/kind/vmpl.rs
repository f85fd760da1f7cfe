//! A `vmpl` guest lives in a window of L1's own addresses, which the SVSM takes from L1 and measures in place.

use super::{Kind, Launch, MemoryMap, Relocation, huge_page};
use crate::Error;
use crate::device::{self, extent};
use crate::pool::Room;
use igvm_images::PlannedPage;
use nested_guest_abi::board::{DEFAULT_MEMORY, LOW_POOL, LOW_SLICE};
use rustix::io::Errno;
use snp_abi::digest::PageType;
use snp_abi::firmware::Status;
use snp_abi::{Gpa, HUGE_PAGE_SIZE, PAGE_SIZE};
use std::ops::Range;

#[derive(Debug)]
pub struct Window;

fn claim(launch: &Launch<'_>, range: &Range<Gpa>) -> Result<(), Error> {
    let claimed = launch.device.call(device::CLAIM_MEMORY, "claim the guest's memory", extent(range));
    claimed.map(drop).map_err(|error| match error.errno() {
        Some(Errno::ADDRNOTAVAIL) => Error::OutsidePool(range.clone()),
        Some(Errno::ADDRINUSE) => Error::WindowInUse(range.clone()),
        _ => error,
    })
}

/// The highest that is free, since an image at the default base has the lowest.
fn claim_slice(launch: &Launch<'_>) -> Result<Range<Gpa>, Error> {
    let mut slice = Gpa(LOW_POOL.end - LOW_SLICE)..Gpa(LOW_POOL.end);
    loop {
        match claim(launch, &slice) {
            Err(Error::WindowInUse(_)) if slice.start.0 > LOW_POOL.start => {
                slice = Gpa(slice.start.0 - LOW_SLICE)..slice.start;
            }
            // There are more slices than VMPLs.
            Err(Error::WindowInUse(_)) => return Err(Error::NoFreeVmpl),
            claimed => return claimed.map(|()| slice),
        }
    }
}

/// Claims a window anywhere for an image that lies within `image`.
fn claim_room(launch: &Launch<'_>, image: &Range<Gpa>, wanted: Relocation) -> Result<MemoryMap, Error> {
    let [start, least] = extent(image);
    let end = launch.pages.iter().map(|page| page.frame.start().0 + 1).max().unwrap_or(start);
    let unit = HUGE_PAGE_SIZE as u64;
    let room = Room {
        size: wanted.memory,
        // Linux keeps its bounce buffers below 4 GiB. It gets no more there than that needs, since that part is scarce.
        first_size: wanted.memory.min(DEFAULT_MEMORY).max(least.next_multiple_of(unit)),
        image_size: (end - start).next_multiple_of(unit),
        ..Room::default()
    };
    let mut window = Vec::from_iter(wanted.slice.then(|| claim_slice(launch)).transpose()?);
    let claimed = launch.device.call(device::CLAIM_ROOM, "claim the guest's memory", room);
    let Room { ranges, .. } = claimed.map_err(|error| match error.errno() {
        Some(Errno::NOSPC) => launch.pool_full(room.size, Some(room.first_size)),
        _ => error,
    })?;
    let used = ranges.iter().take_while(|[_, size]| *size > 0);
    window.extend(used.map(|&[start, size]| Gpa(start)..Gpa(start + size)));
    Ok(MemoryMap { offset: ranges[0][0].wrapping_sub(start), ..MemoryMap::new(&window, |range| range.start) })
}

/// Launches the start of `pages` in one call, and says how many pages that was.
fn add_some(launch: &Launch<'_>, memory: &MemoryMap, pages: &[PlannedPage]) -> Result<usize, Error> {
    let page_type = pages[0].page_type;
    let action = match page_type {
        PageType::VMSA => "add a vCPU to the guest",
        PageType::CPUID => "add the CPUID page to the guest",
        _ => "add a page to the guest",
    };
    let Gpa(start) = memory.address_of(&pages[0]);
    let update = |is_huge: bool| {
        let fields = [start, u64::from(is_huge) << 32 | u64::from(page_type.0)];
        launch.device.call(device::LAUNCH_UPDATE, action, fields)
    };
    let starts_range =
        |page: &PlannedPage| memory.ranges.iter().any(|range| range.guest == memory.address_of(page));
    let continues = |page: &PlannedPage, next: &PlannedPage| {
        next.page_type == page_type && page.frame.checked_add(1) == Some(next.frame) && !starts_range(next)
    };
    let run = &pages[..1 + pages.windows(2).take_while(|pair| continues(&pair[0], &pair[1])).count()];
    if page_type == PageType::NORMAL && run.len() > 1 {
        let size = (run.len() * PAGE_SIZE) as u64;
        return launch.device.call(device::LAUNCH_MEMORY, action, [start, size]).map(|_| run.len());
    }
    match huge_page(run).map(|huge| update(true).map(|_| huge.len())) {
        // The SVSM may keep these pages apart.
        None | Some(Err(Error::Firmware { status: Status::INVALID_PAGE_SIZE, .. })) => {
            update(false).map(|_| 1)
        }
        Some(added) => added,
    }
}

impl Kind for Window {
    fn take_memory(&self, launch: &Launch<'_>, wanted: &[Range<Gpa>]) -> Result<MemoryMap, Error> {
        let memory = match launch.relocation {
            Some(relocation) => claim_room(launch, &wanted[0], relocation)?,
            None => {
                wanted.iter().try_for_each(|range| claim(launch, range))?;
                MemoryMap::new(wanted, |range| range.start)
            }
        };
        // A claim starts as zeros.
        for page in launch.pages.iter().filter(|page| launch.contents(page) != &[0; PAGE_SIZE]) {
            launch.device.write_memory(memory.address_of(page), launch.contents(page))?;
        }
        launch.device.call(device::CREATE, "create the guest", ())?;
        launch.device.call(device::GIVE_MEMORY, "give up the guest's memory", ())?;
        Ok(memory)
    }

    fn add_pages(&self, launch: &Launch<'_>, memory: &MemoryMap) -> Result<(), Error> {
        // The memory map goes alone. LAUNCH_START has accepted the policy, so only that can be at odds with it.
        let (map, mut rest) = launch.pages.split_at(1);
        add_some(launch, memory, map).map_err(|error| match error {
            Error::Firmware { status: Status::POLICY_FAILURE, .. } => Error::DebugImage,
            Error::Firmware { status: Status::INVALID_PARAM, .. } if launch.relocation.is_some() => {
                Error::NoRelocation
            }
            other => other,
        })?;
        while !rest.is_empty() {
            rest = &rest[add_some(launch, memory, rest)?..];
        }
        Ok(())
    }

    fn vmsa_place(&self, memory: &MemoryMap, vmsa: &PlannedPage) -> Gpa {
        memory.address_of(vmsa)
    }

    fn starts_shared(&self) -> bool {
        false
    }
}
