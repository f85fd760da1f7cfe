//! The ports on which the stock init takes L1's nonce, and leaves its evidence and its job's exit status.

use crate::ending::{Ending, Error, Stop};
use crate::sys;
use nested_guest_abi::board::{EVIDENCE_PORT, NONCE_PORTS, STATUS_PORT};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

/// Above the 16 KiB of certificates that a guest can be given, with its own link.
const MAX_EVIDENCE: usize = 64 << 10;

/// On dedicated vCPUs the instructions would reach the host, so the guest's module has this file. Its offsets are ports.
const FORWARDED: &str = "/dev/nested-ports";

fn forwarder() -> io::Result<Option<File>> {
    match File::options().read(true).write(true).open(FORWARDED) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

fn read_port(port: u16) -> io::Result<u8> {
    let Some(file) = forwarder()? else { return sys::read_port(port) };
    let mut byte = [0];
    file.read_exact_at(&mut byte, port.into()).map(|()| byte[0])
}

fn write_port(port: u16, bytes: &[u8]) -> io::Result<()> {
    forwarder()?.map_or_else(|| sys::write_port(port, bytes), |file| file.write_all_at(bytes, port.into()))
}

/// In the guest, as root: the nonce that L1 wants attested.
pub fn read_nonce() -> io::Result<[u8; 64]> {
    let mut nonce = [0; 64];
    for (byte, port) in nonce.iter_mut().zip(NONCE_PORTS) {
        *byte = read_port(port)?;
    }
    Ok(nonce)
}

/// In the guest, as root: gives L1 an evidence file.
pub fn write_evidence(evidence: &str) -> io::Result<()> {
    write_port(EVIDENCE_PORT, format!("{evidence}\0").as_bytes())
}

/// In the guest, as root: tells L1 how the job ended.
pub fn write_status(status: u8) -> io::Result<()> {
    write_port(STATUS_PORT, &[status])
}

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
pub(crate) struct Mailbox {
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
        [STATUS_PORT, EVIDENCE_PORT].contains(&port) || NONCE_PORTS.contains(&port)
    }

    pub fn read(&self, port: u16) -> u8 {
        let index = port.wrapping_sub(NONCE_PORTS.start);
        self.challenge.nonce.get(usize::from(index)).copied().unwrap_or(0xff)
    }

    pub fn write(&mut self, port: u16, value: u8) -> Result<(), Stop> {
        match (port, value) {
            (STATUS_PORT, _) => self.status = value,
            (EVIDENCE_PORT, 0) => {
                if let Some(mut file) = self.challenge.evidence.take_if(|_| !self.answer.is_empty()) {
                    let written = file.write_all(&self.answer).and_then(|()| file.flush());
                    written.map_err(Error::io("write the evidence"))?;
                }
            }
            (EVIDENCE_PORT, _) if self.answer.len() < MAX_EVIDENCE => self.answer.push(value),
            (EVIDENCE_PORT, _) => return Err(Ending::Misbehaved("sent over 64 KiB of evidence").into()),
            _ => {}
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
    use std::io::Read;

    #[test]
    fn evidence_is_passed_on_whole_and_once() {
        let (mut reader, writer) = io::pipe().unwrap();
        let challenge = Challenge { nonce: [7; 64], evidence: Some(Box::new(writer)) };
        let mut mailbox = Mailbox::new(challenge);
        assert_eq!([NONCE_PORTS.end - 1, EVIDENCE_PORT].map(|port| mailbox.read(port)), [7, 0xff]);
        let write = |mailbox: &mut Mailbox, bytes: &[u8]| {
            bytes.iter().try_for_each(|&byte| mailbox.write(EVIDENCE_PORT, byte))
        };
        write(&mut mailbox, b"\0{}").unwrap();
        assert!(matches!(mailbox.conclude(Ending::PoweredOff), Err(Error::NoEvidence)));
        write(&mut mailbox, b"\0more\0").unwrap();
        assert!(matches!(write(&mut mailbox, &[1; MAX_EVIDENCE]), Err(Stop::Guest(Ending::Misbehaved(_)))));
        let mut evidence = String::new();
        reader.read_to_string(&mut evidence).unwrap();
        assert_eq!(evidence, "{}");
        assert_eq!(mailbox.conclude(Ending::PoweredOff).unwrap(), Ending::PoweredOff);
        mailbox.write(STATUS_PORT, 3).unwrap();
        assert_eq!(mailbox.conclude(Ending::PoweredOff).unwrap(), Ending::JobFailed(3));
    }
}
