//! Pulls from a registry as the OCI distribution specification says, with Docker's credentials.

use super::blobs::{Blob, Blobs};
use super::documents;
use super::download::Download;
use super::http::{self, Client};
use super::reference::Reference;
use crate::digest::{Digest, Hashed};
use crate::limits::{MAX_DOCUMENT, quoted};
use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;
use std::io::{self, Read};
use ureq::Body;
use ureq::http::{Response, StatusCode, Uri, header};

pub struct Registry {
    reference: Reference,
    client: Client,
    scheme: &'static str,
    /// The header's value, once the registry has asked for one.
    authorization: Option<String>,
    /// What to tell a user who is turned away.
    credentials_note: String,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    pub fn new(reference: &Reference) -> Result<Self> {
        let is_loopback = http::is_loopback(&format!("https://{}", reference.host).parse()?);
        Ok(Self {
            reference: reference.clone(),
            client: Client::new()?,
            scheme: if is_loopback { "http" } else { "https" },
            authorization: None,
            credentials_note: String::new(),
        })
    }

    /// The manifest or the index that the reference names, and its digest.
    pub fn top_manifest(&mut self) -> Result<(Digest, Vec<u8>)> {
        let wanted = self.reference.digest.clone();
        let name = wanted.as_ref().map_or(self.reference.tag.clone(), Digest::to_string);
        let text = small_body(self.get(&format!("manifests/{name}"), 0)?)?;
        let Some(wanted) = wanted else { return Ok((Digest::of(&text), text)) };
        let mut hashed = Hashed::new(&text[..], Some(&wanted));
        io::copy(&mut hashed, &mut io::sink())?;
        hashed.check(&wanted).context("the registry sent another manifest")?;
        Ok((wanted, text))
    }

    fn get(&mut self, path: &str, size: u64) -> Result<Response<Body>> {
        // A token may have expired since the last request.
        let mut may_log_in = true;
        loop {
            let Reference { host, repository, .. } = &self.reference;
            let url = format!("{}://{host}/v2/{repository}/{path}", self.scheme).parse()?;
            let (response, from) = self.client.get(&url, self.authorization.as_deref(), size)?;
            let is_own = http::is_same_server(&url, &from);
            match response.status() {
                StatusCode::OK => return Ok(response),
                // That is how a server for HTTPS answers plain HTTP.
                StatusCode::BAD_REQUEST if is_own && self.scheme == "http" => self.scheme = "https",
                StatusCode::UNAUTHORIZED if is_own && may_log_in => {
                    self.authorization = self.log_in(&url, &response)?;
                    may_log_in = false;
                }
                _ => bail!(self.refusal(response)),
            }
        }
    }

    fn refusal(&self, response: Response<Body>) -> String {
        let status = response.status();
        let body: Value = small_body(response).and_then(|text| documents::parse(&text)).unwrap_or_default();
        let reason = body["errors"][0]["message"].as_str().map(|text| format!(", {}", quoted(text)));
        let is_denial = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let note = if is_denial { &self.credentials_note } else { "" };
        format!("the registry answers {status}{}{note}", reason.unwrap_or_default())
    }

    /// Public images need none, so it is no error to find none.
    fn credentials(&mut self) -> Option<DockerCredential> {
        let host = &self.reference.host;
        let found = docker_credential::get_credential(host);
        self.credentials_note = match &found {
            Ok(_) => format!("; it does not take Docker's credentials for {host}, or has no such image"),
            // What the helper printed may be secret.
            Err(CredentialRetrievalError::HelperFailure { helper, .. }) => {
                format!("; {helper} gave no credentials: run `docker login {host}`")
            }
            Err(error) => {
                format!("; Docker's config.json gave no credentials ({error}): run `docker login {host}`")
            }
        };
        found.ok()
    }

    fn log_in(&mut self, url: &Uri, response: &Response<Body>) -> Result<Option<String>> {
        let credentials = self.credentials();
        let basic = match &credentials {
            Some(DockerCredential::UsernamePassword(user, password)) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
            }
            _ => None,
        };
        let challenges = response.headers().get_all(header::WWW_AUTHENTICATE);
        let Some(challenge) = challenges.iter().find_map(|value| bearer_challenge(value.to_str().ok()?))
        else {
            return Ok(basic);
        };
        let realm =
            http::resolve(url, challenge.get("realm").context("the registry names no token server")?)?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields = vec![("scope", &scope[..])];
        fields.extend(challenge.get("service").map(|service| ("service", &service[..])));
        let answer = if let Some(DockerCredential::IdentityToken(token)) = &credentials {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "nsvsm"),
                ("refresh_token", token),
            ]);
            self.client.post(&realm, &fields)?
        } else {
            let pair = |(key, value): &(&str, &str)| {
                format!("{key}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
            };
            let query = Vec::from_iter(fields.iter().map(pair));
            let separator = if realm.query().is_some() { '&' } else { '?' };
            self.client
                .get(&format!("{realm}{separator}{}", query.join("&")).parse()?, basic.as_deref(), 0)?
                .0
        };
        ensure!(answer.status() == StatusCode::OK, self.refusal(answer));
        let token = documents::parse::<Token>(&small_body(answer)?).ok().and_then(|answer| {
            [answer.token, answer.access_token].into_iter().flatten().find(|token| !token.is_empty())
        });
        Ok(Some(format!("Bearer {}", token.context("the registry's token server sent no token")?)))
    }
}

impl Blobs for Registry {
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        let kind = if blob.is_manifest { "manifests" } else { "blobs" };
        let digest = blob.digest.as_ref().context("it has no digest")?;
        let body = self.get(&format!("{kind}/{digest}"), blob.size)?.into_body();
        let size = body.content_length().unwrap_or(blob.size);
        ensure!(size == blob.size, "it has {size} bytes and should have {}", blob.size);
        Ok(Box::new(Download::new(body.into_reader(), http::PATIENCE)))
    }
}

fn small_body(response: Response<Body>) -> Result<Vec<u8>> {
    let body = response.into_body().into_with_config().limit(MAX_DOCUMENT);
    body.read_to_vec().context("cannot read the registry's answer")
}

/// The parameters of `Bearer key="value",key=value`.
fn bearer_challenge(header: &str) -> Option<BTreeMap<String, String>> {
    let (_, mut rest) = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let mut parameters = BTreeMap::new();
    while let Some((key, text)) = rest.split_once('=') {
        let (value, after) = match text.strip_prefix('"') {
            Some(text) => text.split_once('"')?,
            None => text.split_once(',').unwrap_or((text, "")),
        };
        parameters.insert(key.trim_matches([',', ' ']).to_ascii_lowercase(), value.to_owned());
        rest = after;
    }
    Some(parameters)
}
