//! An app's identity: its description, and the initdata document whose hash is the guest's HOST_DATA.

use crate::Secrets;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

/// The entry of the document's `data` table that holds the description.
const KEY: &str = "nested-svsm.json";
/// The version of Confidential Containers' format, and the hash that fits HOST_DATA.
const INITDATA_VERSION: &str = "0.1.0";
const ALGORITHM: &str = "sha256";
/// A document has about 30. A stranger's tables could make the parser take five hundred times their size.
const MAX_TOKENS: usize = 1000;

/// Why a description cannot be used. It has no control characters.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

fn error(cause: impl ToString) -> Error {
    Error(cause.to_string().replace(char::is_control, " "))
}

/// What runs, and all that L1 can feed it or see of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    /// [`Self::VERSION`].
    pub version: u32,
    /// Where the root came from, by the builder's word.
    pub image: Image,
    /// The files.
    pub root: Root,
    /// The workload's first process.
    pub process: Process,
    /// Whether L1 feeds its standard input, which is otherwise empty.
    pub stdin: bool,
    /// The TCP ports to which L1 can connect.
    pub ports: BTreeSet<u16>,
    /// Whether it has a network card, all of whose traffic passes through L1.
    pub network: bool,
    /// The size in bytes of the encrypted disk that takes its writes. Without one, they stay in memory.
    pub scratch: Option<u64>,
    /// Those of the `ports` at which init takes nothing but TLS, under a key that it attests.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub tls_ports: BTreeSet<u16>,
    /// Its broker, and what it fetches from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<Secrets>,
}

/// Digests as OCI writes them, such as `sha256:…`. A folder or an executable has neither.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// The manifest's, by which a registry knows the image. Docker's older archives have no manifest.
    pub digest: Option<String>,
    /// The configuration's, which Docker and podman show as the image's ID.
    pub id: Option<String>,
}

/// A file with an EROFS file system, then a dm-verity superblock in one block, and then the hash tree.
///
/// The tree has format 1, SHA-256 and no salt. Data and hash blocks have [`Self::BLOCK_SIZE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Root {
    /// The tree's root hash.
    #[serde(with = "hex")]
    pub hash: [u8; 32],
    /// The file system's size.
    pub blocks: u64,
}

impl Root {
    /// In bytes.
    pub const BLOCK_SIZE: u64 = 4096;
}

/// A process, with nothing left to look up but its program on `PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Process {
    /// The program, and then its arguments.
    pub args: Vec<String>,
    /// All of its environment.
    pub env: BTreeMap<String, String>,
    /// Who it runs as.
    pub user: User,
    /// An absolute path, which is made if the image lacks it.
    pub workdir: String,
    /// What asks it to stop.
    pub stop_signal: u8,
    /// Whether set-ID bits and file capabilities give it nothing.
    pub no_new_privileges: bool,
}

/// By number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The further groups.
    pub groups: BTreeSet<u32>,
}

impl Description {
    /// The newest that this program knows.
    pub const VERSION: u32 = 1;
    /// The signals that L1 may send besides the stop signal: HUP, INT, QUIT, KILL, USR1, USR2 and TERM.
    pub const SIGNALS: [u8; 7] = [1, 2, 3, 9, 10, 12, 15];
    /// The sizes that a scratch disk may have.
    pub const SCRATCH: RangeInclusive<u64> = 16 << 20..=1 << 40;

    /// Whether init passes this signal from L1 on.
    pub fn takes_signal(&self, signal: u8) -> bool {
        signal == self.process.stop_signal || Self::SIGNALS.contains(&signal)
    }

    /// Whether L1 gets standard output and error. If not, init throws them away, and a receipt has them as empty.
    pub fn shows_output(&self) -> bool {
        self.stdin || self.secrets.as_ref().is_none_or(|secrets| secrets.logs)
    }

    fn check(&self) -> Result<(), Error> {
        let Process { args, env, user, workdir, stop_signal, .. } = &self.process;
        let mut texts = args.iter().chain(env.keys()).chain(env.values()).chain([workdir]);
        let problem = if args.first().is_none_or(String::is_empty) {
            "it names no program to run"
        } else if texts.any(|text| text.contains('\0')) {
            "an argument, a variable or the working directory holds a NUL"
        } else if env.keys().any(|name| name.is_empty() || name.contains('=')) {
            "a variable's name is empty or holds ="
        } else if !workdir.starts_with('/') {
            "the working directory is not an absolute path"
        } else if [user.uid, user.gid].iter().chain(&user.groups).any(|&id| id == u32::MAX) {
            "4294967295 is no user or group"
        } else if !(1..=64).contains(stop_signal) {
            "the stop signal is not one of 1 to 64"
        } else if self.ports.contains(&0) {
            "0 is no port"
        } else if !self.tls_ports.is_subset(&self.ports) {
            "a TLS port is not among the published ones"
        } else if self.secrets.as_ref().is_some_and(Secrets::has_clash) {
            "one secret is named as the repository of another"
        } else if self
            .scratch
            .is_some_and(|size| !Self::SCRATCH.contains(&size) || size % Root::BLOCK_SIZE != 0)
        {
            "the scratch disk must have from 16 MiB to 1 TiB, in blocks of 4 KiB"
        } else if !(1..1 << 40).contains(&self.root.blocks) {
            "the root's size is out of range"
        } else {
            return Ok(());
        };
        Err(error(problem))
    }
}

/// A description in an initdata document, as Confidential Containers defines it. Its exact text is the identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Initdata {
    text: String,
    description: Description,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: String,
    algorithm: String,
    data: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Initdata {
    /// The most bytes that a document may have.
    pub const MAX_SIZE: usize = 256 << 10;

    /// The same description always gives the same text.
    pub fn new(description: &Description) -> Result<Self, Error> {
        let json = serde_json::to_string_pretty(description).map_err(error)?;
        // A literal string of TOML can hold neither.
        let json = json.replace('\'', r"\u0027").replace('\x7f', r"\u007f");
        Self::parse(format!(
            "version = \"{INITDATA_VERSION}\"\nalgorithm = \"{ALGORITHM}\"\n\n[data]\n\"{KEY}\" = '''\n{json}\n'''\n"
        ))
    }

    /// Refuses whatever it does not understand, since a verifier must be able to show all that L1 can do.
    pub fn parse(text: String) -> Result<Self, Error> {
        if text.len() > Self::MAX_SIZE {
            return Err(error(format!("the description has more than {} KiB", Self::MAX_SIZE >> 10)));
        }
        if Source::new(&text)
            .lex()
            .filter(|token| token.kind() != TokenKind::Newline)
            .nth(MAX_TOKENS)
            .is_some()
        {
            return Err(error("it has far more than the one entry"));
        }
        let Document { version, algorithm, data } =
            toml::from_str(&text).map_err(|cause| error(cause.message()))?;
        let is_ours = version == INITDATA_VERSION && algorithm == ALGORITHM && data.len() == 1;
        let json = data.get(KEY).filter(|_| is_ours).ok_or_else(|| {
            error(format!("it is not initdata {INITDATA_VERSION} with {ALGORITHM} and the one entry {KEY}"))
        })?;
        let Versioned { version } = serde_json::from_str(json).map_err(error)?;
        if version != Description::VERSION {
            return Err(error(format!("the description has version {version}, which needs a newer nsvsm")));
        }
        let description: Description = serde_json::from_str(json).map_err(error)?;
        description.check()?;
        Ok(Self { text, description })
    }

    /// As it is stored and sent.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// What the text says.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The SHA-256 of the text.
    pub fn host_data(&self) -> [u8; 32] {
        Self::hash(&self.text)
    }

    /// The same, of a text that has yet to be parsed.
    pub fn hash(text: &str) -> [u8; 32] {
        Sha256::digest(text).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Description {
        let process = Process {
            args: vec!["/bin/echo".into(), "it's".into()],
            env: [("B".into(), "2".into()), ("A".into(), "1".into())].into(),
            user: User::default(),
            workdir: "/".into(),
            stop_signal: 15,
            no_new_privileges: false,
        };
        Description {
            version: Description::VERSION,
            image: Image::default(),
            root: Root { hash: [7; 32], blocks: 3 },
            process,
            stdin: true,
            ports: [80].into(),
            network: false,
            scratch: None,
            tls_ports: BTreeSet::new(),
            secrets: None,
        }
    }

    #[test]
    fn a_description_keeps_its_text_from_release_to_release() {
        assert_eq!(Initdata::new(&sample()).unwrap().text(), include_str!("initdata-v1.toml"));
    }

    #[test]
    fn a_workload_with_secrets_shows_its_output_only_if_its_description_says_so() {
        for (stdin, logs, is_shown) in [(false, false, false), (true, false, true), (false, true, true)] {
            let secrets = Some(Secrets { broker_key: [1; 32], names: BTreeSet::new(), logs });
            assert_eq!(Description { stdin, secrets, ..sample() }.shows_output(), is_shown);
        }
        assert!(Description { stdin: false, ..sample() }.shows_output());
    }

    #[test]
    fn any_text_stays_text() {
        let mut description = sample();
        description
            .process
            .args
            .extend(["'''\n[x]\ny = '''", "\x7f\x1b\r\u{85}\\u0027\\", "é\u{feff}"].map(String::from));
        assert_eq!(Initdata::new(&description).unwrap().description(), &description);
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        let text = Initdata::new(&sample()).unwrap().text;
        for (old, new, message) in [
            ("\"version\": 1", "\"version\": 2", "has version 2"),
            ("\"stdin\"", "\"shell\": true, \"stdin\"", "unknown field `shell`"),
            ("[data]\n", "[data]\n\"policy.rego\" = \"\"\n", "the one entry"),
            ("[data]\n", &"[a.b]\n".repeat(1000), "far more than the one entry"),
            ("sha256", "sha384", "with sha256"),
            ("\"/bin/echo\"", "\"\"", "names no program"),
            ("\"uid\": 0", "\"uid\": 4294967295", "is no user"),
            ("\"workdir\": \"/\"", "\"workdir\": \"a\"", "not an absolute path"),
            ("it", &"x".repeat(Initdata::MAX_SIZE), "more than 256 KiB"),
        ] {
            let error = Initdata::parse(text.replace(old, new)).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
