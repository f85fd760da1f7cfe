//! The Python package, built as a wheel and installed as a user would.

use super::{Finished, Folder};
use artifacts::{Cache, Key, source_root, tool, variable};
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The Python of `scripts/setup --tests`, which has pip, maturin and mypy.
pub struct Tools(pub PathBuf);

impl Tools {
    pub fn find() -> Option<Self> {
        let python = variable("NSVSM_TEST_PYTHON");
        if python.is_none() {
            println!("SKIPPED: NSVSM_TEST_PYTHON names no Python with maturin; scripts/test provides it");
        }
        python.map(Self)
    }

    /// Makes the virtual environment `venv`, which holds nothing but the package.
    pub fn install(&self, folder: &Folder) {
        folder.run(&self.0, &["-m", "venv", "--without-pip", "venv"]).exits(0);
        let mut pip = folder.command(&self.0);
        pip.args("-m pip --isolated --python venv/bin/python install --no-index nested-svsm".split(' '));
        Finished::from(pip.arg("--find-links").arg(self.wheel()).output().unwrap()).exits(0);
    }

    /// The cache's folder with the wheel. Building takes long even if cargo has all the dependencies.
    fn wheel(&self) -> PathBuf {
        let root = source_root().unwrap();
        let build = |entry: &Path| {
            let path = env::var_os("PATH").unwrap_or_default();
            let folders = [self.0.with_file_name("")].into_iter().chain(env::split_paths(&path));
            let mut pip = Command::new(&self.0);
            pip.args("-m pip wheel --no-index --no-build-isolation ./attest/python --wheel-dir".split(' '));
            tool::run(pip.arg(entry).current_dir(root).env("PATH", env::join_paths(folders)?))
        };
        // The name of that Python's folder follows the pinned version of maturin.
        let key = sources(root).with(self.0.as_os_str().as_encoded_bytes());
        Cache::open().unwrap().entry("wheel", &key, build).unwrap()
    }
}

/// Each crate in the wheel, as `NAME VERSION FEATURES`, with the folder of one of ours in brackets.
pub fn crates() -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("tree --locked -p python -F extension -e normal,build --prefix none --color never".split(' '));
    tool::output(cargo.args(["--format", "{p} {f}"]).current_dir(source_root().unwrap())).unwrap()
}

/// All that goes into the wheel, and no other part of the workspace.
fn sources(root: &Path) -> Key {
    let crates = crates();
    let mut key = Key::default().with(crates.replace(root.to_str().unwrap(), ""));
    let marker = format!("({}/", root.display());
    for folder in crates.lines().filter_map(|line| Some(line.split_once(&marker)?.1.split_once(')')?.0)) {
        let folder = root.join(folder);
        key = key.with_file(&folder.join("Cargo.toml")).unwrap().with_tree(&folder.join("src")).unwrap();
    }
    for file in ["Cargo.toml", "rust-toolchain.toml", "attest/python/pyproject.toml"] {
        key = key.with_file(&root.join(file)).unwrap();
    }
    key.with_tree(&root.join("attest/python/nested_svsm")).unwrap()
}
