//! The addresses that L1 has given to one guest.

use snp_abi::Frame;
use snp_abi::nested::{MAX_WINDOW_RANGES, WindowRange};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Ranges in the form of a memory map page: ascending, with gaps between them, and zeros after the last.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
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
