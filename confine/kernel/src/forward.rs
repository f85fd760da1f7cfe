//! Calls that go to the host: copying their buffers into a slot and out of it, in pieces if need be.

use crate::dispatch::{Outcome, Served};
use crate::process::Process;
use crate::threads::Wait;
use alloc::vec;
use alloc::vec::Vec;
use confine_abi::calls::{Argument, Arguments, Call, MAX_PATH, MAX_POINTED, Size};
use confine_abi::shared::{Message, SLOT_BYTES, Slot, kind, state};
use confine_abi::{NEVER, signal_bit};
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::{SIGPIPE, UIO_MAXIOV};
use syscalls::{Errno, Sysno};
use zerocopy::IntoBytes;

/// Linux moves no more in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;

/// What a buffer whose size is negotiable leaves for a call's other buffers.
const SPARE: usize = 2 * MAX_POINTED;

/// How much of a buffer a trace shows.
const PREVIEW: usize = 32;

/// A forwarded call in progress.
pub struct Transfer {
    call: Call,
    arguments: Arguments,
    /// How many bytes of its stream the earlier pieces moved, the current one offers, and there are in all.
    done: u64,
    offered: u64,
    total: u64,
    /// The host has been told to interrupt it, so no further piece follows.
    interrupted: bool,
}

impl Transfer {
    /// A stream that fails after its first piece is just short.
    fn fail(&self, errno: Errno) -> Served {
        let restarts = !matches!(
            self.call.number,
            Sysno::poll
                | Sysno::ppoll
                | Sysno::select
                | Sysno::pselect6
                | Sysno::epoll_wait
                | Sysno::epoll_pwait
        );
        match (self.done, errno) {
            (0, Errno::EINTR) if restarts => Err(Errno::ERESTARTSYS),
            (0, _) => Err(errno),
            (done, _) => Ok(Outcome::Done(done)),
        }
    }
}

/// The addresses and lengths of `length` bytes of `runs`, after the first `skip`.
fn window(runs: &[[u64; 2]], mut skip: u64, length: usize) -> impl Iterator<Item = (u64, usize)> {
    let mut left = length as u64;
    runs.iter().map(move |&[address, size]| {
        let skipped = skip.min(size);
        let taken = (size - skipped).min(left);
        (skip, left) = (skip - skipped, left - taken);
        (address.wrapping_add(skipped), taken as usize)
    })
}

impl Process {
    pub fn forward(&mut self, call: Call, arguments: Arguments) -> Served {
        let mask = match call.number {
            Sysno::ppoll => arguments[3],
            Sysno::epoll_pwait => arguments[4],
            Sysno::pselect6 => self.space.read_optional(arguments[5])?.unwrap_or(0),
            _ => 0,
        };
        self.block_meanwhile(mask)?;
        match call.number {
            Sysno::close => self.end_transfers_on(arguments[0]),
            Sysno::dup2 | Sysno::dup3 if arguments[0] != arguments[1] => self.end_transfers_on(arguments[1]),
            _ => {}
        }
        self.pump(
            self.current,
            Transfer { call, arguments, done: 0, offered: 0, total: 0, interrupted: false },
        )
    }

    /// Makes the current piece the last, since the next would go to whichever file has that number by then.
    fn end_transfers_on(&mut self, descriptor: u64) {
        for thread in &mut self.threads {
            if let Some(Wait::Host(transfer)) = &mut thread.wait
                && transfer.arguments[0] == descriptor
            {
                transfer.total = transfer.done + transfer.offered;
            }
        }
    }

    /// Has a blocked call make way for a signal. Its thread goes on waiting for the reply.
    pub fn interrupt(&mut self, index: usize, mut transfer: Transfer) -> Served {
        if !core::mem::replace(&mut transfer.interrupted, true) {
            let thread = self.threads[index].id;
            self.link().tell(kind::INTERRUPT, thread, [0; _]);
        }
        Ok(Outcome::Wait(Wait::Host(transfer), NEVER))
    }

    /// Goes on with each blocked call whose reply has come.
    pub fn resume_transfers(&mut self) {
        for slot in self.link().shared.late.iter().filter(|slot| slot.state.load(SeqCst) == state::DONE) {
            let id = slot.message().thread;
            let index =
                self.threads.iter().position(|thread| thread.id == id).expect("a blocked thread lives");
            let Some(Wait::Host(mut transfer)) = self.threads[index].wait.take() else {
                panic!("the host answered thread {id}, which has no blocked call")
            };
            let served = match self.collect(index, &mut transfer, slot) {
                Some(served) => served,
                None if transfer.interrupted => transfer.fail(Errno::EINTR),
                None => self.pump(index, transfer),
            };
            self.conclude(index, served);
        }
    }

    /// Sends pieces until the call ends or blocks.
    fn pump(&mut self, index: usize, mut transfer: Transfer) -> Served {
        loop {
            let (mut message, data) = match self.marshal(&mut transfer) {
                Ok(request) => request,
                Err(errno) => return transfer.fail(errno),
            };
            message.thread = self.threads[index].id;
            if !self.link().submit(&message, &data) {
                return Ok(Outcome::Wait(Wait::Host(transfer), NEVER));
            }
            let slot = &self.link().shared.request;
            if let Some(served) = self.collect(index, &mut transfer, slot) {
                return served;
            }
        }
    }

    /// Where in the program's memory the buffer of argument `at` lies.
    fn runs(&mut self, size: Size, at: usize, arguments: &Arguments) -> Result<Vec<[u64; 2]>, Errno> {
        let length = match size {
            Size::Vector(count) if arguments[count] > UIO_MAXIOV.into() => return Err(Errno::EINVAL),
            Size::Vector(count) => {
                let mut runs = vec![[0; 2]; arguments[count] as usize];
                return self.space.read_into(arguments[at], runs.as_mut_bytes()).map(|()| runs);
            }
            Size::Stream(count) => arguments[count],
            _ if arguments[at] == 0 => 0,
            Size::Fixed(size) => size as u64,
            Size::Items(count, size) => arguments[count].saturating_mul(size as u64),
            Size::Bits(count) => arguments[count].div_ceil(64) * 8,
            Size::Pointed => self.space.read::<u32>(arguments[at + 1])?.min(MAX_POINTED as u32).into(),
        };
        Ok(vec![[arguments[at], length]])
    }

    fn marshal(&mut self, transfer: &mut Transfer) -> Result<(Message, Vec<u8>), Errno> {
        let (number, arguments, done) = (transfer.call.number.id() as u32, transfer.arguments, transfer.done);
        let mut message = Message { kind: kind::CALL, number, arguments, done, ..Message::default() };
        let mut data = Vec::new();
        for (at, &argument) in transfer.call.arguments.iter().enumerate() {
            let start = data.len();
            if matches!(argument, Argument::Path | Argument::Text) && arguments[at] != 0 {
                self.space.read_string(arguments[at], MAX_PATH, &mut data)?;
                message.lengths[at] = (data.len() - start) as u32;
            }
            let Some(size) = argument.size() else { continue };
            let runs = self.runs(size, at, &arguments)?;
            let total = runs.iter().fold(0u64, |sum, run| sum.saturating_add(run[1])).min(MAX_TRANSFER);
            let (skip, length) = match (argument, size) {
                (_, Size::Stream(_) | Size::Vector(_)) => {
                    let room =
                        if transfer.call.arguments.len() > 4 { SLOT_BYTES - SPARE } else { SLOT_BYTES };
                    (transfer.total, transfer.offered) = (total, total.saturating_sub(done).min(room as u64));
                    (done, transfer.offered as usize)
                }
                (Argument::Out(_), Size::Items(_, item)) => {
                    (0, (total as usize).min((SLOT_BYTES - start) / item * item))
                }
                _ if start as u64 + total > SLOT_BYTES as u64 => return Err(Errno::EINVAL),
                _ => (0, total as usize),
            };
            message.lengths[at] = length as u32;
            for (address, length) in window(&runs, skip, length) {
                if !matches!(argument, Argument::In(_)) {
                    // Found out afterwards, this would lose what the call has consumed.
                    self.space.check_writable(address, length)?;
                }
                if argument.is_input() {
                    let end = data.len();
                    data.resize(end + length, 0);
                    self.space.read_into(address, &mut data[end..])?;
                }
            }
        }
        Ok((message, data))
    }

    /// Takes the reply and frees the slot. `None` if another piece is due.
    fn collect(&mut self, index: usize, transfer: &mut Transfer, slot: &Slot) -> Option<Served> {
        let reply = slot.message();
        let mut data = vec![0; reply.lengths.iter().sum::<u32>() as usize];
        slot.read(&mut data);
        slot.state.store(state::FREE, SeqCst);
        let result = Errno::from_ret(reply.result as usize);
        match result.and_then(|count| self.copy_out(transfer, &reply, &data).map(|()| count as u64)) {
            Err(errno) => {
                if errno == Errno::EPIPE && reply.more != 0 {
                    self.threads[index].pending |= signal_bit(SIGPIPE);
                }
                Some(transfer.fail(errno))
            }
            Ok(count) => {
                transfer.done += count;
                let goes_on = reply.more != 0 && count == transfer.offered && transfer.done < transfer.total;
                (!goes_on).then_some(Ok(Outcome::Done(transfer.done)))
            }
        }
    }

    fn copy_out(&mut self, transfer: &Transfer, reply: &Message, mut data: &[u8]) -> Result<(), Errno> {
        for (at, argument) in transfer.call.arguments.iter().enumerate() {
            let Some(size) = argument.size().filter(|_| reply.lengths[at] != 0) else { continue };
            let output = data.split_off(..reply.lengths[at] as usize).ok_or(Errno::EIO)?;
            let skip = if matches!(size, Size::Stream(_) | Size::Vector(_)) { transfer.done } else { 0 };
            let mut rest = output;
            for (address, length) in window(&self.runs(size, at, &transfer.arguments)?, skip, output.len()) {
                self.space.write(address, rest.split_off(..length).ok_or(Errno::EIO)?)?;
            }
        }
        Ok(())
    }

    /// For a trace: the call's strings, and the start of the bytes that it moved.
    pub fn preview(&mut self, call: Call, message: &mut Message) -> Vec<u8> {
        let mut data = Vec::new();
        for (at, &argument) in call.arguments.iter().enumerate() {
            let (start, address) = (data.len(), message.arguments[at]);
            let length = match argument {
                Argument::In(Size::Stream(count)) => message.arguments[count],
                Argument::Out(Size::Stream(_)) => message.result.max(0) as u64,
                _ => 0,
            };
            data.resize(start + length.min(PREVIEW as u64) as usize, 0);
            let read = match argument {
                Argument::Path | Argument::Text => self.space.read_string(address, MAX_PATH, &mut data),
                _ => self.space.read_into(address, &mut data[start..]),
            };
            data.truncate(if read.is_ok() { data.len() } else { start });
            message.lengths[at] = (data.len() - start) as u32;
        }
        data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_may_start_and_end_inside_runs() {
        let runs = [[100, 10], [0, 0], [200, 10], [u64::MAX, u64::MAX]];
        let piece = |skip, length| window(&runs, skip, length).filter(|run| run.1 > 0).collect::<Vec<_>>();
        assert_eq!(piece(4, 9), [(104, 6), (200, 3)]);
        assert_eq!(piece(19, 3), [(209, 1), (u64::MAX, 2)]);
    }
}
