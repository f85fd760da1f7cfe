//! Evidence and verdicts as text and as JSON.

mod app;
mod boot;
mod fields;
mod statement;
mod tree;

pub use app::{describe, describe_json};

use crate::authenticate::tpm::replay;
use crate::format::format_time;
use crate::pki::{Certificate, Origin};
use crate::refusal::Findings;
use crate::{Evidence, FailedCheck, Link, MeasuredBoot, Product, Refusal, Verified};
use container_abi::Statement;
use evidence::input::escaped;
use serde_json::{Value, json};
use std::fmt;

/// The version of the JSON that this module prints.
const OUTPUT_VERSION: u32 = 1;

fn document(mut object: Value) -> String {
    object["version"] = OUTPUT_VERSION.into();
    format!("{object:#}\n")
}

/// The same, with the key `container` if `evidence` has that part.
fn document_about(evidence: &Evidence, mut object: Value) -> String {
    if let Some(container) = evidence.container() {
        object["container"] = statement::to_json(container);
    }
    document(object)
}

/// The JSON object for an input that could not be read, so that there is no verdict on the evidence.
pub fn unreadable_json(error: &str) -> String {
    document(json!({ "verdict": "unreadable", "error": error }))
}

/// What evidence says of itself, field by field. Nothing in it has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Unverified<'a>(&'a Evidence);

impl<'a> Unverified<'a> {
    /// The contents of `evidence`, for display.
    pub fn of(evidence: &'a Evidence) -> Self {
        Self(evidence)
    }

    /// The contents as a JSON object.
    pub fn to_json(&self) -> String {
        let links = links_json(self.0.links(), self.product());
        let mut object = json!({ "verdict": "unverified", "links": links });
        if let Some((boot, link)) = self.boot().zip(self.0.last_svsm()) {
            object["boot"] = boot::to_json(&boot, link, false);
        }
        document_about(self.0, object)
    }

    fn boot(&self) -> Option<MeasuredBoot> {
        replay(self.0.tpm()?, &mut Findings::default())
    }

    /// A guess, for the layout of the TCB.
    fn product(&self) -> Option<Product> {
        let first = &self.0.links()[0];
        if Product::is_unknown(first.report()) {
            return None;
        }
        let certified = |der: &Vec<u8>| Certificate::from_der(der).ok()?.product();
        Product::claimed_by(first.report()).or_else(|| first.certificates().iter().find_map(certified))
    }
}

impl fmt::Display for Unverified<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Not verified: this is only what the file says.")?;
        for (index, link) in self.0.links().iter().enumerate() {
            writeln!(f, "\nlink {index}")?;
            for field in fields::of(link, self.product()) {
                writeln!(f, "  {:<20}{}", field.name, escaped(&field.text))?;
            }
            for der in link.certificates() {
                let text = Certificate::from_der(der).map(|certificate| {
                    let [from, to] = [certificate.not_before(), certificate.not_after()].map(format_time);
                    format!("{}, from {}, {from} to {to}", certificate.name(), certificate.issuer_name())
                });
                writeln!(f, "  {:<20}{}", "certificate", text.unwrap_or_else(|e| format!("malformed: {e}")))?;
            }
        }
        if self.0.tpm().is_some() {
            let broken = || "The event log is malformed or edited.\n".into();
            write!(f, "\nL1's boot, not verified\n{}", self.boot().as_ref().map_or_else(broken, boot::rows))?;
        }
        if let Some(container) = self.0.container() {
            let title = match container.statement {
                Statement::Receipt(_) => "receipt",
                Statement::Workload(_) => "workload's data",
                Statement::Key(_) => "key for secrets",
                Statement::Channel(_) => "channel",
            };
            write!(f, "\napp\n{}", describe(&container.initdata))?;
            write!(f, "\n{title}, not verified\n{}", statement::rows(&container.statement, None))?;
        }
        Ok(())
    }
}

impl Verified {
    /// The verdict as a JSON object.
    pub fn to_json(&self) -> String {
        let endorsement = &self.authentic.endorsement;
        let path = &endorsement.path;
        let root = match self.origin() {
            Origin::Amd(_) => "amd",
            Origin::Test => "test",
            Origin::Named => "named",
        };
        let mut object = json!({
            "verdict": "verified",
            "root": root,
            "product": endorsement.product.to_string().to_lowercase(),
            "provider": endorsement.provider,
            "certificates": ([&path.leaf, &path.intermediate, &path.root.certificate].map(certificate_json)),
            "links": links_json(self.links(), Some(endorsement.product)),
            "must_trust": self.trusted_parties(),
            "notes": self.notes(),
            "note_codes": self.note_codes(),
        });
        if let Some(boot) = self.boot_json() {
            object["boot"] = boot;
        }
        document_about(&self.authentic.evidence, object)
    }

    /// The key `boot` of that object, if the evidence has a quote.
    pub fn boot_json(&self) -> Option<Value> {
        Some(boot::to_json(self.boot()?, self.authentic.evidence.last_svsm()?, self.is_boot_pinned()))
    }
}

impl Refusal {
    /// The refusal as a JSON object.
    pub fn to_json(&self) -> String {
        let entry = |FailedCheck { check, link, expected, found }: &FailedCheck| {
            json!({
                "check": check.id(), "link": link, "message": check.summary(),
                "expected": expected, "found": found, "remedy": check.remedy(),
            })
        };
        let failures: Vec<_> = self.failures().iter().map(entry).collect();
        document(json!({ "verdict": "refused", "authentic": self.is_authentic(), "failures": failures }))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_authentic() {
            true => writeln!(f, "Refused. The evidence is authentic, but that alone is not enough.")?,
            false => writeln!(f, "Refused.")?,
        }
        for FailedCheck { check, link, expected, found } in self.failures() {
            writeln!(f, "link {link}: {} [{}]", check.summary(), check.id())?;
            writeln!(f, "  expected: {expected}\n  found:    {found}")?;
            if let Some(remedy) = check.remedy() {
                writeln!(f, "  to pass:  {remedy}")?;
            }
        }
        Ok(())
    }
}

impl std::error::Error for Refusal {}

fn links_json(links: &[Link], product: Option<Product>) -> Value {
    let object =
        |link| -> Value { fields::of(link, product).into_iter().map(|f| (f.name, f.json)).collect() };
    links.iter().map(object).collect()
}

fn certificate_json(certificate: &Certificate) -> Value {
    json!({
        "name": certificate.name(),
        "sha256": certificate.fingerprint(),
        "not_before": format_time(certificate.not_before()),
        "not_after": format_time(certificate.not_after()),
    })
}
