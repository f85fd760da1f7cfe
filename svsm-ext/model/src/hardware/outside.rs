//! A host with nested SNP: its real AMD-SP, and the pages that it keeps for `keyed` guests.

use super::referee::SECRET_OFFSET;
use super::{Hardware, Party, decode};
use crate::rules::{Rule, uphold};
use snp_abi::firmware::{Activate, Command, GuestState, GuestStatus, HostReportRequest, LaunchStart, Status};
use snp_abi::message::ReportResponse;
use snp_abi::nested_snp::{Call, MSR_PSMASH, RmpEntry};
use snp_abi::report::GuestPolicy;
use snp_abi::rmp::RmpStatus;
use snp_abi::{Gpa, PageSize};
use std::collections::{BTreeMap, BTreeSet};
use zerocopy::IntoBytes;

const FAIL_OVERLAP: RmpStatus = RmpStatus(4);

/// What lies outside the VM.
#[derive(Clone, Default)]
pub struct Outside {
    /// By page number, with a copy for each part of a 2 MiB entry.
    pub assigned: BTreeMap<u64, RmpEntry>,
    /// The real AMD-SP's, by the address of their pages.
    pub contexts: BTreeMap<Gpa, GuestStatus>,
    /// The VMSAs that the host is running, by page number.
    pub running: BTreeSet<u64>,
}

impl Outside {
    fn rmpupdate(&mut self, page: u64, entry: RmpEntry) -> Result<(), RmpStatus> {
        let pages = page..page + PageSize::from_bit(entry.size.into()).pages();
        for (page, old) in self.assigned.range(pages.clone()) {
            match old {
                _ if old.immutable == 1 => return Err(RmpStatus::FAIL_PERMISSION),
                _ if self.running.contains(page) => return Err(RmpStatus::FAIL_INUSE),
                _ if old.size != entry.size => return Err(FAIL_OVERLAP),
                _ => {}
            }
        }
        self.assigned.retain(|page, _| !pages.contains(page));
        self.assigned.extend(pages.filter(|_| entry.assigned == 1).map(|page| (page, entry)));
        Ok(())
    }

    pub(crate) fn call(&mut self, call: &Call) -> Result<(), RmpStatus> {
        let page = call.address.frame().number();
        if call.operation != MSR_PSMASH {
            return self.rmpupdate(page, call.entry);
        }
        self.assigned.range_mut(page..page + 512).for_each(|(_, entry)| entry.size = 0);
        Ok(())
    }

    pub(crate) fn command(
        &mut self,
        command: Command,
        buffer: &[u8],
        out: [&mut [u8]; 2],
    ) -> Result<(), Status> {
        let page = match command {
            Command::HV_REPORT_REQ => decode::<HostReportRequest>(buffer).context,
            _ => decode(buffer),
        };
        if command == Command::LAUNCH_START {
            let LaunchStart { flags, migration_agent, .. } = decode(buffer);
            uphold!(Rule::Launch, (flags, migration_agent) == (0, Gpa(0)), "a keyed guest may migrate");
        }
        let is_context = self.contexts.contains_key(&page);
        let taken: Vec<_> = self.contexts.values().map(|guest| guest.asid).collect();
        match (command, self.contexts.get_mut(&page), self.assigned.get_mut(&page.frame().number())) {
            (Command::GCTX_CREATE, None, Some(entry)) if *entry == RmpEntry::firmware() => {
                self.contexts.insert(page, GuestStatus::default());
            }
            (Command::PAGE_RECLAIM, None, entry) => entry.into_iter().for_each(|entry| entry.immutable = 0),
            (Command::GCTX_CREATE | Command::PAGE_RECLAIM, ..) => return Err(Status::INVALID_PAGE_STATE),
            _ if !is_context => return Err(Status::INVALID_GUEST),
            (Command::LAUNCH_START, Some(guest), _) => match decode::<LaunchStart>(buffer).policy {
                policy if !policy.contains(GuestPolicy::MUST_BE_ONE) => return Err(Status::INVALID_PARAM),
                policy => *guest = GuestStatus { policy, state: GuestState::LAUNCH, ..*guest },
            },
            (Command::ACTIVATE, Some(guest), _) => match decode::<Activate>(buffer).asid {
                asid if taken.contains(&asid) => return Err(Status::ASID_OWNED),
                asid => guest.asid = asid,
            },
            (Command::LAUNCH_UPDATE, ..) => {}
            (Command::LAUNCH_FINISH, Some(guest), _) => guest.state = GuestState::RUNNING,
            (Command::GUEST_STATUS, Some(guest), _) => out[0].copy_from_slice(guest.as_bytes()),
            (Command::GUEST_REQUEST, ..) => {
                let [request, response] = out;
                response.iter_mut().zip(request).for_each(|(response, request)| *response = !*request);
            }
            (Command::HV_REPORT_REQ, Some(guest), _) => {
                let mut response = ReportResponse::default();
                response.report.policy = guest.policy;
                response.report.report_id = [guest.asid as u8; 32];
                out[0].copy_from_slice(response.as_bytes());
            }
            (Command::DECOMMISSION, ..) => drop(self.contexts.remove(&page)),
            _ => return Err(Status::INVALID_COMMAND),
        }
        Ok(())
    }
}

impl Hardware {
    /// L1's RMPUPDATE, after which the guest leaves a secret in the pages. A hostile host keeps those bytes. Returns
    /// whether the host could: the pages must be shared memory.
    pub fn assign_to_keyed(&mut self, guest: usize, page: u64, entry: RmpEntry) -> bool {
        let pages = page..page + PageSize::from_bit(entry.size.into()).pages();
        if pages.clone().any(|page| self.entry(page).is_some())
            || self.outside.rmpupdate(page, entry).is_err()
        {
            return false;
        }
        for page in pages {
            self.poke(self.mapping[page as usize], SECRET_OFFSET, &Party::Guest(guest).secret());
        }
        true
    }
}
