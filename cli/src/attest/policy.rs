//! `nsvsm attest policy`.

use super::load;
use crate::failure::{Failure, OrBadInput, Outcome, bad_input};
use crate::files::{self, Output};
use crate::image::LaunchOptions;
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use container_abi::{GUEST_FILE, INITDATA_FILE, Initdata};
use container_run::App;
use igvm_images::{OvmfLaunch, Plan, check_ovmf, is_igvm};
use nsvsm_attest::{
    BootPins, Choices, Evidence, Expected, MAX_LINKS, Policy, expect_boot, levels_of_app, levels_of_evidence,
    levels_of_images, parse_report_data,
};
use std::path::{Path, PathBuf};

/// OVMF holds each file in the memory below 2 GiB, more than once.
const MAX_BOOT_FILE: u64 = 1 << 30;

#[derive(Args)]
#[command(mut_arg("kernel", |option| option.help(
    "The kernel that the outer VM boots. A plain OVMF's digest must cover it, or else a quote of L1's TPM must show it"
)))]
#[command(mut_arg("append", |option| option.help(
    "That kernel's command line [default: none for a plain OVMF, else console=ttyS0 as in `nsvsm boot`]"
)))]
pub struct Arguments {
    /// Images from the hardware down, each an IGVM file or a plain OVMF. The last may be a built app's
    /// folder. Or one known-good report or evidence file.
    #[arg(value_name = "FILE", required_unless_present = "from", num_args = 1..=MAX_LINKS)]
    inputs: Vec<PathBuf>,
    /// Also expects this challenge of the last level.
    #[arg(long, value_name = "HEX", value_parser = parse_report_data)]
    nonce: Option<[u8; 64]>,
    #[command(flatten)]
    launch: LaunchOptions,
    /// The shim through which the firmware starts that kernel, under Secure Boot.
    #[arg(long, value_name = "FILE", requires = "kernel")]
    shim: Option<PathBuf>,
    #[command(flatten)]
    choices: Choices,
    /// What to write.
    #[arg(long, value_enum, default_value = "toml")]
    format: Format,
    /// With --format corim: converts this policy file, in place of writing a new one.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["inputs", "nonce", "shim", "LoaderOptions", "MachineOptions", "BootOptions", "Choices"])]
    from: Option<PathBuf>,
    /// Where to write the policy; - is standard output.
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A policy file to read and edit.
    Toml,
    /// Reference values in CBOR, which other verifiers read too.
    Corim,
}

enum Input {
    Igvm(Plan),
    Ovmf(Plan),
    /// The container guest, and what it runs.
    App(Plan, Box<Initdata>),
    Evidence(Evidence),
}

pub fn run(arguments: &Arguments) -> Outcome {
    let output = Output::new(&arguments.output)?;
    let policy = match (arguments.format, &arguments.from) {
        (Format::Toml, Some(_)) => return bad_input("--from converts a policy file: add --format corim"),
        (Format::Toml, None) => text(arguments)?.into_bytes(),
        (Format::Corim, Some(path)) => load(path, Policy::to_corim)?,
        (Format::Corim, None) => Policy::to_corim(text(arguments)?.as_bytes()).or_bad_input()?,
    };
    Ok(output.write(&policy)?)
}

fn text(arguments: &Arguments) -> Result<String, Failure> {
    let mut inputs = Vec::new();
    for (index, path) in arguments.inputs.iter().enumerate() {
        inputs.push(if path.is_dir() && !files::is_standard(path) {
            read_app(path)?
        } else {
            arguments.read(path, index == 0)?
        });
    }
    if !matches!(inputs.first(), Some(Input::Igvm(_))) {
        arguments.launch.loader.refuse()?;
    }
    if !inputs.iter().any(|input| matches!(input, Input::Ovmf(_))) {
        arguments.launch.machine.refuse()?;
    }
    let levels = arguments.levels(&inputs, arguments.boot_pins(&inputs)?).or_bad_input()?;
    match &inputs[..] {
        [Input::Evidence(evidence)] if evidence.tpm().is_some() => {
            eprintln!("note: this takes the evidence on trust, and pins the boot that it shows");
        }
        [Input::Evidence(_)] => eprintln!(
            "note: this takes the report on trust, and cannot tell whether its digest covers a kernel"
        ),
        _ => {}
    }
    if matches!(inputs.last(), Some(Input::Igvm(plan)) if plan.board().is_some_and(|board| board.answers)) {
        eprintln!(
            "note: this guest attests any nonce that L1 gives it, so its reports cannot vouch for a key"
        );
    }
    Ok(Policy::write(&levels, arguments.nonce.as_ref()))
}

fn read_app(folder: &Path) -> Result<Input, Failure> {
    files::protect(&folder.join(INITDATA_FILE))?;
    let initdata = App::identity(folder).or_cannot("use", folder)?;
    let path = folder.join(GUEST_FILE);
    let guest = Plan::from_igvm_buffer(files::read_image(&path)?).or_cannot("use", &path)?;
    Ok(Input::App(guest, Box::new(initdata)))
}

impl Arguments {
    fn read(&self, path: &Path, is_first: bool) -> Result<Input, Failure> {
        let bytes = files::read_image(path)?;
        // L1 launches every image but the first: an IGVM file in its own order, and an OVMF in one way only.
        if is_igvm(&bytes) {
            let plan =
                if is_first { self.launch.loader.predict(path, &bytes) } else { Plan::from_igvm(&bytes) };
            return plan.map(Input::Igvm).or_cannot("use", path);
        }
        match check_ovmf(&bytes) {
            Ok(()) if is_first => return self.launch.predict(path, &bytes).map(Input::Ovmf),
            Ok(()) => self.keyed_ovmf(&bytes).map(Input::Ovmf),
            Err(as_ovmf) => Evidence::parse(&bytes).map(Input::Evidence).map_err(|as_report| {
                anyhow!("it is not an IGVM file, nor a plain OVMF ({as_ovmf}), nor a report ({as_report})")
            }),
        }
        .or_cannot("use", path)
    }

    fn keyed_ovmf(&self, firmware: &[u8]) -> Result<Plan> {
        let machine = &self.launch.machine;
        let vcpus = machine
            .vcpus
            .context("a plain OVMF's digest depends on the number of its vCPUs: give --vcpus")?;
        let launch = OvmfLaunch::new(vcpus);
        ensure!(
            machine.or_defaults() == launch,
            "L1 launches a plain OVMF on EPYC-Milan vCPUs, as QEMU does by default: give only --vcpus"
        );
        Ok(Plan::from_ovmf(firmware, &launch)?)
    }

    /// What L1's TPM must show. A plain OVMF on the hardware has the kernel in its digest instead.
    fn boot_pins(&self, inputs: &[Input]) -> Result<Option<BootPins>, Failure> {
        if matches!(inputs, [Input::Ovmf(_)]) {
            return match self.shim {
                Some(_) => bad_input("--shim is for an image with a TPM: kernel hashes cover no shim"),
                None => Ok(None),
            };
        }
        let boot = &self.launch.boot;
        let read =
            |path: &Option<PathBuf>| path.as_deref().map(|path| files::read(path, MAX_BOOT_FILE)).transpose();
        let Some(kernel) = read(&boot.kernel)? else { return Ok(None) };
        let append = boot.append.as_deref().unwrap_or("console=ttyS0");
        BootPins::predict(read(&self.shim)?.as_deref(), &kernel, read(&boot.initrd)?.as_deref(), append)
            .map(Some)
            .or_bad_input()
    }

    fn levels(&self, inputs: &[Input], boot: Option<BootPins>) -> Result<Vec<Expected>> {
        if let [Input::Evidence(evidence)] = inputs {
            ensure!(boot.is_none(), "--kernel goes with images: evidence says itself what L1 booted");
            return Ok(levels_of_evidence(evidence, self.choices)?);
        }
        let mut plans = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            plans.push(match input {
                Input::Ovmf(_) if index + 1 < inputs.len() => {
                    bail!("a plain OVMF can only be the last level")
                }
                Input::App(..) if index + 1 < inputs.len() => bail!("an app can only be the last level"),
                Input::Igvm(plan) | Input::Ovmf(plan) | Input::App(plan, _) => plan,
                Input::Evidence(_) => bail!("a report or evidence describes every level: give it alone"),
            });
        }
        // The kernel is in a plain OVMF's digest, and the TPM covers what the outer SVSM's digest does not.
        let any_kernel = self.choices.any_kernel || self.launch.boot.kernel.is_some() && plans.len() == 1;
        let choices = Choices { any_kernel, ..self.choices };
        let mut levels = match inputs.last() {
            Some(Input::App(_, initdata)) => levels_of_app(&plans, initdata, choices)?,
            _ => levels_of_images(&plans, choices)?,
        };
        boot.map(|boot| expect_boot(&mut levels, &plans, boot)).transpose()?;
        Ok(levels)
    }
}
