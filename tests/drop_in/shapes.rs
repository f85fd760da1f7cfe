//! Linux boots on lines in the shape of four launchers', which are the scripts beside this file.

use super::qmp::Qmp;
use super::{await_end, link, signed};
use crate::harness::ovmf::Judge;
use crate::harness::running::Running;
use crate::harness::{Finished, NSVSM, TSM_REPORT, assert_contains, report};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ovmf_build::Platform;
use snp_abi::report::{AttestationReport, KeyInfo};
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::Command;
use vm::{Job, Parts, StockL1};

/// The part of our 4 MiB OVMF that its build also writes as `OVMF_VARS.fd`.
const VARIABLES: usize = 0x84000;

/// The stock L1, with a job that writes a report and the host's certificates to the file `status`.
struct Guest {
    judge: Judge,
    append: String,
}

impl Guest {
    fn new() -> Option<Self> {
        let judge = Judge::new()?;
        let folder = &judge.folder;
        link(folder);
        let l1 = StockL1::prepare(&Parts::open().unwrap(), NSVSM.as_ref()).unwrap();
        // L1 would wait for `nsvsm boot` to end it.
        let mut job = Job::new(format!(
            "name=$(grep -lx status /sys/class/virtio-ports/*/name)
            ({TSM_REPORT}; echo certificates=$(xxd -p $request/auxblob | tr -d '\\n')
            ) >/dev/$(basename ${{name%/name}}) 2>&1; poweroff -f"
        ));
        job.add_file("nonce", vec![0; 64]).unwrap();
        folder.write("initrd", l1.initramfs(Some(&job)).unwrap());
        fs::copy(l1.kernel(), folder.path("vmlinuz")).unwrap();
        Some(Self { judge, append: format!("{} quiet", StockL1::command_line()) })
    }

    fn launcher(&self, script: &str) -> Command {
        self.judge.folder.write("launch.sh", script);
        let mut command = self.judge.folder.command("timeout");
        command.args("600 sh launch.sh -kernel vmlinuz -initrd initrd -append".split(' ')).arg(&self.append);
        command.args(["-device", "virtio-serial-pci,ioeventfd=off"]);
        for name in ["log", "stdout", "stderr", "status"] {
            command.args(["-chardev", &format!("file,id={name},path={name}")]);
            command.args(["-device", &format!("virtserialport,chardev={name},name={name}")]);
        }
        command
    }

    /// The same with a socket, `qmp`, as its standard input.
    fn launcher_with_socket(&self, script: &str) -> Command {
        let mut command = self.launcher(script);
        command.stdin(OwnedFd::from(UnixListener::bind(self.judge.folder.path("qmp")).unwrap()));
        command
    }

    fn said(&self, name: &str) -> String {
        let output = Finished {
            status: None,
            stdout: self.judge.folder.text("status"),
            stderr: self.judge.folder.text("log"),
        };
        output.value(name).into()
    }

    fn report(&self) -> AttestationReport {
        report(&self.said("report"))
    }

    /// Compares the report's digest with sev-snp-measure's for this firmware and its options.
    fn has_digest(&self, line: &str) {
        assert_eq!(hex::encode(self.report().measurement), self.judge.digest(line));
    }
}

#[test]
fn coconuts_boots_the_svsm_with_an_id_block_and_host_data() {
    let Some(guest) = Guest::new() else { return };
    let folder = &guest.judge.folder;
    let image = Parts::open().unwrap().svsm_image().unwrap();
    let (identity, _) = signed(&image);
    let mut plan = igvm_images::Plan::from_igvm(&image).unwrap();
    plan.id_block = Some(identity.to_igvm());
    folder.write("svsm.igvm", plan.to_igvm().unwrap());
    let mut launcher = guest.launcher(include_str!("coconut.sh"));
    launcher.env("GUEST", format!("host-data={}", STANDARD.encode([9; 32])));
    Finished::from(launcher.output().unwrap()).exits(0);

    let report = guest.report();
    assert_eq!((report.vmpl, report.policy.0, report.host_data), (1, 0x30000, [9; 32]));
    assert_eq!((report.family_id, report.image_id, report.guest_svn), ([3; 16], [4; 16], 5));
    assert_eq!(report.id_key_digest, identity.id_key_digest());
    assert_eq!(Some(report.author_key_digest), identity.author_key_digest());
    assert!(report.key_info.contains(KeyInfo::AUTHOR_KEY));
    assert_contains(&folder.text("log"), "SEV: SNP running at VMPL1");
}

#[test]
fn amds_boots_ovmf_from_flash_and_hands_out_the_given_certificates() {
    let Some(guest) = Guest::new() else { return };
    let folder = &guest.judge.folder;
    let ovmf = folder.read("OVMF.fd");
    let (variables, code) = ovmf.split_at(VARIABLES);
    folder.write("OVMF_CODE.fd", code);
    folder.write("guest.fd", variables);
    // A table with one entry, and the empty one that ends it.
    let table = [&[7; 16][..], &48_u32.to_le_bytes(), &4_u32.to_le_bytes(), &[0; 24], b"mine"].concat();
    folder.write("certs.bin", &table);
    let run = Finished::from(guest.launcher(include_str!("amdsev.sh")).output().unwrap());
    run.exits(0).complains("the guest gets a copy of guest.fd");

    assert_eq!(guest.report().vmpl, 0);
    guest.has_digest("OVMF_CODE.fd --vcpus 2 --vcpu-type EPYC-v4");
    assert_eq!(guest.said("certificates"), hex::encode(table));
    assert!([folder.read("guest.fd"), folder.read("OVMF_CODE.fd")].concat() == ovmf);
}

/// This OVMF boots only what matches the hashes.
#[test]
fn katas_boots_a_measured_kernel_in_the_background() {
    let Some(guest) = Guest::new() else { return };
    let folder = &guest.judge.folder;
    let ovmf = Platform::AmdSev.build(Parts::open().unwrap().cache(), None).unwrap();
    fs::copy(ovmf, folder.path("AMDSEV.fd")).unwrap();
    Finished::from(guest.launcher_with_socket(include_str!("kata.sh")).output().unwrap()).exits(0);
    Qmp::connect(&folder.path("qmp")).until(|message| message["event"] == "SHUTDOWN");
    await_end(folder);

    let boot = format!("--kernel vmlinuz --initrd initrd --append '{}'", guest.append);
    guest.has_digest(&format!("AMDSEV.fd --vcpus 1 --vcpu-type EPYC-Milan {boot}"));
}

#[test]
fn libvirts_boots_once_its_monitor_says_so() {
    let Some(guest) = Guest::new() else { return };
    let folder = &guest.judge.folder;
    let mut qemu = Running(guest.launcher_with_socket(include_str!("libvirt.sh")).spawn().unwrap());
    let mut qmp = Qmp::connect(&folder.path("qmp"));
    assert_eq!(qmp.ask("query-status")["status"], "prelaunch");
    let sev = qmp.ask("query-sev");
    qmp.ask("cont");
    qmp.until(|message| message["event"] == "SHUTDOWN");
    qmp.ask("quit");
    assert!(qemu.0.wait().unwrap().success());

    let report = guest.report();
    let version = report.current_version;
    let expected = serde_json::json!({
        "enabled": true, "sev-type": "sev-snp", "state": "running", "snp-policy": 0x30100,
        "api-major": version.major, "api-minor": version.minor, "build-id": version.build,
    });
    assert_eq!((sev, report.policy.0), (expected, 0x30100));
    guest.has_digest("OVMF.fd --vcpus 1 --vcpu-family 15 --vcpu-model 107 --vcpu-stepping 1");
}
