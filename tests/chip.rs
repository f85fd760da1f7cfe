//! The emulated chip outlives the cache, and so do the chips that follow from it.

use crate::harness::attest::{CHIP, attest};
use crate::harness::{Finished, Folder, NSVSM, tiny_image};
use std::fs;
use test_ca::{Chip, Model};
use vm::Parts;
use zerocopy::IntoBytes;

/// Where version 0.1.0 left the chip in its cache.
const IN_CACHE: &str = "chip-d8a7ccf8c19d4572";
const USUAL_CACHE: &str = "home/.cache/nested-svsm";

/// A user with an installed package, which needs nothing from the cache for a launch.
struct User(Folder);

impl User {
    fn new() -> Self {
        let folder = Folder::new();
        for inner in ["bin", "share/nested-svsm/elf"] {
            fs::create_dir_all(folder.path(inner)).unwrap();
        }
        // Copied by another process: a fork of this one could still hold it open when it is run.
        folder.run("cp", &[NSVSM, "bin/nsvsm"]).exits(0);
        folder.write("share/nested-svsm/elf/snp-l0", Parts::open().unwrap().elf("l0", "snp-l0").unwrap());
        folder.write("image", tiny_image(&[]));
        Self(folder)
    }

    fn leave_in_cache(&self, cache: &str, chip: &Chip) {
        fs::create_dir_all(self.0.path(cache).join(IN_CACHE)).unwrap();
        self.0.write(&format!("{cache}/{IN_CACHE}/chip"), chip.save());
    }

    /// Prepares a launch, and checks that the hypervisor got the root of `chip`'s derived keys.
    #[track_caller]
    fn launches_on(&self, chip: &Chip, variables: &[(&str, &str)]) -> Finished {
        self.launches_as("EPYC-Milan", chip, variables)
    }

    #[track_caller]
    fn launches_as(&self, cpu: &str, chip: &Chip, variables: &[(&str, &str)]) -> Finished {
        let mut command = self.0.command(self.0.path("bin/nsvsm"));
        command.env_clear().env("HOME", self.0.path("home")).env("TMPDIR", self.0.path("tmp"));
        command.envs(variables.iter().copied()).args(["boot", "image", "--kernel", "image", "--dry-run"]);
        let run = Finished::from(command.args(["--cpu", cpu]).output().unwrap()).exits(0);
        let scratch = fs::read_dir(self.0.path("tmp")).unwrap().next().unwrap().unwrap().path();
        let dimm = fs::read(scratch.join("l0.dimm")).unwrap();
        assert!(dimm[..1 << 20].windows(32).any(|bytes| bytes == chip.secret()));
        fs::remove_dir_all(scratch).unwrap();
        run
    }
}

#[test]
fn the_chip_moves_out_of_the_cache_and_stays_when_that_is_deleted() {
    let user = User::new();
    let [usual, other] = [b"usual", b"other"].map(|seed| Chip::from_seed(seed, 1024));
    user.leave_in_cache(USUAL_CACHE, &usual);
    assert_eq!(user.launches_on(&usual, &[("NSVSM_CACHE", "empty")]).stderr, "");
    fs::remove_dir_all(user.0.path(USUAL_CACHE)).unwrap();
    user.launches_on(&usual, &[]);
    assert_eq!(user.0.read("home/.local/share/nested-svsm/chip"), usual.save());

    user.leave_in_cache("second", &other);
    let advice = user.launches_on(&usual, &[("NSVSM_CACHE", "second")]).stderr;
    assert_eq!(user.launches_on(&usual, &[("NSVSM_CACHE", "second")]).stderr, "");
    fs::remove_dir_all(user.0.path("second")).unwrap();
    let (_, copy) = advice.trim_end().split_once("set NSVSM_CHIP=").unwrap();
    user.launches_on(&other, &[("NSVSM_CHIP", copy)]);
}

#[test]
fn the_chip_also_moves_out_of_a_cache_that_everyone_may_write_to() {
    let user = User::new();
    let chip = Chip::from_seed(b"usual", 1024);
    user.leave_in_cache("open", &chip);
    user.0.run("chmod", &["1777", "open"]).exits(0);
    user.launches_on(&chip, &[("NSVSM_CACHE", "open")]);
}

#[test]
fn a_genoa_follows_from_the_file_and_leaves_only_its_certificates_in_the_cache() {
    let user = User::new();
    user.0.write("chip", CHIP.save());
    let genoa = CHIP.sibling(Model::GENOA, |make| Ok::<_, ()>(make())).unwrap();
    let variables = [("NSVSM_CHIP", "chip"), ("NSVSM_CACHE", "cache")];
    user.launches_as("EPYC-Genoa", &genoa, &variables).complains("test root of the emulator's Genoa");
    assert_eq!(user.launches_as("EPYC-Genoa-v2", &genoa, &variables).stderr, "");
    user.launches_as("EPYC-Rome", &CHIP, &variables);
    assert_eq!(user.0.read("chip"), CHIP.save());

    user.0
        .run("sh", &["-c", "cp cache/certificates-*/ark.der . && find cache -type f -exec cat {} + >all"])
        .exits(0);
    assert!(!user.0.read("all").windows(32).any(|bytes| bytes == genoa.secret()));
    let report = genoa.sign(&genoa.report([0; 48], [0; 64]));
    user.0.write("evidence", [report.as_bytes(), &genoa.certificate_table()].concat());
    let line =
        format!("verify evidence --trust-root ark.der --any-challenge --measurement {}", "00".repeat(48));
    attest(&user.0, &line).exits(0).prints("TEST-VCEK: Genoa");
}

#[test]
fn a_full_disk_leaves_no_part_of_a_chip() {
    let user = User::new();
    user.leave_in_cache("cache", &Chip::from_seed(b"usual", 1024));
    let script = r#"mkdir data && mount -t tmpfs -o size=4k data data && echo >data/filler || exit
        NSVSM_CHIP= NSVSM_CACHE=cache XDG_DATA_HOME="$PWD/data" bin/nsvsm boot image --kernel image --dry-run
        echo status=$?; echo files=$(find data -type f)"#;
    let run = user.0.run("unshare", &["-rm", "sh", "-c", script]).complains("No space left");
    assert_eq!([run.value("status"), run.value("files")], ["1", "data/filler"]);
}
