//! `nsvsm attest` with other programs' files: a report with its table, and CoRIM.

use crate::harness::attest::{attest, folder_with_report};

#[test]
fn a_report_with_its_table_is_verified_against_a_corim() {
    let folder = folder_with_report();
    folder.write("both.bin", [folder.read("report.bin"), folder.read("table.bin")].concat());
    let verify = |options: &str| attest(&folder, &format!("verify both.bin --report-data beef {options}"));
    attest(&folder, "policy both.bin --allow-debug --format corim -o direct.cbor").exits(0);
    verify("--policy direct.cbor --trust-root root.pem").exits(0).prints("Verified (emulated).");
    verify("--policy direct.cbor").exits(1).prints("[untrusted-root]");
    attest(&folder, "show direct.cbor").exits(2).complains("it is a CoRIM, not evidence");

    attest(&folder, "policy both.bin --allow-debug -o policy.toml").exits(0);
    attest(&folder, "policy --from policy.toml --format corim -o converted.cbor").exits(0);
    assert_eq!(folder.read("converted.cbor"), folder.read("direct.cbor"));
    folder.write("policy.toml", folder.text("policy.toml") + "min_launch_mit_vector = 0x1\n");
    attest(&folder, "policy --from policy.toml --format corim -o edited.cbor").exits(0);
    verify("--policy edited.cbor --trust-root root.pem").exits(1).prints("[mitigations]").prints("version 3");
}

#[test]
fn converting_a_policy_takes_no_option_that_it_would_ignore() {
    let folder = folder_with_report();
    attest(&folder, "policy --from policy.toml").exits(2).complains("add --format corim");
    for other in ["report.bin", "--nonce 00", "--any-tcb", "--zero-pages normal"] {
        attest(&folder, &format!("policy --from policy.toml --format corim {other}"))
            .exits(2)
            .complains("cannot be used");
    }
}
