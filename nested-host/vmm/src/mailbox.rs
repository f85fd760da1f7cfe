//! The ports on which the stock init takes L1's nonce, and leaves its evidence and its job's exit status.

use crate::ending::{Ending, Error};
use nested_guest_abi::board::{EVIDENCE_PORTS, NONCE_PORTS, STATUS_PORT};
use std::io::Write;

/// What L1 asks a guest to attest.
pub struct Challenge {
    /// The REPORT_DATA of the answer.
    pub nonce: [u8; 64],
    /// Gets the evidence file in one piece, once the guest has given all of it.
    pub evidence: Option<Box<dyn Write + Send>>,
}

impl Default for Challenge {
    fn default() -> Self {
        Self { nonce: [0; 64], evidence: None }
    }
}

#[derive(Default)]
pub struct Mailbox {
    /// Its `evidence` is there until the guest has answered.
    challenge: Challenge,
    answer: Vec<u8>,
    status: u8,
}

impl Mailbox {
    pub fn new(challenge: Challenge) -> Self {
        Self { challenge, ..Self::default() }
    }

    pub fn has(port: u16) -> bool {
        port == STATUS_PORT || NONCE_PORTS.contains(&port) || EVIDENCE_PORTS.contains(&port)
    }

    pub fn read(&self, port: u16) -> u8 {
        let index = port.wrapping_sub(NONCE_PORTS.start);
        self.challenge.nonce.get(usize::from(index)).copied().unwrap_or(0xff)
    }

    /// Evidence is taken only in order, so its size is bounded by the number of its ports.
    pub fn write(&mut self, port: u16, value: u8) -> Result<(), Error> {
        if port == STATUS_PORT {
            self.status = value;
        } else if usize::from(port) == usize::from(EVIDENCE_PORTS.start) + self.answer.len() {
            if value != 0 {
                self.answer.push(value);
            } else if let Some(mut file) = self.challenge.evidence.take_if(|_| !self.answer.is_empty()) {
                let written = file.write_all(&self.answer).and_then(|()| file.flush());
                written.map_err(Error::io("write the evidence"))?;
            }
        }
        Ok(())
    }

    /// Powering off is a clean end only if the job succeeded, and the evidence that L1 wants has come.
    pub fn conclude(&self, ending: Ending) -> Result<Ending, Error> {
        match ending {
            Ending::PoweredOff if self.status != 0 => Ok(Ending::JobFailed(self.status)),
            Ending::PoweredOff if self.challenge.evidence.is_some() => Err(Error::NoEvidence),
            ending => Ok(ending),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{self, Read};

    #[test]
    fn evidence_is_passed_on_whole_and_once() {
        let (mut reader, writer) = io::pipe().unwrap();
        let challenge = Challenge { nonce: [7; 64], evidence: Some(Box::new(writer)) };
        let mut mailbox = Mailbox::new(challenge);
        assert_eq!([NONCE_PORTS.end - 1, EVIDENCE_PORTS.start].map(|port| mailbox.read(port)), [7, 0xff]);
        for (offset, byte) in [(0, 0), (0, b'{'), (5, b'x'), (0, b'x'), (1, b'}')] {
            mailbox.write(EVIDENCE_PORTS.start + offset, byte).unwrap();
        }
        assert!(matches!(mailbox.conclude(Ending::PoweredOff), Err(Error::NoEvidence)));
        for (offset, byte) in [(2, 0), (2, b'x'), (3, 0)] {
            mailbox.write(EVIDENCE_PORTS.start + offset, byte).unwrap();
        }
        let mut evidence = String::new();
        reader.read_to_string(&mut evidence).unwrap();
        assert_eq!(evidence, "{}");
        assert_eq!(mailbox.conclude(Ending::PoweredOff).unwrap(), Ending::PoweredOff);
        mailbox.write(STATUS_PORT, 3).unwrap();
        assert_eq!(mailbox.conclude(Ending::PoweredOff).unwrap(), Ending::JobFailed(3));
    }
}
