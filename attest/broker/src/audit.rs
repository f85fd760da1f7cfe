//! The audit log: a line of JSON for each release and refusal, and each token that names a key.

use crate::answer::Denial;
use anyhow::{Context, Result};
use container_abi::SecretName;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::SystemTime;

const VERSION: u32 = 1;

/// What is known of a request so far.
pub struct Facts {
    pub peer: SocketAddr,
    /// The secret or the policy that it names.
    pub name: Option<SecretName>,
    /// Who asks, once its evidence has proved authentic.
    pub guest: Option<Value>,
}

/// Its file is opened for each line, so it can be rotated at any time.
pub struct Audit(Option<PathBuf>);

impl Audit {
    pub fn open(path: Option<PathBuf>) -> Result<Self> {
        let audit = Self(path);
        audit.append("", false).map(|()| audit)
    }

    /// Returns once the line is on the disk. If it fails, the secret must not leave.
    pub fn release(&self, facts: &Facts) -> Result<()> {
        self.append(&line("release", facts, json!({})), true)
    }

    pub fn token(&self, facts: &Facts, status: &str) -> Result<()> {
        self.append(&line("token", facts, json!({ "status": status })), false)
    }

    /// `is_last` says that later ones are left out for a while.
    pub fn refusal(
        &self,
        facts: &Facts,
        Denial { status, reason, codes, cause }: &Denial,
        is_last: bool,
    ) -> Result<()> {
        let more = json!({ "status": status.as_u16(), "reason": reason, "codes": codes, "cause": cause, "last": is_last });
        self.append(&line("refusal", facts, more), false)
    }

    fn append(&self, line: &str, must_last: bool) -> Result<()> {
        let Some(path) = &self.0 else { return Ok(()) };
        let append = || -> io::Result<()> {
            let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
            file.lock()?;
            let length = file.metadata()?.len();
            // Half a line would spoil the next.
            file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(length)))?;
            file.unlock()?;
            if must_last { file.sync_data() } else { Ok(()) }
        };
        append().with_context(|| format!("cannot write {}", path.display()))
    }
}

fn line(event: &str, Facts { peer, name, guest }: &Facts, mut record: Value) -> String {
    record["version"] = VERSION.into();
    record["time"] = humantime::format_rfc3339_millis(SystemTime::now()).to_string().into();
    record["event"] = event.into();
    record["peer"] = peer.to_string().into();
    record["name"] = json!(name.as_ref().map(SecretName::resource));
    record["guest"] = json!(guest);
    format!("{record}\n")
}
