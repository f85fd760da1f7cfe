//! A file, or a folder with all that is in it, as a policy names it.

use anyhow::{Result, ensure};
use std::path::{Component, Path, PathBuf};

/// As in Linux.
const MAX_LINKS: usize = 40;

#[derive(Default)]
pub struct Tree {
    /// With no link and no `..`. It need not exist.
    real: PathBuf,
    /// Where the links that lead to it are.
    links: Vec<PathBuf>,
    /// The folders that its name leaves by `..`.
    left: Vec<PathBuf>,
}

impl Tree {
    /// `folder` is absolute.
    pub fn new(path: &Path, folder: &Path) -> Result<Self> {
        ensure!(!path.as_os_str().is_empty(), "a path is empty");
        ensure!(!path.starts_with("~"), "{path:?} starts with ~, which only a shell expands");
        let mut tree = Self::default();
        tree.follow(&folder.join(path), path)?;
        let pattern = !tree.real.exists() && path.to_string_lossy().contains('*');
        ensure!(!pattern, "{path:?} looks like a pattern: name a folder, which stands for all that is in it");
        Ok(tree)
    }

    fn follow(&mut self, way: &Path, named: &Path) -> Result<()> {
        for component in way.components() {
            if component == Component::ParentDir {
                ensure!(self.real.is_dir(), "{named:?} leads through a missing folder");
                self.left.push(self.real.clone());
                self.real.pop();
            } else if component != Component::CurDir {
                self.real.push(component);
                let Ok(target) = self.real.read_link() else { continue };
                ensure!(self.links.len() < MAX_LINKS, "{named:?} leads through too many links");
                self.links.push(self.real.clone());
                self.real.pop();
                self.follow(&target, named)?;
            }
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.real
    }

    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.real)
    }

    pub fn has_link(&self, path: &Path) -> bool {
        self.links.iter().any(|link| link == path)
    }

    /// Whether `path` is on the way to it.
    pub fn lies_under(&self, path: &Path) -> bool {
        self.links.iter().chain(&self.left).chain([&self.real]).any(|step| step.starts_with(path))
    }
}
