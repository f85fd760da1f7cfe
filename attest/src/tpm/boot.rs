//! What L1 booted, by the digests of a log that replays. No event's type or data counts.

use super::log::{BOOT_PCRS, Log};
use super::pcr::{COMMANDS, DRIVERS, FILES, PROGRAMS, SECURE_BOOT};
use super::{Digest, sha256};
use evidence::{PCR_COUNT, Tpm};

/// What the firmware hashes into the PCRs of code, besides code.
const SEPARATOR: &[u8] = &[0; 4];
const CALLING: &[u8] = b"Calling EFI Application from Boot Option";
const RETURNING: &[u8] = b"Returning from EFI Application from Boot Option";

/// EFI_GLOBAL_VARIABLE.
const GLOBAL_VARIABLE: [u8; 16] =
    [0x61, 0xdf, 0xe4, 0x8b, 0xca, 0x93, 0xd2, 0x11, 0xaa, 0x0d, 0x00, 0xe0, 0x98, 0x03, 0x2b, 0x8c];

/// What L1's TPM measured. Digests are SHA-256, and those of programs are Authenticode's.
///
/// Each program can extend the PCRs as it likes. So a field means something only if all that ran before is trusted,
/// which a policy says by pinning it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MeasuredBoot {
    /// Whether the firmware started the host's kernel or shim, and tried nothing else.
    pub is_direct: bool,
    /// Whether the firmware enforced Secure Boot. Its keys are in PCR 7.
    pub secure_boot: bool,
    /// The code in PCR 2, such as option ROMs.
    pub drivers: Vec<[u8; 32]>,
    /// All code in PCR 4 but the kernel, in order.
    pub boot_loaders: Vec<[u8; 32]>,
    /// The last code in PCR 4, unless [`Self::kernel_is_file`].
    pub kernel: Option<[u8; 32]>,
    /// Whether GRUB ran without Secure Boot. It then measures the kernel only as a file, so `kernel` is the plain
    /// SHA-256 of the file that it read before the initrd.
    pub kernel_is_file: bool,
    /// What Linux measured after its command line.
    pub initrd: Option<[u8; 32]>,
    /// The text that L1 gave, if its digest is where Linux puts that of its command line.
    pub command_line: Option<String>,
    /// As quoted.
    pub pcrs: [[u8; 32]; PCR_COUNT],
    /// The PCRs that the log accounts for.
    pub replayed: Vec<usize>,
    /// All of PCR 9.
    pub(crate) files: Vec<Digest>,
}

impl MeasuredBoot {
    /// `log` replays to the first [`BOOT_PCRS`] of `tpm`.
    pub(crate) fn of(tpm: &Tpm, log: &Log) -> Self {
        let programs = log.digests(PROGRAMS);
        // OVMF loads the host's kernel before it is ready to boot, and any other program after.
        let is_direct = matches!(&programs[..], [first, calling, separator, rest @ ..]
            if [*calling, *separator] == [CALLING, SEPARATOR].map(sha256) && is_code(first) && rest.iter().all(is_code));
        let mut boot_loaders = code(programs);
        let files = log.digests(FILES);
        // A boot loader puts its own files first.
        let places = if is_direct { 0..1 } else { files.len().saturating_sub(2)..files.len() };
        let place_of = |line: &str| {
            let digests = load_options(line);
            places.into_iter().find(|&place| files.get(place).is_some_and(|file| digests.contains(file)))
        };
        let place = tpm.command_line.as_deref().and_then(place_of);
        let is_empty = is_direct && files.is_empty();
        let is_replayed = |&pcr: &usize| {
            pcr < BOOT_PCRS || !log.digests(pcr).is_empty() && log.replay(pcr) == tpm.pcrs[pcr]
        };
        let secure_boot = log.digests(SECURE_BOOT).first() == Some(&secure_boot_on());
        let initrd = place.or(is_direct.then_some(0)).and_then(|place| files.get(place + 1).copied());
        let kernel_is_file = !is_direct && !secure_boot && !log.digests(COMMANDS).is_empty();
        let kernel = match kernel_is_file {
            true => place.and_then(|place| files[..place].strip_suffix(initrd.as_slice())?.last().copied()),
            false => boot_loaders.pop(),
        };
        Self {
            is_direct,
            secure_boot,
            drivers: code(log.digests(DRIVERS)),
            kernel,
            kernel_is_file,
            boot_loaders,
            initrd,
            command_line: tpm
                .command_line
                .clone()
                .filter(|line| place.is_some() || is_empty && line.is_empty()),
            pcrs: tpm.pcrs,
            replayed: (0..PCR_COUNT).filter(is_replayed).collect(),
            files,
        }
    }
}

/// The digests that Linux's EFI stub may measure for this command line. OVMF ends it with a zero, and GRUB does not.
pub fn load_options(command_line: &str) -> [Digest; 2] {
    [sha256(utf16(&format!("{command_line}\0"))), sha256(utf16(command_line))]
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn is_code(digest: &Digest) -> bool {
    ![SEPARATOR, CALLING, RETURNING].map(sha256).contains(digest)
}

/// A program that shim checks and the firmware then loads is measured twice in a row, and counts once.
fn code(mut digests: Vec<Digest>) -> Vec<Digest> {
    digests.dedup();
    digests.retain(is_code);
    digests
}

/// The digest of the UEFI_VARIABLE_DATA that the firmware measures first.
fn secure_boot_on() -> Digest {
    const NAME: &str = "SecureBoot";
    let lengths = [NAME.len() as u64, 1].map(u64::to_le_bytes);
    sha256([&GLOBAL_VARIABLE[..], lengths.as_flattened(), &utf16(NAME), &[1]].concat())
}
