//! The keys that a written policy has for L1's boot: predicted from files, or copied from a quote.

use crate::tpm::pcr::{COMMANDS, DRIVERS, FILES, SECURE_BOOT};
use crate::tpm::{Digest, MeasuredBoot};

/// Has Linux's stub read a file without measuring it, unless the firmware or a boot loader supplies an initrd.
const INITRD_FILE: &str = "initrd=";

/// What one boot of L1 measures.
#[derive(Clone, Debug)]
pub struct BootPins {
    disk_boot: bool,
    secure_boot: bool,
    boot_loaders: Vec<Digest>,
    kernel: Option<Digest>,
    initrd: Option<Digest>,
    command_line: Option<String>,
    pcrs: Vec<(usize, Digest)>,
}

impl BootPins {
    /// For a direct boot. `append` is the command line as QEMU is given it, and `shim` goes before the kernel.
    #[cfg(feature = "images")]
    pub fn predict(
        shim: Option<&[u8]>,
        kernel: &[u8],
        initrd: Option<&[u8]>,
        append: &str,
    ) -> Result<Self, crate::InputError> {
        let initrd = initrd.filter(|initrd| !initrd.is_empty());
        let kernel_digest = authenticode("kernel", kernel)?;
        // The name of the stub's event. An older kernel would leave PCR 9 for the host's initrd to fill.
        const MEASURES: &[u8] = b"LOADED_IMAGE::LoadOptions";
        if !kernel.windows(MEASURES.len()).any(|bytes| bytes == MEASURES) {
            evidence::bail!("the kernel does not measure its command line, as Linux does from 6.1 on");
        }
        if initrd.is_none() && append.contains(INITRD_FILE) {
            evidence::bail!(
                "Linux would not measure the file that {INITRD_FILE} names: give it with --initrd"
            );
        }
        // OVMF makes a character of each byte.
        let mut command_line = String::from_iter(append.bytes().map(char::from));
        if initrd.is_some() {
            command_line += " initrd=initrd";
        }
        Ok(Self {
            disk_boot: false,
            secure_boot: false,
            boot_loaders: Vec::from_iter(shim.map(|shim| authenticode("shim", shim)).transpose()?),
            kernel: Some(kernel_digest),
            initrd: initrd.map(crate::tpm::sha256),
            command_line: Some(command_line),
            pcrs: Vec::new(),
        })
    }

    /// For the same boot again. `None` unless it measured its kernel, its command line and any initrd.
    pub fn like(boot: &MeasuredBoot) -> Option<Self> {
        let has_grub = !boot.is_direct && boot.pcrs[COMMANDS] != [0; 32];
        let linux_measured = match &boot.command_line {
            Some(line) => !boot.files.is_empty() && (boot.initrd.is_some() || !line.contains(INITRD_FILE)),
            None => boot.is_direct && boot.initrd.is_some(),
        };
        if !has_grub && !linux_measured {
            return None;
        }
        let is_plain = boot.is_direct && boot.command_line.is_some() && boot.files.len() <= 2;
        let pcrs = [
            (DRIVERS, !boot.drivers.is_empty()),
            (SECURE_BOOT, boot.secure_boot),
            (COMMANDS, !boot.is_direct),
            (FILES, !is_plain),
        ];
        let pcrs = pcrs.into_iter().filter(|&(_, is_needed)| is_needed);
        (boot.kernel.is_some() || boot.kernel_is_file).then(|| Self {
            disk_boot: !boot.is_direct,
            secure_boot: boot.secure_boot,
            boot_loaders: boot.boot_loaders.clone(),
            kernel: boot.kernel,
            initrd: boot.initrd,
            command_line: boot.command_line.clone(),
            pcrs: pcrs.map(|(pcr, _)| (pcr, boot.pcrs[pcr])).collect(),
        })
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let list = |key: &str, digests: &[Digest]| {
            (!digests.is_empty())
                .then(|| format!("{key} = {:?}", Vec::from_iter(digests.iter().map(hex::encode))))
        };
        let lines = [
            Some("# What L1 boots. This needs evidence from `nsvsm attest request --tpm`.".into()),
            self.disk_boot.then(|| "disk_boot = true".into()),
            self.secure_boot.then(|| "require_secure_boot = true".into()),
            list("boot_loaders", &self.boot_loaders),
            list("kernels", self.kernel.as_slice()),
            list("initrds", self.initrd.as_slice()),
            self.command_line.as_deref().map(|line| format!("command_lines = [{}]", toml_string(line))),
        ];
        let pcrs = self.pcrs.iter().flat_map(|(pcr, value)| list(&format!("pcrs.{pcr}"), &[*value]));
        lines.into_iter().flatten().chain(pcrs).collect()
    }
}

/// In printable ASCII, since the text may be L1's and the policy goes to a terminal.
fn toml_string(text: &str) -> String {
    let spelled = text.chars().map(|character| match character {
        '"' | '\\' => format!("\\{character}"),
        ' '..='~' => character.into(),
        _ => format!("\\U{:08X}", u32::from(character)),
    });
    format!("\"{}\"", String::from_iter(spelled))
}

/// The digest with which the firmware measures a program.
#[cfg(feature = "images")]
fn authenticode(name: &str, file: &[u8]) -> Result<Digest, crate::InputError> {
    use sha2::{Digest, Sha256};
    let mut hash = Sha256::new();
    let program = object::read::pe::PeFile64::parse(file).ok();
    match program.and_then(|program| authenticode::authenticode_digest(&program, &mut hash).ok()) {
        Some(()) => Ok(hash.finalize().into()),
        None => {
            evidence::bail!("the {name} is not a whole 64-bit EFI program, as a bzImage with the EFI stub is")
        }
    }
}
