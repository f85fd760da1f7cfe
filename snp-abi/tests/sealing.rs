//! Guests store these numbers beside sealed data, so they must never change.

use snp_abi::report::AttestationReport;
use snp_abi::sealing::SecurityVersions;

fn versions(svsm: u32, guest: u32) -> SecurityVersions {
    SecurityVersions::new(svsm, guest).unwrap()
}

#[test]
fn one_field_names_both_versions() {
    for (svsm, guest, field) in [(0, 0, 0x1_0000), (2, 7, 0x3_0007), (65534, 65534, 0xffff_fffe)] {
        assert_eq!(versions(svsm, guest).to_field(), field);
        assert_eq!(SecurityVersions::from_field(field), Some(versions(svsm, guest)));
    }
    assert_eq!([7, 0x1_ffff].map(SecurityVersions::from_field), [None; 2]);
    assert_eq!([SecurityVersions::new(65535, 0), SecurityVersions::new(0, 65536)], [None; 2]);
}

#[test]
fn no_higher_version_is_granted() {
    let running = versions(2, 7);
    assert_eq!(running.grant(0x2_0005), Some(versions(1, 5)));
    assert_eq!(running.grant(5), Some(versions(2, 5)));
    assert_eq!([8, 0xffff, 0x4_0007, 0x1_0008, 0x1_ffff, u32::MAX].map(|it| running.grant(it)), [None; 6]);
}

#[test]
fn a_report_id_ends_with_the_field() {
    let mut report = AttestationReport { guest_svn: 7, report_id: [9; 32], ..Default::default() };
    assert_eq!(SecurityVersions::from_report(&report), None);
    versions(2, 7).stamp(&mut report.report_id);
    assert_eq!(&report.report_id[23..], b"\x09svn1\x00\x03\x00\x07");
    assert_eq!(SecurityVersions::from_report(&report), Some(versions(2, 7)));
}
