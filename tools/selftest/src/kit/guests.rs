//! A conformance guest on both hosts.

use super::hosts::{Hosts, timed};
use super::record::{Answer, Ending};
use anyhow::{Context, Result};
use artifacts::Scratch;
use conformance::{Case, Guest, Report};
use std::fs;
use std::io::Write;
use std::time::Duration;
use vm::{Hardware, Machine, Session};

/// The slowest guest takes about a second on the emulator.
const TIMEOUT: Duration = Duration::from_secs(30);

/// How the guest should end, and the emulator's and the host's answers.
pub fn ask(case: &Case, hosts: &Hosts, log: &mut dyn Write) -> Result<(Ending, [Answer; 2])> {
    let guest = (case.guest)().with_vmsa(hosts.qemu.vmsa_placement().unwrap_or_default());
    let plan = guest.plan();
    let scratch = Scratch::new("kit")?;
    let image = scratch.path().join("guest.igvm");
    fs::write(&image, plan.to_igvm()?).with_context(|| format!("cannot write {}", image.display()))?;
    let hardware = Hardware::new(hosts.qemu.clone(), hosts.encryption, image, &plan);
    let [emulator, host] = hosts.machines(hardware, guest.vcpus, *Machine::MEMORY.start())?;
    let expected = if guest.death.is_some() { Ending::Died } else { Ending::Finished };
    Ok((expected, [answer(&guest, &emulator, log)?, answer(&guest, &host, log)?]))
}

fn answer(guest: &Guest, machine: &Machine, log: &mut dyn Write) -> Result<Answer> {
    let mut serial = Vec::new();
    let mut session = Session::new(machine);
    session.timeout = Some(TIMEOUT);
    session.log = Box::new(&mut serial);
    let (ended, otherwise) = timed(TIMEOUT, || session.unattended());
    log.write_all(&serial)?;
    let report = Report::parse(&String::from_utf8_lossy(&serial));
    let results = report.as_ref().map(|report| guest.results(report)).unwrap_or_default();
    // Hosts differ in what they make of the termination request that follows.
    if report.is_some_and(|report| report.has_finished) {
        return Ok(Answer::new(Ending::Finished, results));
    }
    Ok(Answer { detail: ended.err().map(|error| format!("{error:#}")), ..Answer::new(otherwise, results) })
}
