//! `nsvsm qemu`: a stand-in for an SEV-SNP QEMU, which runs the same command line on the emulator.

use crate::boot::{PipelineOptions, open_parts, refused_launch};
use crate::failure::{Failure, OrBadInput, Outcome, exit_with};
use crate::files;
use crate::image::{BootOptions, LoaderOptions};
use anyhow::{Context, anyhow};
use clap::{CommandFactory, Parser};
use igvm_images::{KernelHashes, OvmfLaunch, Plan};
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use vm::drop_in::{CommandLine, Daemon, DirectBoot, Firmware, Launch, Question, RealQemu, take_own_options};
use vm::{Deferral, End, MAX_CERTIFICATE_BYTES};

/// Holds more of [`Own`], for a launcher whose line cannot be changed.
const VARIABLE: &str = "NSVSM_QEMU_OPTIONS";

/// The options that may stand among QEMU's, and are not.
#[derive(Parser)]
#[command(name = "nsvsm qemu", no_binary_name = true, disable_help_flag = true, args_override_self = true)]
struct Own {
    #[command(flatten)]
    loader: LoaderOptions,
    #[command(flatten)]
    pipeline: PipelineOptions,
}

impl Own {
    /// Takes them out of `words`. Those count where the variable has the same.
    fn take(words: &mut Vec<OsString>) -> Result<Self, Failure> {
        let command = Self::command();
        let given = take_own_options(words, |name| {
            let option = command.get_arguments().find(|option| option.get_long() == Some(name))?;
            Some(option.get_action().takes_values())
        });
        let text = env::var_os(VARIABLE).unwrap_or_default().into_string().ok().context("it is not UTF-8");
        let preset = text.and_then(|text| Ok(shell_words::split(&text)?)).context(VARIABLE).or_bad_input()?;
        if let Err(error) = Self::try_parse_from(&preset) {
            eprintln!("note: in ${VARIABLE}");
            error.exit();
        }
        Ok(Self::parse_from(preset.into_iter().map(OsString::from).chain(given)))
    }
}

/// Runs the command if this program was started through a link named `nsvsm-qemu`, or named as QEMU is. A launcher
/// may follow the link first, as AMD's does. Then an option such as `-enable-kvm` shows that QEMU was meant.
pub fn run_as_link() -> Option<Outcome> {
    let mut arguments = env::args_os().peekable();
    let name = Path::new(&arguments.next()?).file_name()?.to_string_lossy().into_owned();
    let first = arguments.peek().and_then(|word| word.to_str()?.strip_prefix('-'));
    let has_qemus_option =
        first.is_some_and(|option| !option.starts_with('-') && !["", "h", "V"].contains(&option));
    (name == "nsvsm-qemu" || name.starts_with("qemu-") || has_qemus_option).then(|| run(arguments.collect()))
}

pub fn run(mut words: Vec<OsString>) -> Outcome {
    let own = Own::take(&mut words)?;
    if let Some(question) = Question::among(&words) {
        return exit_as(question.answer()?);
    }
    let CommandLine { launch, qemu } = CommandLine::parse(&words).or_bad_input()?;
    let daemon = qemu.detach()?;
    let Some(launch) = launch else { return exit_as(qemu.probe(daemon)?) };
    // Only QEMU knows which words name its inputs, so the result may replace no file that any names.
    for word in words.iter().map(|word| word.to_string_lossy()) {
        let names = word.split([',', '=', '"']).chain([&*word]).map(Path::new);
        names.filter(|path| path.is_file()).try_for_each(files::protect)?;
    }
    boot(&launch, &own, &qemu, daemon)
}

fn boot(launch: &Launch, own: &Own, qemu: &RealQemu, daemon: Option<Daemon>) -> Outcome {
    let firmware = files::read_image(launch.firmware.path())?;
    let hashes = launch.measured.as_ref().map(kernel_hashes).transpose()?.flatten();
    let certificates = launch.guest.certificates.as_deref();
    let certificates = certificates.map(|path| files::read(path, MAX_CERTIFICATE_BYTES)).transpose()?;
    let result = own.pipeline.result_file()?;
    let parts = open_parts()?;
    result.clear()?;

    let mut emulator = None;
    let mut signals = None;
    let plan = plan(launch, own.loader, &firmware, hashes).or_cannot("boot", launch.firmware.path());
    let ended = plan.map_err(refused_launch).and_then(|plan| {
        let emulator = emulator.insert(parts.emulator_on(plan, launch.cpu)?);
        launch.guest.configure(&mut emulator.options);
        emulator.options.certificates = certificates;
        own.pipeline.apply(emulator);
        // A signal ends the VM at once, but this process only when it has said why the VM ended.
        signals = Some(Deferral::begin()?);
        exit_as(launch.run(emulator, qemu, daemon)?).map(|()| End::PoweredOff)
    });
    let written = result.write(&ended, emulator.as_ref());
    let outcome = ended.map(drop).map_err(Failure::reported);
    written.map_err(Failure::from).and(outcome)
}

fn kernel_hashes(
    DirectBoot { kernel, initrd, append }: &DirectBoot,
) -> Result<Option<KernelHashes>, Failure> {
    let mut magic = [0; 4];
    if File::open(kernel).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"\x7fELF" {
        return Err(anyhow!("QEMU makes no kernel-hashes of an ELF file")).or_cannot("boot", kernel);
    }
    BootOptions { kernel: Some(kernel.clone()), initrd: initrd.clone(), append: append.clone() }.hashes()
}

fn plan(
    launch: &Launch,
    loader: LoaderOptions,
    bytes: &[u8],
    kernel: Option<KernelHashes>,
) -> anyhow::Result<Plan> {
    let Launch { firmware, guest, .. } = launch;
    let mut plan = match firmware {
        Firmware::Igvm(path) => loader.launch(path, bytes)?,
        Firmware::Ovmf { .. } => {
            let usual = OvmfLaunch::new(launch.vcpus);
            Plan::from_ovmf(
                bytes,
                &OvmfLaunch { signature: launch.cpu, guest_features: guest.features, kernel, ..usual },
            )?
        }
    };
    let in_file = plan.policy.0;
    guest.apply(&mut plan)?;
    if guest.policy.is_none() && plan.policy.0 != in_file {
        eprintln!(
            "note: QEMU ignores the policy in {} and uses {:#x}; give sev-snp-guest policy={in_file:#x}",
            firmware.path().display(),
            plan.policy.0
        );
    }
    if let Firmware::Ovmf { variables: Some(variables), .. } = firmware {
        eprintln!("note: the guest gets a copy of {}, so its changes are not kept", variables.display());
    }
    Ok(plan)
}

fn exit_as(status: ExitStatus) -> Outcome {
    exit_with(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
