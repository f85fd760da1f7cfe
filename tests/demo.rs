//! `nsvsm demo`, and what the verifier and outside tools make of its output.

use crate::harness::attest::CHIP;
use crate::harness::kernel_log::assert_no_trouble;
use crate::harness::{Finished, Folder, NSVSM, TSM_REPORT, assert_contains, outside_tool};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use igvm::IgvmFile;
use igvm::measurement::generate_snp_measurement;
use igvm_images::Plan;
use serde_json::Value;
use snp_abi::report::AttestationReport;
use zerocopy::FromBytes;

const NONCE: [u8; 64] = [0xa5; 64];
const ROOT: [&str; 2] = ["--trust-root", "out/emulator-root.pem"];

/// The folder of a finished demo.
struct Demo {
    folder: Folder,
    evidence: Value,
}

fn decode(field: &Value) -> Vec<u8> {
    STANDARD.decode(field.as_str().unwrap()).unwrap()
}

/// One demo and one more boot serve every check.
#[test]
fn the_demo_ends_in_a_chain_that_holds_and_cannot_be_changed() {
    let folder = Folder::new();
    let run = folder.nsvsm(&["demo", "--out", "out", "--nonce", &hex::encode(NONCE)]).exits(0);
    let demo = Demo { evidence: serde_json::from_slice(&folder.read("out/evidence.json")).unwrap(), folder };
    demo.says_what_it_did(run);
    demo.has_the_digests_that_the_igvm_crate_computes();
    demo.satisfies_snpguest();
    demo.is_refused_without_its_root_or_with_another_nonce();
    demo.is_refused_with_any_part_changed();
    demo.lends_nothing_to_another_boot();
}

#[test]
fn on_a_turin_the_chain_leads_to_that_chips_root() {
    let folder = Folder::new();
    folder.write("chip", CHIP.save());
    let mut demo = folder.command(NSVSM);
    demo.env("NSVSM_CHIP", "chip").args(["demo", "--cpu", "EPYC-Turin", "--out", "out"]);
    Finished::from(demo.output().unwrap()).exits(0).prints("TEST-ARK-Turin").prints("TCB fmc 1");
    let log = folder.text("out/console.log");
    assert_contains(&log, "family: 0x1a, model: 0x0");
    assert!(!log.contains("ACPI: HPET"), "{log}");
    assert_no_trouble(&log);

    folder.write("milan.pem", CHIP.root_pem());
    let verify = ["attest", "verify", "out/evidence.json", "--policy", "out/policy.toml"];
    folder.nsvsm(&[&verify[..], &ROOT].concat()).exits(0);
    folder.nsvsm(&[&verify[..], &["--trust-root", "milan.pem"]].concat()).exits(1).prints("[untrusted-root]");
}

impl Demo {
    fn report_bytes(&self, link: usize) -> Vec<u8> {
        decode(&self.evidence["links"][link]["report"])
    }

    fn report(&self, link: usize) -> AttestationReport {
        AttestationReport::read_from_bytes(&self.report_bytes(link)).unwrap()
    }

    fn verify(&self, evidence: &Value, options: &[&str]) -> Finished {
        self.folder.write("candidate.json", evidence.to_string());
        self.folder.nsvsm(
            &[&["attest", "verify", "candidate.json", "--policy", "out/policy.toml"], options].concat(),
        )
    }

    #[track_caller]
    fn refuses(&self, evidence: &Value, check: &str) {
        self.verify(evidence, &ROOT).exits(1).prints(&format!("[{check}]"));
    }

    /// The evidence with the bytes of one field replaced.
    fn with(&self, pointer: &str, bytes: &[u8]) -> Value {
        let mut evidence = self.evidence.clone();
        *evidence.pointer_mut(pointer).unwrap() = STANDARD.encode(bytes).into();
        evidence
    }

    fn says_what_it_did(&self, run: Finished) {
        let run = run.prints("its root is the emulator's");
        let tree = self.folder.run("sh", &["-c", run.stdout.lines().last().unwrap()]).exits(0).stdout;
        assert_contains(&run.stdout, tree.lines().next().unwrap());
        let log = self.folder.text("out/console.log");
        for line in ["svsm: ", "Linux version 6.12", "SEV: SNP running at VMPL1"] {
            assert_contains(&log, line);
        }
        assert_eq!((self.report(0).vmpl, self.report(1).report_data), (0, NONCE));
        assert_eq!(decode(&self.evidence["links"][0]["nonce"]), NONCE);
    }

    fn has_the_digests_that_the_igvm_crate_computes(&self) {
        for (link, image) in ["out/svsm.igvm", "out/guest.igvm"].into_iter().enumerate() {
            let file = IgvmFile::new_from_binary(&self.folder.read(image), None).unwrap();
            let digest = generate_snp_measurement(file.initializations(), file.directives(), 1).unwrap();
            assert_eq!(self.report(link).measurement, digest, "{image}");
            self.folder.nsvsm(&["image", "measure", image]).exits(0).prints(&hex::encode(digest));
        }
    }

    fn satisfies_snpguest(&self) {
        let Some(snpguest) = outside_tool("snpguest") else { return };
        let snpguest = |arguments: &[&str]| self.folder.run(&snpguest, arguments);
        let certificates = &self.evidence["links"][0]["certificates"];
        self.folder.write("vcek.der", decode(&certificates[0]));
        self.folder.write("ask.der", decode(&certificates[1]));
        self.folder.write("ark.pem", self.folder.read("out/emulator-root.pem"));
        self.folder.write("anchor.bin", self.report_bytes(0));
        self.folder.write("guest.bin", self.report_bytes(1));
        snpguest(&["verify", "certs", "."]).exits(0).prints("VCEK was signed");
        snpguest(&["verify", "attestation", ".", "anchor.bin"])
            .exits(0)
            .prints("signed the Attestation Report");
        snpguest(&["verify", "attestation", ".", "guest.bin"]).exits(1);
        let shown = snpguest(&["display", "report", "guest.bin"]).exits(0).stdout;
        let digits: String = shown.to_lowercase().split_whitespace().collect();
        assert_contains(&digits, &hex::encode(self.report(1).measurement));
    }

    fn is_refused_without_its_root_or_with_another_nonce(&self) {
        self.verify(&self.evidence, &[]).exits(1).prints("[untrusted-root]");
        let policy = self.folder.text("out/policy.toml");
        self.folder.write("out/policy.toml", policy.replace(&hex::encode(NONCE), &"5a".repeat(64)));
        self.refuses(&self.evidence, "report-data");
        let anchor = format!("\n[[level]]\nnonce = \"{}\"\n", "5a".repeat(64));
        self.folder.write("out/policy.toml", policy.replacen("\n[[level]]", &anchor, 1));
        self.refuses(&self.evidence, "nonce");
        self.folder.write("out/policy.toml", policy);
    }

    fn is_refused_with_any_part_changed(&self) {
        let certificates = self.evidence["links"][0]["certificates"].as_array().unwrap().len();
        let fields = ["0/report", "0/nonce", "0/manifest", "1/report"].map(String::from);
        for field in
            fields.into_iter().chain((0..certificates).map(|index| format!("0/certificates/{index}")))
        {
            let pointer = format!("/links/{field}");
            let bytes = decode(self.evidence.pointer(&pointer).unwrap());
            for offset in (0..bytes.len()).step_by(37).chain([bytes.len() - 1]) {
                let mut changed = bytes.clone();
                changed[offset] ^= 1;
                let run = self.verify(&self.with(&pointer, &changed), &ROOT);
                assert!(matches!(run.status, Some(1 | 2)), "byte {offset} of {field}: {run:?}");
            }
        }
    }

    /// Boots the same SVSM again. There L1 launches the same guest and a changed one, and asks for a
    /// report of its own over the data of the first boot's anchor.
    fn lends_nothing_to_another_boot(&self) {
        let image = self.folder.read("out/guest.igvm");
        let mut plan = Plan::from_igvm(&image).unwrap();
        let last_data = plan.pages.iter_mut().rfind(|page| page.vcpu.is_none()).unwrap();
        let mut contents = *last_data.contents();
        contents[contents.len() - 1] ^= 1;
        last_data.set_contents(&contents);

        let script = format!(
            "set -e; for name in same changed; do
                nsvsm guest run $name.igvm --nonce {} --evidence $name.json >&2
                echo $name=$(cat $name.json)
            done; {TSM_REPORT}",
            hex::encode(NONCE)
        );
        let changed = plan.to_igvm().unwrap();
        let data = self.report(0).report_data;
        let files = [("same.igvm", &image[..]), ("changed.igvm", &changed), ("nonce", &data)];
        let run = self.folder.in_l1(&["out/svsm.igvm"], &files, &script).exits(0);
        let evidence = |name| serde_json::from_str::<Value>(run.value(name)).unwrap();

        self.verify(&evidence("same"), &ROOT).exits(0);
        self.refuses(&evidence("changed"), "measurement");
        self.refuses(
            &self.with("/links/1/report", &decode(&evidence("same")["links"][1]["report"])),
            "other-boot",
        );
        self.refuses(
            &self.with("/links/0/report", &hex::decode(run.value("report")).unwrap()),
            "anchor-vmpl",
        );
    }
}
