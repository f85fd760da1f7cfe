//! Where the emulated chip is kept. Every derived key and the test root depend on it, so it is the user's
//! data and no part of the cache.

use anyhow::{Context, Result};
use artifacts::{Cache, Key, step, variable};
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, path};
use tempfile::NamedTempFile;
use test_ca::{Chip, Model};

/// Where version 0.1.0 kept the chip in its cache.
const IN_CACHE: &str = "chip-d8a7ccf8c19d4572";

/// A chip takes about 5 KiB.
const MAX_BYTES: u64 = 1 << 20;

/// The file that holds the emulated chip, or will.
pub struct ChipFile {
    path: PathBuf,
    /// Chips that an earlier version may have left, the likeliest first.
    inherited: Vec<PathBuf>,
}

impl ChipFile {
    /// `$NSVSM_CHIP`, else `nested-svsm/chip` under `$XDG_DATA_HOME` or `~/.local/share`.
    pub fn locate(cache: &Cache) -> Result<Self> {
        if let Some(named) = variable("NSVSM_CHIP") {
            return Ok(Self { path: path::absolute(named)?, inherited: Vec::new() });
        }
        let data = variable("XDG_DATA_HOME")
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".local/share")))
            .context("there is no place for the emulator's chip: set NSVSM_CHIP or HOME")?;
        let usual = Cache::usual_root().filter(|root| root.is_dir());
        let caches = [cache.top()].into_iter().chain(usual.as_deref());
        let inherited = caches.map(|top| top.join(IN_CACHE).join("chip")).collect();
        Ok(Self { path: path::absolute(data.join("nested-svsm/chip"))?, inherited })
    }

    /// The file, which need not exist yet.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The chip, or `None` if the file is yet to be made.
    pub fn read(&self) -> Result<Option<Chip>> {
        read(&self.path, |_| true)
    }

    /// The chip. The first use takes over the one in the cache, or else makes one.
    pub fn open(&self) -> Result<Chip> {
        let chip = match self.read()? {
            Some(chip) => chip,
            None => {
                write_once(&self.path, || self.first_chip())?;
                // Another process may have been first.
                self.read()?.with_context(|| format!("{} is a link to nothing", self.path.display()))?
            }
        };
        for path in &self.inherited {
            if let Ok(Some(other)) = read(path, Metadata::is_file)
                && other != chip
            {
                self.set_aside(other, path)?;
            }
        }
        Ok(chip)
    }

    /// The chip of `model` that follows from the file's. Its keys are stored nowhere. Its certificates, which are
    /// public and slow to make, are kept in `cache`.
    pub fn open_as(&self, model: &'static Model, cache: &Cache) -> Result<Chip> {
        const FILES: [&str; 3] = ["vcek.der", "ask.der", "ark.der"];
        let own = self.open()?;
        if own.model() == model {
            return Ok(own);
        }
        own.sibling(model, |make| {
            let key = Key::default().with(own.certificate_table()).with(format!("{model:?}"));
            let entry = cache.entry("certificates", &key, |entry| {
                let title = format!("Generating the test root of the emulator's {:?}", model.product);
                let mut files = FILES.iter().zip(step(&title, make));
                Ok(files.try_for_each(|(name, der)| fs::write(entry.join(name), der))?)
            })?;
            let [vcek, ask, ark] = FILES.map(|name| fs::read(entry.join(name)));
            Ok([vcek?, ask?, ark?])
        })
    }

    fn first_chip(&self) -> Result<Chip> {
        // One that a stranger may have planted is only set aside.
        let own = |path: &PathBuf| read(path, |file| !Cache::may_be_planted(path, file)).transpose();
        let inherited = self.inherited.iter().find_map(own);
        inherited.unwrap_or_else(|| {
            let title = format!("Generating the emulator's test root and chip in {}", self.path.display());
            Ok(step(&title, Chip::generate))
        })
    }

    /// Each cache used to have a chip of its own. Only one can be the user's, but data may be sealed to any.
    fn set_aside(&self, chip: Chip, source: &Path) -> Result<()> {
        let id = u64::from_be_bytes(std::array::from_fn(|index| chip.id()[index]));
        let copy = self.path.with_file_name(format!("chip-{id:016x}"));
        if !copy.exists() {
            write_once(&copy, || Ok(chip))?;
            eprintln!(
                "{} is not the emulator's chip, which is {}. To use its keys and root, set NSVSM_CHIP={}",
                source.display(),
                self.path.display(),
                copy.display()
            );
        }
        Ok(())
    }
}

/// `None` if there is no such file, or one that is not `wanted`.
fn read(path: &Path, wanted: impl Fn(&Metadata) -> bool) -> Result<Option<Chip>> {
    let mut bytes = Vec::new();
    let mut fill = || -> io::Result<bool> {
        if !wanted(&path.metadata()?) {
            return Ok(false);
        }
        let file = File::open(path)?;
        // It may have been replaced meanwhile.
        let is_wanted = wanted(&file.metadata()?);
        file.take(MAX_BYTES).read_to_end(&mut bytes).map(|_| is_wanted)
    };
    match fill() {
        Ok(false) => return Ok(None),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.with_context(|| format!("cannot read the emulator's chip {}", path.display()))?,
    };
    Chip::load(&bytes).map(Some).with_context(|| {
        let remedy = "restore it, or move it away to get a new chip with other keys";
        format!("the emulator's chip {} is unusable; {remedy}", path.display())
    })
}

/// Creates the file whole and for its owner alone, unless it has appeared meanwhile.
fn write_once(path: &Path, make: impl FnOnce() -> Result<Chip>) -> Result<()> {
    let failure =
        || format!("cannot save the emulator's chip as {}; NSVSM_CHIP names another file", path.display());
    let folder = path.parent().with_context(failure)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(failure)?;
    let bytes = make()?.save();
    let write = || -> io::Result<()> {
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(&bytes)?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists => Err(refusal.error),
            _ => File::open(folder)?.sync_all(),
        }
    };
    write().with_context(failure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;

    /// A file under `folder` whose cache holds the chip of `seed`.
    fn with_cached(folder: &Path, seed: &str) -> (ChipFile, Chip) {
        let chip = Chip::from_seed(seed.as_bytes(), 1024);
        let cached = folder.join(seed);
        fs::write(&cached, chip.save()).unwrap();
        fs::set_permissions(&cached, PermissionsExt::from_mode(0o644)).unwrap();
        (ChipFile { path: folder.join("data/chip"), inherited: vec![cached] }, chip)
    }

    #[test]
    fn parallel_first_runs_agree_on_one_private_chip_and_lose_none() {
        let folder = tempfile::tempdir().unwrap();
        let runs = ["a", "b", "c", "d"].map(|seed| with_cached(folder.path(), seed));
        let start = Barrier::new(runs.len());
        let opened = std::thread::scope(|scope| {
            let open = |file: &ChipFile| {
                start.wait();
                file.open().unwrap()
            };
            runs.each_ref().map(|(file, _)| scope.spawn(move || open(file))).map(|run| run.join().unwrap())
        });
        assert!(opened.iter().all(|chip| *chip == opened[0]));

        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        let data = folder.path().join("data");
        assert_eq!(mode(&data), 0o700);
        let files: Vec<_> = fs::read_dir(data).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(files.iter().map(|path| mode(path)).collect::<Vec<_>>(), [0o600; 4]);
        for (_, chip) in runs {
            assert!(files.iter().any(|path| fs::read(path).unwrap() == chip.save()));
        }
    }

    #[test]
    fn a_chip_that_anyone_could_have_written_is_kept_but_not_taken_over() {
        let folder = tempfile::tempdir().unwrap();
        let (mut file, open) = with_cached(folder.path(), "a");
        fs::set_permissions(&file.inherited[0], PermissionsExt::from_mode(0o666)).unwrap();
        let (other, closed) = with_cached(folder.path(), "b");
        file.inherited.extend(other.inherited);
        assert!(file.open().unwrap() == closed);
        let mut kept = fs::read_dir(folder.path().join("data")).unwrap();
        assert!(kept.any(|entry| fs::read(entry.unwrap().path()).unwrap() == open.save()));
    }

    #[test]
    fn a_damaged_chip_is_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (file, chip) = with_cached(folder.path(), "a");
        let damaged = &chip.save()[..100];
        fs::write(&file.inherited[0], damaged).unwrap();
        assert!(format!("{:#}", file.open().err().unwrap()).contains("cut short"));
        assert!(!file.path.exists());

        fs::write(&file.inherited[0], chip.save()).unwrap();
        fs::write(&file.path, damaged).unwrap();
        assert!(format!("{:#}", file.open().err().unwrap()).contains("data/chip is unusable"));
        assert_eq!(fs::read(&file.path).unwrap(), damaged);
    }
}
