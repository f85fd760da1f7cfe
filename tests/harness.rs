//! Running `nsvsm` as a user does, each time in a folder of its own.

#![allow(dead_code, reason = "two test programs share it, and each uses a part")]

pub mod attest;
pub mod disks;
pub mod fixture;
pub mod images;
pub mod junit;
pub mod kernel_log;
pub mod linux;
pub mod ovmf;
pub mod proxy;
pub mod python;
pub mod released;
pub mod running;
pub mod signing;
pub mod tpm;
pub mod writers;

use artifacts::{Apt, Cache, Key, tool, unpack_deb};
use igvm_images::{DEFAULT_POLICY, Plan, PlannedPage};
use serde_json::Value;
use snp_abi::digest::PageType;
use snp_abi::report::AttestationReport;
use snp_abi::termination::Termination;
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, Vmsa};
use snp_abi::{Gpa, PAGE_SIZE};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, fs};
use tempfile::TempDir;
use zerocopy::FromBytes;

pub const NSVSM: &str = env!("CARGO_BIN_EXE_nsvsm");
pub const NSVSM_OCI: &str = env!("CARGO_BIN_EXE_nsvsm-oci");

/// A working directory. Its name has a space and a comma, which must survive QEMU's option syntax.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(TempDir::with_prefix("nsvsm e2e,").unwrap());
        fs::create_dir(folder.path("tmp")).unwrap();
        folder
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&self.read(name)).into_owned()
    }

    /// What `nsvsm boot --result result.json` has left.
    pub fn result(&self) -> serde_json::Value {
        serde_json::from_slice(&self.read("result.json")).unwrap()
    }

    pub fn folders_in(&self, name: &str) -> usize {
        self.path(name).read_dir().unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir()).count()
    }

    /// A command that runs here, with `tmp` for its temporary files.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("TMPDIR", self.path("tmp")).stdin(Stdio::null());
        command
    }

    pub fn run(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Finished {
        self.command(program).args(arguments).output().unwrap().into()
    }

    /// Builds a C program.
    pub fn compile(&self, source: &str, output: &str, flags: &[&str]) {
        self.write("source.c", source);
        self.run("gcc", &[&["-O1", "-Wall", "-Wno-main", "-o", output, "source.c"], flags].concat()).exits(0);
    }

    pub fn nsvsm(&self, arguments: &[&str]) -> Finished {
        self.run(NSVSM, arguments)
    }

    /// Runs a shell script in the stock L1 with `files` in its working directory. `options` are further
    /// arguments of `nsvsm boot`. The log is left in `console.log`.
    pub fn in_l1(&self, options: &[&str], files: &[(&str, &[u8])], script: &str) -> Finished {
        let mut arguments = vec!["boot", "--log", "console.log", "--run", script];
        for (name, contents) in files {
            self.write(name, contents);
            arguments.extend(["--copy", name]);
        }
        self.nsvsm(&[&arguments, options].concat())
    }
}

#[derive(Debug)]
pub struct Finished {
    /// `None` after a signal.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Finished {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert_contains(&self.stdout, text);
        self
    }

    #[track_caller]
    pub fn complains(self, text: &str) -> Self {
        assert_contains(&self.stderr, text);
        self
    }

    /// Standard output, which must be one JSON document of this format, in its first version.
    #[track_caller]
    pub fn document(&self, format: &str) -> Value {
        let document: Value = serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"));
        assert_eq!(document["format"], format!("nested-svsm-{format}"));
        assert_eq!(document["version"], 1);
        document
    }

    /// The rest of the line of standard output that starts with `name=`.
    #[track_caller]
    pub fn value(&self, name: &str) -> &str {
        let value = self.stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("no {name}= in:\n{}\nstderr:\n{}", self.stdout, self.stderr))
    }
}

#[track_caller]
pub fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}

/// An IGVM file that runs real-mode `code` from offset 0xf000 of the reset segment.
pub fn tiny_image(code: &[u8]) -> Vec<u8> {
    let mut page = [0; PAGE_SIZE];
    page[..code.len()].copy_from_slice(code);
    let mut plan = Plan::new(DEFAULT_POLICY);
    plan.pages.push(PlannedPage::new(Gpa(0xffff_f000).frame(), PageType::NORMAL, &page));
    plan.pages.push(PlannedPage::vmsa(LAUNCH_VMSA_GPA.frame(), 0, &Vmsa { rip: 0xf000, ..Vmsa::at_reset() }));
    plan.to_igvm().unwrap()
}

/// A script that prints `report=` and, in hex, a report over the file `nonce`, got through configfs-tsm.
pub const TSM_REPORT: &str = "
    request=/sys/kernel/config/tsm/report/test
    mkdir $request && cat $request/privlevel_floor >$request/privlevel &&
    cat nonce >$request/inblob && echo report=$(xxd -p $request/outblob | tr -d '\\n')";

#[track_caller]
pub fn report(digits: &str) -> AttestationReport {
    AttestationReport::read_from_bytes(&hex::decode(digits).unwrap()).expect("a report of the right size")
}

/// A program that `scripts/setup --tests` installs, and `scripts/test` puts on the path.
pub fn outside_tool(name: &str) -> Option<PathBuf> {
    let folders = env::var_os("PATH").unwrap_or_default();
    let path = env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file());
    if path.is_none() {
        println!("SKIPPED: {name} is not on the path; scripts/test provides it");
    }
    path
}

/// Debian's own binary `OVMF.fd`, a firmware that this project has had no hand in.
pub fn debian_ovmf(suite: &str, package: &str) -> Vec<u8> {
    let cache = Cache::open().unwrap();
    let entry = cache.entry("debian-ovmf", &Key::default().with(suite), |entry| {
        let folder = tool::build_folder("deb")?;
        let deb = folder.path().join("ovmf.deb");
        Apt::binaries(&cache, suite)?.download(package, &deb)?;
        unpack_deb(&deb, folder.path())?;
        fs::copy(folder.path().join("usr/share/ovmf/OVMF.fd"), entry.join("OVMF.fd"))?;
        Ok(())
    });
    fs::read(entry.unwrap().join("OVMF.fd")).unwrap()
}

/// An image that asks the host to end it.
pub fn terminating_image(reason: Termination) -> Vec<u8> {
    let code: [&[u8]; 5] = [
        b"\x66\xb9\x30\x01\x01\xc0", // mov ecx, the GHCB MSR
        b"\x66\xb8",                 // mov eax, the request
        &(reason.to_msr() as u32).to_le_bytes(),
        b"\x66\x31\xd2\x0f\x30", // xor edx, edx; wrmsr
        b"\xf3\x0f\x01\xd9",     // vmgexit
    ];
    tiny_image(&code.concat())
}
