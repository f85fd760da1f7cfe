//! A guest's first page, which ties its image to the window: exactly, or by one offset.

use crate::error::require;
use crate::guest::Guest;
use crate::window::Placement;
use snp_abi::firmware::Status;
use snp_abi::nested::{MemoryMapPage, RELOCATION_LIMIT, WindowRange};
use snp_abi::report::GuestPolicy;
use snp_abi::{Frame, Gpa, PageSize};
use zerocopy::{FromZeros, IntoBytes};

/// Says where the image lies if its first page, `map`, is at `frame`. A relocatable one must lie whole in the window.
pub fn place(map: &MemoryMapPage, frame: Frame, guest: &Guest) -> Result<Placement, Status> {
    let Some(WindowRange { start, pages }) = map.relocatable_extent() else {
        return Ok(Placement::new_zeroed());
    };
    let huge = PageSize::Size2M;
    let is_below_limit =
        |first: Frame| first.checked_add(pages).is_some_and(|end| end.start() <= RELOCATION_LIMIT);
    let measured = Frame::starting_at(start).filter(|&first| first.is_aligned(huge) && is_below_limit(first));
    let fits = frame.is_aligned(huge) && is_below_limit(frame) && guest.window.contains(frame, pages);
    require(pages > 0 && measured.is_some() && fits, Status::INVALID_PARAM)?;
    Ok(Placement { offset: frame.start().0.wrapping_sub(start.0), first: frame.number(), pages })
}

/// Makes a relocatable image's `map` that of the true window. Then any map must describe exactly that window, and
/// accept the policy that L1 chose. Returns the boot vCPU's calling area.
pub fn accept(map: &mut MemoryMapPage, placement: Placement, guest: &Guest) -> Result<Gpa, Status> {
    if map.relocatable_extent().is_some() {
        map.version = MemoryMapPage::VERSION;
        map.range_count = guest.window.ranges().len() as u32;
        map.ranges = zerocopy::transmute!(guest.window);
        map.calling_area = Gpa(placement.moved(map.calling_area.0));
    }
    let exact = map.window() == Some(guest.window.ranges())
        && map.ranges.as_bytes() == guest.window.as_bytes()
        && map.debug_only <= 1
        && map.reserved.iter().all(|&byte| byte == 0);
    require(exact, Status::INVALID_PARAM)?;
    require(
        map.debug_only == 0 || guest.identity.policy.contains(GuestPolicy::DEBUG),
        Status::POLICY_FAILURE,
    )?;
    let is_own = |&frame: &Frame| guest.window.contains(frame, 1) && placement.measured(frame).is_some();
    Frame::starting_at(map.calling_area).filter(is_own).map(Frame::start).ok_or(Status::INVALID_PARAM)
}
