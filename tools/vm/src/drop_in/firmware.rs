//! The ways to name a guest's firmware: an IGVM file, `-bios`, and flash.

use super::syntax::{Arguments, Properties};
use anyhow::{Context, Result, bail, ensure};
use emulator::{ROM_FILE, with_path};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// The most that a PC's two flash devices hold together.
const MAX_FLASH: u64 = 8 << 20;

/// What a guest starts from.
#[derive(Debug, PartialEq)]
pub enum Firmware {
    /// An IGVM file.
    Igvm(PathBuf),
    /// A plain OVMF, which is measured and ends at 4 GiB.
    Ovmf {
        /// From `-bios` or the first flash.
        code: PathBuf,
        /// The flash below it, which is not measured.
        variables: Option<PathBuf>,
    },
}

impl Firmware {
    /// As in AMD's QEMU, a flash beside `-bios` holds the variables.
    pub(super) fn take(
        arguments: &mut Arguments,
        machine: &mut Properties,
        igvm: Vec<PathBuf>,
    ) -> Result<Self> {
        let bios = machine.path("firmware").map(|name| {
            let mut in_folders = arguments.values("L").map(|folder| Path::new(folder).join(&name));
            in_folders.find(|path| !name.exists() && path.exists()).unwrap_or(name.clone())
        });
        let plain: Vec<_> = bios.into_iter().chain(flash(arguments, machine).context("pflash")?).collect();
        Ok(match (igvm.as_slice(), plain.as_slice()) {
            ([file], []) => Self::Igvm(file.clone()),
            ([], [code] | [code, _]) => Self::Ovmf { code: code.clone(), variables: plain.get(1).cloned() },
            _ => bail!("name one firmware: an IGVM file, or an OVMF by -bios or pflash"),
        })
    }

    /// The file that is measured.
    pub fn path(&self) -> &Path {
        let (Self::Igvm(path) | Self::Ovmf { code: path, .. }) = self;
        path
    }

    /// QEMU's arguments for a copy of the variables, in the folder of a prepared machine. The first flash holds the
    /// emulator's ROM, and is as long as the code, so that the second lies where it would on hardware.
    pub(super) fn variable_flash(&self, folder: &Path) -> Result<Vec<OsString>> {
        let Self::Ovmf { code, variables: Some(variables) } = self else { return Ok(Vec::new()) };
        let rom = fs::read(folder.join(ROM_FILE))?;
        let length = code.metadata()?.len();
        let copy = || {
            ensure!(
                length >= rom.len() as u64,
                "the code above it must have {} KiB or more",
                rom.len() >> 10
            );
            let file = variables.metadata()?;
            ensure!(
                file.is_file() && length + file.len() <= MAX_FLASH,
                "it must be a file, of up to 8 MiB with the code"
            );
            Ok(fs::read(variables)?)
        };
        let copy = copy().with_context(|| format!("cannot use {} as flash", variables.display()))?;
        let padded = [vec![0; length as usize - rom.len()], rom].concat();
        let mut arguments = Vec::new();
        for (name, contents, read_only) in [("code", padded, "on"), ("variables", copy, "off")] {
            let path = folder.join(name);
            fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
            let drive = with_path(&format!("if=pflash,format=raw,readonly={read_only},file="), &path);
            arguments.extend(["-drive".into(), drive]);
        }
        Ok(arguments)
    }
}

/// Takes the files of the flash devices, from the top of memory down.
fn flash(arguments: &mut Arguments, machine: &mut Properties) -> Result<Vec<PathBuf>> {
    let mut units = [None, None];
    for (unit, key) in units.iter_mut().zip(["pflash0", "pflash1"]) {
        *unit = machine.text(key).map(|name| file_of_node(arguments, &name)).transpose()?;
    }
    let mut drives = arguments.take_lists("drive", "", |drive| drive.get("if") == Some("pflash"))?;
    drives.extend(
        arguments.take(&["pflash"]).into_iter().map(|flash| Properties(vec![("file".into(), flash.value)])),
    );
    for mut drive in drives {
        let index = drive.number("unit")?.or(drive.number("index")?).map(|index| index as usize);
        let unit = index.or(units.iter().position(Option::is_none)).and_then(|index| units.get_mut(index));
        *unit.filter(|unit| unit.is_none()).context("there are the units 0 and 1, with one drive each")? =
            Some(raw_file(&mut drive)?);
    }
    ensure!(units[0].is_some() || units[1].is_none(), "unit 1 needs unit 0");
    Ok(units.into_iter().flatten().collect())
}

/// Takes the `-drive` or the chain of `-blockdev` nodes of this name, so that the real QEMU never opens its file.
fn file_of_node(arguments: &mut Arguments, name: &str) -> Result<PathBuf> {
    if let Some(mut drive) = arguments.take_lists("drive", "", |drive| drive.get("id") == Some(name))?.pop() {
        return raw_file(&mut drive);
    }
    let mut nodes = arguments.take_lists("blockdev", "driver", |node| node.get("node-name") == Some(name))?;
    let mut node = nodes.pop().with_context(|| format!("no -drive or -blockdev is named {name}"))?;
    match node.text("file") {
        Some(inner) => ensure_raw(&node).and_then(|()| file_of_node(arguments, &inner)),
        None => raw_file(&mut node),
    }
}

fn raw_file(drive: &mut Properties) -> Result<PathBuf> {
    ensure_raw(drive)?;
    ["file", "filename", "file.filename"].iter().find_map(|key| drive.path(key)).context("it names no file")
}

fn ensure_raw(drive: &Properties) -> Result<()> {
    for key in ["format", "driver", "file.driver", "offset", "size"] {
        if let Some(value) = drive.get(key).filter(|value| !matches!(*value, "raw" | "file")) {
            bail!("{key}={value} cannot be emulated, only a whole raw file");
        }
    }
    Ok(())
}
