//! A host with planes, as far as the SVSM can see it, and what the referee lets the SVSM do with each CPU.

use super::{Hardware, Party};
use crate::rules::{Rule, uphold};
use rmp::SystemPage;
use snp_abi::{Frame, Permissions, Vmpl};
use std::collections::BTreeMap;

/// The last VMSA that each plane of each CPU was given.
#[derive(Clone, Default, Hash)]
pub struct Planes {
    vmsas: BTreeMap<(u32, usize), u64>,
    /// Whether the host refuses the SVSM's AP Creation.
    pub refuses: bool,
}

impl Planes {
    /// AP Creation, by anyone. The host looks at neither the page nor its VMPL.
    pub fn put(&mut self, apic_id: u32, plane: Vmpl, vmsa: u64) {
        self.vmsas.insert((apic_id, plane.index()), vmsa);
    }

    /// The number of the VMSA's page, or `None` if the plane has never had one.
    pub fn get(&self, apic_id: u32, plane: Vmpl) -> Option<u64> {
        self.vmsas.get(&(apic_id, plane.index())).copied()
    }
}

impl Hardware {
    /// The VMSA for the SVSM's Run VMPL. KVM ends the VM if the plane has never had one.
    pub(crate) fn plane_to_run(&self, apic_id: u32, plane: Vmpl) -> Option<u64> {
        let vmsa = self.planes.get(apic_id, plane);
        uphold!(
            Rule::NothingStops,
            vmsa.is_some() || self.has_lied,
            "CPU {apic_id} has never had a VMSA at {plane}"
        );
        vmsa
    }

    /// The VMSA at an address, mapped or hidden, and whose it is.
    pub(crate) fn vmsa_at(&self, frame: Frame) -> Option<(SystemPage, Party)> {
        let page = self.valid_page(frame).filter(|&page| self.rmp.entry(page).is_some_and(|it| it.vmsa))?;
        Some((page, *self.referee.vmsas.get(&page)?))
    }

    /// Whose registers the SVSM finds here. The page may lack its VMSA bit, if the host hid it while its guest moved in.
    pub(crate) fn caller_at(&self, frame: Frame) -> Option<Party> {
        let page = self.valid_page(frame)?;
        let is_closed =
            self.rmp.entry(page)?.permissions[1..].iter().all(|mask| !mask.contains(Permissions::WRITE));
        uphold!(
            Rule::CallersOwn,
            is_closed,
            "the SVSM takes {frame} for a VMSA, which a guest VMPL can write"
        );
        Some(self.vmsa_at(frame).map_or(self.referee.owners[frame.number() as usize], |(_, party)| party))
    }

    /// The guest that L1 has bound a CPU to. Once L1 has tried to decommission it, the referee cannot tell.
    pub(crate) fn bound_guest(&self, apic_id: u32) -> Option<Party> {
        let guest = self.referee.bindings.get(&apic_id).copied();
        guest.filter(|&guest| !self.referee.guests[guest].ending).map(Party::Guest)
    }

    /// A CPU looks for the calls of the guest that it is bound to, and otherwise for L1's.
    pub(crate) fn check_client(&self, apic_id: u32, client: Party) {
        let allowed = match client {
            Party::Guest(guest) => self.referee.bindings.get(&apic_id) == Some(&guest),
            _ => self.bound_guest(apic_id).is_none(),
        };
        uphold!(Rule::CallersOwn, allowed, "CPU {apic_id} serves {client:?}");
    }
}
