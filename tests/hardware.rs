//! `nsvsm boot --hardware` and `nsvsm doctor`, against stand-ins for each kind of QEMU.

use crate::harness::{Finished, Folder, NSVSM, assert_contains, tiny_image};
use nsvsm_vm::CommandLine;
use std::ffi::OsString;

const IMAGE: &str = "it's an, image.igvm";

/// A QEMU that only describes itself.
fn stand_in(folder: &Folder, objects: &str, properties: &str, help: &str) {
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in\n'-object help') printf '  %s\\n' {objects};;\n\
         '-object sev-snp-guest,help') printf '  %s=<string>\\n' {properties};;\n-help) echo {help};;\nesac\n"
    );
    // Written by another process: a fork of this one could still hold it open when it is run.
    folder.run("sh", &["-c", "printf %s \"$0\" >qemu; chmod +x qemu", &script]).exits(0);
}

/// The words that a shell makes of what `--dry-run` prints.
fn dry_run(objects: &str, properties: &str, help: &str) -> Vec<String> {
    let folder = Folder::new();
    stand_in(&folder, objects, properties, help);
    folder.write(IMAGE, tiny_image(&[]));
    folder.write("disk", "");
    let arguments =
        ["boot", IMAGE, "--hardware", "--qemu", "./qemu", "--dry-run", "--disk", "disk", "--smp", "2"];
    let line = folder.nsvsm(&arguments).exits(0).stdout;
    let words = folder.run("sh", &["-c", &format!("printf '%s\\n' {line}")]).exits(0).stdout;
    let words: Vec<_> = words.lines().map(str::to_owned).collect();
    assert_eq!(words[0], "./qemu");
    let read_back = CommandLine::parse(&words[1..].iter().map(OsString::from).collect::<Vec<_>>()).unwrap();
    assert_eq!((read_back.igvm, read_back.vcpus), (Some(IMAGE.into()), Some(2)));
    words
}

#[test]
fn a_qemu_with_the_igvm_object_gets_it() {
    let line = dry_run("sev-snp-guest igvm-cfg", "policy", "device-plane=n").join(" ");
    assert_contains(&line, "-accel kvm");
    assert_contains(&line, "kernel-irqchip=split,device-plane=1,igvm-cfg=igvm0");
    assert_contains(&line, "-object igvm-cfg,id=igvm0,file=it's an,, image.igvm");
    assert!(!line.contains("igvm-file") && !line.contains("init-flags"), "{line}");
}

#[test]
fn an_older_qemu_gets_the_igvm_property() {
    let line = dry_run("sev-snp-guest", "igvm-file init-flags", "usage").join(" ");
    assert_contains(&line, "reduced-phys-bits=1,init-flags=5,igvm-file=it's an,, image.igvm");
    assert!(!line.contains("igvm-cfg") && !line.contains("device-plane"), "{line}");
}

#[test]
fn a_qemu_that_cannot_do_it_is_told_so() {
    let folder = Folder::new();
    let attempt = |qemu| folder.nsvsm(&["boot", "--hardware", "--dry-run", "--qemu", qemu]).exits(1);
    attempt("qemu-system-x86_64").complains("no IGVM support");
    attempt("./qemu").complains("there is no ./qemu");
    stand_in(&folder, "sev-guest", "", "");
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
