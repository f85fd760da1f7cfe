//! Debian source packages that are pinned by hash.

use crate::{Apt, Cache, Key, sha256, step, variable};
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::path::{Path, PathBuf};

/// One version of a source package. CONTRIBUTING.md says how to move a pin.
pub struct PinnedSource {
    /// Debian's name for it.
    pub package: &'static str,
    /// The suite that offers it.
    pub suite: &'static str,
    /// With Debian's revision.
    pub version: &'static str,
    /// Names and SHA-256 hashes: the upstream tarball, then Debian's.
    pub tarballs: [(&'static str, &'static str); 2],
    /// The environment variable that can name a folder with the tarballs, for building offline.
    pub variable: &'static str,
}

impl PinnedSource {
    /// Covers both tarballs.
    pub fn key(&self) -> Key {
        self.tarballs.iter().fold(Key::default(), |key, (_, hash)| key.with(hash))
    }

    /// The absolute paths of both tarballs, checked. They come from `folder`, else from the one that the variable
    /// names, else from Debian.
    pub fn get(&self, cache: &Cache, folder: Option<&Path>) -> Result<[PathBuf; 2]> {
        let folder = match folder.map(PathBuf::from).or(variable(self.variable)) {
            Some(folder) => std::path::absolute(folder)?,
            None => self.fetch(cache)?,
        };
        self.check(&folder)?;
        Ok(self.tarballs.map(|(name, _)| folder.join(name)))
    }

    fn fetch(&self, cache: &Cache) -> Result<PathBuf> {
        let Self { package, version, .. } = self;
        cache.entry(&format!("{package}-source"), &self.key(), |entry| {
            step(&format!("Fetching the source of {package} {version}"), || {
                let apt = Apt::sources(cache, self.suite)?;
                self.check_offered(&apt.source_versions(package)?)?;
                apt.download_source(package, version, entry)
            })?;
            self.check(entry)
        })
    }

    fn check_offered(&self, versions: &[String]) -> Result<()> {
        let Self { package, suite, version, tarballs: [(upstream, _), (debian, _)], variable } = self;
        ensure!(
            versions.iter().any(|offered| offered == version),
            "Debian {suite} no longer offers {package} {version}, only [{}]. Put {upstream} and {debian} from Debian's \
             snapshot archive in a folder and name it in {variable}, or move the pin as CONTRIBUTING.md says",
            versions.join(", ")
        );
        Ok(())
    }

    fn check(&self, folder: &Path) -> Result<()> {
        for (name, pinned) in self.tarballs {
            let path = folder.join(name);
            let hash = File::open(&path).and_then(sha256);
            let found = hex::encode(hash.with_context(|| format!("cannot read {}", path.display()))?);
            ensure!(found == pinned, "{} has SHA-256 {found}, but the pin is {pinned}", path.display());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: PinnedSource = PinnedSource {
        package: "sample",
        suite: "trixie",
        version: "1-2",
        tarballs: [("sample_1.orig.tar.xz", "0123abcd"), ("sample_1-2.debian.tar.xz", "4567")],
        variable: "NSVSM_SAMPLE_SOURCE",
    };

    #[test]
    fn a_changed_tarball_is_refused_with_both_hashes() {
        let folder = tempfile::tempdir().unwrap();
        let (name, pinned) = SOURCE.tarballs[0];
        std::fs::write(folder.path().join(name), "abc").unwrap();
        let cache = Cache::at(&folder.path().join("cache")).unwrap();
        let error = SOURCE.get(&cache, Some(folder.path())).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains(pinned) && error.contains("ba7816bf8f01"), "{error}");
    }

    #[test]
    fn a_vanished_version_names_the_ways_out() {
        assert!(SOURCE.check_offered(&["1".into(), SOURCE.version.into()]).is_ok());
        let error = SOURCE.check_offered(&["2099.01-1".into()]).unwrap_err().to_string();
        assert!(error.contains("2099.01-1") && error.contains(SOURCE.variable), "{error}");
    }
}
