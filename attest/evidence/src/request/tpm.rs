//! A quote from the SVSM's TPM, through Linux's resource manager.

use super::{Error, io_error, tsm};
use crate::{ALL_PCRS, Evidence, Link, PCR_COUNT, Tpm};
use snp_abi::chain::anchor_report_data;
use snp_abi::tpm::{MAX_COMMAND, QUOTING_GUID_TEXT, QUOTING_KEY};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use zerocopy::FromBytes;

const DEVICE: &str = "/dev/tpmrm0";
const EVENT_LOG: &str = "/sys/kernel/security/tpm0/binary_bios_measurements";

/// Something else in L1, such as IMA, may extend a PCR at any time.
const QUOTE_TRIES: usize = 10;

/// From part 2 of the TPM 2.0 library specification.
const NO_SESSIONS: u16 = 0x8001;
const SESSIONS: u16 = 0x8002;
const CREATE_PRIMARY: u32 = 0x131;
const QUOTE: u32 = 0x158;
const PCR_READ: u32 = 0x17e;
const NULL_HIERARCHY: [u8; 4] = [0x40, 0, 0, 0x07];
const NULL_SCHEME: [u8; 2] = [0, 0x10];

/// An authorization area with its size: one session, with an empty password.
const NO_PASSWORD: [u8; 13] = [0, 0, 0, 9, 0x40, 0, 0, 0x09, 0, 0, 0, 0, 0];

/// The tag, the size, and the code of the command or of the response.
const HEADER_SIZE: usize = 10;

/// Adds the TPM's part to evidence whose last SVSM is this VM's. Only L1 can ask for it.
pub fn with_quote(evidence: Evidence) -> Result<Evidence, Error> {
    let link = evidence.last_svsm().map(|index| &evidence.links()[index]);
    let (anchor, (nonce, _)) = link.map(Link::report).zip(link.and_then(Link::anchor)).ok_or(Error::NotL1)?;
    let mut device = Device::open()?;
    let (answer, manifest) = tsm::service_report(QUOTING_GUID_TEXT, nonce)?.ok_or(Error::NoQuotingKey)?;
    let (report, _) = answer.check(&anchor_report_data(nonce, &manifest))?;
    if report.report_id != anchor.report_id {
        return Err(Error::NotL1);
    }
    let log = fs::read(EVENT_LOG).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::NoEventLog(EVENT_LOG),
        _ => io_error(Path::new(EVENT_LOG))(error),
    })?;
    let command_line = fs::read_to_string("/proc/cmdline").ok();
    let command_line = command_line.and_then(|line| line.strip_suffix('\n').map(String::from));

    let key = device.create_key()?;
    for _ in 0..QUOTE_TRIES {
        let pcrs = device.read_pcrs()?;
        let (quote, signature) = device.quote(key, &Tpm::qualifying_data(nonce))?;
        if device.read_pcrs()? == pcrs {
            let tpm = Tpm { report, manifest, quote, signature, pcrs, log, command_line };
            tpm.check_sizes().map_err(|error| Error::Tpm(error.to_string()))?;
            return Ok(evidence.with_tpm(tpm));
        }
    }
    Err(Error::Tpm(format!("its PCRs changed during each of {QUOTE_TRIES} quotes")))
}

/// The kernel unloads the key when this is closed.
struct Device(File);

impl Device {
    fn open() -> Result<Self, Error> {
        File::options().read(true).write(true).open(DEVICE).map(Self).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::NoTpm(DEVICE),
            _ => io_error(Path::new(DEVICE))(error),
        })
    }

    /// The handle of the key that the SVSM's manifest names.
    fn create_key(&mut self) -> Result<[u8; 4], Error> {
        let no_secrets = sized(&[0; 4]);
        let no_creation_data = [0; 6];
        let parts = [&NULL_HIERARCHY[..], &NO_PASSWORD, &no_secrets, &sized(&QUOTING_KEY), &no_creation_data];
        self.call(SESSIONS, CREATE_PRIMARY, &parts, |response| response.first_chunk().copied())
    }

    /// One command gives eight at most.
    fn read_pcrs(&mut self) -> Result<[[u8; 32]; PCR_COUNT], Error> {
        let mut pcrs = [[0; 32]; PCR_COUNT];
        for (index, eight) in pcrs.chunks_mut(8).enumerate() {
            let mut selection = ALL_PCRS;
            let bits = &mut selection[ALL_PCRS.len() - PCR_COUNT / 8..];
            bits.fill(0);
            bits[index] = 0xff;
            let digests = self.call(NO_SESSIONS, PCR_READ, &[&selection], |response| {
                // A counter of updates, the selection that was read, and the number of digests.
                let digests = response.get(4..)?.strip_prefix(&selection)?.get(4..)?;
                <[[u8; 34]; 8]>::read_from_bytes(digests).ok()
            })?;
            for (pcr, digest) in eight.iter_mut().zip(digests) {
                pcr.copy_from_slice(&digest[2..]);
            }
        }
        Ok(pcrs)
    }

    /// The TPMS_ATTEST and its signature.
    fn quote(&mut self, key: [u8; 4], data: &[u8]) -> Result<(Vec<u8>, Vec<u8>), Error> {
        self.call(SESSIONS, QUOTE, &[&key, &NO_PASSWORD, &sized(data), &NULL_SCHEME, &ALL_PCRS], |response| {
            let (size, rest) = response.split_first_chunk()?;
            let (size, rest) = rest.get(..u32::from_be_bytes(*size) as usize)?.split_first_chunk()?;
            let (quote, signature) = rest.split_at_checked(u16::from_be_bytes(*size).into())?;
            Some((quote.to_vec(), signature.to_vec()))
        })
    }

    /// `read` gets what follows the header of a successful response.
    fn call<T>(
        &mut self,
        tag: u16,
        code: u32,
        parts: &[&[u8]],
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T, Error> {
        let body = parts.concat();
        let size = (HEADER_SIZE + body.len()) as u32;
        let command = [&tag.to_be_bytes()[..], &size.to_be_bytes(), &code.to_be_bytes(), &body].concat();
        let mut response = [0; MAX_COMMAND];
        let size = self.0.write_all(&command).and_then(|()| self.0.read(&mut response));
        let size = size.map_err(io_error(Path::new(DEVICE)))?;
        let malformed = || Error::Tpm(format!("its response to the command {code:#x} is unexpected"));
        let (&[.., a, b, c, d], rest) =
            response[..size].split_first_chunk::<HEADER_SIZE>().ok_or_else(malformed)?;
        match u32::from_be_bytes([a, b, c, d]) {
            0 => read(rest).ok_or_else(malformed),
            status => Err(Error::Tpm(format!("it answered the command {code:#x} with {status:#x}"))),
        }
    }
}

/// A TPM2B.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}
