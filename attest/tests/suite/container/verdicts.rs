//! What is accepted, and what is refused under which name.

use super::*;
use nsvsm_attest::Check::*;
use nsvsm_attest::LinkKind;
use test_ca::Boot;

const VMPL: LinkKind = LinkKind::VmplGuest;

fn without(text: &str, line: &str) -> String {
    assert!(text.contains(line), "{text}");
    text.replace(line, "")
}

#[test]
fn a_receipt_and_a_workloads_data_verify_from_both_kinds_of_guest() {
    for kind in KINDS {
        for (statement, policy) in
            [(receipt(), for_receipt(kind)), (Statement::Workload(NONCE), for_workload(kind))]
        {
            let evidence = evidence(kind, &app(), statement);
            assert_eq!(Evidence::parse(evidence.to_json().as_bytes()).as_ref(), Ok(&evidence));
            assert_eq!(
                verifier().verify(&evidence, &policy).unwrap().container(),
                Some((&app(), &statement))
            );
        }
    }
    assert_eq!(verifier().verify(&chain(), &chain_policy()).unwrap().container(), None);
}

#[test]
fn another_runs_receipt_is_refused_and_so_is_one_that_was_edited() {
    type Change = fn(&mut Receipt);
    let cases: [(Change, &[Check]); 12] = [
        (|run| run.input = stream("abd"), &[Input]),
        (|run| run.input.size += 1, &[Input]),
        (|run| run.output = stream("AB"), &[Output]),
        (|run| run.errors = stream("!"), &[Errors]),
        (|run| std::mem::swap(&mut run.input, &mut run.output), &[Input, Output]),
        (|run| std::mem::swap(&mut run.output, &mut run.errors), &[Output, Errors]),
        (|run| run.status = 7, &[Status]),
        (|run| run.challenge[63] ^= 1, &[ReportData]),
        // These two are L1's to choose, and the receipt only records them.
        (|run| run.memory *= 2, &[]),
        (|run| run.cpus = 8, &[]),
        (|run| run.unread = 1, &[]),
        (|run| run.ended_first = true, &[]),
    ];
    for kind in KINDS {
        let policy = for_receipt(kind);
        for (change, checks) in cases {
            let other = evidence(kind, &app(), receipt_with(change));
            assert_eq!(verdict(&other, &policy), checks);
            assert_eq!(verdict(&other.with_container(&app(), receipt()), &policy), [StatementBinding]);
        }
    }
}

#[test]
fn another_apps_receipt_is_refused_with_either_description() {
    let changes: [fn(&mut Description); 8] = [
        |app| app.process.args[2] = "B-Z".into(),
        |app| app.process.args = vec!["tr".into(), "a-z A-Z".into()],
        |app| drop(app.process.env.insert("LANG".into(), "tr_TR".into())),
        |app| app.process.user.uid = 1,
        |app| app.image.digest = None,
        |app| app.root.hash[0] ^= 1,
        |app| app.root.blocks += 1,
        |app| app.network = true,
    ];
    for kind in KINDS {
        let policy = for_receipt(kind);
        for change in changes {
            let other = evidence(kind, &app_with(change), receipt());
            assert_eq!(verdict(&other, &policy), [HostData]);
            assert_eq!(verdict(&other.with_container(&app(), receipt()), &policy), [InitdataBinding]);
        }
    }
}

#[test]
fn a_status_other_than_0_must_be_expected() {
    let failure = evidence(VMPL, &app(), receipt_with(|run| run.status = 7));
    assert_eq!(verdict(&failure, &for_workload(VMPL).expect_output(stream("ABC"))), [Status]);
    assert_eq!(verdict(&failure, &for_receipt(VMPL).expect_status(7)), []);
    assert_eq!(verdict(&evidence(VMPL, &app(), receipt()), &for_receipt(VMPL).expect_status(7)), [Status]);
}

#[test]
fn a_workloads_data_and_a_receipt_never_pass_for_each_other() {
    for kind in KINDS {
        let workload = evidence(kind, &app(), Statement::Workload(NONCE));
        for demand in [Policy::expect_input, Policy::expect_output, Policy::expect_errors] {
            assert_eq!(verdict(&workload, &demand(for_workload(kind), stream(""))), [NoReceipt]);
        }
        assert_eq!(verdict(&workload, &for_workload(kind).expect_status(0)), [NoReceipt]);
        assert_eq!(
            verdict(&workload.with_container(&app(), receipt()), &for_receipt(kind)),
            [StatementBinding]
        );

        let forged = evidence(kind, &app(), Statement::Workload(receipt().report_data()));
        assert_eq!(verdict(&forged, &for_receipt(kind)), [ReportData, NoReceipt]);
        assert_eq!(
            verdict(&forged.with_container(&app(), receipt()), &for_receipt(kind)),
            [StatementBinding]
        );

        let genuine = evidence(kind, &app(), receipt());
        assert_eq!(verdict(&genuine, &for_workload(kind)), [UnexpectedReceipt]);
        let relabelled = genuine.with_container(&app(), Statement::Workload(NONCE));
        assert_eq!(verdict(&relabelled, &for_workload(kind)), [StatementBinding]);
    }
    assert_eq!(verdict(&chain(), &chain_policy().expect_status(0)), [NoReceipt]);
}

#[test]
fn a_policys_own_report_data_is_the_challenge_and_not_the_hash() {
    let evidence = evidence(VMPL, &app(), receipt());
    let with = |line: &str| {
        let policy = Policy::parse((policy_text(VMPL, &app()) + line).as_bytes()).unwrap();
        verdict(&evidence, &policy.expect_status(0))
    };
    assert_eq!(with(""), [NoChallenge]);
    assert_eq!(with(&format!("report_data = '{}'", hex::encode(NONCE))), []);
    assert_eq!(with(&format!("report_data = '{}'", hex::encode(receipt().report_data()))), [ReportData]);
}

#[test]
fn the_app_must_be_named_unless_that_is_waived() {
    let evidence = evidence(VMPL, &app(), Statement::Workload(NONCE));
    let line = format!("host_data = [\"{}\"]", hex::encode(app().host_data()));
    let open = without(&policy_text(VMPL, &app()), &line);
    assert_eq!(verdict(&evidence, &challenging(&open).any_measurement()), [NoHostData]);
    for policy in [challenging(&open).any_host_data(), challenging(&(open + "any_host_data = true"))] {
        assert!(verifier().verify(&evidence, &policy).unwrap().note_codes().contains(&"any-host-data"));
    }
    let other = policy_text(VMPL, &app_with(|app| app.stdin = false));
    assert_eq!(verdict(&evidence, &challenging(&other).any_host_data()), [HostData]);
}

#[test]
fn a_statement_counts_only_from_a_guest_that_the_policy_pins_as_the_container_guest() {
    let statement = Statement::Workload(NONCE);
    let evidence = evidence(VMPL, &app(), statement);
    let text = policy_text(VMPL, &app());
    assert_eq!(verdict(&evidence, &challenging(&without(&text, "container = true"))), [UnexpectedContainer]);
    let unpinned = without(&text, &format!("measurements = [\"{}\"]", hex::encode(GUEST)));
    assert_eq!(verdict(&evidence, &challenging(&unpinned).any_measurement()), [UnpinnedContainer]);
    assert_eq!(verdict(&evidence, &challenging(&unpinned).expect_measurement(GUEST)), []);

    let signed = chain_with(|_, guest| {
        guest.host_data = app().host_data();
        guest.report_data = statement.report_data();
        guest.id_key_digest = [5; 48];
        guest.image_id = [6; 16];
    });
    let signed = signed.with_container(&app(), statement);
    let signer = format!(
        "version = 1\n[[level]]\nmeasurements = '{}'\n[[level]]\ncontainer = true\n\
         any_host_data = true\nid_keys = '{}'\nmin_guest_svn = 0\n",
        hex::encode(SVSM),
        "05".repeat(48)
    );
    assert_eq!(verdict(&signed, &challenging(&signer)), [UnpinnedContainer]);
    assert_eq!(verdict(&signed, &challenging(&format!("{signer}image_ids = '{}'", "06".repeat(16)))), []);
}

#[test]
fn a_receipt_that_was_stripped_to_its_links_is_refused() {
    for kind in KINDS {
        let stripped = links(kind, &app(), receipt_with(|run| run.status = 7));
        let lax = Policy::parse(policy_text(kind, &app()).as_bytes()).unwrap().any_challenge();
        assert_eq!(verdict(&stripped, &lax), [NoContainer]);
        assert_eq!(verdict(&stripped, &for_receipt(kind)), [NoContainer, ReportData, NoReceipt]);
    }
    // A policy that knows only the guest's digest cannot tell it from any other guest.
    let stripped = links(VMPL, &app(), receipt());
    assert_eq!(verdict(&stripped, &chain_policy()), [ReportData]);
    let lax = Policy::parse(Policy::template(&[SVSM, GUEST], None).as_bytes()).unwrap().any_challenge();
    assert!(verifier().verify(&stripped, &lax).unwrap().note_codes().contains(&"unchecked-host-data"));
}

#[test]
fn neither_an_svsm_nor_a_lone_report_can_make_a_statement() {
    let data = receipt().report_data();
    let host_data = app().host_data();
    let inner = Boot::from_seed(b"inner");
    let svsm = |nonce: &[u8; 64]| {
        let report = AttestationReport { host_data, ..inner.anchor_report(&CHIP, GUEST, nonce) };
        Evidence::anchor(&CHIP.sign(&report), nonce, inner.manifest(), CHIP.certificates())
    };
    let keyed = svsm(&bind_parent(BOOT.public_key(), &data));
    let keyed = &keyed.links()[0];
    let lone = report_with(|report| {
        report.host_data = host_data;
        report.report_data = data;
    });
    for links in [lone, svsm(&data), anchor().with_keyed_guest(keyed, &BOOT.endorse(keyed.report()), &data)] {
        assert_eq!(verdict(&links.with_container(&app(), receipt()), &waived()), [ContainerLeaf]);
    }
}

#[test]
fn a_policy_like_a_known_good_receipt_is_for_that_app() {
    let good = evidence(VMPL, &app(), receipt());
    let policy = challenging(&Policy::write(&Expected::like(&good), None)).expect_status(0);
    assert_eq!(verdict(&good, &policy), []);
    assert_eq!(verdict(&evidence(VMPL, &app_with(|app| app.network = true), receipt()), &policy), [HostData]);
}
