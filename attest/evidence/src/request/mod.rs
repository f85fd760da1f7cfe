//! Collecting evidence inside a Linux guest. This needs root and the `sev-guest` module.

mod device;
mod keyed;
#[cfg(test)]
mod tests;
mod tpm;
mod tsm;

pub use tpm::with_quote;

use crate::{Evidence, InputError, Link, bundle};
use keyed::Parent;
use snp_abi::cert_table::PARENT_EVIDENCE;
use snp_abi::chain::anchor_report_data;
use snp_abi::report::{AttestationReport, REPORT_SIZE};
use std::io;
use std::path::{Path, PathBuf};
use zerocopy::FromBytes;

/// A way to ask the kernel for a report. Linux has configfs-tsm since 6.7, and from 6.11 that reaches an SVSM. Naming
/// the device is the one way to get a report that no SVSM vouches for from above VMPL0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Interface {
    /// configfs-tsm, which gives the anchor under the SVSM.
    Configfs,
    /// /dev/sev-guest, which gives no anchor. In L1 that leaves a single report at VMPL1.
    Device,
}

/// Why no evidence could be collected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The named interface is not there.
    #[error("found no {0}: this needs an SEV-SNP guest with the sev-guest module loaded")]
    Unavailable(&'static str),
    /// There is no SVSM, it lacks nested-svsm's attestation service, or its host stayed busy.
    #[error("no SVSM with nested-svsm's attestation service answers at this VMPL, or the host is busy")]
    NoAnchor,
    /// Something more privileged runs in this VM, and it gave neither an anchor nor a chain.
    #[error(
        "got no anchor and no chain, which leaves only a report at VMPL{0}. Either the host is busy (try again), \
         the SVSM is not nested-svsm, the links above were withheld, or configfs is not mounted at \
         /sys/kernel/config. `--via device` asks for that weaker report"
    )]
    Weaker(u32),
    /// The kernel refused an access.
    #[error("cannot use {}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The kernel's error.
        source: io::Error,
    },
    /// The firmware refused, or its answer is not to this request.
    #[error("the report request failed: {0}")]
    Answer(String),
    /// The certificates that the host supplied cannot be read.
    #[error("the host's certificates are malformed")]
    Certificates(#[source] InputError),
    /// A quote was asked for in a nested guest, or for another VM's evidence.
    #[error("only L1 can add a quote, and only to evidence whose last SVSM is its own")]
    NotL1,
    /// Linux has no TPM.
    #[error("found no {0}: this needs L1 under an image with a TPM, and that TPM's driver")]
    NoTpm(&'static str),
    /// The TPM is not the SVSM's, or has failed.
    #[error("the SVSM vouches for no TPM: its image has none, that TPM has failed, or the host is busy")]
    NoQuotingKey,
    /// Linux shows no event log.
    #[error("found no {0}: this needs securityfs to be mounted, and firmware that measures the boot")]
    NoEventLog(&'static str),
    /// The TPM refused, or its answer is of no use.
    #[error("the TPM gave no quote: {0}")]
    Tpm(String),
}

fn io_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Io { path: path.into(), source }
}

/// 64 bytes from the operating system's generator.
pub fn random_nonce() -> io::Result<[u8; 64]> {
    let mut nonce = [0; 64];
    getrandom::getrandom(&mut nonce).map_err(|_| io::Error::other("the system gives no random bytes"))?;
    Ok(nonce)
}

/// This level's evidence over `nonce`: the anchor in L1, the whole chain in a nested Linux guest, and a
/// hardware report in a guest at VMPL0. It fails rather than give less, unless `interface` is the device.
///
/// With no `interface`, it uses configfs-tsm if that is mounted, and otherwise the device.
pub fn evidence(nonce: &[u8; 64], interface: Option<Interface>) -> Result<Evidence, Error> {
    match interface {
        // The SVSM would refuse, and Linux would log that as a failure.
        Some(Interface::Configfs) if tsm::is_nested_linux() && !tsm::is_at_vmpl1()? => {
            own_report(tsm::report, nonce).and_then(complete)
        }
        Some(Interface::Configfs) => match anchor(nonce) {
            // A report would be of no use, and Linux gives up its message key if a host stays busy.
            Err(Error::NoAnchor) if tsm::is_at_vmpl1()? => Err(Error::Weaker(1)),
            // The kernel does not tell a nested guest, which may not ask, from an SVSM that failed.
            Err(Error::NoAnchor) => own_report(tsm::report, nonce).and_then(complete),
            result => result,
        },
        Some(Interface::Device) => own_report(device::report, nonce),
        None if Path::new(tsm::ROOT).exists() => evidence(nonce, Some(Interface::Configfs)),
        None if Path::new(device::PATH).exists() => own_report(device::report, nonce).and_then(complete),
        None => Err(Error::Unavailable("configfs-tsm and no /dev/sev-guest")),
    }
}

/// Refuses a report from above VMPL0 unless an SVSM signed it as its guest's.
fn complete(evidence: Evidence) -> Result<Evidence, Error> {
    match evidence.links().last() {
        Some(Link::Report { report, .. } | Link::KeyedGuest { report, .. }) if report.vmpl > 0 => {
            Err(Error::Weaker(report.vmpl))
        }
        _ => Ok(evidence),
    }
}

/// The anchor over `nonce`, from the SVSM. Only L1 can ask for it. If that SVSM runs in a `keyed` guest, this
/// is the whole chain down to it.
pub fn anchor(nonce: &[u8; 64]) -> Result<Evidence, Error> {
    let link = |(answer, manifest): (Answer, Vec<u8>), nonce: &[u8; 64]| {
        let (report, certificates) = answer.check(&anchor_report_data(nonce, &manifest))?;
        Ok(Evidence::anchor(&report, nonce, &manifest, certificates))
    };
    let first = tsm::anchor(nonce)?;
    match Parent::in_table(&first.0.table)? {
        Some(parent) => parent.extend(nonce, |binding| link(tsm::anchor(binding)?, binding)),
        None => link(first, nonce),
    }
}

/// A nested guest's VMM supplies the links above it, in place of certificates.
fn own_report(ask: impl Fn(&[u8; 64]) -> Result<Answer, Error>, nonce: &[u8; 64]) -> Result<Evidence, Error> {
    let answer = ask(nonce)?;
    // The parent's key comes only with a report, so a `keyed` guest asks twice.
    if let Some(parent) = Parent::in_table(&answer.table)? {
        return parent.extend(nonce, |binding| {
            ask(binding)?.check(binding).map(|(report, certificates)| Evidence::report(&report, certificates))
        });
    }
    let parents = bundle::table_items(&answer.table, PARENT_EVIDENCE).map_err(Error::Certificates)?;
    let parent =
        parents.first().map(|file| Evidence::from_json(file)).transpose().map_err(Error::Certificates)?;
    let (report, certificates) = answer.check(nonce)?;
    match parent {
        // No `vmpl` guest's report has VMPL0.
        Some(_) if report.vmpl == 0 => {
            Err(Error::Answer("the host supplied a parent but no endorsement".into()))
        }
        Some(parent) => Ok(parent.with_vmpl_guest(&report)),
        None => Ok(Evidence::report(&report, certificates)),
    }
}

/// What either interface returns.
struct Answer {
    report: Vec<u8>,
    /// A GHCB certificate table. It is empty, or zeros, if the host has none.
    table: Vec<u8>,
}

impl Answer {
    fn check(self, report_data: &[u8; 64]) -> Result<(AttestationReport, Vec<Vec<u8>>), Error> {
        let size = self.report.len();
        let report = AttestationReport::read_from_bytes(&self.report)
            .map_err(|_| Error::Answer(format!("the report has {size} bytes, not {REPORT_SIZE}")))?;
        if report.report_data != *report_data {
            return Err(Error::Answer("the report is over other data than was asked for".into()));
        }
        Ok((report, bundle::table_certificates(&self.table).map_err(Error::Certificates)?))
    }
}
