//! One executable as the root, with this machine's loader and libraries if it needs any.

use crate::process::Settings;
use crate::store::Store;
use crate::tree::{self, Kind, Node, Tree};
use anyhow::{Context, Result, ensure};
use artifacts::ldd;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The type of the segment that names the loader.
const PT_INTERP: u32 = 3;

/// Adds the program as `/bin/NAME`, and returns the settings that run it.
pub fn read(program: &Path, tree: &mut Tree, store: &mut Store) -> Result<Settings> {
    let name = program.file_name().and_then(|name| name.to_str()).context("its name is not UTF-8")?;
    let path = format!("/bin/{name}");
    let mut add = |path: &str, source: &Path| -> Result<()> {
        let file = File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
        let size = file.metadata()?.len();
        tree.budget.data(size)?;
        let node = Node::plain(Kind::File(store.add(file, size)?), 0o755);
        tree.put(&tree::clean(path.as_bytes())?, node).map(drop)
    };
    add(&path, program)?;
    let mut settings = Settings { entrypoint: Some(vec![path]), ..Settings::default() };
    if is_dynamic(&File::open(program)?).context("its ELF headers are cut short")? {
        let listing = ldd::listing(&program.canonicalize()?).context("cannot find its libraries")?;
        let missing = ldd::missing(&listing);
        ensure!(missing.is_empty(), "it needs {}, which this machine lacks", missing.join(" and "));
        ldd::libraries(&listing).try_for_each(|(path, source)| add(&path, Path::new(source)))?;
        // Not every distribution's loader looks there by itself.
        settings.env = Some(vec!["LD_LIBRARY_PATH=/lib".into()]);
    }
    Ok(settings)
}

fn is_dynamic(elf: &File) -> io::Result<bool> {
    fn field<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    }
    let table = u64::from_le_bytes(field(elf, 32)?);
    let entry_size = u64::from(u16::from_le_bytes(field(elf, 54)?));
    for index in 0..u64::from(u16::from_le_bytes(field(elf, 56)?)) {
        if u32::from_le_bytes(field(elf, table.saturating_add(index * entry_size))?) == PT_INTERP {
            return Ok(true);
        }
    }
    Ok(false)
}
