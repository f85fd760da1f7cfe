//! Linux guests that run one measured job, and what L1 can do to them.

use crate::harness::{Finished, Folder, assert_contains};
use igvm_images::{DEFAULT_POLICY, Plan, PlannedPage};
use serde_json::Value;
use snp_abi::cpuid::{CpuidFunction, CpuidPage, MAX_FUNCTIONS};
use snp_abi::digest::PageType;
use std::fs;
use vm::{Parts, StockGuest};
use zerocopy::IntoBytes;

/// The tty echoes what L1 types, which shows that it has arrived. Nothing reads it. L1 runs just one of its three vCPUs.
const JOB: &str = "#!/bin/sh
exec 3</dev/ttyS0
echo 1 2>/dev/null >/sys/devices/system/cpu/cpu2/online
echo tried $(dmesg | grep -o 'wakeup CPU#.*') of $(cat /sys/devices/system/cpu/present)
echo ready $(cat note)
while :; do sleep 1000; done
";

struct Bench {
    folder: Folder,
    kind: &'static [&'static str],
}

impl Bench {
    fn build(&self, name: &str, options: &[&str]) -> Finished {
        let output = format!("files/{name}.igvm");
        let common = ["image", "build", "-o", &output, "--memory", "160M"];
        let cpus = if options.contains(&"--cpus") { &[][..] } else { &["--cpus", "1"] };
        let append = ["--append", StockGuest::QUICK];
        let append = if options.contains(&"--append") { &[][..] } else { &append };
        self.folder.nsvsm(&[&common, cpus, self.kind, options, append].concat()).exits(0)
    }

    /// What L1 can do to any file.
    fn tamper(&self, from: &str, to: &str, change: impl FnOnce(&mut Plan)) {
        let mut plan = Plan::from_igvm(&self.folder.read(&format!("files/{from}.igvm"))).unwrap();
        change(&mut plan);
        self.folder.write(&format!("files/{to}.igvm"), plan.to_igvm().unwrap());
    }

    fn prepare(&self) {
        let folder = &self.folder;
        fs::create_dir(folder.path("files")).unwrap();
        self.build("program", &["--job", "/bin/uname", "--evidence"]);
        self.tamper("program", "changed-program", |plan| change_a_byte(plan, b"Print certain system"));
        // The loader, which comes first, names the devices of the ACPI tables after this.
        self.tamper("program", "changed-acpi", |plan| change_a_byte(plan, b"VIO"));

        folder.hostile_kernel();
        self.build("small", &["--kernel", "hostile"]);
        self.tamper("small", "hyper-v", |plan| name_hyper_v(plan, 0, 0x4000_0000));
        self.tamper("small", "hyper-v-too", |plan| name_hyper_v(plan, MAX_FUNCTIONS - 1, 0x4000_0100));

        folder.write("job", JOB);
        folder.write("note", "with-its-file");
        self.build("job", &["--job", "job", "--copy", "note", "--cpus", "3"]);
        self.build("shell", &[]).complains("this is a debug image");
        self.build("root", &["--append", &format!("{} root=/dev/vda", StockGuest::QUICK)]);
        for image in ["shell", "root"] {
            self.tamper(image, &format!("forced-{image}"), |plan| plan.policy = DEFAULT_POLICY);
        }
        folder.file_system("files", "640M");

        fs::create_dir_all(folder.path("root/sbin")).unwrap();
        let planted = "#include <stdio.h>\nint main(void) { puts(\"planted\"); }";
        folder.compile(planted, "root/sbin/init", &["-static"]);
        folder.file_system("root", "8M");
    }

    fn play(&self) -> Finished {
        let options = "--host nested --smp 2 --disk files.img --disk root.img --timeout 1800";
        let script = format!("KIND={}\n{}", self.kind.concat(), include_str!("jobs/l1.sh"));
        self.folder.in_l1(&options.split(' ').collect::<Vec<_>>(), &[], &script).exits(0)
    }

    /// The policy comes from the image files alone.
    fn verify(&self, run: &Finished, name: &str) -> Finished {
        let folder = &self.folder;
        let parts = Parts::open().unwrap();
        folder.write("svsm.igvm", parts.svsm_image().unwrap());
        let svsm = Plan::from_igvm(&folder.read("svsm.igvm")).unwrap();
        folder.write("root.pem", parts.emulator(svsm).unwrap().root_pem());
        let keyed: &[&str] = if self.kind.is_empty() { &[] } else { &["--allow-keyed"] };
        let policy = ["attest", "policy", "svsm.igvm", "files/program.igvm", "-o", "policy.toml"];
        folder.nsvsm(&[&policy, keyed].concat()).exits(0);
        folder.write("evidence.json", field(run, name, "evidence"));
        let verify = "attest verify evidence.json --policy policy.toml --trust-root root.pem --report-data 4c31 --json";
        folder.nsvsm(&verify.split(' ').collect::<Vec<_>>())
    }

    fn only_the_measured_program_verifies(&self, run: &Finished) {
        assert_eq!(outcome(run, "program"), ("0", "Linux\n".into()));
        let digest = self.folder.nsvsm(&["image", "measure", "files/program.igvm"]).exits(0).stdout;
        self.verify(run, "program").exits(0).prints(digest.trim());
        for name in ["changed-program", "changed-acpi"] {
            assert_eq!(outcome(run, name), ("0", "Linux\n".into()), "{name}");
            let verdict: Value = serde_json::from_str(&self.verify(run, name).exits(1).stdout).unwrap();
            let failures = verdict["failures"].as_array().unwrap();
            let checks: Vec<_> =
                failures.iter().map(|failure| (&failure["check"], &failure["link"])).collect();
            assert_eq!(checks, [(&"measurement".into(), &1.into())], "{name}");
        }
    }

    fn l1_gets_nothing(&self, run: &Finished) {
        let (status, output) = outcome(run, "job");
        assert_eq!(status, "1");
        for line in ["ready with-its-file\n", "typed-to-the-end", "survived-sysrq", "it panicked or rebooted"]
        {
            assert_contains(&output, line);
        }
        assert_contains(&output, "tried wakeup CPU#1 of 0-2\n");
        let refusal = if self.kind.is_empty() { "the SVSM launches it only" } else { "It stops" };
        for name in ["forced-shell", "forced-root"] {
            let (status, output) = outcome(run, name);
            assert_eq!(status, "1", "{output}");
            assert_contains(&output, refusal);
        }
        for name in ["hyper-v", "hyper-v-too"] {
            let (status, output) = outcome(run, name);
            assert_eq!(status, "1", "{output}");
            assert_contains(&output, "names a hypervisor that the Linux image was not built for");
        }
        for name in ["job", "forced-shell", "forced-root"] {
            let output = field(run, name, "output");
            for gain in ["uid=", "links", "planted", "RIP", "RAX", "sysrq: ", "NMI"] {
                assert!(!output.contains(gain), "{name} gave {gain}:\n{output}");
            }
        }
        let control = field(run, "shell", "output");
        for gain in ["uid=0", "links", "RIP: ", "RAX: ", "NMI"] {
            assert_contains(&control, gain);
        }
        assert_eq!(control.contains("sysrq: "), self.kind.is_empty());
    }
}

/// Changes the first letter of `text`, which leaves the guest able to run.
fn change_a_byte(plan: &mut Plan, text: &[u8]) {
    let find = |page: &[u8]| page.windows(text.len()).position(|window| window == text);
    let page = plan.pages.iter_mut().find(|page| find(page.contents()).is_some()).expect("the text");
    let mut contents = *page.contents();
    contents[find(&contents).unwrap()] += 1;
    page.set_contents(&contents);
}

/// Our VMM fills a CPUID page honestly, so this makes it a page of data.
fn name_hyper_v(plan: &mut Plan, slot: usize, leaf: u32) {
    let [ebx, ecx, edx] = [*b"Micr", *b"osof", *b"t Hv"].map(u32::from_le_bytes);
    let mut table = CpuidPage { count: MAX_FUNCTIONS as u32, ..CpuidPage::default() };
    table.functions[slot] = CpuidFunction { leaf, eax: leaf + 1, ebx, ecx, edx, ..CpuidFunction::default() };
    let page = plan.pages.iter_mut().find(|page| page.page_type == PageType::CPUID).unwrap();
    *page = PlannedPage::new(page.frame, PageType::NORMAL, table.as_bytes().try_into().unwrap());
}

fn field(run: &Finished, name: &str, field: &str) -> String {
    String::from_utf8(hex::decode(run.value(&format!("{name}-{field}"))).unwrap()).unwrap()
}

fn outcome<'a>(run: &'a Finished, name: &str) -> (&'a str, String) {
    (run.value(&format!("{name}-status")), field(run, name, "output"))
}

fn check(kind: &'static [&'static str]) {
    let bench = Bench { folder: Folder::new(), kind };
    bench.prepare();
    let run = bench.play();
    bench.l1_gets_nothing(&run);
    bench.only_the_measured_program_verifies(&run);
}

#[test]
fn a_vmpl_guest_runs_its_measured_job_and_nothing_of_l1s() {
    check(&[]);
}

#[test]
fn a_keyed_guest_runs_its_measured_job_and_nothing_of_l1s() {
    check(&["--keyed"]);
}
