//! The arguments of one verification, and the library's values that they stand for.

use crate::last::Last;
use container_abi::Stream;
use nsvsm_attest::{Evidence, Policy, Verifier};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use std::time::{Duration, SystemTime};

pyo3::import_exception!(nested_svsm._errors, InputError);

static POLICY: Last<Vec<u8>, Policy> = Last::new();
static VERIFIER: Last<[Vec<Vec<u8>>; 3], Verifier> = Last::new();

/// A stream's SHA-256 and size.
type Digest = ([u8; 32], u64);

/// The arguments of `nested_svsm.verify`, from a dictionary. None of them needs the interpreter to be read.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Request {
    evidence: PyBackedBytes,
    policy: Option<PyBackedBytes>,
    report_data: Option<[u8; 64]>,
    measurement: Option<[u8; 48]>,
    trust_roots: Vec<PyBackedBytes>,
    certificates: Vec<PyBackedBytes>,
    revocation_lists: Vec<PyBackedBytes>,
    /// In seconds of Unix time.
    at: Option<u64>,
    input: Option<Digest>,
    output: Option<Digest>,
    errors: Option<Digest>,
    status: Option<u8>,
    allow_debug: bool,
    any_measurement: bool,
    any_host_data: bool,
    any_challenge: bool,
    any_tcb: bool,
}

fn unreadable(argument: impl Into<String>, reason: impl ToString) -> PyErr {
    InputError::new_err((argument.into(), reason.to_string()))
}

impl Request {
    pub fn evidence(&self) -> PyResult<Evidence> {
        Evidence::parse(&self.evidence).map_err(|error| unreadable("evidence", error))
    }

    pub fn verifier(&self) -> PyResult<Verifier> {
        let now = match self.at {
            Some(seconds) => SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)),
            None => Some(SystemTime::now()),
        };
        let now = now.ok_or_else(|| unreadable("at", "it is out of range"))?;
        let lists = [&self.trust_roots, &self.certificates, &self.revocation_lists];
        let key = lists.map(|files| files.iter().map(|file| file.to_vec()).collect());
        Ok(VERIFIER.or_make(key, || self.read_trust(Verifier::new(now)))?.at(now))
    }

    fn read_trust(&self, mut verifier: Verifier) -> PyResult<Verifier> {
        for (name, files, add) in [
            ("trust_roots", &self.trust_roots, Verifier::trust_root as fn(Verifier, &[u8]) -> _),
            ("certificates", &self.certificates, Verifier::certificates),
            ("revocation_lists", &self.revocation_lists, Verifier::revocation_list),
        ] {
            for (index, file) in files.iter().enumerate() {
                verifier =
                    add(verifier, file).map_err(|error| unreadable(format!("{name}[{index}]"), error))?;
            }
        }
        Ok(verifier)
    }

    pub fn policy(&self) -> PyResult<Policy> {
        let file = self
            .policy
            .as_deref()
            .map(|file| POLICY.or_make(file.into(), || Policy::parse(file)))
            .transpose();
        let mut policy = file.map_err(|error| unreadable("policy", error))?.unwrap_or_default();
        if let Some(measurement) = self.measurement {
            policy = policy.expect_measurement(measurement);
        }
        if let Some(data) = self.report_data {
            policy = policy.expect_report_data(data);
        }
        if let Some(status) = self.status {
            policy = policy.expect_status(status);
        }
        for (digest, expect) in [
            (self.input, Policy::expect_input as fn(Policy, Stream) -> Policy),
            (self.output, Policy::expect_output),
            (self.errors, Policy::expect_errors),
        ] {
            if let Some((sha256, size)) = digest {
                policy = expect(policy, Stream { sha256, size });
            }
        }
        let waivers = [
            self.allow_debug.then_some(Policy::allow_debug as fn(Policy) -> Policy),
            self.any_measurement.then_some(Policy::any_measurement),
            self.any_host_data.then_some(Policy::any_host_data),
            self.any_challenge.then_some(Policy::any_challenge),
            self.any_tcb.then_some(Policy::any_tcb),
        ];
        Ok(waivers.into_iter().flatten().fold(policy, |policy, waive| waive(policy)))
    }
}
