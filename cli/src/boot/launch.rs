//! The boot itself: the machine, what runs on it, and the files that record the run.

use super::pipeline::{ResultFile, refused_launch};
use super::profile::{HostName, Profile};
use super::{Arguments, Firmware, open_parts, quote, stock_l1};
use crate::document::value_name;
use crate::failure::{Failure, OrBadInput, Outcome, bad_input, exit_with};
use crate::files::{self, Log, Output, Relay, StateFile};
use igvm_images::SecureBootKeys;
use std::io::{self, Write};
use std::path::PathBuf;
use vm::{Boot, Disk, End, Host, Job, Machine, Parts, Session, StockL1};

/// All that the user named, read and claimed.
struct Inputs {
    job: Option<Job>,
    state: Option<StateFile>,
    disks: Vec<Disk>,
    log: Option<Output>,
    trace: Option<Output>,
}

/// What a run leaves behind, however far it gets.
#[derive(Default)]
struct Remains {
    machine: Option<Machine>,
    trace: Option<Relay>,
}

pub fn run(mut arguments: Arguments) -> Outcome {
    // Every mistake is reported before anything is fetched or built.
    arguments.check().or_bad_input()?;
    let job = arguments.job()?;
    let state = arguments.tpm.state_file()?;
    let kept_image = state.as_ref().map(StateFile::image).filter(|image| image.exists());
    arguments.image = arguments.image.take().or(kept_image);
    let image = arguments.image.as_deref();
    let bytes = image.map(files::read_image).transpose()?;
    let disks = arguments.disk.iter().map(|disk| disk.check(true)).collect::<Result<_, _>>()?;
    arguments.kernel.iter().chain(&arguments.initrd).try_for_each(|path| files::protect(path))?;
    let output = |path: &Option<PathBuf>| path.as_deref().map(Output::new).transpose();
    let log = output(&arguments.log).map_err(Failure::into_bad_input)?;
    let trace = output(&arguments.trace)?;
    let exit_counts = output(&arguments.exit_counts)?;
    let mut result = arguments.pipeline.result_file()?;
    if result.is_wanted() {
        // The chip is the last of the inputs.
        open_parts()?;
        result.clear()?;
    }
    result.host = if arguments.hardware { "hardware".into() } else { value_name(arguments.host) };
    result.emulated = !arguments.hardware;

    let mut remains = Remains::default();
    let firmware = image.zip(bytes).map(|(image, bytes)| arguments.firmware(image, bytes)).transpose();
    let ended = firmware.map_err(refused_launch).and_then(|firmware| {
        launch(&arguments, firmware, Inputs { job, state, disks, log, trace }, &mut result, &mut remains)
    });
    let emulator = match remains.machine.as_ref().map(|machine| &machine.host) {
        Some(Host::Emulated(emulator)) => Some(&**emulator),
        _ => None,
    };
    let written = result.write(&ended, emulator);
    let traced = remains.trace.map(Relay::finish).transpose();
    let counts = exit_counts.zip(emulator.and_then(|emulator| emulator.exit_counts()));
    let counted = counts.map(|(output, text)| output.write(text.as_bytes())).transpose();
    let outcome = ended
        .and_then(|end| if let End::CommandExited { status } = end { exit_with(status) } else { Ok(()) });
    // A file that was lost is named however the VM ended.
    let lost = [written.err(), traced.err(), counted.err()].into_iter().flatten();
    lost.fold(outcome, |outcome, error| {
        if let Err(earlier) = outcome {
            earlier.report();
        }
        Err(error.into())
    })
}

fn launch(
    arguments: &Arguments,
    firmware: Option<Firmware>,
    Inputs { job, state, disks, log, trace }: Inputs,
    result: &mut ResultFile,
    remains: &mut Remains,
) -> Result<End, Failure> {
    let hardware = arguments.hardware.then(|| arguments.probe_hardware()).transpose()?;
    result.emulated |= hardware.as_ref().is_some_and(|(qemu, _)| qemu.is_emulator());
    let parts = open_parts()?;

    // Without nested run, only another vCPU can take one back from a guest.
    let is_svsm = firmware.as_ref().is_none_or(|(_, plan)| plan.boot_parameters().is_some());
    let vcpus = arguments
        .smp
        .unwrap_or(if is_svsm && arguments.host == HostName::Emulated(Profile::Standard) { 2 } else { 1 });
    let keys = firmware.as_ref().map_or(arguments.tpm.default_keys(), |(_, plan)| plan.secure_boot());
    let (host, image) = match hardware {
        Some(found) => arguments.hardware_host(&parts, found, firmware)?,
        None => arguments.software_host(&parts, firmware)?,
    };
    let machine = remains.machine.insert(Machine::new(host));
    if keys == Some(SecureBootKeys::Microsoft) && !arguments.boots_disk() {
        machine.shim = Some(StockL1::shim(&parts)?);
    }
    if let Some(state) = state {
        state.prepare(arguments.image.is_none().then_some(image.as_slice()))?;
        machine.state = Some(state.place);
    }
    machine.vcpus = vcpus;
    machine.memory = arguments.memory;
    machine.disks = disks;
    machine.qemu_arguments.clone_from(&arguments.qemu_arguments);
    let log = log.map(Log::start).transpose()?;
    remains.trace =
        trace.filter(|_| !arguments.dry_run).map(Log::start).transpose()?.map(Relay::start).transpose()?;
    if let Host::Emulated(emulator) = &mut machine.host {
        emulator.options.trace = remains.trace.as_ref().map(Relay::path).or(arguments.trace.clone());
    }
    start(arguments, &parts, machine, &image, job, log.as_ref(), result)
}

fn start(
    arguments: &Arguments,
    parts: &Parts,
    machine: &Machine,
    image: &[u8],
    job: Option<Job>,
    log: Option<&Log>,
    result: &mut ResultFile,
) -> Result<End, Failure> {
    let mut session = Session::new(machine);
    let default = if arguments.boots_stock_l1() { "" } else { "console=ttyS0" };
    session.append = arguments.append.as_deref().unwrap_or(default).into();
    session.timeout = arguments.timeout();
    if let Some(log) = log {
        session.log = Box::new(log);
    }

    let needs_l1 = arguments.kernel.is_none() && (arguments.initrd.is_some() || arguments.boots_stock_l1());
    let mut l1 = needs_l1.then(|| stock_l1(parts)).transpose()?;
    let has_room = machine.memory >= Machine::DEFAULT_MEMORY;
    if let Some(l1) = &mut l1
        && (arguments.containers || (arguments.host == HostName::Emulated(Profile::Nested) && has_room))
    {
        let root = match &machine.host {
            Host::Hardware(_) => None,
            Host::Emulated(emulator) => Some(emulator.root_pem()),
            _ => return bad_input("--containers needs SEV-SNP, which --host plain lacks"),
        };
        session.pool = StockL1::pool_arguments(machine.memory, true);
        l1.add_network(parts)?;
        l1.add_builder(image, root.as_deref())?;
    }
    result.hold_signals()?;
    if let Some((l1, job)) = l1.as_ref().zip(job) {
        return Ok(End::CommandExited {
            status: session.run(l1, &job, &mut io::stdout(), &mut io::stderr())?,
        });
    }
    let kernel = arguments.kernel.clone().or(l1.as_ref().map(StockL1::kernel));
    let boot = match (&l1, &kernel) {
        (Some(l1), _) if arguments.boots_stock_l1() => Boot::Shell(l1),
        (_, Some(kernel)) => Boot::Linux(kernel, arguments.initrd.as_deref()),
        (_, None) => Boot::Disk,
    };
    if arguments.dry_run {
        let words: Vec<_> = session.command_line(&boot)?.iter().map(|word| quote(word)).collect();
        writeln!(io::stdout(), "{}", words.join(" "))?;
    } else {
        session.console(&boot)?;
    }
    Ok(End::PoweredOff)
}
