//! What this machine lacks for the emulator and for hardware, and what to do about it.

use crate::{ChipFile, Encryption, Parts, SnpQemu, qemu};
use anyhow::{Context, Result, ensure};
use artifacts::{source_root, tool};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

const MIN_QEMU_MAJOR: u32 = 10;
const SNP_PARAMETER: &str = "/sys/module/kvm_amd/parameters/sev_snp";

/// Programs and their Debian packages.
const L1_TOOLS: &[(&str, &str)] =
    &[("setpriv", "util-linux"), ("apt-get", "apt"), ("xz", "xz-utils"), ("make", "make"), ("gcc", "gcc")];
const OVMF_TOOLS: &[(&str, &str)] = &[
    ("g++", "g++"),
    ("nasm", "nasm"),
    ("iasl", "acpica-tools"),
    ("python3", "python3"),
    ("patch", "patch"),
    ("perl", "perl"),
];

/// One thing that is needed.
pub struct Finding {
    /// A program, a device or a folder. The finding's id in `doctor --json` is made of it.
    pub subject: &'static str,
    /// What is there, or why it will not do.
    pub result: Result<String>,
    /// What the user can do if it is missing.
    pub remedy: String,
}

fn finding(subject: &'static str, result: Result<String>, remedy: &str) -> Finding {
    Finding { subject, result, remedy: remedy.into() }
}

/// What building images and L1 takes, whichever host runs them.
pub fn to_build() -> Vec<Finding> {
    let parts = Parts::open();
    let packaged = parts.as_ref().is_ok_and(|parts| parts.packaged.is_some());
    let contents = parts.as_ref().ok().map(|parts| {
        let damaged = parts.cache().damaged_entries()?;
        let names: Vec<_> = damaged.iter().map(|entry| entry.display().to_string()).collect();
        ensure!(names.is_empty(), "these have changed since they were made: {}", names.join(", "));
        Ok("as they were made".to_owned())
    });
    let cache = parts.and_then(|parts| {
        let root = parts.cache().root();
        tempfile::tempfile_in(root).with_context(|| format!("cannot write in {}", root.display()))?;
        Ok(root.display().to_string())
    });
    let mut findings = vec![finding("cache", cache, "set NSVSM_CACHE to a folder of your own")];
    let remedy = "delete them; a command that needs one makes it again in any case";
    findings.extend(contents.map(|contents| finding("cached files", contents, remedy)));
    for &(program, package) in L1_TOOLS.iter().chain(if packaged { &[] } else { OVMF_TOOLS }) {
        // Builds see only these folders.
        let path = ["/usr/bin", "/bin"]
            .iter()
            .map(|folder| Path::new(folder).join(program))
            .find(|path| path.exists());
        let found = path.map(|path| path.display().to_string()).context("it is not installed");
        findings.push(finding(program, found, &format!("apt-get install {package}")));
    }
    if !packaged {
        findings.push(finding("Rust", rust(), "install rustup, and run scripts/setup in the checkout"));
    }
    findings
}

/// The compiler that the source tree selects.
fn rust() -> Result<String> {
    let mut command = Command::new("rustc");
    command.arg("--version").current_dir(source_root()?).env_remove("RUSTUP_TOOLCHAIN");
    Ok(tool::output(command.env("RUSTUP_AUTO_INSTALL", "0"))?.trim().to_owned())
}

/// What the emulator takes.
pub fn for_emulator() -> [Finding; 2] {
    let version = || {
        let (major, minor) = qemu::version(&qemu::default_qemu())?;
        ensure!(major >= MIN_QEMU_MAJOR, "its version is {major}.{minor}, and {MIN_QEMU_MAJOR} is needed");
        Ok(format!("version {major}.{minor}"))
    };
    let remedy =
        "apt-get install qemu-system-x86, on Debian 12 from bookworm-backports; or name a QEMU in NSVSM_QEMU";
    let place = || {
        let file = ChipFile::locate(Parts::open()?.cache())?;
        let state = if file.read()?.is_some() { "" } else { ", from the first launch on" };
        Ok(format!("{}{state}", file.path().display()))
    };
    [
        finding("QEMU", version(), remedy),
        finding("chip", place(), "restore the file, or name another in NSVSM_CHIP"),
    ]
}

fn abilities(qemu: &SnpQemu) -> String {
    let planes = if qemu.has_planes { "" } else { ", enough for L1; nested guests need device-plane too" };
    let images = match qemu.vmsa_placement() {
        Some(place) => &format!("By its version, it needs images from `nsvsm image build --vmsa {place}`"),
        None => "It names no version; docs/guide/hardware.md says which placement of the VMSA a host needs",
    };
    format!("SEV-SNP and IGVM{planes}\n{images}")
}

/// What `qemu` takes to run on SEV-SNP under KVM.
pub fn for_hardware(qemu: &Path) -> [Finding; 5] {
    let cpu = Encryption::of_this_cpu().map(|found| format!("SEV-SNP, with C-bit {}", found.c_bit));
    let enabled = fs::read_to_string(SNP_PARAMETER).is_ok_and(|value| matches!(value.trim(), "Y" | "1"));
    let kernel = enabled.then(|| "kvm_amd has SEV-SNP on".to_owned());
    let device = |path: &'static str| {
        let opened = File::options().read(true).write(true).open(path).map(|_| "accessible".to_owned());
        finding(path, opened.map_err(Into::into), "load kvm_amd and ccp, and get read and write access to it")
    };
    [
        finding(
            "CPU",
            cpu.context("it has no SEV-SNP"),
            "use an EPYC 7003 or later, with SEV-SNP on in the BIOS",
        ),
        finding(
            "kernel",
            kernel.with_context(|| format!("{SNP_PARAMETER} is not Y")),
            "boot a host kernel with SEV-SNP and SVSM support, as docs/guide/hardware.md says",
        ),
        device("/dev/kvm"),
        device("/dev/sev"),
        finding(
            "QEMU",
            SnpQemu::probe(qemu).map(|qemu| abilities(&qemu)),
            "build a QEMU with IGVM and SVSM support, and name it with --qemu",
        ),
    ]
}
