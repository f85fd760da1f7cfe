//! What a program may do: rules on calls, and trees of files.

mod file;
mod tree;

use anyhow::{Context, Result, ensure};
use confine_abi::calls::Arguments;
use confine_abi::filter::{MAX_RULES, Rule, Verdict};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use syscalls::{Errno, Sysno};
use tree::Tree;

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

pub struct Policy {
    sha256: [u8; 32],
    pub(crate) rules: Vec<Rule>,
    /// For each rule.
    paths: Vec<Arc<[Tree]>>,
    read: Vec<Tree>,
    write: Vec<Tree>,
    pub(crate) network: bool,
}

impl Policy {
    /// Allows computing, and reading `folder` and the system's libraries.
    pub fn standard(folder: &Path) -> Result<Self> {
        Self::parse(DEFAULT.as_bytes(), folder)
    }

    /// Relative paths start at `folder`, which is absolute.
    pub fn parse(bytes: &[u8], folder: &Path) -> Result<Self> {
        ensure!(
            bytes.len() as u64 <= MAX_POLICY_SIZE,
            "it is larger than the limit of {MAX_POLICY_SIZE} bytes"
        );
        let text = str::from_utf8(bytes).ok().context("it is not text in UTF-8")?;
        let (own, standard) = (file::parse(text)?, file::parse(DEFAULT)?);
        let trees =
            |paths: &[PathBuf]| paths.iter().map(|path| Tree::new(path, folder)).collect::<Result<Vec<_>>>();

        let (mut rules, mut paths) = (Vec::new(), Vec::new());
        for entry in &own.rule {
            let line = || format!("line {}", file::line_at(text, entry.span().start));
            rules.extend(entry.get_ref().compile().with_context(line)?);
            let named = trees(entry.get_ref().paths.as_deref().unwrap_or_default()).with_context(line)?;
            paths.resize(rules.len(), Arc::from(named));
        }
        let network = NETWORK.iter().filter(|_| !own.network);
        let closed = if own.default == file::Action::Kill { own.default } else { file::Action::Deny };
        rules.extend(network.map(|call| Rule::new(call.id() as u32, closed.verdict(Errno::EACCES))));
        rules.push(Rule::new(Rule::ANY_CALL, own.default.verdict(Errno::EPERM)));
        ensure!(rules.len() <= MAX_RULES, "its rules name more than {} calls", MAX_RULES - NETWORK.len() - 1);
        paths.resize(rules.len(), Arc::from([]));

        let (read, write) =
            (trees(&[standard.read, own.read].concat())?, trees(&[standard.write, own.write].concat())?);
        Ok(Self { sha256: Sha256::digest(bytes).into(), rules, paths, read, write, network: own.network })
    }

    /// Of the policy's file.
    pub fn sha256(&self) -> [u8; 32] {
        self.sha256
    }

    pub(crate) fn writable_trees(&self) -> impl Iterator<Item = &Path> {
        self.write.iter().map(Tree::path)
    }

    pub(crate) fn allows_loader(&self, path: &Path) -> bool {
        self.allows_all(&[Sysno::execve, Sysno::open, Sysno::openat], path, Access::Read)
    }

    /// Whether a descriptor of `path` may change the file's mode, owner and times.
    pub(crate) fn allows_changes(&self, path: &Path) -> bool {
        use Sysno::{chmod, chown, fchmodat, fchownat, lchown, utimensat};
        let calls = [chmod, fchmodat, chown, lchown, fchownat, utimensat];
        // This is decided when the file is opened, before the arguments of any change are known.
        let depends_on_arguments = self.rules.iter().zip(&self.paths).any(|(rule, trees)| {
            rule.masks != [0; 6]
                && calls.iter().any(|call| call.id() as u32 == rule.number)
                && trees.iter().any(|tree| tree.holds(path))
        });
        !depends_on_arguments && self.allows_all(&calls, path, Access::Write)
    }

    fn allows_all(&self, calls: &[Sysno], path: &Path, access: Access) -> bool {
        calls
            .iter()
            .all(|call| self.judge_path(call.id() as u32, &[0; 6], path, access, true) == Verdict::ALLOW)
    }

    /// The verdict on a call with no path.
    pub(crate) fn judge(&self, number: u32, arguments: &Arguments) -> Verdict {
        let rule = self.rules.iter().find(|rule| rule.has_paths == 0 && rule.matches(number, arguments));
        rule.map_or(Verdict::ALLOW, |rule| rule.verdict)
    }

    /// The verdict on one path of a call. It has no links and no `..` left.
    pub(crate) fn judge_path(
        &self,
        number: u32,
        arguments: &Arguments,
        path: &Path,
        access: Access,
        paths_only: bool,
    ) -> Verdict {
        // The worker's own memory and descriptors are there.
        let process = path
            .strip_prefix("/proc")
            .ok()
            .and_then(|rest| rest.iter().next()?.to_str()?.parse::<u32>().ok());
        if process.is_some() {
            return FORBIDDEN;
        }
        let rules = || self.rules.iter().zip(&self.paths);
        // Under another name, a file would escape the rules that name it or its folder.
        let overlaps = |tree: &Tree| access == Access::Move && (tree.holds(path) || tree.lies_under(path));
        if let Some((rule, _)) =
            rules().find(|(rule, trees)| rule.verdict != Verdict::ALLOW && trees.iter().any(overlaps))
        {
            return rule.verdict;
        }
        // A new link on the way to a tree, or the lack of an old one, would redirect it in the next run.
        let mut named =
            self.read.iter().chain(&self.write).chain(self.paths.iter().flat_map(|trees| &**trees));
        let redirects = |tree: &Tree| match access {
            Access::Move => tree.lies_under(path),
            Access::Write => tree.has_link(path),
            Access::Look | Access::Read => false,
        };
        if named.any(redirects) {
            return FORBIDDEN;
        }
        let applies = |(rule, trees): &(&Rule, &Arc<[Tree]>)| {
            rule.matches(number, arguments)
                && if trees.is_empty() { !paths_only } else { trees.iter().any(|tree| tree.holds(path)) }
        };
        if let Some((rule, _)) =
            rules().find(applies).filter(|(rule, _)| rule.has_paths != 0 || rule.verdict != Verdict::ALLOW)
        {
            return rule.verdict;
        }
        let readable = self.read.iter().filter(|_| access <= Access::Read);
        let admits = |tree: &Tree| tree.holds(path) || (access == Access::Look && tree.lies_under(path));
        match readable.chain(&self.write).any(admits) {
            true => Verdict::ALLOW,
            false => FORBIDDEN,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use confine_abi::filter::screen;

    fn policy(text: &str) -> Result<Policy> {
        Policy::parse(format!("version = 1\n{text}").as_bytes(), Path::new("/missing/work"))
    }

    fn denial(errno: Errno) -> Verdict {
        Verdict(errno.into_raw() as u32)
    }

    #[test]
    fn the_default_reads_the_folder_and_libraries_and_has_no_network() {
        let policy = Policy::standard(Path::new("/missing/work")).unwrap();
        for (path, access, allowed) in [
            ("/missing/work/a/b", Access::Read, true),
            ("/missing/work/a", Access::Write, false),
            ("/missing/workshop", Access::Read, false),
            ("/dev/null", Access::Write, true),
            ("/dev/null", Access::Move, false),
            ("/missing", Access::Look, true),
            ("/missing", Access::Read, false),
            ("/usr/lib/libc.so", Access::Read, true),
            ("/etc/shadow", Access::Look, false),
        ] {
            assert_eq!(
                policy.judge_path(2, &[0; 6], Path::new(path), access, false) == Verdict::ALLOW,
                allowed,
                "{path}"
            );
        }
        assert_eq!(policy.judge(Sysno::socket.id() as u32, &[2, 1, 0, 0, 0, 0]), denial(Errno::EACCES));
    }

    #[test]
    fn the_first_rule_that_matches_decides_on_both_sides() {
        let policy = policy(
            r#"default = "kill"
            rule = [
                { paths = ["keys"], action = "deny" },
                { calls = ["write"], arguments = [{ index = 0, equals = 1 }], action = "allow" },
                { calls = ["write", "read"], action = "deny", errno = "eio" },
                { calls = ["mmap"], arguments = [{ index = 2, mask = 4, equals = 0 }, { index = 4, equals = 0xffffffff }], action = "allow" },
            ]"#,
        )
        .unwrap();
        for (call, arguments, verdict) in [
            (Sysno::write, [1, 0, 0, 0, 0, 0], Verdict::ALLOW),
            (Sysno::write, [2, 0, 0, 0, 0, 0], denial(Errno::EIO)),
            (Sysno::mmap, [0, 0, 3, 0, u64::MAX, 0], Verdict::ALLOW),
            (Sysno::mmap, [0, 0, 5, 0, u64::MAX, 0], Verdict::KILL),
        ] {
            let number = call.id() as u32;
            assert_eq!(
                [policy.judge(number, &arguments), screen(&policy.rules, number, &arguments)],
                [verdict; 2]
            );
        }
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (rule, cause) in [
            ("calls = ['opne']\naction = 'deny'", "line 2: \"opne\" is no system call"),
            ("calls = ['open']\naction = 'refuse'", "line 4: unknown variant"),
            ("calls = ['open']\naction = 'deny'\nerrno = 'EWHAT'", "no errno"),
            ("calls = ['open']\naction = 'kill'\nerrno = 'EIO'", "only \"deny\""),
            ("calls = ['read']\naction = 'deny'\npaths = ['x']", "read takes no path"),
            ("calls = ['read']\naction = 'deny'\narguments = [{ index = 4, equals = 1 }]", "no argument 4"),
            ("calls = ['read']\naction = 'deny'\narguments = [{ index = 6, equals = 1 }]", "0 to 5"),
            ("calls = []\naction = 'deny'", "empty list"),
            ("paths = ['*.key']\naction = 'deny'", "pattern"),
            ("action = 'deny'", "needs `calls`"),
        ] {
            let error = format!("{:#}", policy(&format!("[[rule]]\n{rule}")).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
        let error = Policy::parse(b"version = 2\nnew = 1", Path::new("/")).err().unwrap();
        assert!(error.to_string().contains("version 2"));
    }
}
