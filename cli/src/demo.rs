//! `nsvsm demo`: from the source to a verified chain of evidence, on the emulator.

use crate::boot::{self, CpuOption, Profile};
use crate::failure::{OrBadInput, Outcome, exit_with};
use crate::files::{self, Log, Output};
use anyhow::{Result, ensure};
use artifacts::step;
use clap::{Args, ValueEnum};
use igvm_images::Plan;
use nsvsm_attest::{Choices, Evidence, Policy, Verifier, levels_of_images, parse_report_data, request};
use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;
use vm::{Demo, Host, Machine, Parts, Session};

const SVSM_IMAGE: &str = "svsm.igvm";
const GUEST_IMAGE: &str = "guest.igvm";
const EVIDENCE: &str = "evidence.json";
const POLICY: &str = "policy.toml";
const ROOT: &str = "emulator-root.pem";
const LOG: &str = "console.log";

#[derive(Clone, Copy, ValueEnum)]
enum Guest {
    /// A small no_std program that asks for a report over the nonce.
    Sample,
    /// Debian's own kernel with 2 vCPUs.
    Linux,
    /// The same with a memory key of its own.
    Keyed,
    /// The SVSM's own image as a keyed guest, with the sample guest inside it.
    ThreeLevel,
}

#[derive(Args)]
pub struct Arguments {
    /// The nested guest.
    #[arg(long, value_enum, default_value = "sample")]
    guest: Guest,
    /// What runs the VM [default: standard, or nested for a guest with a key of its own].
    #[arg(long, value_enum, value_name = "PROFILE")]
    host: Option<Profile>,
    #[command(flatten)]
    cpu: CpuOption,
    /// The folder for the images, the evidence, the policy, the emulator's root and the log.
    #[arg(long, value_name = "DIR", default_value = "nsvsm-demo")]
    out: PathBuf,
    /// The challenge: up to 64 bytes, padded with zeros [default: random].
    #[arg(long, value_name = "HEX", value_parser = parse_report_data)]
    nonce: Option<[u8; 64]>,
}

pub fn run(Arguments { guest, host, cpu, out, nonce }: Arguments) -> Outcome {
    let nonce = nonce.map_or_else(request::random_nonce, Ok)?;
    let demo = Demo {
        linux: matches!(guest, Guest::Linux | Guest::Keyed),
        keyed: matches!(guest, Guest::Keyed | Guest::ThreeLevel),
    };
    let is_nested = Profile::is_nested(host, demo.keyed).or_bad_input()?;
    let parts = boot::open_parts()?;
    let _folder = files::folder(&out)?;
    let output = |name| Output::new(&out.join(name));
    let inputs = [output(SVSM_IMAGE)?, output(GUEST_IMAGE)?, output(POLICY)?, output(ROOT)?];
    let evidence_file = output(EVIDENCE)?;
    let log = output(LOG)?;
    evidence_file.clear()?;

    let svsm_image = parts.svsm_image()?;
    let guest_image = demo.image(&parts)?;
    // The policy comes from the image files alone, before anything has run.
    let svsm = Plan::from_igvm(&svsm_image)?;
    let innermost = Plan::from_igvm(&guest_image)?;
    let mut plans = vec![&svsm; if demo.has_three_levels() { 2 } else { 1 }];
    plans.push(&innermost);
    let choices = Choices { allow_keyed: demo.keyed, ..Choices::default() };
    let policy = Policy::write(&levels_of_images(&plans, choices)?, Some(&nonce));
    let mut emulator = parts.emulator_on(svsm, cpu.signature())?;
    emulator.options.nested = is_nested;
    let root = emulator.root_pem();
    let contents = [&svsm_image[..], &guest_image, policy.as_bytes(), root.as_bytes()];
    files::write_all(&inputs.iter().zip(contents).collect::<Vec<_>>())?;

    let mut machine = Machine::new(Host::Emulated(Box::new(emulator)));
    machine.vcpus = demo.vcpus(is_nested);
    let evidence = collect_evidence(&parts, &machine, demo, guest_image, &nonce, &Log::start(log)?)?;
    evidence_file.write(&evidence)?;

    let verifier = Verifier::new(SystemTime::now()).trust_root(root.as_bytes())?;
    let mut stdout = io::stdout();
    match verifier.verify(&Evidence::parse(&evidence)?, &Policy::parse(policy.as_bytes())?) {
        Ok(verified) => write!(stdout, "\n{verified}")?,
        Err(refusal) => {
            write!(stdout, "\n{refusal}")?;
            return exit_with(1);
        }
    }
    let [evidence, policy, root] =
        [EVIDENCE, POLICY, ROOT].map(|name| boot::quote(out.join(name).as_os_str()));
    writeln!(
        stdout,
        "\nThis chain is emulated: its root is the emulator's test root, not AMD's. To verify it again:"
    )?;
    let nsvsm = boot::quote(&env::args_os().next().unwrap_or_else(|| "nsvsm".into()));
    Ok(writeln!(stdout, "  {nsvsm} attest verify {evidence} --policy {policy} --trust-root {root}")?)
}

fn collect_evidence(
    parts: &Parts,
    machine: &Machine,
    demo: Demo,
    image: Vec<u8>,
    nonce: &[u8; 64],
    log: &Log,
) -> Result<Vec<u8>> {
    let l1 = boot::stock_l1(parts)?;
    let job = demo.job(parts, &l1, image, &hex::encode(nonce))?;
    let mut session = Session::new(machine);
    session.timeout = Some(boot::DEFAULT_TIMEOUT);
    // A kernel's log is too long for the terminal.
    let mut console: Box<dyn Write> =
        if demo.linux || demo.keyed { Box::new(log) } else { Box::new(io::stderr()) };
    session.log = Box::new(log);

    let mut evidence = Vec::new();
    let title = "Booting the SVSM, OVMF and Linux on the emulator, and launching the guest";
    let status = step(title, || session.run(&l1, &job, &mut evidence, &mut console))?;
    ensure!(status == 0, "launching the guest in L1 failed with status {status}; see {LOG} in the folder");
    Ok(evidence)
}
