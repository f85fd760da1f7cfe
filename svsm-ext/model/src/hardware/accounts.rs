//! How the referee follows L1's calls. It reads only what L1 sent and was told.

use super::referee::{GuestAccount, SECRET_OFFSET};
use super::{Hardware, Party, decode};
use crate::rules::{Rule, uphold};
use crate::{Registers, data_word};
use rmp::SystemPage;
use snp_abi::digest::PageType;
use snp_abi::firmware::{Command, DebugCommand, LaunchStart, LaunchUpdate};
use snp_abi::keyed::GuestKind;
use snp_abi::nested::{MemoryMapPage, NestedCall, PROTOCOL};
use snp_abi::passthrough::PageAccess;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::call_id;
use snp_abi::{Frame, Gpa, Page, Vmpl};
use std::sync::Arc;

/// A call that has begun.
pub(crate) struct Opened {
    before: Registers,
    /// With its buffer.
    command: Option<(Command, [u8; 0x40])>,
    guest: Option<usize>,
    /// The pages of a LAUNCH_UPDATE or a LAUNCH_MEMORY, as they were when it began.
    launched: Vec<(Frame, Arc<Page>)>,
}

fn is(registers: &Registers, call: NestedCall) -> bool {
    registers.rax == call_id(PROTOCOL, call.0)
}

impl Opened {
    /// The firmware command, if the call is one.
    pub fn command(&self) -> Option<Command> {
        self.command.map(|(command, _)| command)
    }

    /// The party for which the call may make a VMSA.
    pub fn acting_for(&self) -> Party {
        self.guest.map_or(Party::L1, Party::Guest)
    }
}

impl GuestAccount {
    fn add(&mut self, kind: PageType, pages: &[(Frame, Arc<Page>)]) {
        for (frame, page) in pages {
            let offset = *self.offset.get_or_insert_with(|| {
                let extent = decode::<MemoryMapPage>(page.as_slice()).relocatable_extent();
                extent.map_or(0, |extent| frame.start().0.wrapping_sub(extent.start.0))
            });
            self.digest.extend(kind, Gpa(frame.start().0.wrapping_sub(offset)), page);
            let kept = matches!(kind, PageType::NORMAL | PageType::UNMEASURED | PageType::VMSA);
            let word = if kept { decode(&page[data_word(0).page_offset()..]) } else { 0 };
            self.data.insert(frame.number(), word);
        }
    }
}

impl Hardware {
    /// The one valid page at an address, mapped or hidden.
    pub(crate) fn valid_page(&self, frame: Frame) -> Option<SystemPage> {
        let valid = |page: &SystemPage| {
            self.rmp.entry(*page).is_some_and(|entry| entry.validated && entry.frame == frame)
        };
        self.referee.last_validated.get(frame.number() as usize)?.filter(valid)
    }

    /// L1 lets a launch have these pages. Returns what they hold.
    fn offer(&mut self, frames: impl Iterator<Item = Frame>) -> Vec<(Frame, Arc<Page>)> {
        let mut offered = Vec::new();
        for frame in frames {
            let Some(mapped) = self.backing(frame) else { break };
            let page = self.valid_page(frame);
            self.referee.consent(page.unwrap_or(mapped), Party::L1);
            offered.push((frame, page.map_or(Arc::new([0; _]), |page| self.memory[page.0].clone())));
        }
        offered
    }

    pub(crate) fn open_call(&mut self, before: Registers) -> Opened {
        let fits = is(&before, NestedCall::COMMAND) && Gpa(before.rdx).page_offset() == 0;
        let buffer = fits.then(|| self.read::<[u8; 0x40]>(Vmpl::Vmpl1, Gpa(before.rdx))).flatten();
        self.account_for(before, buffer.map(|buffer| (Command(before.rcx as u32), buffer)))
    }

    /// The same request, held against the guests and pages that there are by now.
    pub(crate) fn reopen_call(&mut self, call: &mut Opened) {
        *call = self.account_for(call.before, call.command);
    }

    fn account_for(&mut self, before: Registers, command: Option<(Command, [u8; 0x40])>) -> Opened {
        let names_other = is(&before, NestedCall::COMMAND) || is(&before, NestedCall::EJECT);
        let names_guest = before.rax >> 32 == u64::from(PROTOCOL) && !names_other;
        let context =
            command.map(|(_, buffer)| decode::<Gpa>(&buffer)).or(names_guest.then_some(Gpa(before.rcx)));
        let guest = context.and_then(|context| self.referee.contexts.get(&context.frame()).copied());

        let opens =
            is(&before, NestedCall::SET_ACCESS) && before.rdx & PageAccess::MASK == PageAccess::Open as u64;
        if let Some(guest) = guest.filter(|&guest| opens && self.referee.guests[guest].debug) {
            // Its policy is the guest's consent.
            for frame in Gpa(before.rdx).frame().span(before.r8.min(self.memory.len() as u64)) {
                self.referee.guests[guest].open.insert(frame.number());
                self.valid_page(frame)
                    .into_iter()
                    .for_each(|page| self.referee.consent(page, Party::Guest(guest)));
            }
        }

        let mut launched = Vec::new();
        match (command, guest) {
            (Some((Command::DECOMMISSION, _)), Some(guest)) => self.referee.guests[guest].ending = true,
            (Some((Command::LAUNCH_UPDATE, buffer)), Some(_)) => {
                let update: LaunchUpdate = decode(&buffer);
                launched = self.offer(update.page.frame().span(update.page_size().pages()));
            }
            (None, Some(guest))
                if is(&before, NestedCall::LAUNCH_MEMORY) && !self.referee.guests[guest].finished =>
            {
                let owners = self.referee.owners.clone();
                let own = |frame: &Frame| owners.get(frame.number() as usize) == Some(&Party::Guest(guest));
                launched = self
                    .offer(Gpa(before.rdx).frame().span(before.r8.min(owners.len() as u64)).take_while(own));
            }
            (Some((Command::DBG_ENCRYPT, buffer)), Some(guest)) if self.referee.guests[guest].debug => {
                self.referee.guests[guest]
                    .data
                    .remove(&decode::<DebugCommand>(&buffer).destination.frame().number());
            }
            _ => {}
        }
        Opened { before, command, guest, launched }
    }

    pub(crate) fn close_call(&mut self, call: Opened, after: Registers) {
        if let (true, Some(guest)) = (is(&call.before, NestedCall::GIVE_MEMORY), call.guest) {
            for frame in Gpa(call.before.rdx).frame().span(call.before.r8 - after.r8) {
                self.referee.owners[frame.number() as usize] = Party::Guest(guest);
            }
        }
        if let (true, Some(guest)) = (is(&call.before, NestedCall::LAUNCH_MEMORY), call.guest) {
            let done = &call.launched[..(call.before.r8 - after.r8) as usize];
            self.referee.guests[guest].add(PageType::NORMAL, done);
        }
        self.follow_bindings(&call, after);
        self.check_confinement(&call, after);
        let Some((command, buffer)) = call.command.filter(|_| (after.rax, after.rcx) == (0, 0)) else {
            return;
        };
        if command == Command::GCTX_CREATE {
            let context = decode::<Gpa>(&buffer).frame();
            self.referee.contexts.insert(context, self.referee.guests.len());
            let keyed = GuestKind(call.before.r8) == GuestKind::KEYED;
            self.referee.guests.push(GuestAccount { keyed, ..GuestAccount::default() });
            let is_blank = self.valid_page(context).is_none_or(|page| self.memory[page.0] == self.zeros);
            uphold!(Rule::ChangeOfOwner, is_blank, "the context at {context} starts with L1's bytes");
            self.mark_as_the_svsms(context);
        }
        if let (Command::LAUNCH_UPDATE, Some(guest)) = (command, call.guest)
            && self.referee.guests[guest].offset.is_none()
        {
            self.check_map(Party::Guest(guest), decode::<LaunchUpdate>(&buffer).page.frame());
        }
        let Some(guest) = call.guest.map(|guest| &mut self.referee.guests[guest]) else { return };
        match command {
            Command::LAUNCH_START => {
                guest.debug = decode::<LaunchStart>(&buffer).policy.contains(GuestPolicy::DEBUG)
            }
            Command::LAUNCH_FINISH => guest.finished = true,
            Command::LAUNCH_UPDATE => guest.add(decode::<LaunchUpdate>(&buffer).page_type(), &call.launched),
            _ => {}
        }
    }

    fn follow_bindings(&mut self, call: &Opened, after: Registers) {
        let Some(guest) = call.guest.filter(|_| after.rax == 0) else { return };
        let is_over = matches!(call.command, Some((Command::DECOMMISSION, _))) && after.rcx == 0;
        if is(&call.before, NestedCall::BIND_CPU) {
            let apic_id = u32::try_from(call.before.r8).expect("L1 has bound a CPU that cannot exist");
            uphold!(Rule::CallersOwn, self.bound_guest(apic_id).is_none(), "CPU {apic_id} is bound twice");
            self.referee.bindings.insert(apic_id, guest);
        } else if is_over || is(&call.before, NestedCall::UNBIND_CPUS) {
            self.referee.bindings.retain(|_, bound| *bound != guest);
        }
    }

    /// L1 may confine only a guest that runs, and whose policy allows debugging.
    fn check_confinement(&self, call: &Opened, after: Registers) {
        if after.rax == 0
            && (is(&call.before, NestedCall::SET_ACCESS) || is(&call.before, NestedCall::TRAP_VCPU))
        {
            let guest = call.guest.map(|guest| &self.referee.guests[guest]);
            let holds = guest.is_some_and(|guest| guest.finished && guest.debug && !guest.keyed);
            uphold!(Rule::Launch, holds, "L1 has confined {:?}", call.acting_for());
        }
    }

    /// Once it is launched, a guest's first page names all the addresses that L1 gave it, and no other.
    fn check_map(&self, guest: Party, first: Frame) {
        let Some(page) = self.valid_page(first) else { return };
        let map: MemoryMapPage = self.peek(page, 0);
        let named =
            map.window().into_iter().flatten().flat_map(|range| range.start.frame().span(range.pages));
        let owned = (0..).zip(&self.referee.owners).filter(|(_, owner)| **owner == guest);
        uphold!(
            Rule::Launch,
            named.map(Frame::number).eq(owned.map(|(page, _)| page)),
            "{guest:?} has a false map"
        );
    }

    /// Makes a page that the SVSM has taken count as secret until it is zeroed.
    pub(crate) fn mark_as_the_svsms(&mut self, frame: Frame) {
        if let Some(page) = self.valid_page(frame) {
            self.poke(page, SECRET_OFFSET, &Party::Svsm.secret());
        }
    }
}
