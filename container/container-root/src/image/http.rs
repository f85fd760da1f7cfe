//! Requests to a registry and to the servers that it names. Credentials never follow a redirect to another server.

use crate::limits::quoted;
use anyhow::{Context, Result, bail, ensure};
use std::fs;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use ureq::http::{Response, Uri, header};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Body, Proxy, RequestBuilder};

const MAX_REDIRECTS: usize = 10;
/// For any request. A download has longer, as if it came at [`SLOWEST_RATE`].
pub const PATIENCE: Duration = Duration::from_secs(60);
/// In bytes a second.
const SLOWEST_RATE: u64 = 32 << 10;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
                              application/vnd.docker.distribution.manifest.list.v2+json, \
                              application/vnd.docker.distribution.manifest.v2+json, */*";

pub fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

pub fn is_same_server(a: &Uri, b: &Uri) -> bool {
    a.scheme() == b.scheme() && a.authority() == b.authority()
}

/// Where the server at `from` points with `location`. Only loopback may point to plain HTTP, and only on loopback.
pub fn resolve(from: &Uri, location: &str) -> Result<Uri> {
    let scheme = from.scheme_str().unwrap_or_default();
    let server = from.authority().map_or("", |authority| authority.as_str());
    let url = if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{server}{location}")
    } else if location.split(['/', '?']).next().is_some_and(|start| start.ends_with(':')) {
        location.to_owned()
    } else {
        format!("{scheme}://{server}{}/{location}", from.path().rsplit_once('/').unwrap_or_default().0)
    };
    let url: Uri = url.parse().with_context(|| format!("{server} points to a malformed URL"))?;
    let is_local = url.scheme_str() == Some("http") && is_loopback(from) && is_loopback(&url);
    ensure!(
        url.scheme_str() == Some("https") || is_local,
        "{server} points to {} without HTTPS",
        quoted(url.host().unwrap_or_default())
    );
    Ok(url)
}

pub struct Client(Agent);

impl Client {
    /// It trusts the certificates in `$SSL_CERT_FILE`, or else the web's usual roots.
    pub fn new() -> Result<Self> {
        let roots = match artifacts::variable("SSL_CERT_FILE") {
            Some(path) => {
                let text = fs::read(&path)
                    .with_context(|| format!("cannot read SSL_CERT_FILE, {}", path.display()))?;
                RootCerts::from(parse_pem(&text).filter_map(|item| match item {
                    Ok(PemItem::Certificate(certificate)) => Some(certificate),
                    _ => None,
                }))
            }
            None => RootCerts::WebPki,
        };
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = Agent::config_builder()
            .tls_config(
                TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider).build(),
            )
            .timeout_connect(Some(PATIENCE / 2))
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("nsvsm/", env!("CARGO_PKG_VERSION")));
        Ok(Self(config.build().into()))
    }

    /// Gets about `size` bytes. Returns the answer, and the URL that gave it.
    pub fn get(&self, first: &Uri, authorization: Option<&str>, size: u64) -> Result<(Response<Body>, Uri)> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = configure(self.0.get(&url), &url, size).header(header::ACCEPT, MANIFEST_TYPES);
            if let Some(authorization) = authorization.filter(|_| is_same_server(first, &url)) {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            let response = request.call().with_context(|| unreachable(&url))?;
            let location = response.headers().get(header::LOCATION).and_then(|value| value.to_str().ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(location) => url = resolve(&url, location)?,
                None => return Ok((response, url)),
            }
        }
        bail!("the registry redirects more than {MAX_REDIRECTS} times")
    }

    /// Sends a form, and follows no redirect.
    pub fn post(&self, url: &Uri, form: &[(&str, &str)]) -> Result<Response<Body>> {
        configure(self.0.post(url), url, 0).send_form(form.iter().copied()).with_context(|| unreachable(url))
    }
}

fn configure<T>(request: RequestBuilder<T>, url: &Uri, size: u64) -> RequestBuilder<T> {
    let timeout = PATIENCE + Duration::from_secs(size.min(1 << 40) / SLOWEST_RATE);
    request
        .config()
        .proxy(Proxy::try_from_env().filter(|_| !is_loopback(url)))
        .timeout_global(Some(timeout))
        .build()
}

/// A URL's path and query may hold a secret.
fn unreachable(url: &Uri) -> String {
    format!("cannot reach {}", url.host().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_may_point_to_plain_http() {
        let resolved =
            |from: &str, location| resolve(&from.parse().unwrap(), location).ok().map(|url| url.to_string());
        for (from, location, url) in [
            ("https://a.example/v2/x", "/y?z", Some("https://a.example/y?z")),
            ("https://a.example/v2/x", "y/sha256:0", Some("https://a.example/v2/y/sha256:0")),
            ("https://a.example/v2/x", "//b.example/y", Some("https://b.example/y")),
            ("https://a.example/v2/x", "http://a.example/y", None),
            ("https://a.example/v2/x", "http://127.0.0.1/y", None),
            ("https://a.example/v2/x", "ftp://a.example/y", None),
            ("http://localhost:1/v2/x", "http://[::1]:2/y", Some("http://[::1]:2/y")),
            ("http://localhost:1/v2/x", "http://127.0.0.1.example/y", None),
        ] {
            assert_eq!(resolved(from, location).as_deref(), url, "{location}");
        }
    }
}
