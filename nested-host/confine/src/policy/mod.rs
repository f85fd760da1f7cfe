//! What a program may do: rules on calls, and trees of files.

mod file;
mod operations;
mod rules;
mod survey;
#[cfg(test)]
mod tests;
mod tree;

pub(crate) use survey::{Inode, Target};

use anyhow::{Context, Result, ensure};
use confine_kernel::calls::Arguments;
use confine_kernel::filter::{Rule, Verdict, deciding};
use file::File;
use rules::{WorkerRule, Written};
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use syscalls::{Errno, Sysno};
use tree::Tree;

/// In bytes.
pub const MAX_POLICY_SIZE: u64 = 64 << 10;

/// Its trees are part of every policy.
const DEFAULT: &str = include_str!("default.toml");

/// Without these, no socket leads anywhere new.
const NETWORK: [Sysno; 6] =
    [Sysno::socket, Sysno::connect, Sysno::bind, Sysno::listen, Sysno::accept, Sysno::accept4];

pub(crate) const FORBIDDEN: Verdict = Verdict(libc::EACCES as u32);

/// What a call does with a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// Its metadata. Also allowed on the way down to a tree.
    Look,
    Read,
    Write,
    /// Gives it another name, or replaces it.
    Move,
}

/// What a policy is read for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It is held against this machine's files.
    Run,
    /// Only its hash matters, which any machine can work out.
    Measure,
}

/// What a program may do: its rules, its files and the network.
pub struct Policy {
    sha256: [u8; 32],
    pub(crate) purpose: Purpose,
    rules: Vec<WorkerRule>,
    read: Vec<Tree>,
    write: Vec<Tree>,
    pub(crate) network: bool,
}

/// By any name.
fn is_root(folder: &Path) -> bool {
    let inode = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    inode(folder) == inode(Path::new("/"))
}

/// Whose folder of /proc `path` is in.
pub(crate) fn process_of(path: &Path) -> Option<u32> {
    path.strip_prefix("/proc").ok()?.iter().next()?.to_str()?.parse().ok()
}

impl Policy {
    /// Allows computing, and reading `folder` and the system's libraries.
    pub fn standard(folder: &Path, purpose: Purpose) -> Result<Self> {
        ensure!(
            purpose == Purpose::Measure || !is_root(folder),
            "the default policy lets the program read its working directory, and in / that is every file: start it in \
             another folder, or give --policy"
        );
        Self::parse(DEFAULT.as_bytes(), folder, purpose)
    }

    /// Relative paths start at `folder`, which is absolute.
    pub fn parse(bytes: &[u8], folder: &Path, purpose: Purpose) -> Result<Self> {
        ensure!(
            bytes.len() as u64 <= MAX_POLICY_SIZE,
            "it is larger than the limit of {MAX_POLICY_SIZE} bytes"
        );
        let toml = text::toml::<File>(bytes, file::VERSION)?;
        let own = &toml.contents;
        let mut standard = text::toml::<File>(DEFAULT.as_bytes(), file::VERSION)?.contents;
        // A policy that means every file has to say so.
        standard.read.retain(|path| path.is_absolute() || !is_root(folder));
        let trees =
            |paths: &[PathBuf]| paths.iter().map(|path| Tree::new(path, folder)).collect::<Result<Vec<_>>>();

        let mut written = Vec::new();
        for entry in &own.rule {
            let line = toml.line_of(entry);
            let entry = entry.get_ref();
            let surveyed = || {
                let mut named = trees(entry.paths.as_deref().unwrap_or_default())?;
                if entry.action != file::Action::Allow && purpose == Purpose::Run {
                    named.iter_mut().try_for_each(|tree| tree.survey(entry.optional))?;
                }
                anyhow::Ok(named)
            };
            written.push(Written {
                entry,
                trees: surveyed().with_context(|| format!("line {line}"))?.into(),
                line,
            });
        }
        let mut rules = rules::expand(&written)?;
        let network = NETWORK.iter().filter(|_| !own.network);
        let closed = if own.default == file::Action::Kill { own.default } else { file::Action::Deny };
        let last = network.map(|call| Rule::new(call.id() as u32, closed.verdict(Errno::EACCES)));
        rules.extend(
            last.chain([Rule::new(Rule::ANY_CALL, own.default.verdict(Errno::EPERM))]).map(WorkerRule::plain),
        );

        let read = trees(&[standard.read, own.read.clone()].concat())?;
        let write = trees(&[standard.write, own.write.clone()].concat())?;
        Ok(Self { sha256: Sha256::digest(bytes).into(), purpose, rules, read, write, network: own.network })
    }

    /// Of the policy's file.
    pub fn sha256(&self) -> [u8; 32] {
        self.sha256
    }

    /// Those that the kernel can apply by itself.
    pub(crate) fn kernel_rules(&self) -> Vec<Rule> {
        self.rules.iter().filter(|rule| rule.is_plain()).map(|rule| rule.rule).collect()
    }

    pub(crate) fn writable_trees(&self) -> impl Iterator<Item = &Path> {
        self.write.iter().map(Tree::path)
    }

    /// Each tree in which some call may be allowed, and whether that may be a change.
    pub(crate) fn open_trees(&self) -> BTreeSet<(&Path, bool)> {
        let allowed = self.rules.iter().filter(|rule| !rule.refuses()).flat_map(|rule| &*rule.trees);
        let writable = self.write.iter().chain(allowed).map(|tree| (tree.path(), true));
        writable.chain(self.read.iter().map(|tree| (tree.path(), false))).collect()
    }

    /// Whether the call makes or aims a socket, and is refused whatever its arguments.
    pub(crate) fn closes(&self, call: Sysno) -> bool {
        let allows = |rule: &WorkerRule| rule.rule.number == call.id() as u32 && !rule.refuses();
        NETWORK.contains(&call) && !self.network && !self.rules.iter().any(allows)
    }

    pub(crate) fn allows_loader(&self, loader: Target<'_>) -> bool {
        let verdict = |call: Sysno| self.judge_path(call.id() as u32, None, loader, Access::Read);
        [Sysno::execve, Sysno::open, Sysno::openat].map(verdict) == [Verdict::ALLOW; 3]
    }

    /// Whether a rule with paths names this call, so that [`Self::judge`] needs to know its file.
    pub(crate) fn asks_for_file(&self, number: u32) -> bool {
        self.rules.iter().any(|rule| rule.rule.number == number && !rule.trees.is_empty())
    }

    /// Whether a refusal of this call has a condition on argument `index` that `value` meets.
    pub(crate) fn refuses_value(&self, number: u32, index: usize, value: u64) -> bool {
        let names = |rule: &Rule| {
            rule.number == number && rule.masks[index] != 0 && value & rule.masks[index] == rule.values[index]
        };
        self.rules.iter().any(|rule| rule.refuses() && names(&rule.rule))
    }

    /// The rule that decides on a call with no path. `file` and `is_socket` are of its first descriptor.
    pub(crate) fn judge(
        &self,
        number: u32,
        arguments: &Arguments,
        file: Option<Target<'_>>,
        is_socket: bool,
    ) -> &Rule {
        let applies = |rule: &&WorkerRule| {
            let has_file = || {
                rule.rule.number == number
                    && rule.trees.iter().any(|tree| file.is_some_and(|file| tree.holds(file)))
            };
            rule.rule.matches(number, arguments)
                && (is_socket || !rule.on_socket)
                && (rule.trees.is_empty() || has_file())
        };
        &deciding(self.rules.iter().filter(applies), |it| &it.rule)
            .expect("the last rule matches every call")
            .rule
    }

    /// The verdict on one path of a call. Without `arguments`, only the rules that have paths count.
    pub(crate) fn judge_path(
        &self,
        number: u32,
        arguments: Option<&Arguments>,
        target: Target<'_>,
        access: Access,
    ) -> Verdict {
        let path = target.path;
        // The worker's own memory and descriptors are there.
        if process_of(path).is_some() {
            return FORBIDDEN;
        }
        // Under another name, a file would escape the rules that name it or its folder.
        let overlaps = |tree: &Tree| access == Access::Move && (tree.holds(target) || tree.lies_under(path));
        if let Some(rule) = self.rules.iter().find(|rule| rule.refuses() && rule.trees.iter().any(overlaps)) {
            return rule.rule.verdict;
        }
        // A new link on the way to a tree, or the lack of an old one, would redirect it in the next run.
        let mut named =
            self.read.iter().chain(&self.write).chain(self.rules.iter().flat_map(|rule| &*rule.trees));
        let redirects = |tree: &Tree| match access {
            Access::Move => tree.lies_under(path),
            Access::Write => tree.has_link(path),
            Access::Look | Access::Read => false,
        };
        if named.any(redirects) {
            return FORBIDDEN;
        }
        let applies = |rule: &&WorkerRule| {
            rule.rule.matches(number, arguments.unwrap_or(&[0; 6]))
                && if rule.trees.is_empty() {
                    arguments.is_some()
                } else {
                    rule.trees.iter().any(|tree| tree.holds(target))
                }
        };
        if let Some(rule) = deciding(self.rules.iter().filter(applies), |it| &it.rule)
            .filter(|rule| rule.refuses() || !rule.trees.is_empty())
        {
            return rule.rule.verdict;
        }
        let readable = self.read.iter().filter(|_| access <= Access::Read);
        let admits = |tree: &Tree| tree.holds(target) || (access == Access::Look && tree.lies_under(path));
        match readable.chain(&self.write).any(admits) {
            true => Verdict::ALLOW,
            false => FORBIDDEN,
        }
    }
}
