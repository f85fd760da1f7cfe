//! The standard streams, which init hashes on their way between L1 and the workload.

use container_abi::{Digester, Stream};
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};

/// Each read or write of a socket may cost an exit.
pub const CHUNK: usize = 1 << 20;

pub fn pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    rustix::pipe::fcntl_setpipe_size(&reader, CHUNK)?;
    Ok((reader, writer))
}

/// Copies to the end of `from`, and returns what `to` took, with the error that ended it sooner.
pub fn copy(mut from: impl Read, mut to: impl Write) -> (Stream, io::Result<()>) {
    let mut digester = Digester::default();
    let mut buffer = vec![0; CHUNK];
    let mut copy = || loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => {
                to.write_all(&buffer[..length])?;
                digester.update(&buffer[..length]);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    };
    let result = copy();
    (digester.finish(), result)
}

/// Reads to the end of `from`, and returns an empty stream: its hash or its size would let L1 test guesses at it.
pub fn discard(mut from: impl Read) -> (Stream, io::Result<()>) {
    (Digester::default().finish(), io::copy(&mut from, &mut io::sink()).map(drop))
}
