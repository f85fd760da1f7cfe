//! One GET, with a time-out and with back-off while the service is busy.

use super::Error;
use crate::MAX_INPUT_SIZE;
use evidence::input::{InputError, bail, printable};
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;
use ureq::http::{StatusCode, Uri, header};
use ureq::tls::TlsConfig;
use ureq::{Agent, Proxy};

const MAX_RETRIES: u32 = 5;

/// The pause before the first retry, if the service names none. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_secs(1);

/// Keeps the sum of a deadline and the clock from overflowing.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// `url` without a final slash, if a path can be appended to it.
pub fn base_url(url: &str) -> Result<String, InputError> {
    let is_web = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some();
    if !url.parse().is_ok_and(is_web) || url.contains(['?', '#']) {
        bail!("{url:?} is not an http:// or https:// URL without a query");
    }
    Ok(url.trim_end_matches('/').into())
}

pub fn get(url: &str, timeout: Duration) -> Result<Vec<u8>, Error> {
    let timeout = timeout.min(MAX_TIMEOUT);
    let failed = |error| {
        let cause = match error {
            ureq::Error::Timeout(_) => format!("timed out after {}", humantime::format_duration(timeout)),
            error => printable(&error.to_string()),
        };
        Error::Transport { url: url.into(), cause }
    };
    let agent = agent(url, timeout);
    let mut retries = 0;
    let mut patience = timeout;
    loop {
        let mut response = agent.get(url).call().map_err(failed)?;
        let status = response.status();
        if status == StatusCode::OK {
            return response
                .body_mut()
                .with_config()
                .limit(MAX_INPUT_SIZE as u64)
                .read_to_vec()
                .map_err(failed);
        }
        let is_busy = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let asked = response.headers().get(header::RETRY_AFTER).and_then(|v| v.to_str().ok()?.parse().ok());
        let pause = asked.map_or(FIRST_PAUSE * (1 << retries), Duration::from_secs);
        if !is_busy || retries == MAX_RETRIES || pause > patience {
            return Err(Error::Status { url: url.into(), status: status.as_u16() });
        }
        sleep(pause);
        retries += 1;
        patience -= pause;
    }
}

fn agent(url: &str, timeout: Duration) -> Agent {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    Agent::config_builder()
        .tls_config(TlsConfig::builder().unversioned_rustls_crypto_provider(provider).build())
        .proxy(Proxy::try_from_env().filter(|_| !is_loopback(url)))
        .timeout_global(Some(timeout))
        .http_status_as_error(false)
        // The caller chose the server, and an answer must not choose another.
        .max_redirects(0)
        .user_agent(concat!("nsvsm/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
}

fn is_loopback(url: &str) -> bool {
    let is_local = |host: &str| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    };
    url.parse::<Uri>().is_ok_and(|uri| uri.host().is_some_and(is_local))
}
