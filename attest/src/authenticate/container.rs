//! How the last link vouches for a container's description and statement.

use crate::Link;
use crate::refusal::{Check, Findings};
use evidence::Container;

pub fn check(leaf: &Link, Container { initdata, statement }: &Container, findings: &mut Findings) {
    // An SVSM attests whatever L1 asks, and a lone report has no SVSM above it.
    if !matches!(leaf, Link::VmplGuest { .. } | Link::KeyedGuest { anchor: None, .. }) {
        let found = if leaf.is_svsm() { "an SVSM" } else { "a lone report" };
        return findings.fail(Check::ContainerLeaf, "a nested guest that runs no SVSM", found);
    }
    let host_data = &leaf.report().host_data;
    if *host_data != initdata.host_data() {
        findings.fail(Check::InitdataBinding, hex::encode(initdata.host_data()), hex::encode(host_data));
    }
    if *leaf.data() != statement.report_data() {
        let expected = hex::encode(statement.report_data());
        findings.fail(Check::StatementBinding, expected, hex::encode(leaf.data()));
    }
}
