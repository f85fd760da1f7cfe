//! A Linux guest on dedicated vCPUs, whose devices L1 serves through an arena.

use super::SECRET;
use super::memory::forbidden_read;
use crate::rig::{Actor, PAGE, Rig};
use anyhow::{Context, Result, ensure};
use nested_host::{Error, Inspector, arena_of, running_guests};
use snp_abi::{Gpa, Page};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::process::{Command, Stdio};
use vm::{Job, LinuxRecipe, Parts, StockGuest};

pub const NAME: &str = "dedicated-hidden";
/// In L1's working directory.
pub const IMAGE: &str = "linux.igvm";

/// A guest that sends the secret through its console, and waits. The line's end reuses the start of the buffer.
pub fn image(parts: &Parts) -> Result<Vec<u8>> {
    let recipe = LinuxRecipe {
        job: Some(Job::new(format!("echo '    {}'; sleep 600", str::from_utf8(&SECRET)?))),
        append: StockGuest::QUICK,
        cpus: Some(1),
        ..LinuxRecipe::default()
    };
    Ok(recipe.build(Some(&StockGuest::prepare(parts)?))?.plan.to_igvm()?)
}

fn pages(ranges: &[Range<Gpa>]) -> impl Iterator<Item = Gpa> {
    ranges.iter().flat_map(|range| (range.start.0..range.end.0).step_by(PAGE as usize).map(Gpa))
}

fn has_secret(page: &Page) -> bool {
    page.windows(SECRET.len()).any(|bytes| bytes == SECRET)
}

pub fn hidden(rig: &Rig) -> Result<()> {
    let mut vmm = Command::new("nsvsm").args(["guest", "run", IMAGE]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(vmm.stdout.take().context("the VMM has no output")?).lines();
    let said = lines.next().context("the guest printed nothing")??;
    ensure!(said.trim().as_bytes() == SECRET, "the guest printed {said:?}");

    // L1 finds the secret in the rings, so the host would too if it could read them.
    let mut is_in_rings = false;
    for page in pages(&arena_of(vmm.id())) {
        let (masks, is_shared) = rig.inspect(page)?;
        ensure!(!is_shared, "the host can read the arena at {page}");
        ensure!(masks[2].is_empty() != masks[3].is_empty(), "the arena at {page} has the masks {masks:?}");
        is_in_rings = is_in_rings || has_secret(&rig.read(page)?);
    }
    ensure!(is_in_rings, "the secret did not go through the arena");

    let guest = running_guests()?.into_iter().find(|it| it.pid == vmm.id()).context("the guest has ended")?;
    let mut shared = 0;
    for page in pages(&guest.window) {
        let (masks, is_shared) = rig.inspect(page)?;
        ensure!(masks[1].is_empty(), "L1 has {:?} on the guest's page {page}", masks[1]);
        ensure!(
            !is_shared || !has_secret(&rig.l1.read_as_host(page)?),
            "the host reads the secret at {page}"
        );
        shared += usize::from(is_shared);
    }
    ensure!(shared > 0, "the guest has no GHCB");
    let image = guest.window.last().context("the guest has no memory")?.start;
    ensure!(matches!(Inspector::attach(vmm.id()), Err(Error::NotDebuggable)), "a debug command worked");
    forbidden_read(rig, image)
}
