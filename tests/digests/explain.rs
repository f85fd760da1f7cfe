//! `nsvsm image measure --explain` on planted causes. The search in IGVM files has its tests in `igvm-images`.

use crate::harness::attest::{CHIP, json};
use crate::harness::ovmf::Judge;
use crate::harness::tiny_image;
use igvm_images::{Plan, PlannedPage};
use serde_json::Value;
use snp_abi::digest::{LaunchDigest, PageType};
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, Vmsa};
use zerocopy::IntoBytes;

const EXPECTED: &str = "--vcpus 2 --vcpu-type EPYC-Milan";
const BOOT: &str = "--kernel vmlinuz --initrd initrd --append 'console=ttyS0 quiet'";

/// The causes that are found for `digest`, as `kind=value`. The options that come with them must give that digest.
#[track_caller]
fn causes(judge: &Judge, firmware: &str, given: &str, digest: &str) -> String {
    let answer =
        json(judge.nsvsm(&format!("image measure {firmware} {given} --explain {digest} --json")).exits(0));
    let list = |key: &str| answer[key].as_array().unwrap().iter();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let options = shell_words::join(list("options").map(text));
    assert_eq!(judge.nsvsm(&format!("image measure {firmware} {options}")).exits(0).stdout.trim(), digest);
    let causes = list("causes").map(|cause| format!("{}={}", text(&cause["kind"]), text(&cause["value"])));
    causes.collect::<Vec<_>>().join(" ")
}

#[test]
fn each_cause_and_each_pair_is_found_in_the_digests_of_sev_snp_measure() {
    let Some(judge) = Judge::new() else { return };
    // A later option overrides an earlier one there.
    let planted = [
        ("--vcpus 512", "vcpus=512"),
        ("--vcpu-type EPYC-Genoa", "vcpu-model=EPYC-Genoa"),
        ("--guest-features 0x21", "guest-features=0x21"),
        ("--vmm-type ec2", "vmm-type=ec2"),
        ("--initrd ''", "kernel-hashes=no-initrd"),
        ("--append ''", "kernel-hashes=no-append"),
    ];
    let check = |options: &str, expected: &str| {
        let digest = judge.digest(&format!("tiny.fd {EXPECTED} {BOOT} {options}"));
        assert_eq!(causes(&judge, "tiny.fd", &format!("{EXPECTED} {BOOT}"), &digest), expected);
    };
    for (index, (first, cause)) in planted.iter().enumerate() {
        check(first, cause);
        for (second, other) in &planted[index + 1..] {
            // EC2 measures no model.
            if !(cause.starts_with("vcpu-model") && other.starts_with("vmm-type")) {
                check(&format!("{first} {second}"), &format!("{cause} {other}"));
            }
        }
    }
    check("", "");
    check("--vcpus 1 --vmm-type gce", "vcpus=1 vmm-type=gce");
    check("--vcpu-sig 0xb00f21 --guest-features 0x221", "vcpu-model=0xb00f21 guest-features=0x221");

    let digest = judge.digest("tiny.fd --vcpus 3 --vcpu-type EPYC-Milan");
    assert_eq!(
        causes(&judge, "tiny.fd", &format!("{EXPECTED} {BOOT}"), &digest),
        "vcpus=3 kernel-hashes=absent"
    );
    let digest = judge.digest("OVMF.fd --vcpus 96 --vcpu-type EPYC-v4");
    assert_eq!(causes(&judge, "OVMF.fd", "", &digest), "vcpus=96 vcpu-model=EPYC");
}

/// Today's sev-snp-measure cannot make these, so its VMSAs are given the values that its earlier versions had.
#[test]
fn older_register_values_are_found() {
    let Some(judge) = Judge::new() else { return };
    for (vmm, zeroed, cause) in [
        ("QEMU", &[0x408, 0x410][..], "vcpus=3 registers=QEMU-legacy"),
        ("ec2", &[0x310], "vcpus=3 registers=ec2-legacy"),
    ] {
        let line = format!("tiny.fd --vcpus 3 --vcpu-type EPYC-Milan --vmm-type {vmm}");
        judge.digest(&format!("{line} --dump-vmsa"));
        let trace = json(judge.nsvsm(&format!("image measure {line} --trace --json")).exits(0));
        let before = trace["trace"].as_array().unwrap().iter().rfind(|step| step["type"] != "VMSA").unwrap();
        let mut digest = LaunchDigest(text::hex(before["digest"].as_str().unwrap()).unwrap());
        for vcpu in 0..3 {
            let mut vmsa = judge.folder.read(&format!("vmsa{vcpu}.bin"));
            zeroed.iter().for_each(|offset| vmsa[*offset..][..2].fill(0));
            digest.extend(PageType::VMSA, LAUNCH_VMSA_GPA, &vmsa.try_into().unwrap());
        }
        assert_eq!(causes(&judge, "tiny.fd", EXPECTED, &hex::encode(digest.0)), cause);
    }
}

#[test]
fn a_report_names_its_chip_and_what_is_not_found_is_ruled_out() {
    let Some(judge) = Judge::new() else { return };
    let digest = judge.digest("tiny.fd --vcpus 2 --vcpu-family 25 --vcpu-model 1 --vcpu-stepping 7");
    let mut report = CHIP.report(text::hex(&digest).unwrap(), [0; 64]);
    report.cpuid_stepping = 7;
    judge.folder.write("report.bin", CHIP.sign(&report).as_bytes());
    let explain = |report: &str| judge.nsvsm(&format!("image measure tiny.fd {EXPECTED} --explain {report}"));
    explain("report.bin").exits(0).prints("To predict it: --vcpus 2 --vcpu-sig 0xa00f17\n");

    judge.folder.write("digest.txt", format!("\u{feff}{digest}\r\n"));
    explain("digest.txt").exits(1).prints("ruled out  vcpus: 1 to 512\n").prints("give its --kernel");
    let answer = json(explain("digest.txt --json").exits(1));
    assert_eq!((&answer["verdict"], &answer["reported"][0]), (&"unexplained".into(), &digest.into()));
}

#[test]
fn no_option_predicts_the_vmsas_that_kvm_adds_to_an_igvm_file() {
    let Some(judge) = Judge::new() else { return };
    let image = tiny_image(b"code");
    let mut plan = Plan::from_igvm(&image).unwrap();
    plan.pages.push(PlannedPage::vmsa(
        LAUNCH_VMSA_GPA.frame(),
        1,
        &Vmsa { rdx: 0x80_0f12, ..Vmsa::at_reset() },
    ));
    judge.folder.write("tiny.igvm", image);
    judge
        .nsvsm(&format!("image measure tiny.igvm --explain {}", hex::encode(plan.measure())))
        .exits(0)
        .prints("further vCPU, 1 in all")
        .prints("model is EPYC (")
        .prints("No option predicts it");
}
