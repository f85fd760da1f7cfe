//! What a host supplies beside a report. Every form holds the entries of a certificate table in some way.

use crate::chain::MAX_CERTIFICATES;
use crate::input::{InputError, bail};
use crate::{Evidence, Link, MAX_LINKS, bundle};
use snp_abi::cert_table::{ENDORSEMENT, Guid, PARENT_EVIDENCE};
use snp_abi::report::AttestationReport;

#[derive(Default)]
pub struct Supplied(Vec<(Guid, Vec<u8>)>);

impl Supplied {
    /// A host with no certificates gives no bytes, or zeros.
    pub fn from_table(table: &[u8]) -> Result<Self, InputError> {
        let mut supplied = Self::default();
        if table.iter().any(|&byte| byte != 0) {
            for entry in bundle::entries(table)? {
                supplied.add(entry.guid, bundle::contents(table, &entry)?);
            }
        }
        Ok(supplied)
    }

    pub fn add(&mut self, guid: Guid, item: &[u8]) {
        if item.iter().any(|&byte| byte != 0) {
            self.0.push((guid, item.to_vec()));
        }
    }

    /// The same for a GUID in its text form.
    pub fn add_named(&mut self, guid: &str, item: &[u8]) -> Result<(), InputError> {
        let Ok(guid) = text::hex(&guid.replace('-', "")) else { bail!("{guid:?} is not a GUID") };
        self.add(guid, item);
        Ok(())
    }

    /// The evidence for `report`. A `vmpl` guest's VMM supplies the links above it, whichever program asks.
    pub fn with(self, report: AttestationReport) -> Result<Evidence, InputError> {
        // A `keyed` guest has a chain only if it bound its parent's key, which no other program does.
        let Some(parent) =
            self.items(PARENT_EVIDENCE).next().filter(|_| self.items(ENDORSEMENT).count() == 0)
        else {
            return Ok(Evidence::report(&report, self.certificates()?));
        };
        let parent = Evidence::from_json(parent).or_else(|error| bail!("the links above it: {error}"))?;
        if parent.container().is_some() || parent.links().len() == MAX_LINKS {
            bail!("the links above it are a container's, or leave no room for another");
        }
        Ok(parent.with_vmpl_guest(&report))
    }

    /// The evidence for a report of Azure's paravisor.
    pub fn with_claims(self, report: AttestationReport, claims: Vec<u8>) -> Result<Evidence, InputError> {
        Ok(Evidence::single(Link::lone(report, Some(claims), self.certificates()?)))
    }

    fn items(&self, guid: Guid) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |(kind, _)| *kind == guid).map(|(_, item)| &item[..])
    }

    fn certificates(&self) -> Result<Vec<Vec<u8>>, InputError> {
        let mut certificates = Vec::new();
        for item in bundle::TABLE_ORDER.into_iter().flat_map(|guid| self.items(guid)) {
            match bundle::item_certificates(item).or_else(|error| bail!("a certificate in it: {error}"))? {
                found if found.is_empty() => bail!("a certificate in it is neither DER nor PEM"),
                found => certificates.extend(found),
            }
            if certificates.len() > MAX_CERTIFICATES {
                bail!("it has more certificates than the limit of {MAX_CERTIFICATES}");
            }
        }
        Ok(certificates)
    }
}
