//! A broker's folder. Each entry is a file of its own that is replaced in one step, so no change can harm another entry
//! or leave half of its own.

use crate::{Entry, Keys, Vault};
use anyhow::{Context, Result, anyhow, bail, ensure};
use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use container_abi::{SecretName, Secrets};
use nsvsm_attest::Policy;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

const VERSION: u64 = 1;
const KEYS_FILE: &str = "keys.json";
const ENTRIES: &str = "secrets";
const ENDING: &str = ".json";
/// Stands for `/` in a file's name. No secret's name has it.
const SEPARATOR: &str = "+";

/// Each field is base64.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    policy: String,
    secret: Option<String>,
}

/// A folder that only its owner can enter.
#[derive(Clone)]
pub struct Store(PathBuf);

impl Store {
    /// The certificate, which tenants and HTTPS clients get a copy of.
    pub const CERTIFICATE_FILE: &str = "broker.pem";
    /// The JWK set that verifies the tokens.
    pub const KEY_SET_FILE: &str = "jwks.json";
    /// Has a line for each release and each refusal.
    pub const AUDIT_FILE: &str = "audit.log";

    /// Makes a broker in a folder that is new or empty, or that an interrupted call has left.
    pub fn create(folder: &Path, keys: &Keys) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let store = Self(folder.into());
        let _lock = store.lock()?;
        ensure!(!Self::is_in(folder), "it holds a broker already, whose key its apps name");
        let own = [Self::CERTIFICATE_FILE, Self::KEY_SET_FILE, KEYS_FILE, ENTRIES];
        let is_own = |name: &str| own.iter().any(|own| name == *own || name.starts_with(&format!(".{own}.")));
        let is_usual = |name: &String| is_own(name) || name == "lost+found";
        ensure!(names_in(folder)?.iter().all(is_usual), "it is not empty");
        fs::create_dir_all(folder.join(ENTRIES))?;
        for path in [folder, &folder.join(ENTRIES)] {
            fs::set_permissions(path, Permissions::from_mode(0o700))?;
        }
        replace(&folder.join(Self::CERTIFICATE_FILE), keys.certificate(), 0o644)?;
        replace(&folder.join(Self::KEY_SET_FILE), &format!("{:#}\n", keys.token_signer()?.key_set()), 0o644)?;
        // Last, since it marks the folder as a broker's.
        write(&folder.join(KEYS_FILE), keys)?;
        Ok(store)
    }

    /// Whether `folder` has a broker's keys.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(KEYS_FILE).exists()
    }

    /// Refuses a folder that another user could read or change.
    pub fn open(folder: &Path) -> Result<Self> {
        let facts = fs::metadata(folder)?;
        ensure!(folder.join(KEYS_FILE).try_exists()?, "it is not a folder that `nsvsm broker init` made");
        ensure!(facts.uid() == rustix::process::geteuid().as_raw(), "it is another user's");
        ensure!(facts.mode() & 0o077 == 0, "other users can enter it: run `chmod 700` on it");
        Ok(Self(folder.into()))
    }

    /// The broker's.
    pub fn keys(&self) -> Result<Keys> {
        read(&self.0.join(KEYS_FILE)).and_then(|keys| keys.context("it is gone")).context(KEYS_FILE)
    }

    /// Where its audit log goes.
    pub fn audit_file(&self) -> PathBuf {
        self.0.join(Self::AUDIT_FILE)
    }

    /// Returns once the entry is on the disk. `policy` is a policy's file.
    pub fn add(
        &self,
        name: &SecretName,
        policy: &[u8],
        secret: Option<&[u8]>,
        may_replace: bool,
    ) -> Result<()> {
        let parsed = Policy::parse(policy).context("cannot read the policy")?;
        if let Some(secret) = secret {
            ensure!((1..=Secrets::MAX_SIZE).contains(&secret.len()), "a secret has from 1 byte to 1 MiB");
            parsed.check_for_secrets().context("the policy cannot guard a secret")?;
        }
        let _lock = self.lock_entries()?;
        let path = self.path(name);
        ensure!(may_replace || !path.try_exists()?, "it has {name} already: --replace gives that up");
        write(
            &path,
            &Stored { policy: BASE64.encode(policy), secret: secret.map(|bytes| BASE64.encode(bytes)) },
        )
    }

    /// Forgets an entry.
    pub fn remove(&self, name: &SecretName) -> Result<()> {
        let _lock = self.lock_entries()?;
        ensure!(self.path(name).try_exists()?, "it has no {name}");
        fs::remove_file(self.path(name))?;
        Ok(File::open(self.0.join(ENTRIES))?.sync_all()?)
    }

    /// Every entry's name in three parts, in order.
    pub fn names(&self) -> Result<Vec<SecretName>> {
        let name = |file: &String| file.strip_suffix(ENDING)?.replace(SEPARATOR, "/").parse().ok();
        let mut names = Vec::from_iter(names_in(&self.0.join(ENTRIES))?.iter().filter_map(name));
        names.sort();
        Ok(names)
    }

    fn path(&self, name: &SecretName) -> PathBuf {
        self.0.join(ENTRIES).join(name.resource().replace('/', SEPARATOR) + ENDING)
    }

    fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.0)?;
        folder.lock().map(|()| folder)
    }

    /// Also deletes the copy that a killed `add` may have left, which would outlive its entry.
    fn lock_entries(&self) -> Result<File> {
        let lock = self.lock()?;
        let entries = self.0.join(ENTRIES);
        let is_draft = |name: &String| name.starts_with('.') && name.contains(&format!("{ENDING}."));
        names_in(&entries)?
            .into_iter()
            .filter(is_draft)
            .try_for_each(|name| fs::remove_file(entries.join(name)))?;
        Ok(lock)
    }
}

impl Vault for Store {
    fn entry(&self, name: &SecretName) -> Result<Option<Entry>> {
        let entry = |Stored { policy, secret }| {
            let decode = |text: String| BASE64.decode(text).ok().context("its base64 is damaged");
            Ok(Entry { policy: Policy::parse(&decode(policy)?)?, secret: secret.map(decode).transpose()? })
        };
        let found = read(&self.path(name)).and_then(|stored| stored.map(entry).transpose());
        found.with_context(|| format!("cannot read the entry {name}"))
    }
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

fn replace(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let mut file = AtomicWriteFile::options().preserve_mode(false).mode(mode).open(path)?;
    file.write_all(text.as_bytes())?;
    file.commit()
}

fn write(path: &Path, contents: &impl Serialize) -> Result<()> {
    let mut object = serde_json::to_value(contents)?;
    object["version"] = VERSION.into();
    Ok(replace(path, &format!("{object:#}\n"), 0o600)?)
}

/// The parser's own errors would quote the file.
fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    let damaged = |_| anyhow!("it is damaged");
    let mut object: serde_json::Map<String, Value> = serde_json::from_slice(&bytes).map_err(damaged)?;
    match object.remove("version").as_ref().and_then(Value::as_u64) {
        Some(VERSION) => serde_json::from_value(object.into()).map(Some).map_err(damaged),
        Some(version) => bail!("it has version {version}, which needs a newer nsvsm"),
        None => bail!("it has no version"),
    }
}
