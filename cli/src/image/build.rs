//! `nsvsm image build`.

use super::linux::LinuxOptions;
use crate::failure::{Failure, OrBadInput, Outcome, bad_input};
use crate::files::{self, Output};
use anyhow::{Context, anyhow};
use clap::Args;
use igvm_images::{MAX_FILE_SIZE, VmsaPlacement};
use ovmf_build::Platform;
use snp_abi::report::GuestPolicy;
use std::path::{Path, PathBuf};
use vm::image::{self, Built, Inputs, Recipe};
use vm::{LinuxRecipe, Parts};

const DEFAULT_WINDOW: u64 = 16 << 20;
const MAX_FIRMWARE_SIZE: u64 = 16 << 20;
const MAX_CERTIFICATES_SIZE: u64 = 1 << 20;
const JOB_HINT: &str = ". If it is an ordinary Linux program, name it with --job";

#[derive(Args)]
pub struct Arguments {
    /// A recipe: release, release-memory, debug, measured, tpm, tpm-secure-boot or a TOML file. Or the static x86-64 executable of a cooperating guest.
    #[arg(value_name = "RECIPE|ELF", default_value = "release")]
    input: PathBuf,
    /// Where to write the image, or - for standard output.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Where to write the manifest [default: FILE.manifest.json, if FILE is a regular file].
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// The guest policy in hex [default: the recipe's, else 0x30000].
    #[arg(long, value_name = "POLICY", value_parser = policy)]
    policy: Option<GuestPolicy>,
    #[command(flatten)]
    svsm: SvsmOptions,
    #[command(flatten)]
    guest: GuestOptions,
    #[command(flatten)]
    linux: LinuxOptions,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With a recipe")]
struct SvsmOptions {
    /// Measured direct boot: the only kernel that L1 may boot.
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Measured direct boot: its initramfs.
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Measured direct boot: its whole command line.
    #[arg(long, value_name = "STRING", allow_hyphen_values = true)]
    append: Option<String>,
    /// One of the two pinned edk2 tarballs, with the other beside it, or their folder. For offline builds.
    #[arg(long, value_name = "FILE")]
    source: Option<PathBuf>,
    /// Where the first VMSA lies. `memory` is for hosts with direct VMSA, such as COCONUT's svsm-v7.2, and
    /// `fixed` for older ones [default: the recipe's, else fixed].
    #[arg(long, value_name = "fixed|memory", value_parser = image::vmsa)]
    vmsa: Option<VmsaPlacement>,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With a guest's executable")]
struct GuestOptions {
    /// Where the guest's memory starts in L1's, in hex [default: 0x8000000].
    #[arg(long, value_name = "ADDRESS", value_parser = text::hex_number)]
    base: Option<u64>,
    /// The size of the guest's memory in MiB [default: 16].
    #[arg(long, value_name = "MIB", value_parser = window)]
    window: Option<u64>,
}

/// A guest policy, as an option spells it.
pub fn policy(text: &str) -> anyhow::Result<GuestPolicy> {
    // QEMU takes a policy in decimal too, and such digits would pass for another one in hex.
    anyhow::ensure!(text.contains(['x', 'X']), "it must be 0x and up to 16 hex digits");
    image::policy(text::hex_number(text)?)
}

fn window(text: &str) -> anyhow::Result<u64> {
    let bytes = text::size(text, text::MIB)?;
    anyhow::ensure!(bytes.is_multiple_of(text::MIB) && bytes >> 52 == 0, "it must be whole MiB, below 4096T");
    Ok(bytes)
}

pub fn run(arguments: &Arguments) -> Outcome {
    let output = Output::new(&arguments.output)?;
    let beside = output.is_file().then(|| {
        let mut name = arguments.output.clone().into_os_string();
        name.push(".manifest.json");
        PathBuf::from(name)
    });
    let manifest = arguments.manifest.clone().or(beside).as_deref().map(Output::new).transpose()?;
    let built = arguments.build()?;
    let image = built.plan.to_igvm()?;
    let text = format!("{:#}\n", built.manifest(&image));
    let mut outputs = vec![(&output, image.as_slice())];
    outputs.extend(manifest.iter().map(|manifest| (manifest, text.as_bytes())));
    Ok(files::write_all(&outputs)?)
}

impl Arguments {
    fn build(&self) -> Result<Built, Failure> {
        if self.linux.are_given() {
            return self.linux();
        }
        let recipe = match Recipe::shipped(&self.input) {
            Some(recipe) => recipe,
            None => {
                let bytes = files::read_image(&self.input)?;
                if bytes.starts_with(b"\x7fELF") {
                    return self.guest(&bytes);
                }
                Recipe::parse(&bytes, self.input.parent().unwrap_or(Path::new("")))
            }
        };
        let mut recipe = recipe.or_cannot("use the recipe", &self.input)?;
        if self.guest != GuestOptions::default() {
            return bad_input("--base and --window go with a guest's executable, not a recipe");
        }
        recipe.policy = self.policy.or(recipe.policy);
        self.svsm.build(recipe)
    }

    fn linux(&self) -> Result<Built, Failure> {
        if self.svsm.vmsa.is_some() {
            return bad_input("--vmsa goes with a recipe, not a Linux guest");
        }
        let read = |path: &PathBuf| files::read(path, LinuxRecipe::MAX_INPUT_SIZE);
        self.linux.build(LinuxRecipe {
            kernel: self.svsm.kernel.as_ref().map(read).transpose()?,
            initrd: self.svsm.initrd.as_ref().map(read).transpose()?,
            append: self.svsm.append.as_deref().unwrap_or_default(),
            base: self.guest.base,
            policy: self.policy,
            ..LinuxRecipe::default()
        })
    }

    fn guest(&self, elf: &[u8]) -> Result<Built, Failure> {
        if self.svsm != SvsmOptions::default() {
            return bad_input("--kernel, --initrd, --append, --source and --vmsa go with a recipe");
        }
        let window = self.guest.window.unwrap_or(DEFAULT_WINDOW);
        let built = Built::guest(elf, window, self.guest.base, self.policy);
        let hint = if self.guest == GuestOptions::default() { JOB_HINT } else { "" };
        built.map_err(|error| anyhow!("{error}{hint}")).or_cannot("use", &self.input)
    }
}

impl SvsmOptions {
    /// Lays the options over the recipe. The user's files are read first, so that a mistake is reported before
    /// anything is built.
    fn build(&self, mut recipe: Recipe) -> Result<Built, Failure> {
        recipe.vmsa = self.vmsa.or(recipe.vmsa);
        let mut inputs = Inputs::default();
        if recipe.direct_boot.is_some()
            || self.kernel.is_some()
            || self.initrd.is_some()
            || self.append.is_some()
        {
            let boot = recipe.direct_boot.get_or_insert_default();
            boot.append = self.append.clone().or(boot.append.take());
            let kernel = self.kernel.as_ref().or(boot.kernel.as_ref());
            let kernel = kernel
                .context("measured direct boot needs a kernel: name it with --kernel")
                .or_bad_input()?;
            let initrd = self.initrd.as_ref().or(boot.initrd.as_ref());
            let hash = |path: &PathBuf| files::sha256(path, MAX_FILE_SIZE);
            inputs.kernel = Some(hash(kernel)?);
            inputs.initrd = initrd.map(hash).transpose()?;
        }
        let executable = |path: &Option<PathBuf>| path.as_deref().map(files::read_image).transpose();
        inputs.svsm = executable(&recipe.svsm)?;
        if let Some(tpm) = &recipe.tpm {
            inputs.engine = executable(&tpm.engine)?;
            inputs.variable_store = executable(&tpm.variable_store)?;
            for path in tpm.certificates.iter().flatten() {
                let bytes = files::read(path, MAX_CERTIFICATES_SIZE)?;
                inputs.certificates.extend(image::secure_boot_certificates(&bytes).or_cannot("use", path)?);
            }
        }
        inputs.ovmf = match &recipe.ovmf {
            Some(path) => Some(files::read(path, MAX_FIRMWARE_SIZE)?),
            None => self.offline_ovmf(recipe.platform().or_bad_input()?)?,
        };
        recipe.build(&Parts::open()?.complete(&recipe, inputs)?).or_bad_input()
    }

    /// The pinned OVMF from `--source`, if that is given.
    fn offline_ovmf(&self, platform: Platform) -> Result<Option<Vec<u8>>, Failure> {
        let Some(path) = &self.source else { return Ok(None) };
        let is_folder = path.metadata().or_cannot("read", path)?.is_dir();
        let folder = if is_folder { path.clone() } else { path.with_file_name(".") };
        ovmf_build::tarball_names().try_for_each(|name| files::protect(&folder.join(name)))?;
        files::read(&platform.build(Parts::open()?.cache(), Some(&folder))?, MAX_FIRMWARE_SIZE).map(Some)
    }
}
