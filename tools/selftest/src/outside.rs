//! The side outside the VM: boots L1 as often as the scenarios need, and follows their progress.

use crate::progress::Progress;
use crate::scenarios::{Scenario, dedicated};
use anyhow::{Result, anyhow};
use igvm_images::Plan;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::Duration;
use vm::{Host, Job, Machine, Parts, Session, StockL1};

const BOOT_TIMEOUT: Duration = Duration::from_secs(600);

/// Hears of each scenario as it ends, with the reason if it has failed.
pub type Listener<'a> = dyn FnMut(&Scenario, Option<&str>) -> io::Result<()> + 'a;

/// Runs the scenarios on the emulator. `log` gets the console and the kernel's log of every boot.
pub fn run_outside(
    scenarios: Vec<&'static Scenario>,
    parts: &Parts,
    l1: &StockL1,
    log: &mut dyn Write,
    listener: &mut Listener<'_>,
) -> Result<()> {
    let probe = parts.elf("nested-guest", "probe-guest")?;
    let plan = Plan::from_igvm(&parts.svsm_image()?)?;
    let linux =
        scenarios.iter().any(|it| it.name == dedicated::NAME).then(|| dedicated::image(parts)).transpose()?;
    let mut waiting = VecDeque::from(scenarios);
    while let Some(&&Scenario { nested, .. }) = waiting.front() {
        let mut emulator = parts.emulator(plan.clone())?;
        emulator.options.dishonest = true;
        emulator.options.nested = nested;
        let mut machine = Machine::new(Host::Emulated(Box::new(emulator)));
        machine.vcpus = 2;
        // The scenarios need little, and a boot validates all of it.
        machine.memory = 1 << 30;
        let on_this_host = waiting.iter().take_while(|scenario| scenario.nested == nested);
        let names: Vec<_> = in_one_boot(on_this_host.copied()).map(|scenario| scenario.name).collect();
        let mut job = Job::new(format!(
            "insmod /lib/modules/nested_svsm_test.ko && nsvsm selftest --inside probe {}",
            names.join(" ")
        ));
        job.add_file("probe", probe.clone())?;
        if let Some(linux) = linux.as_ref().filter(|_| names.contains(&dedicated::NAME)) {
            job.add_file(dedicated::IMAGE, linux.clone())?;
        }
        let mut session = Session::new(&machine);
        session.pool = StockL1::pool_arguments(machine.memory, true);
        session.timeout = Some(BOOT_TIMEOUT);
        session.log = Box::new(&mut *log);
        let mut boot = Boot { waiting: &mut waiting, listener, last: None, line: Vec::new() };
        let end = session.run(l1, &job, &mut boot, &mut io::stderr());
        boot.end(end)?;
    }
    Ok(())
}

/// Those before a reboot is needed.
fn in_one_boot<'a>(scenarios: impl Iterator<Item = &'a Scenario>) -> impl Iterator<Item = &'a Scenario> {
    let mut spent_vmpls = 0;
    scenarios.take_while(move |scenario| {
        let has_room = spent_vmpls < 2;
        spent_vmpls += scenario.spent_vmpls;
        has_room
    })
}

/// Reads one VM's output as it comes.
struct Boot<'a, 'b> {
    /// The first is running.
    waiting: &'a mut VecDeque<&'static Scenario>,
    listener: &'a mut Listener<'b>,
    /// `None` while the VM boots.
    last: Option<Progress>,
    line: Vec<u8>,
}

impl Boot<'_, '_> {
    fn note(&mut self, progress: Progress) -> io::Result<()> {
        self.last = Some(progress.clone());
        match progress {
            Progress::Passed => self.record(None),
            Progress::Failed(reason) => self.record(Some(&reason)),
            Progress::Started | Progress::ExpectEnd(_) => Ok(()),
        }
    }

    fn record(&mut self, failure: Option<&str>) -> io::Result<()> {
        self.waiting.pop_front().map_or(Ok(()), |scenario| (self.listener)(scenario, failure))
    }

    /// Settles the scenario that was running when the VM ended, if one was.
    fn end(mut self, end: Result<u8>) -> Result<()> {
        let end = end.map_or_else(|error| format!("{error:#}"), |status| format!("L1 exited with {status}"));
        let mut said = end.lines().next().unwrap_or_default().split([' ', ':', ',']);
        let was_expected = match &self.last {
            None => return Err(anyhow!("no scenario started: {end}")),
            Some(Progress::Passed | Progress::Failed(_)) => return Ok(()),
            Some(Progress::Started) => false,
            Some(Progress::ExpectEnd(words)) => words.split(' ').all(|word| said.any(|one| one == word)),
        };
        Ok(self.record((!was_expected).then_some(&end))?)
    }
}

impl Write for Boot<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            if byte != b'\n' {
                self.line.push(byte);
            } else if let Some(progress) =
                Progress::parse(&String::from_utf8_lossy(&std::mem::take(&mut self.line)))
            {
                self.note(progress)?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
