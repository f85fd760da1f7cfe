//! Each key of the policy, and mistakes in its file.

use crate::fixture::*;
use nsvsm_attest::Check::{self, *};
use nsvsm_attest::{AttestationReport, Policy};
use snp_abi::report::{GuestPolicy, KeyInfo, PlatformInfo, VMPL_HOST};

type Change = fn(&mut AttestationReport);

fn verdict(rules: &str, change: impl FnOnce(&mut AttestationReport)) -> Vec<Check> {
    failed(verifier().verify(&report_with(change), &policy(&format!("[[level]]\n{rules}"))))
}

#[test]
fn each_rule_accepts_one_report_and_refuses_another() {
    let listed = |key: &str, size| format!("{key} = ['{}', '{}']", "11".repeat(size), "AB".repeat(size));
    let no_smt: Change = |r| r.policy = GuestPolicy::MUST_BE_ONE;
    let cases: [(&str, Change, Change, Check); 17] = [
        ("kinds = ['anchor', 'Report']\nvmpl = 0", |_| {}, |r| r.vmpl = 1, Vmpl),
        (&listed("family_ids", 16), |r| r.family_id = [0xab; 16], |_| {}, FamilyId),
        (&listed("image_ids", 16), |r| r.image_id = [0xab; 16], |_| {}, ImageId),
        (&listed("measurements", 48), |r| r.measurement = [0xab; 48], |_| {}, Measurement),
        (&listed("report_data", 64), |r| r.report_data = [0x11; 64], |_| {}, ReportData),
        ("report_data = '0x73'", |r| r.report_data[1..].fill(0), |_| {}, ReportData),
        (&listed("host_data", 32), |r| r.host_data = [0xab; 32], |_| {}, HostData),
        (&listed("id_keys", 48), |r| r.id_key_digest = [0xab; 48], |_| {}, IdKey),
        (
            &listed("author_keys", 48),
            |r| {
                r.author_key_digest = [0xab; 48];
                r.key_info = KeyInfo::AUTHOR_KEY;
            },
            |r| r.author_key_digest = [0xab; 48],
            AuthorKey,
        ),
        (
            &listed("author_keys", 48),
            |r| {
                r.author_key_digest = [0x11; 48];
                r.key_info.0 = 1;
            },
            |r| r.key_info.0 = 1,
            AuthorKey,
        ),
        ("vmpl = 0", |_| {}, |r| r.vmpl = 1, Vmpl),
        ("vmpl = [1, 2]", |r| r.vmpl = 2, |_| {}, Vmpl),
        ("min_guest_svn = 3", |r| r.guest_svn = 3, |r| r.guest_svn = 2, GuestSvn),
        ("allow_smt = false", no_smt, |_| {}, Smt),
        (
            "allow_smt = false",
            no_smt,
            |r| {
                r.policy.0 = 0x20000;
                r.platform_info = PlatformInfo::SMT;
            },
            Smt,
        ),
        (
            "require_ciphertext_hiding = true",
            |r| r.policy |= GuestPolicy::CIPHERTEXT_HIDING,
            |r| r.platform_info = PlatformInfo::CIPHERTEXT_HIDING,
            CiphertextHiding,
        ),
        (
            "min_tcb = { snp = 24, microcode = 219, fmc = 9 }",
            |_| {},
            |r| r.launch_tcb.bytes[7] = 218,
            TcbFloor,
        ),
    ];
    for (rule, good, bad, check) in cases {
        assert_eq!((verdict(rule, good), verdict(rule, bad)), (vec![], vec![check]), "{rule}");
    }
}

#[test]
fn rules_on_the_chip() {
    assert_eq!(verdict("products = ['turin', 'Milan']", |_| {}), []);
    assert_eq!(verdict("products = 'Siena'", |_| {}), [Product]);
    assert_eq!(verdict(&format!("chip_ids = '{}'", hex::encode(CHIP.id())), |_| {}), []);
    assert_eq!(verdict(&format!("chip_ids = '{}'", hex::encode(&CHIP.id()[..8])), |_| {}), [ChipId]);
    assert_eq!(verdict("min_tcb.bootloader = 4", |r| r.committed_tcb.bytes[0] = 3), [TcbFloor]);
    let raised = |r: &mut AttestationReport| {
        [&mut r.current_tcb, &mut r.committed_tcb, &mut r.launch_tcb]
            .into_iter()
            .for_each(|tcb| tcb.bytes[1] = 1);
    };
    assert_eq!(verdict("min_tcb.tee = 1", raised), [TcbFloor]);
}

#[test]
fn what_is_unsafe_is_refused_until_allowed() {
    let cases: [(&str, Change, Check); 5] = [
        ("allow_debug", |r| r.policy |= GuestPolicy::DEBUG, Debug),
        ("allow_migration_agent", |r| r.policy |= GuestPolicy::MIGRATION_AGENT, MigrationAgent),
        ("allow_migration_agent", |r| r.report_id_ma = [7; 32], MigrationAgent),
        ("allow_host_requested", |r| r.vmpl = VMPL_HOST, HostRequested),
        ("allow_masked_chip_id", |r| r.chip_id = [0; 64], ChipIdMasked),
    ];
    for (key, change, check) in cases {
        assert_eq!(failed(verifier().verify(&report_with(change), &waived())), [check]);
        assert_eq!(verdict(&format!("{key} = true"), change), []);
    }
}

#[test]
fn a_nonce_demands_an_anchor() {
    assert_eq!(verdict(&format!("nonce = '{}'", hex::encode(NONCE)), |_| {}), [Nonce]);
}

#[test]
fn every_failed_check_is_listed() {
    let found =
        verdict("vmpl = 2\nreport_data = '01'\nproducts = 'Turin'", |r| r.policy |= GuestPolicy::DEBUG);
    assert_eq!(found, [ReportData, Vmpl, Debug, Product]);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let cases = [
        ("", "line 1: it must begin with `version = 1`"),
        ("\nversion = 2\nnew = 1", "line 2: it has version 2"),
        ("version = 1\n\ntrust_root = 'x'", "line 3: unknown key `trust_root`"),
        ("version = 1\r\n[[level]]\r\nmeasurment = 'ab'", "line 3: unknown key `measurment`"),
        ("version = 1\n[[level]]\n[level.min_tcb]\nucode = 1", "line 4: unknown key `ucode`"),
        ("version = 1\n[[level]]\nmin_tcb.snp = 256", "line 3: invalid value"),
        ("version = 1\n[[level]]\nmeasurements = [\n'abcd']", "line 4: expected 96 hex digits, found 4"),
        ("version = 1\n[[level]]\nmeasurements = []", "line 3: an empty list allows nothing"),
        ("version = 1\n[[level]]\nreport_data = ''", "line 3: expected 2 to 128 hex digits"),
        ("version = 1\n[[level]]\nhost_data = 'xy'", "line 3: 'x' is not a hex digit"),
        ("version = 1\n[[level]]\nchip_ids = '0000000000000000'", "line 3: a chip id of zeros"),
        ("version = 1\n[[level]]\nchip_ids = 'abcd'", "line 3: expected 128 hex digits, or 16"),
        ("version = 1\n[[level]]\nvmpl = true", "expected a value or a list of values"),
        ("version = 1\n[[level]]\nvmpl = [0, 4]", "line 3: expected a VMPL from 0 to 3"),
        ("version = 1\n[[level]]\nvmpl = '1'", "line 3: expected a number, found the string \"1\""),
        ("version = 1\n[[level]]\nvmpl = [[1]]", "line 3: expected a value, found a list within"),
        ("version = 1\n[[level]]\nnonce = 0x12", "line 3: expected a string in quotes, found 18"),
        ("version = 1\n[[level]]\nproducts = 'Rome'", "line 3: \"Rome\" is none of"),
        ("version = 1\n[[level]]\nkinds = 'svsm'", "line 3: \"svsm\" is none of"),
        ("version = 1\n[[level]]\nallow_debug = 'no'", "line 3: invalid type"),
        ("version = 1\n[[level]]\nvmpl = 1\nvmpl = 2", "line 4: duplicate key"),
        (
            "version = 1\nmax_depth = 1\n[[level]]\n[[level]]",
            "line 2: with these levels, expected a depth from 2",
        ),
        ("version\u{a0}= 1", r"in: version\u{a0}= 1"),
        ("version = 1\nmin_depth = 0", "line 2: with these levels, expected a depth from 1"),
    ];
    for (text, message) in cases {
        assert_error(Policy::parse(text.as_bytes()), message);
    }
    assert_error(Policy::parse(format!("version = 1\n{}", "[[level]]\n".repeat(9)).as_bytes()), "9 levels");
    assert_error(Policy::parse(format!("version = {}", "[".repeat(100_000)).as_bytes()), "line 1");
    assert_error(Policy::parse(&vec![b'#'; 1 << 20]), "larger than the limit");
}

#[test]
fn the_documents_name_every_check() {
    let documents = [
        include_str!("../../../docs/reference/evidence.md"),
        include_str!("../../../docs/reference/policy.md"),
    ]
    .concat();
    for check in Check::ALL {
        assert!(documents.contains(&format!("`{}`", check.id())), "{}", check.id());
    }
}
