//! What a `keyed` guest knows of its parent, and the evidence that it makes of that.

use super::Error;
use crate::{Evidence, Link, bundle};
use snp_abi::cert_table::{ENDORSEMENT, PARENT_EVIDENCE};
use snp_abi::chain::{Manifest, PublicKey};
use snp_abi::keyed::{Endorsement, bind_parent};
use zerocopy::FromBytes;

/// The SVSM that launched this guest, by the word of the guest's VMM. Only a verifier checks it.
pub(super) struct Parent {
    evidence: Evidence,
    key: PublicKey,
    endorsement: Endorsement,
}

impl Parent {
    /// `None` unless the certificate table is one for a `keyed` guest.
    pub fn in_table(table: &[u8]) -> Result<Option<Self>, Error> {
        let item = |guid| Ok(bundle::table_items(table, guid).map_err(Error::Certificates)?.first().copied());
        let Some(endorsement) = item(ENDORSEMENT)? else { return Ok(None) };
        let malformed = |what: &str| Error::Answer(format!("the host supplied {what}"));
        let evidence = item(PARENT_EVIDENCE)?.ok_or_else(|| malformed("an endorsement but no parent"))?;
        let endorsement = Endorsement::read_from_bytes(endorsement)
            .map_err(|_| malformed("an endorsement of another size"))?;
        let evidence = Evidence::from_json(evidence).map_err(Error::Certificates)?;
        let anchor = evidence.links().last().and_then(Link::anchor);
        let manifest = anchor.and_then(|(_, manifest)| Manifest::read_from_bytes(manifest).ok());
        let key = manifest.ok_or_else(|| malformed("evidence that does not end in an SVSM"))?.public_key;
        Ok(Some(Self { evidence, key, endorsement }))
    }

    /// The whole chain. `own` collects this guest's single link, over the bytes that it is given.
    pub fn extend(
        self,
        data: &[u8; 64],
        own: impl FnOnce(&[u8; 64]) -> Result<Evidence, Error>,
    ) -> Result<Evidence, Error> {
        let own = own(&bind_parent(&self.key, data))?;
        Ok(self.evidence.with_keyed_guest(&own.links()[0], &self.endorsement, data))
    }
}
