//! The kit for real hardware: it puts the same questions to a host and to the emulator, and records both answers.

mod demos;
mod guests;
mod hosts;
mod record;

pub use hosts::Hosts;
pub use record::{Answer, Comparison, Ending, Platform, Record};

use anyhow::{Result, bail};
use conformance::CASES;
use std::io::Write;
use vm::Demo;

/// Those that the `standard` profile can run: the name, whether the guest is Linux, and the rule.
const DEMOS: [(&str, bool, &str); 2] = [
    ("demo-sample", false, "The SVSM, L1 and the sample guest give a chain with the predicted digests."),
    ("demo-linux", true, "The SVSM, L1 and a Linux guest give a chain with the predicted digests."),
];

#[derive(Clone, Copy)]
enum Subject {
    Guest(&'static conformance::Case),
    Demo(Demo),
}

/// One question.
pub struct Case {
    /// As the command line takes it.
    pub name: String,
    /// What the emulator holds to, in one sentence.
    pub rule: &'static str,
    subject: Subject,
}

/// Those with these names, or all if there is none. The simplest come first.
pub fn select(names: &[String]) -> Result<Vec<Case>> {
    let guests =
        CASES.iter().map(|case| Case { name: case.name(), rule: case.rule, subject: Subject::Guest(case) });
    let demos = DEMOS.map(|(name, linux, rule)| Case {
        name: name.into(),
        rule,
        subject: Subject::Demo(Demo { linux, keyed: false }),
    });
    let mut cases = Vec::from_iter(guests.chain(demos));
    if let Some(unknown) = names.iter().find(|name| cases.iter().all(|case| case.name != **name)) {
        bail!("there is no case {unknown:?}; `nsvsm selftest --hardware --list` names them");
    }
    cases.retain(|case| names.is_empty() || names.contains(&case.name));
    Ok(cases)
}

impl Case {
    /// Asks the emulator, and then the host. A VM that fails is an answer, and no error. Consoles go to `log`.
    pub fn compare(&self, hosts: &Hosts, log: &mut dyn Write) -> Result<Comparison> {
        writeln!(log, "Case {}", self.name)?;
        let (expected, [emulator, host]) = match self.subject {
            Subject::Guest(case) => guests::ask(case, hosts, log)?,
            Subject::Demo(demo) => (Ending::Finished, demos::ask(demo, hosts, log)?),
        };
        Ok(Comparison::new(self.name.clone(), self.rule, expected, emulator, host))
    }
}
