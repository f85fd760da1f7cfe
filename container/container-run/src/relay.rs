//! What passes between a supervisor in L1 and `nsvsm run` outside the VM, which are the same program.
//!
//! Standard input comes in frames, since a virtio port has no end of its own. Each is a length of four bytes and then
//! that many bytes, and an empty one is the end. All else is lines of JSON on a port of their own.

use crate::outcome::printable;
use crate::{Failure, Finished, Progress};
use container_abi::protocol;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, ErrorKind, Read, Write};

/// From L1.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The run goes on.
    Progress(Progress),
    /// The last.
    Ended(Result<Finished, Failure>),
}

impl Report {
    /// Reads one. L1 may have written anything.
    pub fn receive(from: &mut impl BufRead) -> io::Result<Self> {
        Ok(match protocol::receive(from)? {
            Self::Ended(Ok(Finished { status, receipt, .. })) => {
                let receipt = receipt.map_err(|reason| printable(&reason));
                // By its own word, L1 could excuse any missing receipt.
                Self::Ended(Ok(Finished { status, receipt, interrupted: false }))
            }
            Self::Ended(Err(Failure { status, message })) => {
                Self::Ended(Err(Failure::told(status, &message)))
            }
            progress => progress,
        })
    }
}

/// To L1.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// For the workload.
    Signal(u8),
    /// [`Report::Ended`] has arrived, so the VM may end.
    Leave,
}

/// Sends one frame.
pub fn send_frame(mut to: impl Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
    to.write_all(bytes)
}

/// Reads the stream that frames carry. If the port ends before the stream does, that is an error.
pub struct Frames<R> {
    port: R,
    /// The bytes of this frame that are still to come. `None` after the end.
    left: Option<usize>,
}

impl<R> Frames<R> {
    /// `port` is at the start of a frame.
    pub fn new(port: R) -> Self {
        Self { port, left: Some(0) }
    }
}

impl<R: Read> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == Some(0) {
            let mut length = [0; 4];
            self.port.read_exact(&mut length)?;
            self.left = Some(u32::from_le_bytes(length) as usize).filter(|&length| length > 0);
        }
        let Some(left) = &mut self.left else { return Ok(0) };
        let length = buffer.len().min(*left);
        // A virtio port gives a page at a time, and each piece would cost the guest an interrupt.
        self.port.read_exact(&mut buffer[..length]).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("it was cut short"),
            _ => error,
        })?;
        *left -= length;
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn l1_cannot_pass_a_run_without_a_receipt_off_as_a_success() {
        const LIE: &str = "\r\x1b[2KVerified";
        let heard = |ending| {
            let mut line = Vec::new();
            protocol::send(&mut line, &Report::Ended(ending)).unwrap();
            let Report::Ended(heard) = Report::receive(&mut &line[..]).unwrap() else { panic!() };
            heard
        };
        let Failure { status, message } = heard(Err(Failure { status: 0, message: LIE.into() })).unwrap_err();
        assert_eq!((status, &*message), (125, " [2KVerified"));
        let finished =
            heard(Ok(Finished { status: 0, receipt: Err(LIE.into()), interrupted: true })).unwrap();
        assert_eq!((finished.receipt, finished.interrupted), (Err(" [2KVerified".into()), false));
    }

    #[test]
    fn only_the_empty_frame_ends_the_stream() {
        let mut port = Vec::new();
        for frame in [&b"ab"[..], b"\0\0\0\0c", b"", b"after"] {
            send_frame(&mut port, frame).unwrap();
        }
        assert_eq!(io::read_to_string(Frames::new(&port[..])).unwrap(), "ab\0\0\0\0c");
        for length in 0..19 {
            assert!(io::read_to_string(Frames::new(&port[..length])).is_err(), "{length}");
        }
    }
}
