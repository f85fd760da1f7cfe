//! `nsvsm attest` on a container's receipts, and on the folder of a built app.

use crate::harness::attest::{CHIP, SEED, attest, folder_with_report, json};
use crate::harness::{Finished, Folder, NSVSM};
use container_abi::{
    Description, GUEST_FILE, GUEST_MARK, INITDATA_FILE, Image, Initdata, Process, Receipt, Root, Statement,
    Stream, User,
};
use igvm_images::{LinuxImage, Plan};
use nsvsm_attest::{Evidence, container_policy, parse_report_data};
use sha2::{Digest, Sha256};
use snp_abi::keyed::bind_parent;
use std::fs::{self, File};
use test_ca::Boot;
use vm::Parts;

const VERIFY: &str = "verify receipt.json --policy policy.toml --trust-root root.pem";
const STREAMS: &str = "--report-data 4c31 --input in --output out --errors err";

fn description() -> Description {
    Description {
        version: Description::VERSION,
        image: Image { digest: Some(format!("sha256:{}", "d1".repeat(32))), id: None },
        root: Root { hash: [7; 32], blocks: 3 },
        process: Process {
            args: vec!["wc".into(), "-c".into()],
            env: [("LANG".into(), "C".into())].into(),
            user: User::default(),
            workdir: "/".into(),
            stop_signal: 15,
            no_new_privileges: false,
        },
        stdin: true,
        ports: [].into(),
        network: false,
        scratch: None,
        tls_ports: [].into(),
        secrets: None,
    }
}

/// The folder `app`, the SVSM's image `svsm`, and a run's files `in`, `out` and `err`.
struct Job {
    folder: Folder,
    svsm: Plan,
    guest: Plan,
    is_keyed: bool,
}

impl Job {
    fn new(change: impl FnOnce(&mut LinuxImage)) -> Self {
        let folder = folder_with_report();
        folder.hostile_kernel();
        let kernel = folder.read("hostile");
        let loader = Parts::linux_loader().unwrap();
        let mut image = LinuxImage::new(&loader, &kernel);
        image.append = GUEST_MARK;
        change(&mut image);
        fs::create_dir(folder.path("app")).unwrap();
        folder.write(&format!("app/{GUEST_FILE}"), image.build().unwrap());
        folder.write(&format!("app/{INITDATA_FILE}"), Initdata::new(&description()).unwrap().text());
        folder.write("svsm", Parts::open().unwrap().svsm_image().unwrap());
        // It is larger than any file that the verifier holds in memory.
        folder.write("in", vec![0xff; 3_000_000]);
        folder.write("out", "3000000\n");
        folder.write("err", "");
        let svsm = Plan::from_igvm(&folder.read("svsm")).unwrap();
        Self { folder, svsm, guest: image.plan().unwrap(), is_keyed: image.keyed }
    }

    fn attest(&self, line: &str) -> Finished {
        attest(&self.folder, line)
    }

    fn verify(&self, options: &str) -> Finished {
        self.attest(&format!("{VERIFY} {options}"))
    }

    fn receipt(&self, status: u8) -> Statement {
        let [input, output, errors] = ["in", "out", "err"]
            .map(|name| self.folder.read(name))
            .map(|bytes| Stream { sha256: Sha256::digest(&bytes).into(), size: bytes.len() as u64 });
        let challenge = parse_report_data("4c31").unwrap();
        Statement::Receipt(Receipt {
            challenge,
            input,
            output,
            errors,
            status,
            memory: 256 << 20,
            cpus: 2,
            unread: 0,
            ended_first: false,
        })
    }

    /// Writes `receipt.json` as the guest would.
    fn sign(&self, description: &Description, statement: Statement) {
        let initdata = Initdata::new(description).unwrap();
        let data = statement.report_data();
        let boot = Boot::from_seed(SEED);
        let anchor = CHIP.sign(&boot.anchor_report(&CHIP, self.svsm.measure(), &[1; 64]));
        let anchor = Evidence::anchor(&anchor, &[1; 64], boot.manifest(), CHIP.certificates());
        let mut report = match self.is_keyed {
            true => CHIP.report(self.guest.measure(), bind_parent(boot.public_key(), &data)),
            false => boot.guest_report(&CHIP, self.guest.measure(), data),
        };
        report.host_data = initdata.host_data();
        let links = if self.is_keyed {
            let own = Evidence::report(&CHIP.sign(&report), Vec::new());
            anchor.with_keyed_guest(&own.links()[0], &boot.endorse(&report), &data)
        } else {
            anchor.with_vmpl_guest(&boot.sign(&report))
        };
        self.folder.write("receipt.json", links.with_container(&initdata, statement).to_json());
    }

    /// A `vmpl` guest's job that has its policy and a good receipt.
    fn finished() -> Self {
        let job = Self::new(|_| {});
        job.attest("policy svsm app -o policy.toml").exits(0);
        job.sign(&description(), job.receipt(0));
        job
    }
}

#[test]
fn an_apps_policy_accepts_its_receipt_from_either_kind_of_guest() {
    let initdata = Initdata::new(&description()).unwrap();
    for is_keyed in [false, true] {
        let job = Job::new(|image| image.keyed = is_keyed);
        job.attest("policy svsm app").exits(if is_keyed { 2 } else { 0 });
        job.attest("policy svsm app --allow-keyed -o policy.toml").exits(0);
        assert_eq!(
            job.folder.text("policy.toml"),
            container_policy(&job.svsm, &job.guest, &initdata).unwrap()
        );
        job.sign(&description(), job.receipt(0));
        job.verify(STREAMS)
            .exits(0)
            .prints("turned this input into this output, with status 0.\nimage        sha256:d1d1")
            .prints("arguments    \"wc\" \"-c\"\ninput        3000000 bytes")
            .prints("L1 can feed:\n  - standard input\n");
        let verdict = json(job.verify(&format!("{STREAMS} --json")).exits(0));
        assert_eq!(verdict["container"]["app"]["host_data"], hex::encode(initdata.host_data()));
        assert!(!verdict["note_codes"].to_string().contains("not-compared"), "{verdict}");
        assert_eq!(json(job.attest("show receipt.json --json").exits(0))["container"], verdict["container"]);
        job.attest("show receipt.json").exits(0).prints("receipt, not verified\ninput        3000000 bytes");
    }
}

#[test]
fn each_option_is_compared_with_the_receipt() {
    let job = Job::finished();
    let verify = |options: &str| job.verify(&format!("--report-data 4c31 {options}"));
    let [out, err] = ["out", "err"].map(|name| hex::encode(Sha256::digest(job.folder.read(name))));
    verify("--output err").exits(1).prints(&format!(
        "[output]\n  expected: 0 bytes, SHA-256 {err}\n  found:    8 bytes, SHA-256 {out}\n"
    ));
    verify("--input out").exits(1).prints("[input]");
    verify("--errors out").exits(1).prints("[errors]");
    verify("--status 7").exits(1).prints("[status]");
    verify("--status 0").exits(0).prints("(not compared)").prints("[output-not-compared]");
    job.verify("--report-data 4c32 --output out").exits(1).prints("[report-data]");
    job.verify("--report-data 4c31").exits(1).prints("[unexpected-receipt]").prints("--status 0");

    let mut piped = job.folder.command(NSVSM);
    piped.args(format!("attest {VERIFY} --report-data 4c31 --input -").split(' '));
    piped.stdin(File::open(job.folder.path("in")).unwrap());
    Finished::from(piped.output().unwrap()).exits(0).prints("(matches)");
    for (options, message) in [
        ("--input - --output -", "only one file can be -"),
        ("--errors - --crl -", "only one file can be -"),
        ("--input missing", "cannot read missing"),
        ("--output app", "cannot read app"),
        ("--status 256", "from 0 to 255"),
    ] {
        assert_eq!(
            json(verify(&format!("{options} --json")).exits(2).complains(message))["verdict"],
            "unreadable"
        );
    }

    job.sign(&description(), job.receipt(7));
    job.verify(STREAMS).exits(1).prints("[status]\n  expected: 0\n  found:    7\n");
    job.verify(&format!("{STREAMS} --status 7")).exits(0).prints("with status 7.");
    job.sign(&description(), Statement::Workload(*job.receipt(0).challenge()));
    job.verify(STREAMS).exits(1).prints("[no-receipt]");
    job.verify("--report-data 4c31").exits(0).prints("No receipt: ");
    job.sign(&description(), Statement::Workload(job.receipt(0).report_data()));
    job.verify(STREAMS).exits(1).prints("[no-receipt]");
}

#[test]
fn an_edited_receipt_and_another_apps_are_refused() {
    let job = Job::finished();
    let good = job.folder.text("receipt.json");
    for (old, new, check) in [
        (r#"\"-c\""#, r#"\"-l\""#, "[initdata-binding]"),
        (r#"\"LANG\""#, r#"\"LC_ALL\""#, "[initdata-binding]"),
        ("sha256:d1d1", "sha256:d2d1", "[initdata-binding]"),
        (r#"\"0707"#, r#"\"0807"#, "[initdata-binding]"),
        ("\"4c3100", "\"4c3200", "[statement-binding]"),
        ("\"size\": 3000000", "\"size\": 3000001", "[statement-binding]"),
        ("\"size\": 8", "\"size\": 9", "[statement-binding]"),
        ("\"size\": 0", "\"size\": 1", "[statement-binding]"),
        ("\"status\": 0", "\"status\": 1", "[statement-binding]"),
        ("\"memory\": 268435456", "\"memory\": 536870912", "[statement-binding]"),
        ("\"cpus\": 2", "\"cpus\": 1", "[statement-binding]"),
    ] {
        job.folder.write("receipt.json", good.replace(old, new));
        job.verify(STREAMS).exits(1).prints(check);
    }

    let mut other = description();
    other.process.args.pop();
    job.sign(&other, job.receipt(0));
    job.verify(&format!("{STREAMS} --any-host-data")).exits(1).prints("[host-data]");
    job.folder.write("policy.toml", job.folder.text("policy.toml").replace("host_data", "# host_data"));
    job.verify(STREAMS).exits(1).prints("[no-host-data]").prints("--any-host-data waives");
    job.verify(&format!("{STREAMS} --any-host-data")).exits(0).prints("[any-host-data]");
}

#[test]
fn no_policy_is_written_for_any_app_or_for_a_guest_that_could_forge_a_receipt() {
    let job = Job::new(|_| {});
    for (line, message) in [
        ("svsm app/guest.igvm", "runs anybody's app"),
        ("app", "give the SVSM's image before it"),
        ("app svsm", "an app can only be the last level"),
        ("svsm tmp", "cannot use tmp: cannot read its initdata.toml"),
    ] {
        assert_eq!(job.attest(&format!("policy {line}")).exits(2).complains(message).stdout, "");
    }
    job.folder.write("app/initdata.toml", "version = 1");
    job.attest("policy svsm app").exits(2).complains("cannot use app: initdata.toml");
    Job::new(|image| image.append = "")
        .attest("policy svsm app")
        .exits(2)
        .complains("not the container guest");
    Job::new(|image| image.answers = true).attest("policy svsm app").exits(2).complains("could forge");
}
