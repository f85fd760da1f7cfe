//! `--hardware` and `nsvsm doctor`, against stand-ins for each kind of QEMU.

use crate::harness::junit::statuses;
use crate::harness::{Finished, Folder, NSVSM, assert_contains, tiny_image};
use igvm_images::{Plan, VmsaPlacement};
use snp_abi::Gpa;
use snp_abi::report::GuestPolicy;
use std::ffi::OsString;
use vm::drop_in::{CommandLine, Firmware, Launch};

const IMAGE: &str = "it's an, image.igvm";

/// A QEMU that only describes itself.
#[derive(Clone, Copy, Default)]
struct StandIn {
    objects: &'static str,
    properties: &'static str,
    help: &'static str,
    version: &'static str,
    /// What its monitor lists for the machine.
    machine: &'static str,
}

/// COCONUT-SVSM's, for Linux 7.1.
const JUNE: StandIn = StandIn {
    objects: "sev-snp-guest igvm-cfg",
    properties: "policy",
    help: "device-plane=n",
    version: "11.0.1",
    machine: "",
};
/// The same for Linux 7.2, with a help text that is silent on planes.
const AUGUST: StandIn = StandIn { help: "", version: "11.1.0", machine: "device-plane (uint8)", ..JUNE };
const OLDER: StandIn = StandIn {
    objects: "sev-snp-guest",
    properties: "igvm-file init-flags",
    help: "",
    version: "8.2.0",
    machine: "",
};

impl StandIn {
    /// A folder with this as `qemu`, an empty `disk`, and `plan` as [`IMAGE`].
    fn with(self, plan: &Plan) -> Folder {
        let Self { objects, properties, help, version, machine } = self;
        let script = format!(
            "#!/bin/sh\ncase \"$*\" in\n'-object help') printf '  %s\\n' {objects};;\n\
             '-object sev-snp-guest,help') printf '  %s=<string>\\n' {properties};;\n-help) echo {help};;\n\
             -version) echo QEMU emulator version {version};;\n\
             *'-monitor stdio') grep -q 'qom-list /machine' && echo '{machine}';;\nesac\n"
        );
        let folder = Folder::new();
        // Written by another process: a fork of this one could still hold it open when it is run.
        folder.run("sh", &["-c", "printf %s \"$0\" >qemu; chmod +x qemu", &script]).exits(0);
        folder.write(IMAGE, plan.to_igvm().unwrap());
        folder.write("disk", "");
        folder
    }
}

fn tiny() -> Plan {
    Plan::from_igvm(&tiny_image(&[])).unwrap()
}

fn boot(folder: &Folder, options: &[&str]) -> Finished {
    let fixed = ["boot", "--hardware", "--qemu", "./qemu", "--dry-run", "--disk", "disk"];
    folder.nsvsm(&[&fixed, options].concat())
}

/// The words that a shell makes of what `--dry-run` prints.
fn words(folder: &Folder, options: &[&str]) -> Vec<String> {
    let line = boot(folder, options).exits(0).stdout;
    let words = folder.run("sh", &["-c", &format!("printf '%s\\n' {line}")]).exits(0).stdout;
    words.lines().map(str::to_owned).collect()
}

fn read_back(words: &[String]) -> Launch {
    assert_eq!(words[0], "./qemu");
    CommandLine::parse(&words[1..].iter().map(OsString::from).collect::<Vec<_>>()).unwrap().launch.unwrap()
}

/// The command line for an image that allows debugging.
fn dry_run(qemu: StandIn) -> String {
    let mut plan = tiny();
    plan.policy |= GuestPolicy::DEBUG;
    let words = words(&qemu.with(&plan), &[IMAGE, "--smp", "2"]);
    let line = read_back(&words);
    assert_eq!(
        (line.firmware, line.vcpus, line.guest.policy),
        (Firmware::Igvm(IMAGE.into()), 2, Some(0xb0000))
    );
    words.join(" ")
}

#[test]
fn a_qemu_with_the_igvm_object_gets_it() {
    let line = dry_run(JUNE);
    assert_contains(&line, "-accel kvm");
    assert_contains(&line, "kernel-irqchip=split,device-plane=1,igvm-cfg=igvm0");
    assert_contains(&line, "-object igvm-cfg,id=igvm0,file=it's an,, image.igvm");
    assert!(!line.contains("igvm-file") && !line.contains("init-flags"), "{line}");
}

#[test]
fn an_older_qemu_gets_the_igvm_property() {
    let line = dry_run(OLDER);
    assert_contains(&line, "reduced-phys-bits=1,init-flags=5,policy=0xb0000,igvm-file=it's an,, image.igvm");
    assert!(!line.contains("igvm-cfg") && !line.contains("device-plane"), "{line}");
}

#[test]
fn the_device_plane_is_the_one_asked_for_else_that_of_l1() {
    boot(&OLDER.with(&tiny()), &[IMAGE, "--device-plane", "2"]).exits(0).prints("split,device-plane=2");
    let folder = AUGUST.with(&tiny());
    folder.write("r.toml", "version = 1\nl1_vmpl = 2");
    folder.nsvsm(&["image", "build", "r.toml", "-o", "vmpl2.igvm"]).exits(0);
    boot(&folder, &["vmpl2.igvm"]).exits(0).prints("split,device-plane=2");
    boot(&folder, &["vmpl2.igvm", "--device-plane", "3"]).exits(0).prints("split,device-plane=3");
    // A QEMU that takes the option has the VMSA placement that comes with it, although no probe finds it.
    let silent = StandIn { machine: "", ..AUGUST }.with(&tiny());
    boot(&silent, &["--device-plane", "1"]).exits(0).complains("--vmsa memory");
}

#[test]
fn hardware_has_neither_the_limits_nor_the_loaders_of_the_emulator() {
    let folder = JUNE.with(&tiny());
    boot(&folder, &[IMAGE, "--smp", "384", "--memory", "510G"]).exits(0).prints("-smp 384 -m 522240M");
    boot(&folder, &[]).exits(0).prints("-smp 2 ");
    boot(&folder, &[IMAGE, "--loader", "qemu"]).exits(0).prints("-cpu EPYC-v4 ");
    boot(&folder, &[IMAGE, "--loader", "file"]).exits(2).complains("--hardware launches as QEMU does");
    boot(&folder, &[IMAGE, "--throttle", "1/s"]).exits(2).complains("--throttle");
}

/// The real QEMU lays out the machine, which never starts.
#[test]
fn large_ram_stays_clear_of_the_svsm() {
    let folder = JUNE.with(&tiny());
    folder.write("script", "info mtree\nquit\n");
    for (memory, range) in [
        ("510G", "0000000100000000-0000007fffffffff"),
        ("511G", "0000010000000000-0000017f3fffffff"),
        ("3T", "0000010000000000-000003ff7fffffff"),
    ] {
        let words = words(&folder, &[IMAGE, "--memory", memory]);
        let shapes_memory = |pair: &&[String]| {
            ["-m", "-cpu", "-global"].contains(&pair[0].as_str()) || pair[1].starts_with("memory-backend")
        };
        let mut qemu = folder.command(vm::default_qemu());
        qemu.args(
            "-S -machine q35,memory-backend=ram0 -nodefaults -display none -nic none -monitor stdio"
                .split(' '),
        );
        qemu.args(words.windows(2).filter(shapes_memory).flatten());
        let output = qemu.stdin(std::fs::File::open(folder.path("script")).unwrap()).output().unwrap();
        Finished::from(output).exits(0).prints(&format!("{range} (prio 0, ram): alias ram-above-4g"));
    }
}

#[test]
fn each_host_gets_or_is_told_its_placement_of_the_vmsa() {
    let mut in_memory = tiny();
    in_memory.pages.last_mut().unwrap().frame = Gpa(0x1000).frame();
    for (qemu, placement, name) in
        [(JUNE, VmsaPlacement::Fixed, "fixed"), (AUGUST, VmsaPlacement::Memory, "memory")]
    {
        let folder = qemu.with(&tiny());
        folder.write("memory", in_memory.to_igvm().unwrap());
        let advice = format!("`nsvsm image build --vmsa {name}`");
        folder.nsvsm(&["doctor", "--qemu", "./qemu"]).prints(&advice);
        let default = std::fs::read(read_back(&words(&folder, &[])).firmware.path()).unwrap();
        assert_eq!(Plan::from_igvm(&default).unwrap().vmsa_placement(), Some(placement));

        let warns = |options: &[&str]| boot(&folder, options).exits(0).stderr.contains(&advice);
        let wants_memory = placement == VmsaPlacement::Memory;
        assert!(!warns(&[IMAGE]));
        assert_eq!(warns(&[IMAGE, "--smp", "2"]), wants_memory);
        assert_eq!(warns(&[IMAGE, "--", "-cpu", "host"]), wants_memory);
        assert_eq!(warns(&["memory", "--smp", "2", "--", "-cpu", "host"]), !wants_memory);
    }
}

#[test]
fn a_qemu_that_cannot_do_it_is_told_so() {
    let folder = StandIn { objects: "sev-guest", ..StandIn::default() }.with(&tiny());
    let attempt = |qemu| folder.nsvsm(&["boot", "--hardware", "--dry-run", "--qemu", qemu]).exits(1);
    attempt("qemu-system-x86_64").complains("no IGVM support");
    attempt("./absent").complains("there is no ./absent");
    attempt("./qemu").complains("no SEV-SNP support");
}

#[test]
fn the_doctor_names_each_lack_and_its_remedy() {
    let folder = Folder::new();
    folder.nsvsm(&["doctor"]).exits(0).prints("ok       QEMU: version").prints("ok       Rust: rustc");
    folder
        .nsvsm(&["doctor", "--hardware"])
        .exits(1)
        .prints("has no IGVM support")
        .prints("To fix: build a QEMU");
    let output = folder.command(NSVSM).arg("doctor").env("NSVSM_QEMU", "true").output().unwrap();
    Finished::from(output).exits(1).prints("missing  QEMU: its version is").prints("bookworm-backports");
}

#[test]
fn the_doctors_findings_have_stable_ids() {
    let found = Folder::new().nsvsm(&["doctor", "--hardware", "--json"]).exits(1).document("doctor");
    assert_eq!([&found["ready_for_emulator"], &found["ready_for_hardware"]], [true, false]);
    let ids = |group: usize| {
        let findings = found["groups"][group]["findings"].as_array().unwrap();
        Vec::from_iter(findings.iter().map(|finding| finding["id"].as_str().unwrap()))
    };
    assert_eq!(ids(0)[..7], ["cache", "cached-files", "setpriv", "apt-get", "xz", "make", "gcc"]);
    assert_eq!(ids(1), ["qemu", "chip"]);
    assert_eq!(ids(2), ["cpu", "kernel", "dev-kvm", "dev-sev", "qemu"]);
    let qemu = &found["groups"][2]["findings"][4];
    assert_eq!(qemu["status"], "failed");
    assert!(qemu["remedy"].as_str().unwrap().starts_with("build a QEMU"));
}

#[test]
fn the_kit_lists_its_cases_and_refuses_mistakes_before_it_runs_any() {
    let folder = Folder::new();
    let kit = |options: &[&str]| folder.nsvsm(&[&["selftest", "--hardware"], options].concat());
    kit(&["--list"]).exits(0).prints("valid-bits           A field of the GHCB").prints("demo-linux");
    kit(&["validate-twice"]).exits(2).complains("there is no case \"validate-twice\"");
    kit(&["--qemu", "./absent"]).exits(1).complains("there is no ./absent");
    let results = kit(&["--qemu", "./absent", "--json", "--junit", "kit.xml"]).exits(1).document("selftest");
    assert!(results["emulated"].is_null() && statuses(&results).iter().all(|status| *status == "error"));
    assert_eq!(folder.junit("kit.xml", &results), "selftest --hardware (unproven)");
    for option in ["--out", "--junit", "--log"] {
        kit(&["--json", option, "-"]).exits(2).complains("are one file");
    }
    folder.nsvsm(&["selftest", "--out", "file"]).exits(2).complains("--hardware");
    assert!(!folder.path("nsvsm-hardware.json").exists());
}
