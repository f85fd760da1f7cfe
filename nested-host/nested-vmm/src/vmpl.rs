//! `vmpl` guests: those that cooperate, and Linux guests, whose image describes their board.

use crate::config::Config;
use crate::cpuid;
use crate::ending::{Ending, Error};
use crate::kind::VmplKind;
use crate::launch::{Board, pipeline};
use nested_host::{Entry, Guest, Image};
use std::io::Write;
use std::num::NonZeroU8;

/// Launches the guest, runs it to its end and tears it down. Its console goes to `output`, without control
/// characters.
///
/// Before the guest runs, the calling thread enters a sandbox for good. After that it can write to the files that it has open, and
/// exit. Call this before starting any other thread, since those would stay outside.
pub fn run(image: &Image, config: Config, output: &mut (dyn Write + Send)) -> Result<Ending, Error> {
    let cpus = config.cpus.or(image.is_relocatable().then_some(1));
    let told =
        cpus.filter(|_| image.is_relocatable()).map(|cpus| image.clone().with_cpus(cpus)).transpose()?;
    let image = told.as_ref().unwrap_or(image);
    let entry = image.entry()?;
    pipeline(image, config, output, |mut options| {
        if image.cooperates() {
            return Ok((Guest::launch(image, &options)?, None));
        }
        let board = image.board().ok_or(Error::UnknownBoard)?;
        let most = board.cpus;
        let cpus =
            Some(cpus.unwrap_or(most)).filter(|cpus| (1..=most).contains(cpus)).ok_or(Error::Cpus(most))?;
        options.dedicated_cpus = NonZeroU8::new(cpus).filter(|_| entry == Some(Entry::Dedicated));
        let cpuid = match options.dedicated_cpus {
            Some(_) => cpuid::page_for_any_ids(cpus),
            None => cpuid::page(board.listed_cpus(cpus)),
        };
        options.cpuid = Some(cpuid.clone());
        let board =
            Board { kind: Box::new(VmplKind), cpus, cpuid, port_devices: Vec::new(), endorsement: None };
        Ok((Guest::launch(image, &options)?, Some(board)))
    })
}
