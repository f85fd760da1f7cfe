//! A download that gives up when nothing arrives for a while. ureq can limit only the time that all of it takes.

use crate::store::CHUNK;
use std::io::{self, Cursor, ErrorKind, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// How many pieces may be fetched ahead of the reader.
const AHEAD: usize = 16;

pub struct Download {
    pieces: Receiver<io::Result<Vec<u8>>>,
    piece: Cursor<Vec<u8>>,
    patience: Duration,
    has_failed: bool,
}

impl Download {
    /// Reads `body` on a thread, which ends with the body, or at its next read after this is dropped.
    pub fn new(mut body: impl Read + Send + 'static, patience: Duration) -> Self {
        let (sender, pieces) = mpsc::sync_channel(AHEAD);
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK];
            loop {
                let piece = body.read(&mut buffer).map(|count| buffer[..count].to_vec());
                let goes_on = piece.as_ref().is_ok_and(|piece| !piece.is_empty());
                if sender.send(piece).is_err() || !goes_on {
                    return;
                }
            }
        });
        Self { pieces, piece: Cursor::default(), patience, has_failed: false }
    }

    fn next_piece(&self) -> io::Result<Vec<u8>> {
        match self.pieces.recv_timeout(self.patience) {
            Ok(piece) => piece,
            Err(RecvTimeoutError::Disconnected) => Ok(Vec::new()),
            Err(RecvTimeoutError::Timeout) => Err(io::Error::new(
                ErrorKind::TimedOut,
                format!("the registry sent nothing for {:?}", self.patience),
            )),
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.has_failed {
            return Err(io::Error::other("the download has failed"));
        }
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            self.piece = Cursor::new(self.next_piece().inspect_err(|_| self.has_failed = true)?);
        }
        self.piece.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_that_stalls_fails_and_stays_failed() {
        let (body, _server) = io::pipe().unwrap();
        let mut download = Download::new(body, Duration::from_millis(10));
        assert_eq!(download.read(&mut [0]).unwrap_err().to_string(), "the registry sent nothing for 10ms");
        assert_eq!(download.read(&mut [0]).unwrap_err().to_string(), "the download has failed");
    }
}
