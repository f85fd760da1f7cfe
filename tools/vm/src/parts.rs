//! The firmware and images that a VM is made of: an installed package's, or built from the source tree
//! when first needed.

use crate::image::{Built, Inputs, Recipe, Tpm};
use crate::{ChipFile, Emulator};
use anyhow::{Context, Result, ensure};
use artifacts::{Cache, Key, bare_metal_elf, source_root, tool};
use emulator::chip_model;
use igvm_images::{CpuSignature, Plan};
use ovmf_build::Platform;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Where a package keeps its files, from the folder above the program's.
pub(crate) const PACKAGED: &str = "share/nested-svsm";

/// Files there: the SVSM's image, and in the stock L1 the root of the emulator that runs it.
pub(crate) const OUTER_IMAGE: &str = "images/svsm.igvm";
pub(crate) const EMULATOR_ROOT: &str = "emulator-root.pem";

/// The measured packages and binaries that a package brings.
const PACKAGED_ELFS: &[(&str, &str)] = &[
    ("svsm", "svsm"),
    ("l0", "snp-l0"),
    ("nested-guest", "sample-guest"),
    ("nested-guest", "probe-guest"),
    ("confine-kernel", "proxy-kernel"),
    ("container-init", "container-init"),
    ("linux-loader", "linux-loader"),
    ("tpm-engine", "tpm-engine"),
    ("variable-store", "variable-store"),
];

/// The builds of OVMF that a package brings.
const PACKAGED_OVMFS: [(Platform, &str); 2] = [(Platform::Ovmf, "OVMF.fd"), (Platform::Tpm, "OVMF-tpm.fd")];

/// The firmware: a package's if this program is installed with one, and else built when it is first asked for.
pub struct Parts {
    cache: Cache,
    /// Where the firmware is, if this program came with it and so builds none.
    pub(crate) packaged: Option<PathBuf>,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The file that becomes `nsvsm` in L1 and in Linux guests.
pub fn this_program() -> Result<PathBuf> {
    env::current_exe().context("cannot find this program's file")
}

fn packaged() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.parent()?.join(PACKAGED)).filter(|folder| folder.is_dir())
}

/// `None` unless this program came with that file.
pub(crate) fn read_packaged(name: &str) -> Option<Result<Vec<u8>>> {
    packaged().map(|folder| folder.join(name)).filter(|path| path.exists()).map(|path| read(&path))
}

/// Fails in a stock L1, which can neither fetch nor build what it was not booted with.
pub(crate) fn require_builder() -> Result<()> {
    let is_stock_l1 = packaged().is_some_and(|folder| folder == Path::new("/").join(PACKAGED));
    ensure!(!is_stock_l1, "this L1 lacks the parts for containers: boot it with `nsvsm boot --containers`");
    Ok(())
}

impl Parts {
    /// The SVSM's image that a policy names by default. In the stock L1 it is the one that the VM booted.
    pub fn outer_image() -> Result<Vec<u8>> {
        read_packaged(OUTER_IMAGE)
            .unwrap_or_else(|| require_builder().and_then(|()| Self::open()?.svsm_image()))
    }

    /// In the stock L1, the root of the emulator that runs it.
    pub fn emulator_root() -> Result<Option<Vec<u8>>> {
        read_packaged(EMULATOR_ROOT).transpose()
    }

    /// Makes the cache if there is none, and builds nothing.
    pub fn open() -> Result<Self> {
        Ok(Self { cache: Cache::open()?, packaged: packaged() })
    }

    /// The kernel of `nsvsm confine`.
    pub fn proxy_kernel() -> Result<Vec<u8>> {
        Self::elf_of_l1("confine-kernel", "proxy-kernel")
    }

    /// The first code of every Linux guest.
    pub fn linux_loader() -> Result<Vec<u8>> {
        Self::elf_of_l1("linux-loader", "linux-loader")
    }

    /// The stock L1 has it where a package would, and needs no cache.
    fn elf_of_l1(package: &str, binary: &str) -> Result<Vec<u8>> {
        match packaged() {
            Some(folder) => read(&folder.join("elf").join(binary)),
            None => Self::open()?.elf(package, binary),
        }
    }

    /// This program and, if it is a package's, the firmware that came with it. Images and L1 get copies of them.
    pub fn own_files() -> Vec<PathBuf> {
        let program = this_program().unwrap_or_default();
        let Some(folder) = packaged() else { return vec![program] };
        let elfs = PACKAGED_ELFS.iter().map(|(_, binary)| folder.join("elf").join(binary));
        elfs.chain(PACKAGED_OVMFS.map(|(_, name)| folder.join(name))).chain([program]).collect()
    }

    /// A package needs it too, for Debian's kernel and the driver.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// The pinned build that boots any kernel. The first call may take minutes.
    pub fn ovmf(&self) -> Result<Vec<u8>> {
        self.ovmf_of(Platform::Ovmf)
    }

    fn ovmf_of(&self, platform: Platform) -> Result<Vec<u8>> {
        match (&self.packaged, PACKAGED_OVMFS.iter().find(|(packaged, _)| *packaged == platform)) {
            (Some(folder), Some((_, name))) => read(&folder.join(name)),
            _ => read(&platform.build(&self.cache, None)?),
        }
    }

    /// The executable `binary` of the measured package `package`.
    pub fn elf(&self, package: &str, binary: &str) -> Result<Vec<u8>> {
        match &self.packaged {
            Some(folder) => read(&folder.join("elf").join(binary)),
            None => bare_metal_elf(&self.cache, package, binary),
        }
    }

    /// The IGVM file of the SVSM and OVMF.
    pub fn svsm_image(&self) -> Result<Vec<u8>> {
        Ok(self.svsm(&Recipe::default())?.plan.to_igvm()?)
    }

    /// The same with the settings of a recipe that names no files.
    pub fn svsm(&self, recipe: &Recipe) -> Result<Built> {
        recipe.build(&self.complete(recipe, Inputs::default())?)
    }

    /// Adds this project's own for each executable that `recipe` needs and `inputs` lack.
    pub fn complete(&self, recipe: &Recipe, mut inputs: Inputs) -> Result<Inputs> {
        if inputs.ovmf.is_none() {
            inputs.ovmf = Some(self.ovmf_of(recipe.platform()?)?);
        }
        let programs = [("tpm-engine", &mut inputs.engine), ("variable-store", &mut inputs.variable_store)];
        let programs = programs.into_iter().filter(|_| recipe.tpm.is_some());
        for (name, elf) in programs.chain([("svsm", &mut inputs.svsm)]).filter(|(_, elf)| elf.is_none()) {
            *elf = Some(self.elf(name, name)?);
        }
        Ok(inputs)
    }

    /// The IGVM file of a guest in the package `nested-guest`, such as `sample` or `probe`.
    pub fn guest_image(&self, name: &str) -> Result<Vec<u8>> {
        let elf = self.elf("nested-guest", &format!("{name}-guest"))?;
        Ok(Built::guest(&elf, nested_guest_abi::WINDOW_SIZE, None, None)?.plan.to_igvm()?)
    }

    /// The emulator, set to launch `plan` on the user's Milan.
    pub fn emulator(&self, plan: Plan) -> Result<Emulator> {
        self.emulator_on(plan, CpuSignature::MILAN)
    }

    /// The same with this CPU model, on the user's chip that has it. A plan of plain OVMF must be for that model.
    pub fn emulator_on(&self, plan: Plan, cpu: CpuSignature) -> Result<Emulator> {
        let chip = ChipFile::locate(&self.cache)?.open_as(chip_model(cpu)?, &self.cache)?;
        let mut emulator = Emulator::new(self.elf("l0", "snp-l0")?, chip, plan);
        emulator.options.cpu = Some(cpu);
        Ok(emulator)
    }

    /// A lasting file with these contents, for a QEMU that reads its image itself.
    pub(crate) fn keep(&self, image: &[u8]) -> Result<PathBuf> {
        let write = |entry: &Path| Ok(fs::write(entry.join("svsm.igvm"), image)?);
        Ok(self.cache.entry("image", &Key::default().with(image), write)?.join("svsm.igvm"))
    }

    /// Writes what a program in `prefix/bin` needs in order to build no firmware, and the ready images.
    pub fn export(&self, prefix: &Path) -> Result<()> {
        let folder = prefix.join(PACKAGED);
        for inner in ["elf", "images", "driver"] {
            fs::create_dir_all(folder.join(inner))?;
        }
        for (platform, name) in PACKAGED_OVMFS {
            fs::write(folder.join(name), self.ovmf_of(platform)?)?;
        }
        for (package, binary) in PACKAGED_ELFS {
            fs::write(folder.join("elf").join(binary), self.elf(package, binary)?)?;
        }
        fs::write(folder.join(OUTER_IMAGE), self.svsm_image()?)?;
        let mut with_tpm = Recipe::default();
        with_tpm.tpm = Some(Tpm::default());
        fs::write(folder.join("images/svsm-tpm.igvm"), self.svsm(&with_tpm)?.plan.to_igvm()?)?;
        fs::write(folder.join("images/sample-guest.igvm"), self.guest_image("sample")?)?;
        tool::run(tool::isolated("cp").arg("-RT").arg(self.driver_source()?).arg(folder.join("driver")))
    }

    pub(crate) fn driver_source(&self) -> Result<PathBuf> {
        match &self.packaged {
            Some(folder) => Ok(folder.join("driver")),
            None => Ok(source_root()?.join("nested-host/driver")),
        }
    }
}
