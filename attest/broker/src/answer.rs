//! What a request comes to.

use evidence::input::printable;
use hyper::StatusCode;
use nsvsm_attest::{FailedCheck, Refusal};
use serde::Serialize;
use serde_json::{Value, json};

/// A request that was granted.
pub struct Grant {
    pub body: Value,
    /// A new session's.
    pub cookie: Option<String>,
}

impl Grant {
    pub fn of(body: impl Serialize) -> Result<Self, Denial> {
        Ok(Self { body: serde_json::to_value(body).map_err(anyhow::Error::from)?, cookie: None })
    }
}

/// One that was not. `?` makes it of the broker's own errors.
pub struct Denial {
    pub status: StatusCode,
    /// For the caller, and so for L1. It shows no value of a policy.
    pub reason: String,
    pub codes: Vec<&'static str>,
    /// For the audit log alone.
    pub cause: Option<String>,
}

impl Denial {
    pub fn new(status: StatusCode, reason: impl ToString) -> Self {
        Self { status, reason: printable(&reason.to_string()), codes: Vec::new(), cause: None }
    }

    pub fn malformed(reason: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub fn refused(status: StatusCode, refusal: &Refusal) -> Self {
        let line = |FailedCheck { check, link, .. }: &FailedCheck| {
            format!("link {link}: {} [{}]", check.summary(), check.id())
        };
        let lines = Vec::from_iter(refusal.failures().iter().map(line));
        let codes = refusal.failures().iter().map(|failure| failure.check.id()).collect();
        let cause = Some(printable(&refusal.to_string().split_whitespace().collect::<Vec<_>>().join(" ")));
        Self { codes, cause, ..Self::new(status, lines.join("; ")) }
    }

    /// The KBS protocol's form of an error, and the codes.
    pub fn body(&self) -> Value {
        json!({ "type": "about:blank", "detail": self.reason, "codes": self.codes })
    }
}

impl From<anyhow::Error> for Denial {
    fn from(error: anyhow::Error) -> Self {
        let denial = Self::new(StatusCode::INTERNAL_SERVER_ERROR, "it has failed, and its own log says why");
        Self { cause: Some(printable(&format!("{error:#}"))), ..denial }
    }
}
