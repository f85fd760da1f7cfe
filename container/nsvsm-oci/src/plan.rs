//! What a container's configuration comes to, as arguments of `nsvsm container`.

use crate::annotations::Annotations;
use crate::config::Config;
use anyhow::{Context, Result, ensure};
use container_abi::Description;
use std::collections::{BTreeMap, BTreeSet};

/// The command of an image that holds a built app in this folder.
pub const BUILT_APP: &str = "/app.nsvsm";

/// The variables that engines set unasked, apart from Kubernetes' own.
const USUAL_VARIABLES: [&str; 4] = ["HOME", "PATH", "TERM", "container"];

const MEMORY_UNIT: i64 = 2 << 20;
/// In microseconds, as in Linux.
const DEFAULT_CPU_PERIOD: u64 = 100_000;

/// The workload, without what differs between two runs of it.
pub struct Workload {
    args: Vec<String>,
    pub env: BTreeMap<String, String>,
    uid: u32,
    gid: u32,
    groups: BTreeSet<u32>,
    workdir: String,
    no_new_privileges: bool,
}

impl Workload {
    /// That of the container `id`.
    pub fn new(config: &Config, id: &str) -> Result<Self> {
        let mut env = BTreeMap::new();
        for entry in config.get::<Vec<String>>("/process/env")? {
            let (name, value) =
                entry.split_once('=').with_context(|| format!("the variable {entry} has no value"))?;
            if name != "HOSTNAME" || !config.is_default_host_name(id, value)? {
                env.insert(name.to_owned(), value.to_owned());
            }
        }
        Ok(Self {
            args: config.get("/process/args")?,
            env,
            uid: config.get("/process/user/uid")?,
            gid: config.get("/process/user/gid")?,
            groups: config.get("/process/user/additionalGids")?,
            workdir: config.get("/process/cwd")?,
            no_new_privileges: config.get("/process/noNewPrivileges")?,
        })
    }

    pub fn is_built_app(&self) -> bool {
        self.args.first().is_some_and(|program| program == BUILT_APP)
    }

    /// A built app has its identity, so a setting that would change it cannot be honoured.
    pub fn check_for_built_app(&self, own: &Annotations, app: &Description, has_input: bool) -> Result<()> {
        let is_usual =
            |name: &String| USUAL_VARIABLES.contains(&name.as_str()) || name.starts_with("KUBERNETES_");
        let is_root = self.uid == 0 && self.gid == 0 && self.groups.iter().all(|&group| group == 0);
        for (is_set, what) in [
            (self.args.len() > 1, "arguments"),
            (!self.env.keys().all(is_usual), "variables"),
            (!is_root, "a user"),
            (self.workdir != "/", "a working directory"),
            (
                own.stdin.unwrap_or(has_input) && !app.stdin,
                "input (leave out -i, or set the annotation nested-svsm.stdin=false)",
            ),
            (own.stdin == Some(false) && app.stdin, "the annotation nested-svsm.stdin=false"),
            (own.changes_identity, "annotations other than stdin, nonce, receipt and broker"),
        ] {
            ensure!(!is_set, "the app in {BUILT_APP} is already built, so it cannot be given {what}");
        }
        Ok(())
    }

    /// What follows the source, `--out` and the variables in `nsvsm container build`. `has_input` counts if no
    /// annotation decides.
    pub fn build_arguments(&self, own: &Annotations, has_input: bool) -> Result<Vec<String>> {
        let (program, arguments) = self.args.split_first().context("the container has no command")?;
        let flags = [
            ("--keyed", own.keyed),
            ("--stdin", own.stdin.unwrap_or(has_input)),
            ("--network", own.network),
            ("--security-opt=no-new-privileges", self.no_new_privileges),
        ];
        let mut words =
            Vec::from_iter(flags.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.to_string()));
        words.extend(own.ports.iter().map(|port| format!("--publish={port}")));
        words.extend(own.scratch.iter().map(|size| format!("--scratch={size}")));
        words.push(format!("--user={}:{}", self.uid, self.gid));
        words.extend(self.groups.iter().map(|group| format!("--group-add={group}")));
        words.extend([format!("--workdir={}", self.workdir), format!("--entrypoint={program}"), "--".into()]);
        words.extend_from_slice(arguments);
        Ok(words)
    }
}

/// The options of `nsvsm container run`, apart from the name and the receipt.
pub fn run_options(config: &Config, own: &Annotations, app: &Description) -> Result<Vec<String>> {
    let mut words = Vec::new();
    let memory: i64 = config.get("/linux/resources/memory/limit")?;
    if memory > 0 {
        words.push(format!("--memory={}M", (memory - memory % MEMORY_UNIT) >> 20));
    }
    let quota: i64 = config.get("/linux/resources/cpu/quota")?;
    let period: u64 = config.get("/linux/resources/cpu/period")?;
    if quota > 0 {
        let period = if period == 0 { DEFAULT_CPU_PERIOD } else { period };
        words.push(format!("--cpus={}", quota.unsigned_abs().div_ceil(period)));
    }
    // As a process in the container would listen. The engine decides who can reach its network namespace.
    words.extend(app.ports.iter().map(|port| format!("--publish=0.0.0.0:{port}:{port}")));
    words.extend(own.nonce.iter().map(|nonce| format!("--nonce={nonce}")));
    words.extend(own.broker.iter().map(|address| format!("--broker={address}")));
    Ok(words)
}
