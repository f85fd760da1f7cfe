//! The buffers of a chain in one direction, as one run of bytes in the guest's shared memory.
//!
//! The guest can change them at any time. So what a device interprets, it copies first, and only data that it
//! passes on unread goes straight between them and a file.

use std::ops::Range;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

#[derive(Default)]
pub struct Buffers<'a> {
    slices: Vec<VolatileSlice<'a>>,
    length: usize,
}

impl<'a> Buffers<'a> {
    pub fn push(&mut self, slice: VolatileSlice<'a>) {
        self.length += slice.len();
        self.slices.push(slice);
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// Where the bytes in `range` lie, as far as there are any.
    pub fn part(&self, range: Range<usize>) -> impl Iterator<Item = VolatileSlice<'a>> {
        let mut end = 0;
        self.slices.iter().filter_map(move |slice| {
            let start = end;
            end += slice.len();
            let first = range.start.max(start);
            let count = range.end.min(end).checked_sub(first).filter(|&count| count > 0)?;
            slice.subslice(first - start, count).ok()
        })
    }

    /// A copy of the first bytes.
    pub fn header<T: FromBytes + IntoBytes>(&self) -> Option<T> {
        let mut header = T::new_zeroed();
        (self.read(0, header.as_mut_bytes()) == size_of::<T>()).then_some(header)
    }

    /// A copy of all bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        self.read(0, &mut bytes);
        bytes
    }

    /// Copies as many bytes from `start` on as there are and as fit, and returns how many.
    pub fn read(&self, start: usize, bytes: &mut [u8]) -> usize {
        self.part(start..start + bytes.len()).fold(0, |done, slice| done + slice.copy_to(&mut bytes[done..]))
    }

    /// Writes all of `bytes` from `start` on, or nothing.
    pub fn write(&self, start: usize, bytes: &[u8]) -> Option<()> {
        let end = start.checked_add(bytes.len()).filter(|&end| end <= self.length)?;
        let mut rest = bytes;
        for slice in self.part(start..end) {
            slice.copy_from(rest);
            rest = &rest[slice.len()..];
        }
        Some(())
    }
}
