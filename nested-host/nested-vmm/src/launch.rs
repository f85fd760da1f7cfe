//! The one way from an image to a guest that has run: launch, enter the sandbox, run, and end.

use crate::certificates;
use crate::clock::{Clock, moment};
use crate::config::{self, Config};
use crate::ending::{Ending, Error};
use crate::kind::Kind;
use crate::machine::{Machine, Parts, PortDevice};
use crate::mailbox::{Challenge, Mailbox};
use crate::memory::{Memory, Region};
use crate::sandbox;
use nested_guest_abi::dedicated::ARENA_SIZE;
use nested_host::{Arena, Event, Guest, Image, LaunchOptions};
use nsvsm_attest::{Evidence, request};
use snp_abi::cpuid::CpuidPage;
use snp_abi::keyed::Endorsement;
use snp_abi::{Gpa, PAGE_SIZE};
use std::io::{self, Write};
use vm_memory::{FileOffset, GuestAddress, MmapRegion};

/// The machine of a guest that has devices, as its kind supplies it.
pub struct Board {
    pub kind: Box<dyn Kind>,
    pub cpus: u8,
    /// The page that the guest was launched with.
    pub cpuid: Box<CpuidPage>,
    pub port_devices: Vec<Box<dyn PortDevice>>,
    /// `None` if the SVSM signs the guest's reports itself.
    pub endorsement: Option<Endorsement>,
}

/// `launch` is the kind's part. It returns no board for a cooperating guest.
pub fn pipeline(
    image: &Image,
    config: Config,
    output: &mut (dyn Write + Send),
    launch: impl FnOnce(LaunchOptions) -> Result<(Guest, Option<Board>), Error>,
) -> Result<Ending, Error> {
    let Config { devices, input, control, challenge, host_data, .. } = config;
    let devices = config::checked(devices)?;
    let is_attested = !image.cooperates() || challenge.evidence.is_some();
    let anchor = is_attested.then(|| request::anchor(&challenge.nonce)).transpose()?;

    let mut options = LaunchOptions::default();
    options.host_data = host_data;
    let before_launch = moment();
    let (guest, board) = launch(options)?;
    sandbox::enter().map_err(Error::io("shut the VMM in"))?;

    let ending = match (board, anchor) {
        (Some(Board { kind, cpus, cpuid, port_devices, endorsement }), Some(anchor)) => {
            let arena = guest.arena()?;
            let parts = Parts {
                backend: &guest,
                kind: &*kind,
                is_dedicated: arena.is_some(),
                memory: arena.map_or_else(|| map_memory(image, &guest), map_arena)?,
                cpus,
                vmsas: guest.launched_vcpus().iter().map(|vcpu| (vcpu.index, vcpu.vmsa)).collect(),
                cpuid,
                clock: Clock::start(before_launch),
                certificates: certificates::table(&anchor, endorsement)?,
                devices,
                port_devices,
                mailbox: Mailbox::new(challenge),
                output,
            };
            Machine::new(parts).map_err(Error::io("set up the devices"))?.run(input, control)?
        }
        (_, anchor) => serve_host_calls(&guest, challenge, anchor, output)?,
    };
    guest.destroy()?;
    Ok(ending)
}

/// All of it is the VMM's to touch, and its addresses are offsets.
fn map_arena(arena: Arena) -> Result<Memory, Error> {
    let mapping = MmapRegion::from_file(FileOffset::new(arena.file, arena.offset), ARENA_SIZE);
    let mapping = mapping.map_err(io::Error::other).map_err(Error::io("map the guest's arena"))?;
    Ok(Memory(vec![Region::new(GuestAddress(0), Gpa(0), mapping).shared_but([])]))
}

fn map_memory(image: &Image, guest: &Guest) -> Result<Memory, Error> {
    let private = image.private_pages();
    let regions = guest.ranges().iter().map(|range| {
        let file = FileOffset::new(guest.shared_memory()?, range.l1.0);
        let mapping = MmapRegion::from_file(file, range.pages as usize * PAGE_SIZE).map_err(io::Error::other);
        let mapping = mapping.map_err(Error::io("map the guest's shared memory"))?;
        let region = Region::new(GuestAddress(range.guest.0), range.l1, mapping);
        Ok(match &private {
            Some(pages) => region.shared_but(pages.iter().map(|page| GuestAddress(page.0))),
            None => region,
        })
    });
    regions.collect::<Result<_, _>>().map(Memory)
}

/// A cooperating guest offers only its report, so the chain is put together here. A later one replaces it.
fn serve_host_calls(
    guest: &Guest,
    Challenge { nonce, mut evidence }: Challenge,
    anchor: Option<Evidence>,
    output: &mut (dyn Write + Send),
) -> Result<Ending, Error> {
    let deliver = |sink: &mut dyn Write, text: &str, action| {
        let written = sink.write_all(text.as_bytes()).and_then(|()| sink.flush());
        written.map_err(|error| io::Error::other(Error::io(action)(error)))
    };
    let mut has_answered = false;
    let status = nested_host::serve(guest, &nonce, |event| {
        match (event, evidence.as_mut().zip(anchor.as_ref())) {
            (Event::Text(text), _) => deliver(output, text, "write the guest's output"),
            (Event::Report(report), Some((sink, anchor))) => {
                has_answered = true;
                deliver(sink, &anchor.clone().with_vmpl_guest(report).to_json(), "write the evidence")
            }
            (Event::Waiting, _) => {
                eprintln!(
                    "note: a Linux guest has this guest's VMPL or L1's other CPUs, so it waits until that one ends"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    })?;
    match status {
        0 if evidence.is_some() && !has_answered => Err(Error::NoEvidence),
        0 => Ok(Ending::PoweredOff),
        _ => Ok(Ending::JobFailed(status)),
    }
}
