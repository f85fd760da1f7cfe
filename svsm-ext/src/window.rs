//! The addresses that L1 has given to one guest.

use snp_abi::nested::{MAX_WINDOW_RANGES, WindowRange};
use snp_abi::{Frame, Gpa};
use zerocopy::{ByteEq, ByteHash, FromBytes, FromZeros, Immutable, IntoBytes};

/// Ranges in the form of a memory map page: ascending, with gaps between them, and zeros after the last.
#[derive(Clone, Copy, ByteEq, ByteHash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Window([WindowRange; MAX_WINDOW_RANGES]);

fn end(range: &WindowRange) -> u64 {
    range.start.frame().number().saturating_add(range.pages)
}

impl Window {
    pub fn ranges(&self) -> &[WindowRange] {
        self.0.split(|range| range.pages == 0).next().unwrap_or_default()
    }

    /// The first page whose number is at least `number`, and how many follow without a gap, itself included.
    pub fn run_from(&self, number: u64) -> Option<(Frame, u64)> {
        let range = self.ranges().iter().find(|range| number < end(range))?;
        let first = number.max(range.start.frame().number());
        Some((Frame::from_number(first)?, end(range).saturating_sub(first)))
    }

    pub fn contains(&self, frame: Frame, pages: u64) -> bool {
        self.run_from(frame.number()).is_some_and(|(first, run)| first == frame && run >= pages)
    }

    /// This window with more pages, none of which it has yet, or `None` if that takes too many ranges.
    pub fn with(&self, frame: Frame, pages: u64) -> Option<Self> {
        let added = WindowRange { start: frame.start(), pages };
        let side = |before| self.ranges().iter().filter(move |range| (range.start < added.start) == before);
        let mut window = Self::new_zeroed();
        let mut slots = window.0.iter_mut();
        let mut last: Option<&mut WindowRange> = None;
        for range in side(true).chain([&added]).chain(side(false)) {
            match &mut last {
                Some(last) if end(last) == range.start.frame().number() => {
                    last.pages = last.pages.checked_add(range.pages)?;
                }
                _ => {
                    let slot = slots.next()?;
                    *slot = *range;
                    last = Some(slot);
                }
            }
        }
        Some(window)
    }
}

/// Where an image lies in its window. All zeros for one that lies at the addresses that it is measured at.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Placement {
    /// From the file's addresses to the window's, modulo 2^64.
    pub offset: u64,
    /// The number of the image's first page in the window.
    pub first: u64,
    /// How many pages the image declares. No other may be launched.
    pub pages: u64,
}

impl Placement {
    /// The window's address for one of the file's.
    pub fn moved(self, address: u64) -> u64 {
        address.wrapping_add(self.offset)
    }

    /// The address at which a page of the window enters the digest, if it may be launched.
    pub fn measured(self, frame: Frame) -> Option<Gpa> {
        let inside = self.pages == 0 || frame.number().wrapping_sub(self.first) < self.pages;
        inside.then(|| Gpa(frame.start().0.wrapping_sub(self.offset)))
    }
}
