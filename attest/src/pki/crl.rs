//! Revocation lists. AMD's roots issue them, and they revoke an ASK or an ASVK.

use super::Certificate;
use super::certificate::common_name;
use super::signed::Signed;
use crate::format::format_time;
use crate::refusal::{Check, Findings};
use std::time::SystemTime;
use x509_cert::crl::{CertificateList, TbsCertList};
use x509_cert::der::Decode;

/// Room for a thousand entries. AMD's lists have a few at most.
const MAX_SIZE: usize = 32 << 10;

#[derive(Clone, Debug)]
pub struct Crl {
    fields: TbsCertList,
    signed: Signed,
}

impl Crl {
    pub fn from_der(der: &[u8]) -> Result<Self, String> {
        if der.len() > MAX_SIZE {
            return Err(format!("it has {} bytes, and the limit is {MAX_SIZE}", der.len()));
        }
        let parsed = CertificateList::from_der(der).map_err(|error| error.to_string())?;
        let fields = parsed.tbs_cert_list;
        let signed = Signed::new(der, [&fields.signature, &parsed.signature_algorithm], &parsed.signature)?;
        // A critical extension would make this a partial list.
        if let Some(critical) = fields.crl_extensions.iter().flatten().find(|extension| extension.critical) {
            return Err(format!("it has the unknown critical extension {}", critical.extn_id));
        }
        Ok(Self { fields, signed })
    }

    pub fn is_signed_by(&self, root: &Certificate) -> bool {
        self.fields.issuer == root.fields.subject && self.signed.is_by(root.rsa_key())
    }

    pub fn is_stale(&self, now: SystemTime) -> bool {
        self.fields.next_update.is_none_or(|next| now > next.to_system_time())
    }

    /// Holds what `root` has `issued` against every list from it. If there are lists, one must be from that root.
    pub fn check_all(
        lists: &[Self],
        [root, issued]: [&Certificate; 2],
        now: SystemTime,
        findings: &mut Findings,
    ) {
        let own: Vec<_> = lists.iter().filter(|list| list.fields.issuer == root.fields.subject).collect();
        if own.is_empty() && !lists.is_empty() {
            let issuers: Vec<_> = lists.iter().map(|list| common_name(&list.fields.issuer)).collect();
            findings.fail(Check::CrlIssuer, format!("a list from {}", root.name()), issuers.join(", "));
        }
        for list in own {
            if list.is_signed_by(root) {
                list.check_dates(now, findings);
                list.check_entries(issued, findings);
            } else {
                findings.fail(Check::CrlSignature, format!("a signature by {}", root.name()), "another");
            }
        }
    }

    fn check_dates(&self, now: SystemTime, findings: &mut Findings) {
        let expected = format!("a list current at {}", format_time(now));
        if self.is_stale(now) {
            let due = self.fields.next_update.map_or("no stated time".into(), |next| next.to_string());
            findings.fail(Check::CrlStale, expected, format!("one whose next update was due at {due}"));
        } else if now < self.fields.this_update.to_system_time() {
            findings.fail(Check::CrlNotYetValid, expected, format!("one of {}", self.fields.this_update));
        }
    }

    fn check_entries(&self, issued: &Certificate, findings: &mut Findings) {
        let mut entries = self.fields.revoked_certificates.iter().flatten();
        if let Some(entry) = entries.find(|entry| entry.serial_number == issued.fields.serial_number) {
            let found = format!("serial {} revoked at {}", entry.serial_number, entry.revocation_date);
            findings.fail(Check::Revoked, format!("no entry for {}", issued.name()), found);
        }
    }
}
