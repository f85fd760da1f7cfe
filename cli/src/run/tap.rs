//! Hashing the streams at this end, so that the receipt is held against the bytes that the user gave and got.

use container_abi::{Digester, Stream};
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
struct Seen {
    digester: Digester,
    is_broken: bool,
}

/// What has passed through one stream.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<Seen>>);

pub struct Tap<T>(T, Tally);

impl Tally {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tap<T>(&self, stream: T) -> Box<Tap<T>> {
        Box::new(Tap(stream, self.clone()))
    }

    pub fn sum(&self) -> Stream {
        self.seen().digester.clone().finish()
    }

    /// Whether an output's reader has left.
    pub fn is_broken(&self) -> bool {
        self.seen().is_broken
    }
}

impl<T: Read> Read for Tap<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.seen().digester.update(&buffer[..length]);
        Ok(length)
    }
}

impl<T: Write> Write for Tap<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes);
        match &written {
            Ok(length) => self.1.seen().digester.update(&bytes[..*length]),
            Err(error) => self.1.seen().is_broken |= error.kind() == ErrorKind::BrokenPipe,
        }
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
