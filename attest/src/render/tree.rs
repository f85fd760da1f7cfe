//! A verified chain as a tree.

use super::{app, boot, statement};
use crate::pki::{KeyKind, Origin};
use crate::policy::is_signed;
use crate::{Link, Verified};
use std::fmt;

impl fmt::Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endorsement = &self.authentic.endorsement;
        let path = &endorsement.path;
        let product = endorsement.product;
        let (verdict, root) = match self.origin() {
            Origin::Amd(_) => ("Verified.", "AMD's root, built in"),
            Origin::Test => ("Verified (emulated).", "a named test root (the emulator's), not AMD's"),
            Origin::Named => ("Verified under a named root.", "a named root, not AMD's"),
        };
        writeln!(f, "{verdict}\n{}: {root}", path.root.certificate.name())?;

        let hardware = self.links()[0].report();
        let holder = match endorsement.kind {
            KeyKind::Vcek => format!("chip {}", hex::encode(&hardware.chip_id[..8])),
            KeyKind::Vlek => "a cloud provider's key".into(),
        };
        let tcb = product.tcb(hardware.reported_tcb);
        let mut nodes = vec![
            vec![path.intermediate.name()],
            vec![format!("{}: {product}, {holder}, TCB {tcb}", path.leaf.name())],
        ];
        nodes.extend(self.links().iter().map(node));
        for (depth, lines) in nodes.iter().enumerate() {
            for (index, line) in lines.iter().enumerate() {
                let branch = if index == 0 { "└─" } else { "  " };
                writeln!(f, "{:indent$}{branch} {line}", "", indent = 3 * depth)?;
            }
        }
        if let Some(measured) = self.boot() {
            let standing = if self.is_boot_pinned() { "as the policy pins it" } else { "not pinned" };
            writeln!(f, "\nL1's boot, {standing}:\n{}", boot::rows(measured))?;
        }
        let container = self.authentic.evidence.container();
        if let Some(container) = container {
            writeln!(f, "\nThe app:\n{}", app::describe(&container.initdata))?;
        }
        list(f, "The leaf must trust:", &self.trusted_parties())?;
        let notes: Vec<_> = self.applicable_notes().map(|(code, text)| format!("{text} [{code}]")).collect();
        list(f, "Notes:", &notes)?;
        if let Some(container) = container {
            write!(f, "\n{}", statement::conclusion(container, &self.gaps))?;
        }
        Ok(())
    }
}

fn node(link: &Link) -> Vec<String> {
    let report = link.report();
    let title = match link {
        Link::Report { claims: Some(_), .. } => "guest with HCL claims",
        Link::Report { .. } => "guest",
        Link::Anchor { .. } => "SVSM (anchor)",
        Link::VmplGuest { .. } => "nested vmpl guest",
        Link::KeyedGuest { anchor: Some(_), .. } => "SVSM in a keyed guest",
        Link::KeyedGuest { .. } => "keyed guest",
    };
    let requester = if report.vmpl > 3 { "asked by the host".into() } else { format!("VMPL{}", report.vmpl) };
    let label = match link {
        Link::Report { user_data: Some(_), .. } => "user data",
        _ if link.nonce().is_some() => "nonce",
        _ => "report data",
    };
    let mut lines = vec![
        format!("{title}: {requester}, policy {:#x}", report.policy.0),
        format!("measurement {}", hex::encode(report.measurement)),
        format!("{label:<11} {}", hex::encode(link.data())),
    ];
    if is_signed(report) {
        let key = hex::encode(report.id_key_digest);
        lines.push(format!("signed by   {key}, security version {}", report.guest_svn));
    }
    if let Link::KeyedGuest { .. } = link {
        lines.push("bond        mutual endorsement with the SVSM above, on one chip; not containment".into());
    }
    lines
}

fn list(f: &mut fmt::Formatter<'_>, title: &str, items: &[String]) -> fmt::Result {
    if !items.is_empty() {
        writeln!(f, "{title}")?;
    }
    items.iter().try_for_each(|item| writeln!(f, "  - {item}"))
}
