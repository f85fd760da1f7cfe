//! What a broker does for each request. It knows nothing of connections.

use crate::answer::{Denial, Grant};
use crate::audit::{Audit, Facts};
use crate::keys::TokenSigner;
use crate::ledger::{Id, Ledger};
use crate::token::{self, Verdict};
use crate::{Keys, Limits, Vault};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use container_abi::SecretName;
use evidence::input::base64_bytes;
use hyper::StatusCode;
use kbs_types::{Attestation, Challenge, RuntimeData, Tee};
use nsvsm_attest::{Authentic, Evidence, Verifier, parse_report_data};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};
use wire::jwe::PublicKey;
use wire::kbs::{self, Token};
use wire::tls::Acceptor;

/// The policy that a token reports on, if the guest names none.
const DEFAULT_POLICY: &str = "default";

/// A challenge that waits for its answer.
struct Open {
    nonce: Id,
    policy: SecretName,
}

/// A guest whose evidence is authentic. Each secret's policy has yet to judge it.
struct Session {
    authentic: Authentic,
    binding: [u8; 64],
    key: PublicKey,
    guest: Value,
}

/// The body of `POST /verify`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    /// A name, and never a text: else anybody could have the broker vouch for a guest of their own.
    policy: SecretName,
    evidence: Value,
    report_data: Option<String>,
    runtime_data: Option<RuntimeData>,
    status: Option<u8>,
}

/// A broker's keys, secrets and sessions.
pub struct Broker {
    pub(crate) acceptor: Acceptor,
    pub(crate) audit: Audit,
    pub(crate) limits: Limits,
    signer: TokenSigner,
    vault: Box<dyn Vault>,
    verifier: Verifier,
    challenges: Mutex<Ledger<Open>>,
    sessions: Mutex<Ledger<Arc<Session>>>,
}

impl Broker {
    /// `verifier` has the roots, and is set to the time of each request. `audit` is the log's file.
    pub fn new(
        keys: &Keys,
        vault: impl Vault,
        verifier: Verifier,
        audit: Option<PathBuf>,
        limits: Limits,
    ) -> Result<Self> {
        Ok(Self {
            acceptor: keys.acceptor()?,
            audit: Audit::open(audit)?,
            limits,
            signer: keys.token_signer()?,
            vault: Box::new(vault),
            verifier,
            challenges: Ledger::new(limits.challenge_lifetime, limits.challenges).into(),
            sessions: Ledger::new(limits.session_lifetime, limits.sessions).into(),
        })
    }

    pub(crate) fn key_set(&self) -> Result<Grant, Denial> {
        Grant::of(self.signer.key_set())
    }

    pub(crate) fn challenge(&self, body: &[u8], facts: &Facts) -> Result<Grant, Denial> {
        let kbs_types::Request { version, tee, extra_params } = parse(body)?;
        if version != kbs::VERSION || tee != Tee::Snp {
            let reason = format!("it speaks version {} for snp, and not {version} for {tee}", kbs::VERSION);
            return Err(Denial::new(StatusCode::UNAUTHORIZED, reason));
        }
        let policy = extra_params[kbs::POLICY_PARAMETER].as_str().unwrap_or(DEFAULT_POLICY);
        let open = Open { nonce: random()?, policy: policy.parse().map_err(Denial::malformed)? };
        let grant = Grant::of(Challenge { nonce: BASE64.encode(open.nonce), extra_params: json!({}) })?;
        let id = random()?;
        lock(&self.challenges).insert(facts.peer.ip(), id, open, 1, Instant::now());
        Ok(Grant { cookie: Some(hex::encode(id)), ..grant })
    }

    pub(crate) fn attest(&self, id: Option<Id>, body: &[u8], facts: &mut Facts) -> Result<Grant, Denial> {
        let unauthorized = |reason| Denial::new(StatusCode::UNAUTHORIZED, reason);
        let open = id.and_then(|id| Some((id, lock(&self.challenges).take(&id, Instant::now())?)));
        let (id, Open { nonce, policy: name }) =
            open.ok_or_else(|| unauthorized("the challenge is unknown, used or expired"))?;
        facts.name = Some(name.clone());
        let Attestation { runtime_data, tee_evidence, .. } = parse(body)?;
        if runtime_data.nonce != BASE64.encode(nonce) {
            return Err(unauthorized("the nonce is not this challenge's"));
        }
        let key = PublicKey::offered(&runtime_data.tee_pubkey).map_err(Denial::malformed)?;
        let binding = kbs::binding(&runtime_data, &tee_evidence.additional_evidence)?;
        let evidence = read_evidence(&tee_evidence.primary_evidence)?;
        let (authentic, guest) = self.authenticate(&evidence, StatusCode::UNAUTHORIZED, facts)?;
        // Each policy checks this again. Here it keeps replayed evidence from taking up a session.
        if !authentic.answers(&binding) {
            return Err(unauthorized("the evidence is not over this nonce and this key"));
        }

        let entry = self.vault.entry(&name)?;
        let verified = entry.and_then(|entry| authentic.appraise(&entry.policy.expect_key(binding)).ok());
        let verdict = Verdict {
            is_amd_rooted: authentic.is_amd_rooted(),
            accepted: verified.as_ref().map(|verified| (&name, verified)),
            challenge: Some(binding),
            key: Some(&runtime_data),
        };
        let token = self.issue(&verdict, facts)?;
        let session = Arc::new(Session { authentic, binding, key, guest });
        let mut sessions = lock(&self.sessions);
        for (id, weight) in [(bearer_id(&token), 0), (id, body.len())] {
            sessions.insert(facts.peer.ip(), id, session.clone(), weight, Instant::now());
        }
        Grant::of(Token { token })
    }

    pub(crate) fn release(&self, id: Option<Id>, name: &str, facts: &mut Facts) -> Result<Grant, Denial> {
        let name: SecretName = name.parse().map_err(|reason| Denial::new(StatusCode::NOT_FOUND, reason))?;
        facts.name = Some(name.clone());
        let session = id.and_then(|id| lock(&self.sessions).get(&id, Instant::now()).cloned());
        let session = session
            .ok_or_else(|| Denial::new(StatusCode::UNAUTHORIZED, "the session is unknown or expired"))?;
        facts.guest = Some(session.guest.clone());
        let entry = self.vault.entry(&name)?.and_then(|entry| Some((entry.policy, entry.secret?)));
        let (policy, secret) =
            entry.ok_or_else(|| Denial::new(StatusCode::NOT_FOUND, "it has no such secret"))?;
        let verdict = session.authentic.appraise(&policy.expect_key(session.binding));
        verdict.map_err(|refusal| Denial::refused(StatusCode::FORBIDDEN, &refusal))?;
        let grant = Grant::of(session.key.seal(secret)?)?;
        self.audit.release(facts)?;
        Ok(grant)
    }

    pub(crate) fn verify(&self, body: &[u8], facts: &mut Facts) -> Result<Grant, Denial> {
        let Question { policy: name, evidence, report_data, runtime_data, status } = parse(body)?;
        facts.name = Some(name.clone());
        let entry = self.vault.entry(&name)?;
        let policy = entry.ok_or_else(|| Denial::new(StatusCode::NOT_FOUND, "it has no such policy"))?.policy;
        let (policy, challenge) = match (&runtime_data, report_data, status) {
            (Some(data), None, None) => {
                let binding = kbs::binding(data, "")?;
                (policy.expect_key(binding), Some(binding))
            }
            (Some(_), ..) => {
                return Err(Denial::malformed("runtime_data goes with no report_data and no status"));
            }
            (None, data, status) => {
                let data = data.as_deref().map(parse_report_data).transpose();
                let data = data.map_err(|error| Denial::malformed(format!("report_data: {error}")))?;
                let policy = data.into_iter().fold(policy, |policy, data| policy.expect_report_data(data));
                (status.into_iter().fold(policy, |policy, status| policy.expect_status(status)), data)
            }
        };
        let (authentic, _) = self.authenticate(&read_evidence(&evidence)?, StatusCode::FORBIDDEN, facts)?;
        let verified = authentic
            .appraise(&policy)
            .map_err(|refusal| Denial::refused(StatusCode::FORBIDDEN, &refusal))?;
        let verdict = Verdict {
            is_amd_rooted: verified.is_amd_rooted(),
            accepted: Some((&name, &verified)),
            challenge,
            key: runtime_data.as_ref(),
        };
        Grant::of(Token { token: self.issue(&verdict, facts)? })
    }

    /// Also returns who the guest is, for the audit log.
    fn authenticate(
        &self,
        evidence: &Evidence,
        otherwise: StatusCode,
        facts: &mut Facts,
    ) -> Result<(Authentic, Value), Denial> {
        let authentic = self.verifier.at(SystemTime::now()).authenticate(evidence);
        let authentic = authentic.map_err(|refusal| Denial::refused(otherwise, &refusal))?;
        let levels = Vec::from_iter(evidence.links().iter().map(token::level));
        let guest = json!({ "emulated": !authentic.is_amd_rooted(), "levels": levels });
        facts.guest = Some(guest.clone());
        Ok((authentic, guest))
    }

    fn issue(&self, verdict: &Verdict, facts: &Facts) -> Result<String> {
        // Such a token opens another broker's secrets. Any other, L1 could ask for without end.
        if verdict.accepted.is_some() && verdict.key.is_some() {
            self.audit.token(facts, verdict.status())?;
        }
        self.signer.sign(&verdict.claims(SystemTime::now(), self.limits.session_lifetime))
    }
}

/// A session's token stands for its cookie.
pub(crate) fn bearer_id(token: &str) -> Id {
    Sha256::digest(token).into()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn random() -> Result<Id> {
    let mut id = Id::default();
    aws_lc_rs::rand::fill(&mut id)?;
    Ok(id)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Denial> {
    serde_json::from_slice(body)
        .map_err(|error| Denial::malformed(format!("cannot read the request: {error}")))
}

/// A file of JSON as it is, or any file in base64.
fn read_evidence(value: &Value) -> Result<Evidence, Denial> {
    let file = value.as_str().map_or_else(|| Ok(value.to_string().into()), base64_bytes);
    let evidence = file.and_then(|file| Evidence::parse(&file));
    evidence.map_err(|error| Denial::malformed(format!("cannot read the evidence: {error}")))
}
