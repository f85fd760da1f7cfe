//! The firmware's event log, in the crypto-agile format of the TCG's PC Client Platform Firmware Profile.
//!
//! A PCR vouches for the digests that went into it and for their order. It vouches for no event's type or data, nor for
//! the order of events in different PCRs.

use super::reader::Reader;
use super::{Digest, SHA256, sha256};
use evidence::PCR_COUNT;

const MAX_EVENTS: usize = 4096;
const MAX_BANKS: u32 = 8;

/// The PCRs that are done with when the kernel starts. L1 extends others later, and logs that elsewhere.
pub const BOOT_PCRS: usize = 10;

const SIGNATURE: &[u8] = b"Spec ID Event03\0";

/// An event of this type extends no PCR.
const NO_ACTION: u32 = 3;

/// The types whose digest is of their data: EV_SEPARATOR, EV_ACTION, EV_S_CRTM_VERSION, EV_EFI_VARIABLE_DRIVER_CONFIG,
/// EV_EFI_GPT_EVENT and EV_EFI_ACTION.
const SELF_DESCRIBING: [u32; 6] = [4, 5, 8, 0x8000_0001, 0x8000_0006, 0x8000_0007];

pub struct Event<'a> {
    /// From 0, which is the header, as `tpm2_eventlog` counts.
    pub number: usize,
    pub pcr: usize,
    pub digest: Digest,
    kind: u32,
    data: &'a [u8],
}

impl Event<'_> {
    /// The hash of its data, if its type promises that as its digest and it is not.
    pub fn contradiction(&self) -> Option<Digest> {
        SELF_DESCRIBING.contains(&self.kind).then(|| sha256(self.data)).filter(|hash| *hash != self.digest)
    }
}

/// The events that extended a PCR.
pub struct Log<'a>(pub Vec<Event<'a>>);

impl<'a> Log<'a> {
    /// The error says what was found in its place.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let mut reader = Reader(bytes);
        let banks = banks(&mut reader).ok_or("one without the header of that format")?;
        let mut events = Vec::new();
        for number in 1.. {
            if reader.0.is_empty() {
                break;
            } else if number > MAX_EVENTS {
                return Err(format!("more events than the limit of {MAX_EVENTS}"));
            }
            let event = event(&mut reader, &banks, number);
            let event = event.ok_or_else(|| format!("event {number}, which is cut short or malformed"))?;
            match event.pcr {
                _ if event.kind == NO_ACTION => {}
                0..PCR_COUNT => events.push(event),
                pcr => return Err(format!("event {number}, which is for PCR {pcr}")),
            }
        }
        Ok(Self(events))
    }

    /// What went into `pcr`, in order.
    pub fn digests(&self, pcr: usize) -> Vec<Digest> {
        self.0.iter().filter(|event| event.pcr == pcr).map(|event| event.digest).collect()
    }

    /// The value that `pcr` has if the log is whole.
    pub fn replay(&self, pcr: usize) -> Digest {
        self.digests(pcr).into_iter().fold([0; 32], |value, digest| sha256([value, digest].as_flattened()))
    }
}

/// Each bank's algorithm, and the size of its digests. The header that lists them has the format of TPM 1.2.
fn banks(reader: &mut Reader) -> Option<Vec<(u16, u16)>> {
    reader.expect(&[0; 4])?;
    reader.expect(&NO_ACTION.to_le_bytes())?;
    reader.expect(&[0; 20])?;
    let mut header = Reader(reader.event_data()?);
    header.expect(SIGNATURE)?;
    // The platform's class and the profile's version.
    header.bytes(8)?;
    let count = header.u32_le().filter(|&count| count <= MAX_BANKS)?;
    (0..count).map(|_| header.u16_le().zip(header.u16_le())).collect()
}

fn event<'a>(reader: &mut Reader<'a>, banks: &[(u16, u16)], number: usize) -> Option<Event<'a>> {
    let pcr = reader.u32_le()? as usize;
    let kind = reader.u32_le()?;
    let mut digest = None;
    for _ in 0..reader.u32_le().filter(|&count| count as usize <= banks.len())? {
        let algorithm = reader.u16_le()?;
        let &(_, size) = banks.iter().find(|(listed, _)| *listed == algorithm)?;
        let bytes = reader.bytes(size.into())?;
        // Of two, another reader might show the one that was not replayed.
        if algorithm == SHA256 && digest.replace(bytes.try_into().ok()?).is_some() {
            return None;
        }
    }
    Some(Event { number, pcr, digest: digest?, kind, data: reader.event_data()? })
}
