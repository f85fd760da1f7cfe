//! Copies of the SVSM's state, so that a model checker can go back to one and tell two apart. No firmware has this.

use crate::Svsm;
use crate::pages::Table;
use crate::parking::SpareVmpls;
use crate::seats::Seats;
use crate::vcpu::Vcpu;
use alloc::vec::Vec;

/// All that a call can change in the SVSM's own memory, but for the cache of its hardware report.
#[derive(Clone, Hash)]
pub struct Snapshot {
    table: Table,
    l1_vcpus: Vec<Vcpu>,
    vmpls: SpareVmpls,
    seats: Seats,
}

impl Svsm {
    /// Take it between calls. It leaves out how often a guest was refused while another had its turn.
    pub fn snapshot(&self) -> Snapshot {
        let shared = self.shared.lock();
        Snapshot {
            table: shared.table.clone(),
            l1_vcpus: shared.l1_vcpus.clone(),
            vmpls: shared.vmpls.clone().without_refusals(),
            seats: self.seats.lock().clone(),
        }
    }

    /// Goes back to a snapshot of this SVSM.
    pub fn restore(&self, snapshot: &Snapshot) {
        let shared = &mut *self.shared.lock();
        Snapshot {
            table: shared.table,
            l1_vcpus: shared.l1_vcpus,
            vmpls: shared.vmpls,
            seats: *self.seats.lock(),
        } = snapshot.clone();
    }
}
