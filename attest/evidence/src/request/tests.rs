//! What becomes of the kernel's answer when the SVSM gave no anchor.

use super::*;
use snp_abi::cert_table::{ENDORSEMENT, Guid};
use test_ca::{Boot, certificate_table};
use zerocopy::IntoBytes;

const NONCE: [u8; 64] = [5; 64];

/// The kinds of the links that a guest at `vmpl` gets, if its VMM supplies these entries.
fn collect(vmpl: u32, entries: &[Guid]) -> Result<Vec<&'static str>, String> {
    let boot = Boot::from_seed(b"parent");
    let blank = AttestationReport::default();
    let parent = Evidence::anchor(&blank, &NONCE, boot.manifest(), Vec::new()).to_json();
    let endorsement = boot.endorse(&blank);
    let item = |&guid| (guid, if guid == ENDORSEMENT { endorsement.as_bytes() } else { parent.as_bytes() });
    let table = certificate_table(&entries.iter().map(item).collect::<Vec<_>>());
    let ask = |data: &[u8; 64]| {
        let report = AttestationReport { vmpl, report_data: *data, ..blank };
        Ok(Answer { report: report.as_bytes().into(), table: table.clone() })
    };
    let evidence = own_report(ask, &NONCE).and_then(complete).map_err(|error| error.to_string())?;
    Ok(evidence.links().iter().map(Link::kind).collect())
}

#[test]
fn a_guest_gets_all_that_its_level_can_prove() {
    assert_eq!(collect(0, &[]).unwrap(), ["report"]);
    assert_eq!(collect(2, &[PARENT_EVIDENCE]).unwrap(), ["anchor", "vmpl-guest"]);
    assert_eq!(collect(0, &[ENDORSEMENT, PARENT_EVIDENCE]).unwrap(), ["anchor", "keyed-guest"]);
}

#[test]
fn less_than_that_is_an_error() {
    let cases: [(u32, &[Guid], &str); 5] = [
        (1, &[], "only a report at VMPL1"),
        (2, &[], "only a report at VMPL2"),
        (1, &[ENDORSEMENT, PARENT_EVIDENCE], "only a report at VMPL1"),
        (0, &[ENDORSEMENT], "an endorsement but no parent"),
        (0, &[PARENT_EVIDENCE], "a parent but no endorsement"),
    ];
    for (vmpl, entries, message) in cases {
        assert!(collect(vmpl, entries).unwrap_err().contains(message), "{message}");
    }
}
