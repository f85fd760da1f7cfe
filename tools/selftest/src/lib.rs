//! The scenarios of `nsvsm selftest`. They run inside L1, as root, with `nested_svsm_test` loaded.
//!
//! Most bypass the driver and call the SVSM directly, so that they can be as dishonest as any L1. The guest
//! is `probe-guest`, which does as it is told, so it can be dishonest too.
//!
//! [`kit`] is `nsvsm selftest --hardware`, which judges the host instead.

#![deny(missing_docs)]

mod check;
pub mod kit;
mod l1;
mod outside;
mod progress;
mod puppet;
mod rig;
mod scenarios;
mod subject;

pub use outside::{Listener, Verdict, run_outside};
pub use scenarios::{Scenario, select};

use anyhow::Result;
use progress::Progress;
use rig::Rig;

/// Runs scenarios in order and prints their progress.
pub fn run_inside(scenarios: &[&Scenario], probe_elf: Vec<u8>) -> Result<()> {
    let mut rig = Rig::open(probe_elf)?;
    for scenario in scenarios {
        Progress::Started.announce()?;
        let result = (scenario.run)(&rig);
        rig.reset(result.is_err());
        result
            .map_or_else(|error| Progress::Failed(format!("{error:#}")), |()| Progress::Passed)
            .announce()?;
    }
    Ok(())
}
