//! `-version`, `-help` and the like: the real QEMU's answers, with what the emulator adds.

use super::syntax::{Argument, Arguments};
use crate::qemu;
use crate::snp_qemu::EMULATOR_NOTICE;
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, ExitStatus};

/// The release of QEMU that is imitated.
pub const VERSION: [u8; 3] = [11, 0, 0];

/// What stands in brackets after the version. Scripts look for the word "version", so it must not hold that.
pub fn package(real_version: &str) -> String {
    format!("nsvsm-qemu: SEV-SNP emulated on QEMU {real_version}")
}

/// A command line that only asks QEMU about itself, as launch scripts do before they launch.
pub struct Question(Argument);

impl Question {
    /// The first question among these arguments.
    pub fn among(words: &[OsString]) -> Option<Self> {
        let arguments = Arguments::split(words).ok()?.0;
        let is_alone = arguments.len() == 1;
        let asks = |Argument { name, value }: &Argument| {
            let last = value.to_str().and_then(|list| list.rsplit(',').next());
            let has_help =
                is_alone || ["object", "machine", "cpu", "accel", "device"].contains(&name.as_str());
            matches!(name.as_str(), "h" | "help" | "version")
                || has_help && matches!(last, Some("help" | "?"))
        };
        arguments.into_iter().find(asks).map(Self)
    }

    /// Prints the answer.
    pub fn answer(self) -> Result<ExitStatus> {
        let name = self.0.name.clone();
        let subject = self.0.value.to_string_lossy().split(',').next().unwrap_or_default().to_owned();
        let addition = match (name.as_str(), subject.as_str()) {
            ("version", _) => EMULATOR_NOTICE,
            ("h" | "help", _) => {
                "nsvsm-qemu emulates SEV-SNP, and also takes -machine igvm-cfg=id,device-plane=n"
            }
            ("object", "help" | "?") => "  igvm-cfg",
            ("object", "sev-snp-guest") => "  certs-path=<string>\n  debug-swap=<bool>",
            ("object", "igvm-cfg") => {
                writeln!(io::stdout(), "igvm-cfg options:\n  file=<string>")?;
                return Ok(ExitStatus::default());
            }
            ("machine", "q35") => "  device-plane=<uint8>\n  igvm-cfg=<link<igvm-cfg>>",
            _ => "",
        };
        let program = qemu::real_qemu()?;
        let real = Command::new(&program).args(Arguments(vec![self.0]).words()).output();
        let real = real.with_context(|| format!("cannot start {}", program.display()))?;
        let mut text = String::from_utf8_lossy(&real.stdout).into_owned();
        if let Some((first, rest)) = text.split_once('\n')
            && let Some(version) = first.strip_prefix("QEMU emulator version ")
        {
            let [major, minor, micro] = VERSION;
            let package = package(version.split(' ').next().unwrap_or_default());
            text = format!("QEMU emulator version {major}.{minor}.{micro} ({package})\n{rest}");
        }
        if real.status.success() && !addition.is_empty() {
            text += &format!("{addition}\n");
        }
        io::stderr().write_all(&real.stderr)?;
        // A script may stop reading once it has found its line.
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(real.status),
        }
    }
}
