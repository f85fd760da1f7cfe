//! The options that name the owner's keys: files, tokens, or public keys with signatures from elsewhere.

use crate::failure::{Failure, OrBadInput};
use crate::files;
use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use igvm_images::{OwnerKey, Signer};
use std::env;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use vm::image::{KeyFile, Pin, SignedElsewhere, TokenKey, TokenUri, signature};

const MAX_SIZE: u64 = 64 << 10;
const PIN_VARIABLE: &str = "NSVSM_PKCS11_PIN";

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Keys {
    /// The ID key, on P-384: a pkcs11: URI, or a PEM or DER file with an unencrypted private key. To sign elsewhere, the public key.
    #[arg(long, value_name = "FILE|URI")]
    key: PathBuf,
    /// A second such key, which signs the ID key.
    #[arg(long, value_name = "FILE|URI")]
    author_key: Option<PathBuf>,
    /// The ID key's signature over the exported block: DER or 96 bytes, as they are, in base64 or in hex.
    #[arg(long, value_name = "FILE")]
    signature: Option<PathBuf>,
    /// The author key's signature over the exported ID key.
    #[arg(long, value_name = "FILE", requires = "author_key")]
    author_signature: Option<PathBuf>,
}

impl Keys {
    /// With `to_export`, a public key will do without its signature.
    pub fn open(&self, to_export: bool) -> Result<Signer<Box<dyn OwnerKey>>, Failure> {
        // All that can be wrong without a token is found before any PIN is tried.
        let id_key = Source::read(&ID, &self.key, self.signature.as_deref(), to_export)?;
        let read_author = |name| Source::read(&AUTHOR, name, self.author_signature.as_deref(), to_export);
        let author_key = self.author_key.as_deref().map(read_author).transpose()?;
        let mut signer = Signer::with_key(id_key.open(&ID)?);
        signer.author_key = author_key.map(|key| key.open(&AUTHOR)).transpose()?;
        Ok(signer)
    }
}

/// The options that belong to one key.
struct Role {
    key: &'static str,
    export: &'static str,
    signature: &'static str,
}

const ID: Role = Role { key: "--key", export: "--export-block", signature: "--signature" };
const AUTHOR: Role = Role { key: "--author-key", export: "--export-id-key", signature: "--author-signature" };

enum Source {
    Ready(Box<dyn OwnerKey>),
    /// With the PIN that is stored for it.
    Token(TokenUri, Option<Vec<u8>>),
}

impl Source {
    fn read(role: &Role, name: &Path, signed: Option<&Path>, to_export: bool) -> Result<Self, Failure> {
        if let Some(uri) = TokenUri::parse(name.as_os_str()).or_cannot("use", role.key.as_ref())? {
            if signed.is_some() {
                return Err(anyhow!("{} goes with a public key, not with a token", role.signature))
                    .or_bad_input();
            }
            files::protect(uri.module())?;
            let pin = stored_pin(&uri)?;
            return Ok(Self::Token(uri, pin));
        }
        let read_signature = |path| signature(&files::read(path, MAX_SIZE)?).or_cannot("use", path);
        let file = KeyFile::parse(&files::read(name, MAX_SIZE)?).or_cannot("use", name)?;
        Ok(Self::Ready(match (file, signed.map(read_signature).transpose()?) {
            (KeyFile::Private(key), None) => Box::new(key),
            (KeyFile::Public(_), None) if !to_export => {
                let Role { export, signature, .. } = role;
                let remedy = format!("sign the bytes of {export} elsewhere, and give {signature}");
                return Err(anyhow!("it is a public key: {remedy}")).or_cannot("sign with", name);
            }
            (file, signature) => Box::new(SignedElsewhere { key: file.public(), signature }),
        }))
    }

    fn open(self, role: &Role) -> Result<Box<dyn OwnerKey>, Failure> {
        match self {
            Self::Ready(key) => Ok(key),
            Self::Token(uri, stored) => {
                let pin = |prompt: &str| stored.clone().map(Pin::Stored).map_or_else(|| ask(prompt), Ok);
                Ok(Box::new(TokenKey::open(&uri, pin).or_cannot("use", role.key.as_ref())?))
            }
        }
    }
}

fn stored_pin(uri: &TokenUri) -> Result<Option<Vec<u8>>, Failure> {
    let Some(path) = uri.pin_source() else {
        return Ok(uri.pin_value().map(Vec::from).or(env::var_os(PIN_VARIABLE).map(OsStringExt::into_vec)));
    };
    // A PIN that stands there by mistake must not be quoted as a file's name.
    let name = Path::new("the URI's pin-source");
    if !files::is_standard(path) {
        path.metadata().or_cannot("read", name)?;
    }
    Ok(Some(pin_in(&files::read(path, MAX_SIZE)?).or_cannot("use", name)?))
}

/// A guess would cost one of the token's few tries.
fn pin_in(file: &[u8]) -> Result<Vec<u8>> {
    let text = text::decode(file).filter(|text| !text.contains(char::REPLACEMENT_CHARACTER));
    let text = text.context("it is not text")?;
    let mut lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    let pin = lines.next().unwrap_or_default();
    ensure!(lines.next().is_none(), "it has more than one line");
    ensure!(pin == pin.trim(), "the PIN starts or ends with a space: remove that, or use {PIN_VARIABLE}");
    Ok(pin.into())
}

fn ask(prompt: &str) -> Result<Pin> {
    let remedy = || {
        format!("there is no terminal to ask for the PIN: set {PIN_VARIABLE}, or give the URI a pin-source")
    };
    rpassword::prompt_password(prompt).map(Pin::Typed).ok().with_context(remedy)
}
