//! L1's identity: a quote from the stock L1, verified outside against a predicted policy.

use crate::harness::attest::json;
use crate::harness::{Folder, NSVSM};
use igvm_images::Plan;
use nsvsm_attest::{Evidence, Tpm};
use test_ca::tpm::QuotingKey;
use vm::{Job, Parts, StockL1};

/// Needs the sample guest as `guest.igvm`. Prints each piece of evidence on one line.
const SCRIPT: &str = r#"
    nsvsm attest request --tpm --nonce c0ffee -o identity
    nsvsm guest run guest.igvm --nonce beef --evidence guest >/dev/null
    nsvsm attest request --tpm --add-to guest -o nested
    for name in identity nested; do echo "$name=$(tr -d '\n' <$name)"; done
    echo "append=$(sed 's/ initrd=initrd$//' /proc/cmdline)"
"#;

#[test]
fn a_predicted_boot_verifies_and_each_change_has_its_own_reason() {
    let folder = Folder::new();
    folder.nsvsm(&["image", "build", "tpm", "-o", "tpm.igvm"]).exits(0);
    let parts = Parts::open().unwrap();
    let guest = parts.guest_image("sample").unwrap();
    let run = folder.in_l1(&["tpm.igvm", "--memory", "512M"], &[("guest.igvm", &guest)], SCRIPT).exits(0);
    let plan = Plan::from_igvm(&folder.read("tpm.igvm")).unwrap();
    folder.write("root.pem", parts.emulator(plan).unwrap().root_pem());
    let l1 = StockL1::prepare(&parts, NSVSM.as_ref()).unwrap();
    let mut job = Job::new(SCRIPT);
    job.add_file("guest.igvm", guest).unwrap();
    folder.write("initrd", l1.initramfs(Some(&job)).unwrap());
    let mut kernel = std::fs::read(l1.kernel()).unwrap();
    folder.write("vmlinuz", &kernel);
    kernel[1 << 20] ^= 1;
    folder.write("changed", kernel);

    let append = run.value("append");
    let predict = |images: &[&str], kernel, initrd, append| {
        let options = ["--kernel", kernel, "--initrd", initrd, "--append", append, "-o", "policy.toml"];
        folder.nsvsm(&[&["attest", "policy"], images, &options].concat()).exits(0);
    };
    let verify = |evidence: &str, challenge| {
        folder.write("evidence.json", evidence);
        let words =
            "attest verify evidence.json --json --policy policy.toml --trust-root root.pem --report-data";
        folder.nsvsm(&Vec::from_iter(words.split(' ').chain([challenge])))
    };
    let reasons = |evidence: &str| {
        let failures = json(verify(evidence, "c0ffee").exits(1))["failures"].take();
        Vec::from_iter(failures.as_array().unwrap().iter().map(|it| it["check"].as_str().unwrap().to_owned()))
    };
    let identity = run.value("identity");
    for (kernel, initrd, append, reason) in [
        ("changed", "initrd", append, "kernel"),
        ("vmlinuz", "changed", append, "initrd"),
        ("vmlinuz", "initrd", "quiet", "command-line"),
    ] {
        predict(&["tpm.igvm"], kernel, initrd, append);
        assert_eq!(reasons(identity), [reason]);
    }
    predict(&["tpm.igvm", "guest.igvm"], "vmlinuz", "initrd", append);
    assert_eq!(json(verify(run.value("nested"), "beef").exits(0))["boot"]["pinned"], true);
    predict(&["tpm.igvm"], "vmlinuz", "initrd", append);
    let boot = json(verify(identity, "c0ffee").exits(0))["boot"].take();
    assert_eq!(boot["command_line"], format!("{append} initrd=initrd"));

    let evidence = Evidence::parse(identity.as_bytes()).unwrap();
    let changed = |change: &dyn Fn(&mut Tpm)| {
        let mut tpm = evidence.tpm().unwrap().clone();
        change(&mut tpm);
        reasons(&evidence.clone().with_tpm(tpm).to_json())
    };
    let edit = |tpm: &mut Tpm, bytes: &[u8]| {
        let offset = memchr::memmem::find(&tpm.log, bytes).unwrap();
        tpm.log[offset] ^= 1;
    };
    let measured = hex::decode(boot["kernel"].as_str().unwrap()).unwrap();
    assert_eq!(changed(&|tpm| edit(tpm, &measured)), ["log-replay"]);
    assert_eq!(changed(&|tpm| edit(tpm, b"Calling EFI Application")), ["log-data"]);
    // The verifier knows the real key's name, or it would blame another TPM.
    assert_eq!(changed(&|tpm| *tpm.signature.last_mut().unwrap() ^= 1), ["quote-signature"]);
    let other_tpm = |tpm: &mut Tpm| {
        let key = QuotingKey::from_seed(b"other");
        tpm.quote = key.quote(evidence.links()[0].data(), &tpm.pcrs);
        tpm.signature = key.sign(&tpm.quote);
    };
    assert_eq!(changed(&other_tpm), ["other-tpm"]);
}
