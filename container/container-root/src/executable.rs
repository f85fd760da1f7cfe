//! One executable as the root, with this machine's loader and libraries if it needs any.

use crate::process::Settings;
use crate::store::Store;
use crate::tree::{self, Kind, Node, Tree};
use anyhow::{Context, Result, ensure};
use artifacts::ldd;
use elf::ElfStream;
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH, PT_INTERP};
use elf::endian::LittleEndian;
use std::fs::File;
use std::path::Path;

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
    if let Some(Needs { libraries, folders }) =
        needs(program).context("its ELF headers are cut short or damaged")?
    {
        let home = program.canonicalize()?.with_file_name("").display().to_string();
        let folders = folders.join(":").replace("${ORIGIN}", &home).replace("$ORIGIN", &home);
        let listing = ldd::listing_of(&libraries, &folders).context("cannot find its libraries")?;
        let missing = ldd::missing(&listing);
        ensure!(missing.is_empty(), "it needs {}, which this machine lacks", missing.join(" and "));
        ldd::libraries(&listing).try_for_each(|(path, source)| add(&path, Path::new(source)))?;
        // Not every distribution's loader looks there by itself.
        settings.env = Some(vec!["LD_LIBRARY_PATH=/lib".into()]);
    }
    Ok(settings)
}

/// What a dynamically linked program asks its loader for.
#[derive(Default)]
struct Needs {
    libraries: Vec<String>,
    folders: Vec<String>,
}

/// `None` for a static program.
fn needs(program: &Path) -> Result<Option<Needs>> {
    let mut elf = ElfStream::<LittleEndian, _>::open_stream(File::open(program)?)?;
    if !elf.segments().iter().any(|segment| segment.p_type == PT_INTERP) {
        return Ok(None);
    }
    let entries = Vec::from_iter(elf.dynamic()?.into_iter().flatten());
    let (_, names) =
        elf.dynamic_symbol_table()?.context("it is linked dynamically, and has no section headers")?;
    let mut needs = Needs::default();
    for entry in entries {
        let list = match entry.d_tag {
            DT_NEEDED => &mut needs.libraries,
            DT_RPATH | DT_RUNPATH => &mut needs.folders,
            _ => continue,
        };
        list.push(names.get(entry.d_val() as usize)?.into());
    }
    Ok(Some(needs))
}
