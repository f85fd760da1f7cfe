//! Outputs that are written as they arrive, so that they can be followed.

use super::output::{Output, Target};
use anyhow::{Context, Result};
use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

/// It starts empty. If a write fails, the file is removed: with a gap, it would mislead.
pub struct Log {
    output: Output,
    file: File,
}

impl Log {
    /// Every input of the command must be known by now.
    pub fn start(output: Output) -> Result<Self> {
        output.write(&[])?;
        let file = match &output.target {
            Target::File(place) => File::options().append(true).open(place),
            Target::Stream(stream) => stream.try_clone(),
        };
        Ok(Self { file: file.with_context(|| output.failure())?, output })
    }
}

impl Write for &Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.file).write_all(bytes).map(|()| bytes.len()).map_err(|error| {
            // The failed write is the error to report.
            let _ = self.output.clear();
            io::Error::new(error.kind(), format!("{}: {error}", self.output.failure()))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A path for QEMU to write a log to. Given the file itself, it would pass over a failed write.
pub struct Relay {
    pipe: PipeWriter,
    copier: JoinHandle<io::Result<()>>,
}

impl Relay {
    pub fn start(log: Log) -> io::Result<Self> {
        let (mut reader, pipe) = io::pipe()?;
        let copier = thread::spawn(move || {
            let copied = io::copy(&mut reader, &mut &log);
            io::copy(&mut reader, &mut io::sink()).and(copied).map(drop)
        });
        Ok(Self { pipe, copier })
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.pipe.as_raw_fd()).into()
    }

    /// For when QEMU has ended.
    pub fn finish(self) -> Result<()> {
        drop(self.pipe);
        Ok(self.copier.join().ok().context("the copy of a log failed")??)
    }
}
