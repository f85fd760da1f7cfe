//! What a QEMU for SEV-SNP hardware supports. Its options differ between versions, so the binary is asked.

use crate::qemu;
use anyhow::{Context, Result, bail, ensure};
use artifacts::tool;
use igvm_images::VmsaPlacement;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The last line of what `nsvsm-qemu` prints for `-version`.
pub(crate) const EMULATOR_NOTICE: &str = "nsvsm-qemu: SEV-SNP is emulated, and gives no confidentiality";

/// COCONUT-SVSM's QEMU has the second version of "direct VMSA" from its rebase on this release.
const VMSA_IN_MEMORY_SINCE: (u32, u32) = (11, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IgvmSpelling {
    /// `-object igvm-cfg,file=`
    Object,
    /// `-object sev-snp-guest,igvm-file=`
    Property,
}

/// A QEMU binary that can launch an IGVM file on SEV-SNP.
#[derive(Clone)]
pub struct SnpQemu {
    pub(crate) program: PathBuf,
    pub(crate) spelling: IgvmSpelling,
    pub(crate) has_init_flags: bool,
    /// Whether it can keep device interrupts at L1's VMPL once a nested guest has run. A probe can miss that.
    pub has_planes: bool,
    version: Option<(u32, u32)>,
    /// What it prints for `-version`.
    banner: String,
}

impl SnpQemu {
    /// Whether it says that it is `nsvsm-qemu`, and so runs the emulator.
    pub fn is_emulator(&self) -> bool {
        self.banner.lines().any(|line| line == EMULATOR_NOTICE)
    }

    /// The line in which it names its version.
    pub fn release(&self) -> &str {
        self.banner.lines().next().unwrap_or_default()
    }

    /// Where an image must have its VMSA to get its predicted digest here, judged by QEMU's version. `None` if it
    /// names none. KVM cannot be asked, since its capabilities for this have no fixed numbers yet.
    pub fn vmsa_placement(&self) -> Option<VmsaPlacement> {
        let in_memory = self.version? >= VMSA_IN_MEMORY_SINCE && self.has_planes;
        Some(if in_memory { VmsaPlacement::Memory } else { VmsaPlacement::Fixed })
    }

    /// Asks `program` what it supports. The error names what it lacks.
    pub fn probe(program: &Path) -> Result<Self> {
        let name = program.display();
        let found = Command::new(program).arg("-version").output();
        ensure!(
            !matches!(found, Err(ref error) if error.kind() == io::ErrorKind::NotFound),
            "there is no {name}"
        );
        let ask = |arguments: &[&str]| {
            tool::output(Command::new(program).args(arguments))
                .with_context(|| format!("cannot ask {name} what it supports"))
        };
        let objects = ask(&["-object", "help"])?;
        let has_object = |object| objects.split_whitespace().any(|word| word == object);
        ensure!(has_object("sev-snp-guest"), "{name} has no SEV-SNP support, and no IGVM support for it");
        let properties = ask(&["-object", "sev-snp-guest,help"])?;
        let spelling = if has_object("igvm-cfg") {
            IgvmSpelling::Object
        } else if properties.contains("igvm-file=") {
            IgvmSpelling::Property
        } else {
            bail!("{name} has no IGVM support; docs/guide/hardware.md says which QEMU has")
        };
        let has_planes = ask(&["-help"])?.contains("device-plane=")
            || machine_properties(program).is_ok_and(|listed| listed.contains("device-plane ("));
        Ok(Self {
            program: program.into(),
            spelling,
            has_planes,
            version: qemu::version(program).ok(),
            banner: found.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default(),
            has_init_flags: properties.contains("init-flags="),
        })
    }
}

/// The properties of an empty machine. `device-plane` is added at run time, so no help text need list it.
fn machine_properties(program: &Path) -> io::Result<String> {
    let (input, mut script) = io::pipe()?;
    script.write_all(b"qom-list /machine\nquit\n")?;
    drop(script);
    let mut command = Command::new(program);
    command.args("-machine none -nodefaults -display none -nic none -monitor stdio".split(' '));
    Ok(String::from_utf8_lossy(&command.stdin(input).output()?.stdout).into_owned())
}
