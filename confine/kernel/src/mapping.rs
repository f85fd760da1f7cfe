//! The system calls that change the address space.

use crate::process::Process;
use crate::regions::tail;
use confine_abi::calls::Arguments;
use confine_abi::shared::{Message, kind};
use confine_abi::{MAP_TOP, PAGE, Segment, USER};
use core::ops::Range;
use linux_raw_sys::general::*;
use syscalls::Errno;

/// The whole pages of `length` bytes at `start`, if the program may map them.
fn pages(start: u64, length: u64) -> Result<Range<u64>, Errno> {
    if !start.is_multiple_of(PAGE) {
        return Err(Errno::EINVAL);
    }
    let end = length.checked_next_multiple_of(PAGE).and_then(|length| start.checked_add(length));
    end.filter(|end| start >= USER.start && *end <= USER.end).map(|end| start..end).ok_or(Errno::ENOMEM)
}

fn require(condition: bool, errno: Errno) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(errno) }
}

fn anonymous(range: &Range<u64>, protection: u32) -> Segment {
    Segment { start: range.start, end: range.end, protection, ..Segment::default() }
}

impl Process {
    /// Anything that is accessible is readable: the RMP has no execute-only mask.
    fn protection(&mut self, asked: u64) -> Result<u32, Errno> {
        let asked = asked as u32;
        require(asked & !(PROT_READ | PROT_WRITE | PROT_EXEC) == 0, Errno::EINVAL)?;
        if asked & (PROT_WRITE | PROT_EXEC) == PROT_WRITE | PROT_EXEC {
            self.report_call(kind::WRITABLE_CODE, 0);
            return Err(Errno::EACCES);
        }
        Ok(if asked == 0 { 0 } else { asked | PROT_READ })
    }

    fn require_room(&self) -> Result<(), Errno> {
        require(!self.space.regions.is_full(), Errno::ENOMEM)
    }

    fn gap(&self, length: u64, top: u64) -> Result<Range<u64>, Errno> {
        let whole = length.checked_next_multiple_of(PAGE).ok_or(Errno::ENOMEM)?;
        pages(self.space.regions.find_gap(whole, top).ok_or(Errno::ENOMEM)?, whole)
    }

    pub fn mmap(&mut self, arguments: Arguments) -> Result<u64, Errno> {
        let [hint, length, protection, flags, _, offset] = arguments;
        let has = |flag: u32| flags as u32 & flag != 0;
        require(length > 0 && offset.is_multiple_of(PAGE) && has(MAP_SHARED | MAP_PRIVATE), Errno::EINVAL)?;
        let protection = self.protection(protection)?;
        self.require_room()?;
        // As Linux does, refuse what could never be backed, so that malloc can fail.
        let committed = protection & PROT_WRITE != 0 && !has(MAP_NORESERVE);
        require(!committed || length <= self.start.memory, Errno::ENOMEM)?;

        let range = match pages(hint, length) {
            Ok(range) if self.space.regions.is_free(&range) => range,
            Ok(_) if has(MAP_FIXED_NOREPLACE) => return Err(Errno::EEXIST),
            range if has(MAP_FIXED | MAP_FIXED_NOREPLACE) => range?,
            _ => self.gap(length, if has(MAP_32BIT) { 1 << 31 } else { MAP_TOP })?,
        };
        let mut region = anonymous(&range, protection);
        if !has(MAP_ANONYMOUS) {
            require(offset <= i64::MAX as u64, Errno::EOVERFLOW)?;
            let thread = self.thread().id;
            let request =
                Message { kind: kind::MAP, number: __NR_mmap, thread, arguments, ..Message::default() };
            let handle = Errno::from_ret(self.link().ask(&request, &[]) as usize)?;
            (region.handle, region.offset, region.limit) = (handle as u32, offset, u64::MAX);
        }
        self.space.map(region);
        Ok(range.start)
    }

    pub fn munmap(&mut self, start: u64, length: u64) -> Result<u64, Errno> {
        let range = pages(start, length).ok().filter(|_| length > 0).ok_or(Errno::EINVAL)?;
        if self.space.regions.at(start).is_some_and(|region| region.start < start && range.end < region.end) {
            self.require_room()?;
        }
        self.space.unmap(range);
        Ok(0)
    }

    fn mapped(&self, start: u64, length: u64) -> Result<Range<u64>, Errno> {
        let range = pages(start, length)?;
        require(self.space.regions.covers(&range, 0), Errno::ENOMEM).map(|()| range)
    }

    pub fn mprotect(&mut self, start: u64, length: u64, protection: u64) -> Result<u64, Errno> {
        let (range, protection) = (self.mapped(start, length)?, self.protection(protection)?);
        self.require_room()?;
        self.space.protect(range, protection);
        Ok(0)
    }

    /// Any other advice is only that.
    pub fn madvise(&mut self, start: u64, length: u64, advice: u32) -> Result<u64, Errno> {
        let range = self.mapped(start, length)?;
        if advice == MADV_DONTNEED {
            self.space.discard(range);
        }
        Ok(0)
    }

    pub fn mremap(&mut self, [start, old_length, length, flags, target, _]: Arguments) -> Result<u64, Errno> {
        const MOVE_TO: u32 = MREMAP_MAYMOVE | MREMAP_FIXED;
        let flags = flags as u32;
        require(
            matches!(flags, 0 | MREMAP_MAYMOVE | MOVE_TO) && old_length > 0 && length > 0,
            Errno::EINVAL,
        )?;
        let old = pages(start, old_length)?;
        let region =
            self.space.regions.at(start).filter(|region| old.end <= region.end).ok_or(Errno::EFAULT)?;
        require(length <= old_length.max(self.start.memory), Errno::ENOMEM)?;
        self.require_room()?;

        let fits = |new: &Range<u64>| new.end <= old.end || self.space.regions.is_free(&(old.end..new.end));
        let new = match (flags, pages(start, length).ok().filter(fits)) {
            (MOVE_TO, _) => pages(target, length)?,
            (_, Some(new)) if new.end > old.end => {
                self.space.map(Segment { end: new.end, ..tail(&region, old.end) });
                return Ok(start);
            }
            (_, Some(new)) => {
                self.space.unmap(new.end..old.end);
                return Ok(start);
            }
            (MREMAP_MAYMOVE, None) => self.gap(length, MAP_TOP)?,
            _ => return Err(Errno::ENOMEM),
        };
        require(new.end <= old.start || old.end <= new.start, Errno::EINVAL)?;
        let kept = old.end.min(start + (new.end - new.start));
        self.space.unmap(new.clone());
        self.space.unmap(kept..old.end);
        self.space.relocate(&region, start..kept, new.clone());
        Ok(new.start)
    }

    /// Returns the break, which stays as it is if it cannot move.
    pub fn brk(&mut self, wanted: u64) -> u64 {
        let size = wanted.checked_sub(self.start.heap).filter(|size| *size <= self.start.memory);
        if let Some(Ok(Range { end, .. })) = size.map(|size| pages(self.start.heap, size)) {
            let old = self.program_break.next_multiple_of(PAGE);
            if end <= old {
                self.space.unmap(end..old);
            } else if self.space.regions.is_free(&(old..end)) && self.require_room().is_ok() {
                self.space.map(anonymous(&(old..end), PROT_READ | PROT_WRITE));
            } else {
                return self.program_break;
            }
            self.program_break = wanted;
        }
        self.program_break
    }
}
