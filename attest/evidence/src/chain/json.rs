//! The evidence file.

use super::tpm::Tpm;
use super::{Container, Evidence, Link, MAX_CERTIFICATES, MAX_LINKS};
use crate::input::{InputError, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use container_abi::{Initdata, Statement};
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::{FromBytes, IntoBytes};

const FORMAT: &str = "nested-svsm-evidence";
/// The version of a file with links alone.
const PLAIN_VERSION: u64 = 1;
/// The version of a file that also has a container's part.
const CONTAINER_VERSION: u64 = 2;
/// The version of a file that has a TPM's part, with or without a container's.
const TPM_VERSION: u64 = 3;

/// Read first, so that a later version or a long chain is named as such, with nothing allocated for it.
#[derive(Deserialize)]
struct Outline {
    format: Option<String>,
    version: Option<u64>,
    #[serde(default)]
    links: Vec<IgnoredAny>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format: String,
    version: u64,
    links: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    container: Option<ContainerEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tpm: Option<TpmEntry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TpmEntry {
    report: Base64,
    manifest: Base64,
    quote: Base64,
    signature: Base64,
    pcrs: Base64,
    log: Base64,
    #[serde(skip_serializing_if = "Option::is_none")]
    command_line: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ContainerEntry {
    initdata: String,
    statement: Statement,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    kind: String,
    report: Base64,
    #[serde(skip_serializing_if = "Option::is_none")]
    nonce: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    claims: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    endorsement: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Base64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    certificates: Vec<Base64>,
}

struct Base64(Vec<u8>);

impl Base64 {
    fn sized<T: FromBytes>(self, name: &str) -> Result<T, InputError> {
        let length = self.0.len();
        T::read_from_bytes(&self.0)
            .or_else(|_| bail!("its {name} has {length} bytes, not {}", size_of::<T>()))
    }
}

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decoded = STANDARD.decode(String::deserialize(deserializer)?);
        decoded.map(Self).map_err(|error| D::Error::custom(format!("not standard base64 ({error})")))
    }
}

pub fn read(text: &str) -> Result<Evidence, InputError> {
    let invalid = |error| InputError::new(format!("it is not valid evidence: {error}"));
    if text.starts_with('[') {
        bail!("it is a JSON array, and evidence is one object");
    }
    let outline: Outline = serde_json::from_str(text).map_err(invalid)?;
    if outline.format.as_deref() != Some(FORMAT) {
        bail!("it is JSON, but its \"format\" is not \"{FORMAT}\"");
    }
    if let Some(version) = outline.version.filter(|version| !(PLAIN_VERSION..=TPM_VERSION).contains(version))
    {
        bail!("it is evidence of version {version}, and the newest known is {TPM_VERSION}");
    }
    if !(1..=MAX_LINKS).contains(&outline.links.len()) {
        bail!("it has {} links, and evidence has 1 to {MAX_LINKS}", outline.links.len());
    }
    let file: File = serde_json::from_str(text).map_err(invalid)?;
    let numbered = |(index, entry)| link(entry).or_else(|error| bail!("link {index}: {error}"));
    let links = file.links.into_iter().enumerate().map(numbered).collect::<Result<_, _>>()?;
    let tpm = match (file.version, file.tpm) {
        (TPM_VERSION, Some(entry)) => Some(Box::new(tpm(entry).or_else(|error| bail!("tpm: {error}"))?)),
        (TPM_VERSION, None) => bail!("it is evidence of version {TPM_VERSION}, but has no \"tpm\""),
        (version, Some(_)) => bail!("it has a \"tpm\", which evidence of version {version} cannot have"),
        (_, None) => None,
    };
    let container = match (file.version, file.container) {
        (PLAIN_VERSION | TPM_VERSION, None) => None,
        (CONTAINER_VERSION | TPM_VERSION, Some(ContainerEntry { initdata, statement })) => {
            let initdata = Initdata::parse(initdata).or_else(|error| bail!("its initdata: {error}"))?;
            Some(Box::new(Container { initdata, statement }))
        }
        (version, None) => bail!("it is evidence of version {version}, but has no \"container\""),
        (version, Some(_)) => {
            bail!("it has a \"container\", which evidence of version {version} cannot have")
        }
    };
    Ok(Evidence { links, container, tpm })
}

fn tpm(entry: TpmEntry) -> Result<Tpm, InputError> {
    let tpm = Tpm {
        report: entry.report.sized("report")?,
        manifest: entry.manifest.0,
        quote: entry.quote.0,
        signature: entry.signature.0,
        pcrs: entry.pcrs.sized("list of PCRs")?,
        log: entry.log.0,
        command_line: entry.command_line,
    };
    tpm.check_sizes().map(|()| tpm)
}

fn link(entry: Entry) -> Result<Link, InputError> {
    let Entry { kind, report, nonce, manifest, claims, endorsement, data, certificates } = entry;
    let report = report.sized("report")?;
    if certificates.len() > MAX_CERTIFICATES {
        bail!("it has {} certificates, and the limit is {MAX_CERTIFICATES}", certificates.len());
    }
    let certificates: Vec<_> = certificates.into_iter().map(|der| der.0).collect();
    match (kind.as_str(), endorsement, data) {
        ("keyed-guest", Some(endorsement), Some(data))
            if claims.is_none() && nonce.is_some() == manifest.is_some() =>
        {
            let nonce = nonce.map(|nonce| nonce.sized("nonce")).transpose()?;
            let anchor = nonce.zip(manifest.map(|manifest| manifest.0));
            let endorsement = endorsement.sized("endorsement")?;
            let data = data.sized("data")?;
            return Ok(Link::KeyedGuest { report, endorsement, data, anchor, certificates });
        }
        ("keyed-guest", ..) => bail!(
            "a keyed-guest link needs an endorsement and data, has both a nonce and a manifest or neither, \
             and has no claims"
        ),
        (_, None, None) => {}
        _ => bail!("only a keyed-guest link has an endorsement and data"),
    }
    Ok(match (kind.as_str(), nonce, manifest, claims) {
        ("report", None, None, claims) => Link::lone(report, claims.map(|c| c.0), certificates),
        ("anchor", Some(nonce), Some(Base64(manifest)), None) => {
            Link::Anchor { report, nonce: nonce.sized("nonce")?, manifest, certificates }
        }
        ("vmpl-guest", None, None, None) if certificates.is_empty() => Link::VmplGuest { report },
        ("report", ..) => bail!("a report link has no nonce and no manifest"),
        ("anchor", ..) => bail!("an anchor needs a nonce and a manifest, and has no claims"),
        ("vmpl-guest", ..) => bail!("a vmpl-guest link has only a report"),
        _ => bail!("its kind {kind:?} is none of report, anchor, vmpl-guest and keyed-guest"),
    })
}

pub fn write(evidence: &Evidence) -> String {
    let encode = |bytes: &[u8]| Base64(bytes.to_vec());
    let entry = |link: &Link| Entry {
        kind: link.kind().into(),
        report: encode(link.report().as_bytes()),
        nonce: link.anchor().map(|(nonce, _)| encode(nonce)),
        manifest: link.anchor().map(|(_, manifest)| encode(manifest)),
        endorsement: match link {
            Link::KeyedGuest { endorsement, .. } => Some(encode(endorsement.as_bytes())),
            _ => None,
        },
        data: if let Link::KeyedGuest { data, .. } = link { Some(encode(data)) } else { None },
        claims: if let Link::Report { claims, .. } = link { claims.as_deref().map(encode) } else { None },
        certificates: link.certificates().iter().map(|der| encode(der)).collect(),
    };
    let container = evidence.container().map(|Container { initdata, statement }| ContainerEntry {
        initdata: initdata.text().into(),
        statement: *statement,
    });
    let tpm = evidence.tpm().map(|tpm| TpmEntry {
        report: encode(tpm.report.as_bytes()),
        manifest: encode(&tpm.manifest),
        quote: encode(&tpm.quote),
        signature: encode(&tpm.signature),
        pcrs: encode(tpm.pcrs.as_flattened()),
        log: encode(&tpm.log),
        command_line: tpm.command_line.clone(),
    });
    let file = File {
        format: FORMAT.into(),
        version: match (&tpm, &container) {
            (Some(_), _) => TPM_VERSION,
            (None, Some(_)) => CONTAINER_VERSION,
            (None, None) => PLAIN_VERSION,
        },
        links: evidence.links.iter().map(entry).collect(),
        container,
        tpm,
    };
    serde_json::to_string_pretty(&file).expect("strings and numbers serialize") + "\n"
}
