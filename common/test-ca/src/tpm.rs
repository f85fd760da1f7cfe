//! Quotes and event logs without a TPM, for tests of a verifier.

use crate::authority::seeded;
use p256::ecdsa::signature::Signer;
use p256::ecdsa::{Signature, SigningKey};
use sha2::{Digest, Sha256};
use snp_abi::tpm::{QUOTING_KEY, QuotingManifest};
use zerocopy::IntoBytes;

const SHA1: [u8; 2] = [0x04, 0];
const SHA256: [u8; 2] = [0x0b, 0];

/// The quoting key of one boot of a TPM.
pub struct QuotingKey(SigningKey);

impl QuotingKey {
    /// The same key for the same seed.
    pub fn from_seed(seed: &[u8]) -> Self {
        Self(SigningKey::random(&mut seeded(seed)))
    }

    /// The bytes of the [`QuotingManifest`] that names this key.
    pub fn manifest(&self) -> Vec<u8> {
        QuotingManifest::new(self.point()).as_bytes().into()
    }

    fn point(&self) -> [u8; 64] {
        let point = self.0.verifying_key().to_encoded_point(false);
        point.as_bytes()[1..].try_into().expect("the point is uncompressed")
    }

    /// The TPMS_ATTEST of a quote of all PCRs, over the hash of `nonce`.
    pub fn quote(&self, nonce: &[u8; 64], pcrs: &[[u8; 32]; 24]) -> Vec<u8> {
        let name = |parts: &[&[u8]]| [&[0, 0x0b][..], &Sha256::digest(parts.concat())].concat();
        let point = self.point();
        let own = name(&[&QUOTING_KEY[..20], &sized(&point[..32]), &sized(&point[32..])]);
        let fields: [&[u8]; 6] = [
            b"\xffTCG\x80\x18",
            &sized(&name(&[b"\x40\0\0\x07", &own])),
            &sized(&Sha256::digest(nonce)),
            &[1; 25],
            b"\0\0\0\x01\0\x0b\x03\xff\xff\xff",
            &sized(&Sha256::digest(pcrs.as_flattened())),
        ];
        fields.concat()
    }

    /// A TPMT_SIGNATURE over `message`.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        let signature: Signature = self.0.sign(message);
        let (r, s) = signature.split_bytes();
        [&b"\0\x18\0\x0b"[..], &sized(&r), &sized(&s)].concat()
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// One measurement.
#[derive(Clone, Debug)]
pub struct Event {
    /// Which PCR it extends.
    pub pcr: u32,
    /// Its type.
    pub kind: u32,
    /// In the SHA-256 bank.
    pub digest: [u8; 32],
    /// What the log says of it.
    pub data: Vec<u8>,
}

impl Event {
    /// A program that the firmware loads.
    pub fn program(digest: [u8; 32]) -> Self {
        Self { pcr: 4, kind: 0x8000_0003, digest, data: b"a device path".into() }
    }

    /// A file or a command line, as Linux's EFI stub measures it.
    pub fn file(digest: [u8; 32]) -> Self {
        Self { pcr: 9, kind: 6, digest, data: b"a tag".into() }
    }

    /// The load options with which OVMF starts a kernel.
    pub fn command_line(text: &str) -> Self {
        Self::file(Sha256::digest(utf16(&format!("{text}\0"))).into())
    }

    /// What the firmware says that it does next.
    pub fn action(text: &str) -> Self {
        Self::of_data(4, 0x8000_0007, text.into())
    }

    /// The variable `SecureBoot`.
    pub fn secure_boot(is_on: bool) -> Self {
        let vendor = b"\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c";
        let lengths = [10u64, 1].map(u64::to_le_bytes).concat();
        Self::of_data(7, 0x8000_0001, [vendor, &lengths[..], &utf16("SecureBoot"), &[is_on.into()]].concat())
    }

    /// The events with which the firmware hands over to its first program.
    pub fn ready_to_boot() -> Vec<Self> {
        let separators = (0..8).map(|pcr| Self::of_data(pcr, 4, vec![0; 4]));
        [Self::action("Calling EFI Application from Boot Option")].into_iter().chain(separators).collect()
    }

    /// A direct boot without Secure Boot. The last two events are the command line and the initrd.
    pub fn direct_boot(kernel: [u8; 32], command_line: &str, initrd: [u8; 32]) -> Vec<Self> {
        let first = vec![Self::secure_boot(false), Self::program(kernel)];
        [first, Self::ready_to_boot(), vec![Self::command_line(command_line), Self::file(initrd)]].concat()
    }

    fn of_data(pcr: u32, kind: u32, data: Vec<u8>) -> Self {
        Self { pcr, kind, digest: Sha256::digest(&data).into(), data }
    }
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// The SHA-256 bank after `events`.
pub fn pcrs(events: &[Event]) -> [[u8; 32]; 24] {
    let mut pcrs = [[0; 32]; 24];
    for event in events {
        let pcr = &mut pcrs[event.pcr as usize];
        *pcr = Sha256::digest([*pcr, event.digest].concat()).into();
    }
    pcrs
}

/// A log of `events`. It also has a SHA-1 bank, of zeros.
pub fn event_log(events: &[Event]) -> Vec<u8> {
    let with_size = |data: &[u8]| [&(data.len() as u32).to_le_bytes(), data].concat();
    let banks = [&[2, 0, 0, 0][..], &SHA1, &[20, 0], &SHA256, &[32, 0]].concat();
    let header = [&b"Spec ID Event03\0\0\0\0\0\0\x02\0\x02"[..], &banks, &[0]].concat();
    let mut log = [&[0, 0, 0, 0, 3, 0, 0, 0][..], &[0; 20], &with_size(&header)].concat();
    for Event { pcr, kind, digest, data } in events {
        log.extend([*pcr, *kind, 2].map(u32::to_le_bytes).concat());
        log.extend([&SHA1[..], &[0; 20], &SHA256, digest, &with_size(data)].concat());
    }
    log
}
