//! A guest's side of Trustee's KBS protocol. See docs/reference/broker.md.

use crate::jwe::KeyPair;
use crate::patiently;
use crate::tls::{self, Form, KeyHash, Stream};
use anyhow::{Context, Result, bail, ensure};
use container_abi::{SecretName, Secrets};
use evidence::Evidence;
use evidence::input::printable;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, COOKIE, HOST, SET_COOKIE};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use kbs_types::{Attestation, Challenge, CompositeEvidence, ErrorInformation, RuntimeData, Tee};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha384};

/// Of the protocol.
pub const VERSION: &str = "0.4.0";
/// Gives a challenge.
pub const AUTH: &str = "/kbs/v0/auth";
/// Takes the evidence.
pub const ATTEST: &str = "/kbs/v0/attest";
/// Comes before a secret's three parts.
pub const RESOURCE: &str = "/kbs/v0/resource/";
/// Our one entry in a request's `extra-params`: the name of the policy that the token is to report on.
pub const POLICY_PARAMETER: &str = "policy";

/// A secret in base64, or a token.
const MAX_ANSWER: usize = 2 * Secrets::MAX_SIZE;

/// The answer to an attestation.
#[derive(Serialize, Deserialize)]
pub struct Token {
    /// A JWT.
    pub token: String,
}

/// The 64 bytes that evidence must attest, to bind a guest's key to a broker's nonce.
pub fn binding(data: &RuntimeData, additional_evidence: &str) -> Result<[u8; 64]> {
    let RuntimeData { nonce, tee_pubkey } = data;
    let bound =
        json!({ "additional-evidence": additional_evidence, "nonce": nonce, "tee-pubkey": tee_pubkey });
    let mut binding = [0; 64];
    binding[..48].copy_from_slice(&Sha384::digest(serde_json_canonicalizer::to_vec(&bound)?));
    Ok(binding)
}

/// An HTTPS connection to a broker, which keeps its cookie.
pub struct Client {
    sender: SendRequest<Full<Bytes>>,
    cookie: String,
}

impl Client {
    /// Sends nothing unless the other end of `link` holds the key with this hash.
    pub async fn connect(link: impl Stream, broker_key: &KeyHash) -> Result<Self> {
        let connecting = patiently(tls::connect(link, Form::Certificate, b"http/1.1"));
        let (stream, key) = connecting.await.context("no broker answers")?;
        ensure!(
            key == *broker_key,
            "this is another broker: its key is {}, and not {}",
            hex::encode(key),
            hex::encode(broker_key)
        );
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self { sender, cookie: String::new() })
    }

    /// Posts `body`, or with none gets `path`. A refusal is an error, in the broker's words.
    pub async fn ask<T: DeserializeOwned>(&mut self, path: &str, body: Option<Vec<u8>>) -> Result<T> {
        let request = Request::builder().method(if body.is_some() { Method::POST } else { Method::GET });
        let request = request.uri(path).header(HOST, "broker").header(CONTENT_TYPE, "application/json");
        let request = request.header(COOKIE, &self.cookie).body(body.unwrap_or_default().into())?;
        let exchange = async {
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER).collect().await.map_err(anyhow::Error::from_boxed)?;
            Ok((head, body.to_bytes()))
        };
        let (head, body) = patiently(exchange).await.context("the connection to the broker failed")?;
        if !head.status.is_success() {
            let reason = serde_json::from_slice(&body).map(|error: ErrorInformation| error.detail);
            bail!("the broker refuses: {}", printable(&reason.unwrap_or_else(|_| head.status.to_string())));
        }
        if let Some(cookie) = head.headers.get(SET_COOKIE) {
            self.cookie = cookie.to_str()?.split(';').next().unwrap_or_default().into();
        }
        // L1 may read the error, and the parser's own would quote the answer.
        serde_json::from_slice(&body).ok().context("the broker's answer is malformed")
    }

    /// Asks for a nonce. The token will report on the policy of this name.
    pub async fn challenge(&mut self, policy: Option<&SecretName>) -> Result<String> {
        let extra_params = policy.map_or(json!({}), |name| json!({ POLICY_PARAMETER: name }));
        let request = kbs_types::Request { version: VERSION.into(), tee: Tee::Snp, extra_params };
        Ok(self.ask::<Challenge>(AUTH, Some(serde_json::to_vec(&request)?)).await?.nonce)
    }

    /// Answers the challenge, and returns the token.
    pub async fn attest(&mut self, runtime_data: RuntimeData, evidence: &Evidence) -> Result<String> {
        let primary_evidence = serde_json::from_str(&evidence.to_json())?;
        let tee_evidence = CompositeEvidence { primary_evidence, additional_evidence: String::new() };
        let attestation = Attestation { init_data: None, runtime_data, tee_evidence };
        Ok(self.ask::<Token>(ATTEST, Some(serde_json::to_vec(&attestation)?)).await?.token)
    }

    /// The whole handshake, with a fresh key. `attest` gives this guest's evidence over a [`binding`].
    pub async fn introduce(
        mut self,
        policy: Option<&SecretName>,
        attest: impl FnOnce([u8; 64]) -> Result<Evidence>,
    ) -> Result<Session> {
        let key = KeyPair::generate()?;
        let nonce = self.challenge(policy).await?;
        let data = RuntimeData { nonce, tee_pubkey: key.public.offer() };
        let evidence = attest(binding(&data, "")?)?;
        let token = self.attest(data, &evidence).await?;
        Ok(Session { client: self, key, token })
    }
}

/// A guest whose evidence a broker has found authentic.
pub struct Session {
    client: Client,
    /// What the evidence binds, and secrets are encrypted to.
    pub key: KeyPair,
    /// The broker's word on that evidence.
    pub token: String,
}

impl Session {
    /// Gets a secret, if its policy accepts this guest.
    pub async fn secret(&mut self, name: &SecretName) -> Result<Vec<u8>> {
        self.key.open(self.client.ask(&format!("{RESOURCE}{}", name.resource()), None).await?)
    }
}
