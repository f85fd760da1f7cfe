//! `poll` and `select`, which name the program's descriptors inside their buffers.

use super::descriptors::{Descriptors, Open, errno};
use super::request::Request;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::sync::Arc;
use syscalls::{Errno, Sysno};
use zerocopy::FromBytes;

pub const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// What each of `select`'s sets asks for, and what counts as an answer.
const SETS: [(PollFlags, PollFlags); 3] = [
    (PollFlags::IN, PollFlags::IN.union(PollFlags::HUP).union(PollFlags::ERR)),
    (PollFlags::OUT, PollFlags::OUT.union(PollFlags::ERR)),
    (PollFlags::PRI, PollFlags::PRI),
];

pub fn is_ready(file: &Open, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(&file.fd, events)], Some(&AT_ONCE)) == Ok(1)
}

/// One descriptor that is waited for.
struct Interest {
    /// `None` if it is not open.
    file: Option<Arc<Open>>,
    events: PollFlags,
    /// The argument that names it, and its item or bit there.
    place: (usize, usize),
}

pub struct Waiting {
    interests: Vec<Interest>,
    timeout: Option<Timespec>,
}

fn timeout(request: &Request) -> Result<Option<Timespec>, Errno> {
    let (at, unit) = match (request.call.number, request.arguments[2] as i64) {
        (Sysno::poll, time) => {
            return Ok(
                (time >= 0).then(|| Timespec { tv_sec: time / 1000, tv_nsec: time % 1000 * 1_000_000 })
            );
        }
        (Sysno::ppoll, _) => (2, 1),
        (Sysno::select, _) => (4, 1000),
        _ => (4, 1),
    };
    let Ok([seconds, fraction]) = <[i64; 2]>::read_from_bytes(request.bytes(at)) else { return Ok(None) };
    let second = 1_000_000_000 / unit;
    let tv_sec = seconds.checked_add(fraction / second).filter(|_| seconds >= 0 && fraction >= 0);
    Ok(Some(Timespec { tv_sec: tv_sec.ok_or(Errno::EINVAL)?, tv_nsec: fraction % second * unit }))
}

impl Waiting {
    pub fn new(request: &Request, descriptors: &Descriptors) -> Result<Self, Errno> {
        let mut interests = Vec::new();
        if matches!(request.call.number, Sysno::poll | Sysno::ppoll) {
            for (item, &[a, b, c, d, low, high, ..]) in request.bytes(0).as_chunks::<8>().0.iter().enumerate()
            {
                let Ok(number) = u64::try_from(i32::from_le_bytes([a, b, c, d])) else { continue };
                let (file, events) =
                    (descriptors.get(number).ok().map(|entry| entry.file), u16::from_le_bytes([low, high]));
                interests.push(Interest {
                    file,
                    events: PollFlags::from_bits_truncate(events),
                    place: (0, item),
                });
            }
        } else {
            for (at, (events, _)) in (1..).zip(SETS) {
                let set = request.bytes(at);
                let bits = 0..(set.len() * 8).min(request.arguments[0] as usize);
                for bit in bits.filter(|bit| set[bit / 8] >> (bit % 8) & 1 != 0) {
                    interests.push(Interest {
                        file: Some(descriptors.get(bit as u64)?.file),
                        events,
                        place: (at, bit),
                    });
                }
            }
        }
        Ok(Self { interests, timeout: timeout(request)? })
    }

    pub fn may_block(&self) -> bool {
        self.timeout != Some(AT_ONCE)
    }

    /// Waits, if `patient`, and leaves the answers in the request's buffers.
    pub fn wait(&self, request: &mut Request, patient: bool) -> Result<u64, Errno> {
        let open = self.interests.iter().filter_map(|it| Some(PollFd::new(&it.file.as_ref()?.fd, it.events)));
        let mut files: Vec<_> = open.collect();
        poll(&mut files, if patient { self.timeout.as_ref() } else { Some(&AT_ONCE) }).map_err(errno)?;

        let polls = matches!(request.call.number, Sysno::poll | Sysno::ppoll);
        match polls {
            true => request.buffers[0]
                .iter_mut()
                .flat_map(|list| list.chunks_exact_mut(8))
                .for_each(|item| item[6..].fill(0)),
            false => request.buffers[1..4].iter_mut().flatten().for_each(|set| set.fill(0)),
        }
        let (mut answers, mut ready) = (files.iter().map(PollFd::revents), 0);
        for Interest { file, place: (at, index), .. } in &self.interests {
            let answer = file.as_ref().and_then(|_| answers.next()).unwrap_or(PollFlags::NVAL);
            let Some(buffer) = &mut request.buffers[*at] else { continue };
            if polls && !answer.is_empty() {
                buffer[index * 8 + 6..][..2].copy_from_slice(&answer.bits().to_le_bytes());
                ready += 1;
            } else if !polls && answer.intersects(SETS[at - 1].1) {
                buffer[index / 8] |= 1 << (index % 8);
                ready += 1;
            }
        }
        Ok(ready)
    }
}
