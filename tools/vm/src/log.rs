//! Merging the consoles into one log.

use crate::port::Port;
use crate::{End, Ended};
use anyhow::{Context, Result};
use std::collections::VecDeque;
use std::io::Write;

/// A longer line is split.
const LINE_LIMIT: usize = 4096;
const QUOTED_LINES: usize = 15;
const PANIC: End = End::Panic { component: "linux" };

/// Whole lines of plain text from several consoles, in the order of their arrival.
pub struct Log<'a> {
    /// Each console with its unfinished line.
    sources: Vec<(Port, Vec<u8>)>,
    sink: &'a mut dyn Write,
    last_lines: VecDeque<String>,
    /// The reason that Linux gave, if it panicked.
    panic: Option<String>,
}

impl<'a> Log<'a> {
    pub fn new(sources: impl IntoIterator<Item = Port>, sink: &'a mut dyn Write) -> Self {
        let sources = sources.into_iter().map(|port| (port, Vec::new())).collect();
        Self { sources, sink, last_lines: VecDeque::new(), panic: None }
    }

    /// With `finish`, unfinished lines are logged too.
    pub fn poll(&mut self, finish: bool) -> Result<()> {
        let mut lines = Vec::new();
        for (port, line) in &mut self.sources {
            for byte in port.read()?.into_iter().chain(finish.then_some(b'\n')) {
                line.push(byte);
                if byte == b'\n' || line.len() == LINE_LIMIT {
                    lines.push(plain_text(&std::mem::take(line)));
                }
            }
        }
        for line in lines.into_iter().filter(|line| !line.is_empty()) {
            self.sink.write_all(format!("{line}\n").as_bytes()).context("cannot write the log")?;
            if let Some((_, reason)) = line.split_once("] Kernel panic - not syncing: ") {
                self.panic.get_or_insert_with(|| reason.to_owned());
            }
            if line.contains("] Initramfs unpacking failed: write error") {
                self.panic.get_or_insert_with(|| "its initramfs does not fit into the VM's memory".into());
            }
            if self.last_lines.len() == QUOTED_LINES {
                self.last_lines.pop_front();
            }
            self.last_lines.push_back(line);
        }
        Ok(())
    }

    /// Fails if Linux has panicked.
    pub fn check_panic(&self) -> Result<()> {
        self.panic
            .as_ref()
            .map_or(Ok(()), |reason| Err(PANIC.with(format!("Linux panicked: {reason}")).into()))
    }

    /// After a panic, Linux spins, halts or resets the machine. The panic is then the cause of `error`.
    pub fn blame_panic(&self, error: anyhow::Error) -> anyhow::Error {
        match (self.check_panic(), Ended::of(&error).end) {
            (Err(panic), End::TimedOut | End::Halted | End::TripleFault) => {
                PANIC.with(format!("{panic}\nAfter that: {error}")).into()
            }
            _ => error,
        }
    }

    /// How many bytes have come from the last of the consoles.
    pub fn received(&self) -> u64 {
        self.sources.last().map_or(0, |(port, _)| port.received)
    }

    /// The end of the log, to append to a message.
    pub fn quote(&self) -> String {
        if self.last_lines.is_empty() {
            return "\nThe console is empty.".into();
        }
        self.last_lines.iter().fold("\nThe console ends with:".into(), |text, line| text + "\n  " + line)
    }
}

/// Drops control characters and the escape sequences with which OVMF clears the screen.
fn plain_text(line: &[u8]) -> String {
    let line = String::from_utf8_lossy(line);
    let mut pieces = line.split("\x1b[");
    let first = pieces.next();
    let rest = pieces.filter_map(|piece| Some(piece.split_once(|c| ('@'..='~').contains(&c))?.1));
    first.into_iter().chain(rest).flat_map(str::chars).filter(|&c| c == '\t' || !c.is_control()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::File;

    #[test]
    fn consoles_are_merged_by_whole_lines_of_plain_text() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["a", "b"].map(|name| folder.path().join(name));
        let mut sink = Vec::new();
        let mut log = Log::new(paths.each_ref().map(|path| Port::create(path).unwrap()), &mut sink);
        let writes = [
            (0, "\x1b[2J\x1b[01;01Hfir"),
            (1, "[ 1.0] Kernel panic - not syncing: why\n"),
            (0, "st\r\n\x07end"),
        ];
        for (console, text) in writes {
            File::options().append(true).open(&paths[console]).unwrap().write_all(text.as_bytes()).unwrap();
            log.poll(false).unwrap();
        }
        log.poll(true).unwrap();
        assert_eq!(log.panic.as_deref(), Some("why"));
        let blamed = |end: End| Ended::of(&log.blame_panic(end.with("later").into())).end;
        assert_eq!([End::TimedOut, End::QemuFailed].map(blamed), [PANIC, End::QemuFailed]);
        assert_eq!(String::from_utf8(sink).unwrap(), "[ 1.0] Kernel panic - not syncing: why\nfirst\nend\n");
    }
}
