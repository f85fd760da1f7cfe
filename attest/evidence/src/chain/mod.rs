//! Evidence as it arrives: nothing in it has been checked.

mod hcl;
mod json;
pub mod tpm;

use crate::input::{self, InputError, bail};
use container_abi::{Initdata, Statement};
use derive_more::Display;
use snp_abi::keyed::Endorsement;
use snp_abi::report::AttestationReport;
use tpm::Tpm;

/// The most links that an evidence file may have.
pub const MAX_LINKS: usize = 8;

/// In one link. A host has five at most. The sender chooses them, and the search for a path is cubic in their number.
pub(crate) const MAX_CERTIFICATES: usize = 8;

/// Reports from the hardware down to the guest that is attested.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence {
    /// Never empty.
    links: Vec<Link>,
    container: Option<Box<Container>>,
    tpm: Option<Box<Tpm>>,
}

/// What a container's evidence has beside its links. The last link commits to both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    /// Its app.
    pub initdata: Initdata,
    /// What its init had attested.
    pub statement: Statement,
}

/// One level's report, with what is needed to check it. Certificates are DER.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
#[expect(clippy::large_enum_variant, reason = "every variant is mostly a report, and a chain is short")]
pub enum Link {
    /// A hardware report that vouches for no key. `claims` are those of Azure's HCL wrapper, and
    /// `user_data` is the guest's own data in them.
    #[non_exhaustive]
    Report {
        report: AttestationReport,
        claims: Option<Vec<u8>>,
        user_data: Option<[u8; 64]>,
        certificates: Vec<Vec<u8>>,
    },
    /// A hardware report at VMPL0 over a nonce and the manifest that holds the SVSM's key.
    #[non_exhaustive]
    Anchor { report: AttestationReport, nonce: [u8; 64], manifest: Vec<u8>, certificates: Vec<Vec<u8>> },
    /// A nested guest's report, signed with the key of the anchor before it.
    #[non_exhaustive]
    VmplGuest { report: AttestationReport },
    /// A nested guest's hardware report over `data` and the key of the SVSM before it, which endorses the
    /// guest. If the guest runs an SVSM itself, `anchor` is its nonce and manifest.
    #[non_exhaustive]
    KeyedGuest {
        report: AttestationReport,
        endorsement: Endorsement,
        data: [u8; 64],
        anchor: Option<([u8; 64], Vec<u8>)>,
        certificates: Vec<Vec<u8>>,
    },
}

/// The kinds of [`Link`], as policies name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[non_exhaustive]
#[display("{}", self.name())]
pub enum LinkKind {
    /// `report`: a VM that vouches for no key.
    Report,
    /// `azure-report`: the same, with the claims of Azure's paravisor, which hold the challenge.
    AzureReport,
    /// `anchor`: the outermost SVSM.
    Anchor,
    /// `vmpl-guest`: a nested guest under its SVSM's memory key.
    VmplGuest,
    /// `keyed-guest`: a guest with its own memory key, which may run an SVSM.
    KeyedGuest,
}

impl LinkKind {
    /// In the order of the manual.
    pub const ALL: [Self; 5] =
        [Self::Report, Self::AzureReport, Self::Anchor, Self::VmplGuest, Self::KeyedGuest];

    /// The kind of `link`.
    pub fn of(link: &Link) -> Self {
        match link {
            Link::Report { claims: None, .. } => Self::Report,
            Link::Report { .. } => Self::AzureReport,
            Link::Anchor { .. } => Self::Anchor,
            Link::VmplGuest { .. } => Self::VmplGuest,
            Link::KeyedGuest { .. } => Self::KeyedGuest,
        }
    }

    /// As a policy spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Report => "report",
            Self::AzureReport => "azure-report",
            Self::Anchor => "anchor",
            Self::VmplGuest => "vmpl-guest",
            Self::KeyedGuest => "keyed-guest",
        }
    }
}

impl Link {
    pub(crate) fn lone(
        report: AttestationReport,
        claims: Option<Vec<u8>>,
        certificates: Vec<Vec<u8>>,
    ) -> Self {
        let user_data = claims.as_deref().and_then(hcl::user_data);
        Self::Report { report, claims, user_data, certificates }
    }

    /// The link's report.
    pub fn report(&self) -> &AttestationReport {
        let (Self::Report { report, .. }
        | Self::Anchor { report, .. }
        | Self::VmplGuest { report }
        | Self::KeyedGuest { report, .. }) = self;
        report
    }

    /// The link's `kind` in an evidence file.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Report { .. } => LinkKind::Report.name(),
            _ => LinkKind::of(self).name(),
        }
    }

    /// The certificates that came with it.
    pub fn certificates(&self) -> &[Vec<u8>] {
        match self {
            Self::Report { certificates, .. }
            | Self::Anchor { certificates, .. }
            | Self::KeyedGuest { certificates, .. } => certificates,
            Self::VmplGuest { .. } => &[],
        }
    }

    /// The 64 bytes that the requester chose. In an anchor, in a `keyed` guest and on Azure, REPORT_DATA is
    /// a hash that covers them.
    pub fn data(&self) -> &[u8; 64] {
        match self {
            Self::Anchor { nonce: data, .. }
            | Self::KeyedGuest { data, .. }
            | Self::Report { user_data: Some(data), .. } => data,
            _ => &self.report().report_data,
        }
    }

    /// Whether the link vouches for an SVSM's key.
    pub fn is_svsm(&self) -> bool {
        self.anchor().is_some()
    }

    /// The nonce and the manifest of a link that vouches for an SVSM's key.
    pub fn anchor(&self) -> Option<(&[u8; 64], &[u8])> {
        match self {
            Self::Anchor { nonce, manifest, .. }
            | Self::KeyedGuest { anchor: Some((nonce, manifest)), .. } => Some((nonce, manifest)),
            _ => None,
        }
    }

    /// What the requester chose, if this link is an SVSM's.
    pub fn nonce(&self) -> Option<&[u8; 64]> {
        self.anchor().map(|_| self.data())
    }
}

impl Evidence {
    pub(crate) fn single(link: Link) -> Self {
        Self { links: vec![link], container: None, tpm: None }
    }

    /// A single hardware report, with DER certificates, the signing key's first.
    pub fn report(report: &AttestationReport, certificates: Vec<Vec<u8>>) -> Self {
        Self::single(Link::lone(*report, None, certificates))
    }

    /// The SVSM's answer to an attestation call, with DER certificates, the signing key's first.
    pub fn anchor(
        report: &AttestationReport,
        nonce: &[u8; 64],
        manifest: &[u8],
        certificates: Vec<Vec<u8>>,
    ) -> Self {
        let report = *report;
        let nonce = *nonce;
        let manifest = manifest.to_vec();
        Self::single(Link::Anchor { report, nonce, manifest, certificates })
    }

    /// Appends the report of a `vmpl` guest.
    #[must_use]
    pub fn with_vmpl_guest(mut self, report: &AttestationReport) -> Self {
        self.links.push(Link::VmplGuest { report: *report });
        self
    }

    /// Appends a `keyed` guest. `own` is its report or anchor, over the binding of `data` to its parent.
    #[must_use]
    pub fn with_keyed_guest(mut self, own: &Link, endorsement: &Endorsement, data: &[u8; 64]) -> Self {
        // The anchor's certificates serve for a link that has none, and are most of a file.
        let certificates = Some(own.certificates()).filter(|own| *own != self.links[0].certificates());
        self.links.push(Link::KeyedGuest {
            report: *own.report(),
            endorsement: *endorsement,
            data: *data,
            anchor: own.anchor().map(|(nonce, manifest)| (*nonce, manifest.to_vec())),
            certificates: certificates.unwrap_or_default().to_vec(),
        });
        self
    }

    /// Adds what the last link, a container's guest, commits to: its app, and what its init had attested.
    #[must_use]
    pub fn with_container(mut self, initdata: &Initdata, statement: Statement) -> Self {
        self.container = Some(Box::new(Container { initdata: initdata.clone(), statement }));
        self
    }

    /// Adds the quote of the last SVSM's TPM, in place of any other.
    #[must_use]
    pub fn with_tpm(mut self, tpm: Tpm) -> Self {
        self.tpm = Some(Box::new(tpm));
        self
    }

    /// Reads an evidence file, and no other form.
    pub fn from_json(bytes: &[u8]) -> Result<Self, InputError> {
        input::check_size(bytes)?;
        let Some(text) = text::decode(bytes) else { bail!("it is not text, and so no evidence file") };
        json::read(text.trim_start())
    }

    /// The text of an evidence file.
    pub fn to_json(&self) -> String {
        json::write(self)
    }

    /// The links, from the hardware down. There is at least one.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// What the last link commits to, if it is a container's guest.
    pub fn container(&self) -> Option<&Container> {
        self.container.as_deref()
    }

    /// The quote of the TPM of [`Self::last_svsm`], if there is one.
    pub fn tpm(&self) -> Option<&Tpm> {
        self.tpm.as_deref()
    }

    /// The index of the last link that is an SVSM's.
    pub fn last_svsm(&self) -> Option<usize> {
        self.links.iter().rposition(Link::is_svsm)
    }
}
