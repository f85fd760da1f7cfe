//! The side outside the VM: boots L1 as often as the scenarios need, and follows their progress.

use crate::progress::Progress;
use crate::scenarios::{Scenario, dedicated};
use anyhow::{Result, anyhow};
use igvm_images::Plan;
use serde::Serialize;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::Duration;
use vm::{Host, Job, Machine, Parts, Session, StockL1};

const BOOT_TIMEOUT: Duration = Duration::from_secs(600);

/// How a scenario ended.
#[derive(Serialize)]
#[serde(tag = "status", content = "message", rename_all = "kebab-case")]
pub enum Verdict {
    /// Its claim held.
    Passed,
    /// Its claim did not hold, for this reason.
    Failed(String),
    /// It came to no verdict, as when its VM dies.
    Error(String),
}

impl Verdict {
    /// `None` exactly if it passed.
    pub fn message(&self) -> Option<&str> {
        match self {
            Self::Passed => None,
            Self::Failed(message) | Self::Error(message) => Some(message),
        }
    }
}

/// Hears of each scenario as it ends, in the order in which they were given.
pub type Listener<'a> = dyn FnMut(Verdict) -> io::Result<()> + 'a;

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
        let mut boot = Boot { waiting: &mut waiting, listener, is_heard: true, last: None, line: Vec::new() };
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
    /// False once the listener has failed. Further boots would then be in vain.
    is_heard: bool,
    /// `None` while the VM boots.
    last: Option<Progress>,
    line: Vec<u8>,
}

impl Boot<'_, '_> {
    fn note(&mut self, progress: Progress) -> io::Result<()> {
        self.last = Some(progress.clone());
        match progress {
            Progress::Passed => self.record(Verdict::Passed),
            Progress::Failed(reason) => self.record(Verdict::Failed(reason)),
            Progress::Started | Progress::ExpectEnd(_) => Ok(()),
        }
    }

    fn record(&mut self, verdict: Verdict) -> io::Result<()> {
        let heard = self.waiting.pop_front().map_or(Ok(()), |_| (self.listener)(verdict));
        heard.inspect_err(|_| self.is_heard = false)
    }

    /// Settles the scenario that was running when the VM ended, if one was.
    fn end(mut self, end: Result<u8>) -> Result<()> {
        if !self.is_heard {
            return end.map(drop);
        }
        let end = end.map_or_else(|error| format!("{error:#}"), |status| format!("L1 exited with {status}"));
        let mut said = end.lines().next().unwrap_or_default().split([' ', ':', ',']);
        let was_expected = match &self.last {
            None => return Err(anyhow!("no scenario started: {end}")),
            Some(Progress::Passed | Progress::Failed(_)) => return Ok(()),
            Some(Progress::Started) => false,
            Some(Progress::ExpectEnd(words)) => words.split(' ').all(|word| said.any(|one| one == word)),
        };
        Ok(self.record(if was_expected { Verdict::Passed } else { Verdict::Error(end) })?)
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
