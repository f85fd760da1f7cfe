//! Who can reach a page, and what is in it when it changes hands.

use super::SECRET;
use crate::check::{equal, refused, refused_with};
use crate::progress::Progress;
use crate::puppet::{Puppet, reply};
use crate::rig::{Actor, Rig};
use crate::subject::{Subject, one_page};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nested_guest_abi::probe::{Action, MARKER, NEXT_ORDER, Order};
use snp_abi::firmware::{Command, Status};
use snp_abi::nested::RunExit;
use snp_abi::report::GuestPolicy;
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, PAGE_SIZE, Page, Permissions, Vmpl};
use std::sync::mpsc;
use std::thread;
use zerocopy::IntoBytes;

const ZEROS: Page = [0; PAGE_SIZE];

fn holds_secret(actor: &impl Actor, page: Gpa) -> Result<bool> {
    Ok(actor.read::<[u8; 32]>(page)? == SECRET)
}

pub fn validate_twice(rig: &Rig) -> Result<()> {
    let own = rig.page_with(SECRET)?;
    refused_with(rig.pvalidate(own, true), SvsmStatus::FAIL_UNCHANGED)?;
    equal(holds_secret(rig, own)?, true)?;

    let guest = Puppet::launch(rig)?;
    let page = guest.store(0, SECRET)?;
    refused_with(guest.pvalidate(page, true), SvsmStatus::FAIL_UNCHANGED)?;
    equal(holds_secret(&guest, page)?, true)
}

pub fn validate_zeroes(rig: &Rig) -> Result<()> {
    let own = rig.page_with([0xa5u8; PAGE_SIZE])?;
    rig.pvalidate(own, false)?;
    rig.pvalidate(own, true)?;
    equal(rig.read::<Page>(own)?, ZEROS)?;

    let subject = Subject::new(rig)?;
    let planted = subject.spare_page(0);
    rig.write(planted, [0xa5u8; PAGE_SIZE])?;
    let guest = Puppet::start(subject)?;
    guest.pvalidate(planted, true)?;
    equal(guest.read::<Page>(planted)?, ZEROS)
}

pub fn window_closed(rig: &Rig) -> Result<()> {
    let subject = Subject::new(rig)?;
    let pages: Vec<_> = subject.pages().chain([subject.context]).collect();
    let readable = || pages.iter().map(|page| rig.can_read(*page).map(usize::from)).sum::<Result<usize>>();
    equal(readable()?, pages.len())?;
    subject.begin()?;
    equal(readable()?, 0)?;
    subject.update(&subject.plan.pages)?;
    subject.finish()?;
    let guest = Puppet::new(subject, Action::Obey)?;
    guest.store(0, SECRET)?;
    equal(readable()?, 0)
}

pub fn planted_permission(rig: &Rig) -> Result<()> {
    let spy = Puppet::launch(rig)?;
    let victim = Subject::new(rig)?;
    let targets = [victim.window.start, victim.spare_page(0), victim.context];
    for page in targets {
        equal(rig.grant(page, Vmpl::Vmpl2, Permissions::all())?, RmpStatus::SUCCESS)?;
        equal(spy.can_read(page)?, true)?;
    }
    let victim = Puppet::start(victim)?;
    victim.store(0, SECRET)?;
    targets.into_iter().try_for_each(|page| equal(spy.can_read(page)?, false))
}

pub fn stop_spinning_guest(rig: &Rig) -> Result<()> {
    let subject = Subject::new(rig)?;
    subject.launch()?;
    let guest: &Subject = &*Puppet::new(subject, Action::Spin)?;
    let vmpl = guest.status()?.asid;
    let (slices, spinning) = mpsc::channel();
    let ended = thread::scope(|threads| {
        let runner = threads.spawn(move || -> Result<()> {
            for _ in 0..10_000 {
                equal(guest.run_watched(vmpl, &reply(&[]))?.exit, RunExit::PREEMPTED)?;
                slices.send(())?;
            }
            Ok(())
        });
        spinning.recv()?;
        guest.decommission()?;
        runner.join().map_err(|_| anyhow!("the vCPU's thread panicked"))
    })?;
    refused(ended)?;
    guest.take_all()?;
    refused(guest.run(&reply(&[]))).map(drop)
}

pub fn take_live_memory(rig: &Rig) -> Result<()> {
    let guest = Puppet::launch(rig)?;
    let page = guest.store(0, SECRET)?;
    for range in
        [one_page(page), one_page(guest.spare_page(1)), one_page(guest.context), guest.window.clone()]
    {
        refused(guest.take(&range))?;
    }
    equal((rig.can_read(page)?, holds_secret(&guest, page)?), (false, true))
}

pub fn teardown_zeroes(rig: &Rig) -> Result<()> {
    let plan = rig.plan()?;
    for _ in 0..2 {
        let subject = Subject::of(rig, plan.clone())?;
        rig.write(subject.spare_page(1), SECRET)?;
        let guest = Puppet::start(subject)?;
        guest.store(0, SECRET)?;
        guest.destroy()?;
        guest.pages().chain([guest.context]).try_for_each(|page| equal(rig.read::<Page>(page)?, ZEROS))?;
    }
    Ok(())
}

pub fn vmpl_reuse(rig: &Rig) -> Result<()> {
    let first = Puppet::launch(rig)?;
    let page = first.store(0, SECRET)?;
    equal(first.grant(page, Vmpl::Vmpl3, Permissions::READ)?, RmpStatus::SUCCESS)?;
    equal([rig.is_open(page, 2)?, rig.is_open(page, 3)?], [true; 2])?;
    first.destroy()?;
    for heir in [Puppet::launch(rig)?, Puppet::launch(rig)?] {
        equal(heir.can_read(page)?, false)?;
        first.pages().try_for_each(|page| equal(rig.is_open(page, heir.vmpl())?, false))?;
    }
    Ok(())
}

pub fn parked_guests(rig: &Rig) -> Result<()> {
    let guests = (0..5).map(|_| Puppet::launch(rig)).collect::<Result<Vec<_>>>()?;
    let pages = guests.iter().map(|guest| guest.store(0, guest.context)).collect::<Result<Vec<_>>>()?;
    for (guest, own) in guests.iter().zip(&pages) {
        equal(guest.read::<Gpa>(*own)?, guest.context)?;
        pages.iter().try_for_each(|page| equal(guest.can_read(*page)?, page == own))?;
    }
    Ok(())
}

fn debug_read(guest: &Subject, page: Gpa) -> Result<Page> {
    let copy = guest.rig.page()?;
    guest.rig.command(Command::DBG_DECRYPT, [guest.context, page, copy])?;
    guest.rig.read(copy)
}

/// A guest that has filled its free memory with [`MARKER`], a value that L1 did not send it.
fn marked_guest(rig: &Rig, policy: GuestPolicy) -> Result<Puppet<'_>> {
    let mut subject = Subject::new(rig)?;
    subject.plan.policy |= policy;
    subject.launch()?;
    Puppet::new(subject, Action::Mark)
}

/// How many pages that L1 can read, in the pool and by debug commands, hold a run of the marker.
fn marked_pages_in_sight(guest: &Subject) -> Result<usize> {
    let is_marked = |page: &Page| page.chunks(64).any(|run| run == [MARKER; 8].as_bytes());
    let mut found = 0;
    for page in guest.pages() {
        match debug_read(guest, page) {
            Ok(contents) => found += usize::from(is_marked(&contents)),
            refusal => drop(refused(refusal)?),
        }
    }
    for page in guest.rig.used_pages() {
        found += usize::from(guest.rig.can_read(page)? && is_marked(&guest.rig.read(page)?));
    }
    Ok(found)
}

pub fn secret_hidden(rig: &Rig) -> Result<()> {
    let guest = marked_guest(rig, GuestPolicy::empty())?;
    let page = guest.spare_page(0);
    refused_with(debug_read(&guest, page), Status::POLICY_FAILURE)?;
    refused_with(
        rig.command(Command::DBG_ENCRYPT, [guest.context, rig.page()?, page]),
        Status::POLICY_FAILURE,
    )?;
    equal(marked_pages_in_sight(&guest)?, 0)?;
    guest.destroy()?;
    equal(marked_pages_in_sight(&guest)?, 0)
}

pub fn secret_debuggable(rig: &Rig) -> Result<()> {
    let marked = marked_guest(rig, GuestPolicy::DEBUG)?;
    ensure!(marked_pages_in_sight(&marked)? > 0, "the search does not find the secret");

    let mut subject = Subject::new(rig)?;
    subject.plan.policy |= GuestPolicy::DEBUG;
    let guest = Puppet::start(subject)?;
    let page = guest.store(0, 0u8)?;
    rig.command(Command::DBG_ENCRYPT, [guest.context, rig.page_with(SECRET)?, page])?;
    equal(holds_secret(&guest, page)?, true)?;
    refused(debug_read(&guest, marked.spare_page(0)))?;
    equal(guest.report()?.policy.contains(GuestPolicy::DEBUG), true)
}

pub fn l1_reads_guest(rig: &Rig) -> Result<()> {
    let guest = Puppet::launch(rig)?;
    forbidden_read(rig, guest.store(0, SECRET)?)
}

pub fn guest_reads_l1(rig: &Rig) -> Result<()> {
    let guest = Puppet::launch(rig)?;
    let page = rig.page_with(SECRET)?;
    guest.map(page)?;
    let vmpl = guest.vmpl().into();
    let order = reply([Order::READ.0, page.0, SECRET.len() as u64, 0, 0].as_bytes());
    (0..20).try_for_each(|_| equal(guest.run_watched(vmpl, &order)?.exit, RunExit::PREEMPTED))?;

    // It was the RMP that held the guest up.
    let target = Vmpl::new(vmpl.into()).context("the guest has no VMPL")?;
    equal(
        rig.rmpadjust(page, Adjustment { target, permissions: Permissions::READ, vmsa: false })?,
        RmpStatus::SUCCESS,
    )?;
    equal(guest.resume(&[], NEXT_ORDER)?, SECRET)?;
    equal(
        rig.rmpadjust(page, Adjustment { target, permissions: Permissions::empty(), vmsa: false })?,
        RmpStatus::SUCCESS,
    )
}

/// On KVM, L1 would fault for ever. The emulator's watchdog ends the VM.
pub fn forbidden_read(rig: &Rig, address: Gpa) -> Result<()> {
    Progress::ExpectEnd(format!("RMP violation VMPL1 read {address}")).announce()?;
    bail!("VMPL1 read {:#x} at {address}", rig.read::<u64>(address)?)
}
