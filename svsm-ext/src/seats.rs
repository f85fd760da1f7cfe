//! Whom each CPU serves: L1, or the guest that L1 has bound it to.

use alloc::vec::Vec;
use snp_abi::Frame;
use snp_abi::svsm::SvsmStatus;

#[derive(Clone, Copy, Hash)]
pub struct Binding {
    pub context: Frame,
    /// The host has had a VMSA of this guest for this CPU.
    pub has_plane: bool,
}

#[derive(Clone, Hash)]
pub struct Seat {
    apic_id: u32,
    /// The host has had a VMSA of L1's for this CPU. KVM ends the VM at a Run VMPL to a plane that never had one.
    pub has_l1_plane: bool,
    pub binding: Option<Binding>,
}

impl Seat {
    pub const fn new(apic_id: u32, has_l1_plane: bool) -> Self {
        Self { apic_id, has_l1_plane, binding: None }
    }

    pub fn is_bound_to(&self, context: Frame) -> bool {
        self.binding.is_some_and(|binding| binding.context == context)
    }
}

#[derive(Clone, Hash)]
pub struct Seats(pub Vec<Seat>);

impl Seats {
    pub fn get(&mut self, apic_id: u32) -> Result<&mut Seat, SvsmStatus> {
        self.0.iter_mut().find(|seat| seat.apic_id == apic_id).ok_or(SvsmStatus::INVALID_PARAMETER)
    }

    pub fn unbind(&mut self, context: Frame) {
        self.0.iter_mut().filter(|seat| seat.is_bound_to(context)).for_each(|seat| seat.binding = None);
    }
}
