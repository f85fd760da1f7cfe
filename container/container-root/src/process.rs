//! What an image says to run, under the rules of `docker run`.

use crate::limits::{MAX_DOCUMENT, amount, quoted};
use crate::store::Section;
use crate::tree::Tree;
use anyhow::{Context, Result, ensure};
use container_abi::{Process, User};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// From 1 up.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                       TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const SIGRTMIN: i32 = 34;
const SIGRTMAX: i32 = 64;

/// The options of `docker run` that change the process.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Replaces the image's entry point and drops its command. An empty one leaves only `args`.
    pub entrypoint: Option<String>,
    /// Replace the image's command, if there are any.
    pub args: Vec<String>,
    /// Added to the image's variables. The last of a name counts.
    pub env: Vec<(String, String)>,
    /// `USER` or `USER:GROUP`, each a name in the image or a number.
    pub user: Option<String>,
    /// An absolute path.
    pub workdir: Option<String>,
    /// A name or a number.
    pub stop_signal: Option<String>,
}

/// The `config` of an image's configuration. Docker writes `null` or an empty string for what is not set.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub stop_signal: Option<String>,
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

impl Settings {
    pub fn process(&self, overrides: &Overrides, accounts: &Accounts) -> Result<Process> {
        let mut args = match &overrides.entrypoint {
            Some(program) => vec![program.clone()],
            None => self.entrypoint.clone().unwrap_or_default(),
        };
        if args == [""] {
            args.clear();
        }
        args.extend_from_slice(&overrides.args);
        if overrides.args.is_empty() && overrides.entrypoint.is_none() {
            args.extend(self.cmd.iter().flatten().cloned());
        }
        ensure!(!args.is_empty(), "there is no program to run: name one after --, or with --entrypoint");

        let (user, home) = accounts.user(given(&overrides.user).or(given(&self.user)).unwrap_or_default())?;
        let defaults = [("PATH", DEFAULT_PATH), ("HOME", home)];
        let own = self.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        let variables =
            defaults.into_iter().chain(own).map(|(name, value)| (name.to_owned(), value.to_owned()));
        let mut env = BTreeMap::new();
        env.extend(variables.chain(overrides.env.iter().cloned()));

        let workdir = match given(&overrides.workdir) {
            Some(path) => {
                ensure!(
                    path.starts_with('/'),
                    "the working directory {} is not an absolute path",
                    quoted(path)
                );
                path.to_owned()
            }
            None => format!("/{}", given(&self.working_dir).unwrap_or_default().trim_start_matches('/')),
        };
        let name = given(&overrides.stop_signal).or(given(&self.stop_signal)).unwrap_or("TERM");
        let stop_signal =
            signal(name).with_context(|| format!("the stop signal {} is unknown", quoted(name)))?;
        Ok(Process { args, env, user, workdir, stop_signal, no_new_privileges: false })
    }
}

fn signal(name: &str) -> Option<u8> {
    let name = name.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let number = match name.split_at_checked(5) {
        Some(("RTMIN", "")) => SIGRTMIN,
        Some(("RTMAX", "")) => SIGRTMAX,
        Some(("RTMIN", offset)) => SIGRTMIN + i32::from(offset.parse::<i8>().ok()?),
        Some(("RTMAX", offset)) => SIGRTMAX + i32::from(offset.parse::<i8>().ok()?),
        _ => name
            .parse()
            .ok()
            .or((1..).zip(SIGNALS.split(' ')).find(|(_, known)| *known == name).map(|found| found.0))?,
    };
    (1..=SIGRTMAX).contains(&number).then_some(number as u8)
}

/// The root's own `/etc/passwd` and `/etc/group`, which are empty if it has none.
#[derive(Debug)]
pub struct Accounts {
    passwd: String,
    group: String,
}

/// Each line's name, its number, and all its fields.
fn rows(file: &str) -> impl Iterator<Item = (&str, u32, Vec<&str>)> {
    file.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(|line| {
        let fields = Vec::from_iter(line.splitn(8, ':'));
        Some((fields[0], fields.get(2)?.parse().ok()?, fields))
    })
}

/// The first line with this number, or with this name if it is no number.
fn row<'a>(file: &'a str, wanted: &str) -> Option<(&'a str, u32, Vec<&'a str>)> {
    rows(file).find(|(name, id, _)| wanted.parse().map_or(*name == wanted, |number: u32| number == *id))
}

impl Accounts {
    /// `file` holds the contents of `tree`.
    pub fn read(tree: &Tree, file: &File) -> Result<Self> {
        let read = |path: &str| -> Result<String> {
            let rest = tree.contents(path.as_bytes()).context(path.to_owned())?.unwrap_or_default();
            ensure!(rest.size <= MAX_DOCUMENT, "{path} has more than {}", amount(MAX_DOCUMENT));
            let mut bytes = Vec::new();
            Section { file, rest }.read_to_end(&mut bytes)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Self { passwd: read("/etc/passwd")?, group: read("/etc/group")? })
    }

    /// Who `USER[:GROUP]` is, and their home.
    fn user(&self, text: &str) -> Result<(User, &str)> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let user = if user.is_empty() { "0" } else { user };
        let number = |file, wanted: &str, what| {
            let id = wanted.parse().ok().or_else(|| Some(row(file, wanted)?.1));
            // An image without accounts still has this one.
            let id = id.or((wanted == "root").then_some(0));
            id.with_context(|| format!("{} is not in the image's {what}; give a number", quoted(wanted)))
        };
        let uid = number(&self.passwd, user, "/etc/passwd")?;
        let (name, _, fields) = row(&self.passwd, user).unwrap_or_default();
        let mut groups = BTreeSet::new();
        let gid = if group.is_empty() {
            let is_member = |list: &&str| !name.is_empty() && list.split(',').any(|member| member == name);
            groups
                .extend(rows(&self.group).filter(|row| row.2.get(3).is_some_and(is_member)).map(|row| row.1));
            fields.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0)
        } else {
            number(&self.group, group, "/etc/group")?
        };
        // As in Docker: else a set-group-ID program would shed a group that a file's mode shuts out.
        groups.insert(gid);
        Ok((User { uid, gid, groups }, fields.get(5).copied().filter(|home| !home.is_empty()).unwrap_or("/")))
    }
}
