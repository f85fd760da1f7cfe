//! Writing an output after this process has given up the right to: a child keeps that right, and does nothing else.

use super::output::{Output, Target};
use crate::failure::{Failure, Outcome};
use anyhow::Context;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};

/// Above anything that a guest can send as evidence.
const MAX_BYTES: u64 = 1 << 20;

/// Ends the contents, so that the child can tell them from what a killed parent left unfinished.
const END: u8 = 0;

/// Takes the text of one file. It is there when `flush` returns.
pub struct Scribe(Child);

impl Scribe {
    pub fn start(output: &Output) -> Result<Box<dyn Write + Send>, Failure> {
        let start = || -> io::Result<Box<dyn Write + Send>> {
            Ok(match &output.target {
                Target::Stream(stream) => Box::new(stream.try_clone()?),
                Target::File(place) => {
                    let mut command = Command::new(std::env::current_exe()?);
                    Box::new(Self(command.arg("transcribe").arg(place).stdin(Stdio::piped()).spawn()?))
                }
            })
        };
        Ok(start().with_context(|| output.failure())?)
    }
}

impl Write for Scribe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.write_all(&[END])?;
        // The child has named the cause.
        self.0.wait()?.success().then_some(()).ok_or_else(|| io::Error::other("the file was not written"))
    }
}

/// The child's side.
pub fn transcribe(path: &Path) -> Outcome {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_BYTES).read_to_end(&mut bytes)?;
    if let Some(text) = bytes.strip_suffix(&[END]) {
        Output::new(path)?.write(text)?;
    }
    Ok(ExitCode::SUCCESS)
}
