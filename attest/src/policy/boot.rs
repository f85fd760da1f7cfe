//! The rules for what L1 booted.
//!
//! Whatever ran can extend any PCR afterwards. So each rule is about all that went into a PCR, and never about one event
//! among others.

use super::file::Level;
use super::values::{CommandLine, Hex, Pcr, expect};
use crate::format::quoted;
use crate::refusal::{Check, Findings};
use crate::tpm::pcr::{COMMANDS, DRIVERS, FILES};
use crate::tpm::{Digest, MeasuredBoot, load_options};

impl Level {
    /// Whether the level says all that runs up to the kernel's first process.
    pub(super) fn pins_boot(&self) -> bool {
        self.kernels.is_some() || self.disk_boot
    }

    fn needs_quote(&self) -> bool {
        self.pins_boot() || self.require_secure_boot || !self.pcrs.is_empty()
    }

    pub(super) fn pins(&self, pcr: usize) -> bool {
        self.pcrs.contains_key(&Pcr(pcr))
    }

    /// Why these keys would seem to pin a boot, and let anybody's code pass for it.
    pub(super) fn unsound_pins(&self) -> Option<&'static str> {
        let has_details =
            self.boot_loaders.is_some() || self.initrds.is_some() || self.command_lines.is_some();
        if !self.pins_boot() {
            has_details.then_some(
                "`boot_loaders`, `initrds` and `command_lines` need `kernels`, since another kernel could measure \
                 anything",
            )
        } else if self.disk_boot {
            (!self.pins(COMMANDS) || !self.pins(FILES)).then_some(
                "`disk_boot` needs 8 and 9 in `pcrs`, since a boot loader runs whatever its commands and files say",
            )
        } else {
            (self.command_lines.is_none() && !self.pins(FILES)).then_some(
                "`kernels` needs `command_lines`, or 9 in `pcrs`, since a command line can make a kernel run anything",
            )
        }
    }
}

/// `boot` is what the quote of this level's link shows, if it has one.
pub(super) fn check_boot(level: &Level, boot: Option<&MeasuredBoot>, findings: &mut Findings) {
    let Some(boot) = boot else {
        if level.needs_quote() {
            findings.fail(Check::NoQuote, "a quote of this link's TPM", "none");
        }
        return;
    };
    if level.pins_boot() {
        check_code(level, boot, findings);
        check_files(level, boot, findings);
    }
    if level.require_secure_boot && !boot.secure_boot {
        findings.fail(Check::SecureBoot, "on", "off");
    }
    for (&Pcr(pcr), allowed) in &level.pcrs {
        let found = Hex(boot.pcrs[pcr]);
        if !allowed.0.contains(&found) {
            findings.fail(Check::Pcr, format!("PCR {pcr} with {allowed}"), found);
        }
    }
}

fn check_code(level: &Level, boot: &MeasuredBoot, findings: &mut Findings) {
    if !boot.drivers.is_empty() && !level.pins(DRIVERS) {
        findings.fail(Check::FirmwareDriver, "no code in PCR 2 (or 2 in pcrs)", in_order(&boot.drivers));
    }
    // From a disk, Linux can be given an initrd that it does not measure.
    if boot.is_direct == level.disk_boot {
        let path = |is_direct| if is_direct { "a direct boot" } else { "a boot through the boot manager" };
        findings.fail(Check::BootPath, path(!level.disk_boot), path(boot.is_direct));
    }
    let loaders = Vec::from_iter(level.boot_loaders.iter().flat_map(|list| &list.0).map(|loader| loader.0));
    if loaders != boot.boot_loaders {
        findings.fail(Check::BootLoader, in_order(&loaders), in_order(&boot.boot_loaders));
    }
    let found = in_order(boot.kernel.as_slice());
    match (&level.kernels, boot.kernel) {
        (Some(allowed), kernel) if !kernel.is_some_and(|kernel| allowed.0.contains(&Hex(kernel))) => {
            findings.fail(Check::Kernel, allowed, found);
        }
        (None, _) if !boot.kernel_is_file => {
            findings.fail(Check::Kernel, "one among the files of PCR 9", found)
        }
        _ => {}
    }
}

/// In a direct boot, PCR 9 has the command line unless that is empty, then the initrd if there is one, and no more.
fn check_files(level: &Level, boot: &MeasuredBoot, findings: &mut Findings) {
    if let Some(allowed) = &level.command_lines {
        let is_measured = |CommandLine(line): &CommandLine| match boot.files.first() {
            _ if !boot.is_direct => boot.command_line.as_ref() == Some(line),
            Some(first) => load_options(line).contains(first),
            None => line.is_empty(),
        };
        if !allowed.0.iter().any(is_measured) {
            let found =
                boot.command_line.as_deref().map_or("another, whose text is not shown".into(), quoted);
            findings.fail(Check::CommandLine, allowed, found);
        }
    }
    match (&level.initrds, boot.initrd) {
        (allowed @ Some(_), Some(initrd)) => expect(Check::Initrd, allowed, Hex(initrd), findings),
        (Some(allowed), None) => findings.fail(Check::Initrd, allowed, "none"),
        (None, Some(initrd)) if !level.pins(FILES) => findings.fail(Check::Initrd, "none", Hex(initrd)),
        (None, _) => {}
    }
    if let Some(later @ [_, ..]) = boot.files.get(2..).filter(|_| boot.is_direct && !level.pins(FILES)) {
        findings.fail(Check::LaterEvents, "nothing after the initrd in PCR 9", in_order(later));
    }
}

fn in_order(digests: &[Digest]) -> String {
    match digests {
        [] => "none".into(),
        _ => Vec::from_iter(digests.iter().map(hex::encode)).join(", then "),
    }
}
