//! Apps that are built outside the VM, and what a script in L1 says of their runs.

use super::{words, workload};
use crate::harness::{Finished, Folder, assert_contains};
use serde_json::Value;
use std::fs;

/// The apps, which go to L1 on a disk.
pub struct Apps(pub Folder);

impl Apps {
    pub fn new() -> Self {
        let folder = Folder::new();
        fs::create_dir_all(folder.path("apps")).unwrap();
        folder.write("apps/workload", workload(&folder));
        folder.compile(include_str!("meddler.c"), "apps/meddler", &["-static"]);
        folder.run("chmod", &["755", "apps/workload"]).exits(0);
        let parts = vm::Parts::open().unwrap();
        folder.write("root.pem", vm::ChipFile::locate(parts.cache()).unwrap().open().unwrap().root_pem());
        Self(folder)
    }

    /// All have one guest, which is stored once.
    pub fn build(&self, name: &str, source: &str, options: &[&str]) {
        let out = format!("apps/{name}");
        self.0.nsvsm(&[&["container", "build", source, "--out", &out], options].concat()).exits(0);
        let own = self.0.path(out).join("guest.igvm");
        if fs::hard_link(&own, self.0.path("apps/guest.igvm")).is_err() {
            assert!(fs::read(&own).unwrap() == self.0.read("apps/guest.igvm"));
            fs::remove_file(&own).unwrap();
            fs::hard_link(self.0.path("apps/guest.igvm"), own).unwrap();
        }
    }

    /// `at_once` is the most vCPUs that the script's containers have at one time.
    pub fn run(&self, host: &str, at_once: u8, script: &str) -> Results {
        self.run_with(host, at_once, &[], script)
    }

    pub fn run_with(&self, host: &str, at_once: u8, for_qemu: &[&str], script: &str) -> Results {
        self.0.run("/sbin/mke2fs", &words("-q -t ext4 -O ^has_journal -d apps disk 600M")).exits(0);
        let vcpus = if host == "nested" { 2 } else { at_once + 1 };
        let options = format!("--host {host} --smp {vcpus} --containers --disk disk --timeout 1200");
        let options = [&words(&options), &["--"][..], for_qemu].concat();
        let run = self.0.in_l1(&options, &[], &format!("{}{script}", include_str!("prelude.sh"))).exits(0);
        run.stdout.lines().for_each(|line| println!("{line:.400}"));
        Results(run)
    }

    /// Verifies `evidence` under an app's own policy.
    pub fn verify(&self, app: &str, evidence: &str, more: &str) -> Finished {
        self.0.write("evidence", evidence);
        let fixed = "attest verify evidence --trust-root root.pem";
        self.0.nsvsm(&words(&format!("{fixed} --policy apps/{app}/policy.toml {more}")))
    }
}

pub struct Results(pub Finished);

impl Results {
    /// A file that the script showed.
    pub fn text(&self, name: &str) -> String {
        let bytes =
            hex::decode(self.0.value(name)).unwrap_or_else(|_| panic!("no {name}: {}", self.0.stderr));
        String::from_utf8(bytes).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    /// How many pages a search read, and how many of them had the marker and the public line.
    pub fn search(&self, place: &str) -> [u32; 3] {
        let counts =
            self.0.value(place).split(' ').map(|count| count.split_once(':').unwrap().1.parse().unwrap());
        Vec::from_iter(counts).try_into().unwrap()
    }

    /// The case's standard output.
    #[track_caller]
    pub fn ends(&self, case: &str, status: u8) -> String {
        let errors = self.text(&format!("{case}-errors"));
        assert_eq!(self.0.value(&format!("{case}-status")), status.to_string(), "{case}: {errors}");
        self.text(&format!("{case}-output"))
    }

    #[track_caller]
    pub fn fails(&self, case: &str, status: u8, message: &str) -> String {
        assert_contains(&self.text(&format!("{case}-errors")), message);
        assert_eq!(self.0.value(&format!("{case}-receipt")), "none");
        self.ends(case, status)
    }
}
