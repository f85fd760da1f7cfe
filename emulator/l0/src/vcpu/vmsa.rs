//! Entering and leaving a VMSA. It stays loaded, and so busy, across exits that L0 handles at once.

use super::Vcpu;
use crate::hw::physical;
use crate::hw::svm::{INTERRUPT_MASKING, Vmcb, exit};
use crate::peers;
use crate::place::{Place, address_of};
use core::mem::offset_of;
use hypervisor::ghcb::Server;
use rmp::Fault;
use snp_abi::Vmpl;
use snp_abi::ghcb::ExitCode;
use snp_abi::vmsa::{EFER_SVME, SevFeatures, Vmsa};
use zerocopy::IntoBytes;

/// The position of the interrupt shadow in VINTR_CTRL.
const SHADOW_BIT: u32 = 10;
const USED_BYTES: usize = offset_of!(Vmsa, reserved_670);

const EMULATED: SevFeatures = SevFeatures::SNP_ACTIVE
    .union(SevFeatures::RESTRICTED_INJECTION)
    .union(SevFeatures::DEBUG_SWAP)
    .union(SevFeatures::PREVENT_HOST_IBS)
    .union(SevFeatures::BTB_ISOLATION);

/// Why a VMSA cannot be entered.
#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("{0}")]
    Page(Fault),
    #[error("its EFER.SVME is clear")]
    Disabled,
    #[error("its VMPL is {0}")]
    Vmpl(u8),
    #[error("its SEV_FEATURES, {:#x}, are not emulated", .0.0)]
    Features(SevFeatures),
}

/// The checks of VMRUN. A VMSA that `caller` runs must be less privileged than it.
fn check(state: &Vmsa, caller: Option<Vmpl>) -> Result<Vmpl, Invalid> {
    let features = state.sev_features;
    if state.efer & EFER_SVME == 0 {
        Err(Invalid::Disabled)
    } else if !features.contains(SevFeatures::SNP_ACTIVE) || !EMULATED.contains(features) {
        Err(Invalid::Features(features))
    } else {
        Vmpl::new(state.vmpl.into()).filter(|vmpl| Some(*vmpl) > caller).ok_or(Invalid::Vmpl(state.vmpl))
    }
}

impl Vcpu {
    pub(super) fn load(&mut self, vmsa: Place, caller: Option<Vmpl>) -> Result<(), Invalid> {
        let mut memory = self.guest.memory.write();
        memory.enter_vmsa(vmsa).map_err(Invalid::Page)?;
        physical::read(address_of(vmsa.page), &mut self.vmcb.state.as_mut_bytes()[..USED_BYTES]);
        let vmpl = check(&self.vmcb.state, caller).inspect_err(|_| memory.leave_vmsa(vmsa))?;
        self.loaded = Some(vmsa);
        self.vmpl = vmpl;
        self.roots = memory.roots(vmpl);
        drop(memory);

        let Vmcb { control, state, .. } = self.vmcb;
        control.event = state.event_inj;
        control.interrupt_state = state.vintr_ctrl >> SHADOW_BIT & 1;
        control.intercept(exit::HLT, true);
        for code in [ExitCode::DR7_READ, ExitCode::DR7_WRITE] {
            control.intercept(code, !state.sev_features.contains(SevFeatures::DEBUG_SWAP));
        }
        self.amid_request = true;
        self.vmcb.load_rest();
        self.record_position();
        Ok(())
    }

    /// Loads the VMSA of the current plane, or returns false if mail must be read first. A failure ends the VM, as
    /// it does under KVM.
    pub(super) fn load_plane(&mut self) -> bool {
        let vmpl = self.current;
        let place = self.plane().vmsa;
        let vmsa = match place.map(|vmsa| (vmsa, self.load(vmsa, None))) {
            Some((vmsa, Ok(()))) => vmsa,
            // Whoever replaces a VMSA may free the old one at once.
            _ if peers::has_mail(self.index) => return false,
            Some((Place { outer, .. }, Err(invalid))) => {
                self.fail(format_args!("the VMSA at {outer} for {vmpl} cannot be entered: {invalid}"))
            }
            None => self.fail(format_args!("the plane of {vmpl} was woken, and has no VMSA")),
        };
        peers::set_loaded(self.index, Some((self.runs + 1, vmpl)));
        let frame = vmsa.outer;
        self.plane().is_held = false;
        let found = self.vmcb.state.sev_features.0;
        let expected = self.guest.features[vmpl.index()].call_once(|| SevFeatures(found)).0;
        if found != expected {
            self.fail(format_args!(
                "the VMSA at {frame} has SEV_FEATURES {found:#x}, and its VMPL {expected:#x}"
            ));
        }
        if !self.is_restricted() {
            self.guest.device_plane.call_once(|| vmpl);
        }
        self.vmcb.control.interrupt_control = if self.is_device_plane() { 0 } else { INTERRUPT_MASKING };
        true
    }

    /// Writes the loaded VMSA back, if there is one.
    pub(super) fn unload(&mut self, exit_code: u64) {
        let Some(vmsa) = self.loaded.take() else { return };
        self.vmcb.save_rest();
        let Vmcb { control, state, .. } = self.vmcb;
        state.guest_exit_code = exit_code;
        state.guest_nrip = state.rip;
        state.event_inj = control.event;
        state.vintr_ctrl = (control.interrupt_state & 1) << SHADOW_BIT;
        physical::write(address_of(vmsa.page), &state.as_bytes()[..USED_BYTES]);
        self.guest.memory.write().leave_vmsa(vmsa);
        peers::set_loaded(self.index, None);
    }

    /// Hardware writes this at every exit, and another vCPU may be watching.
    pub(super) fn publish_exit(&self, code: ExitCode) {
        if let Some(vmsa) = self.loaded {
            physical::write(
                address_of(vmsa.page) + offset_of!(Vmsa, guest_exit_code) as u64,
                code.0.as_bytes(),
            );
        }
    }

    pub(super) fn is_device_plane(&self) -> bool {
        self.guest.device_plane.get() == Some(&self.current)
    }
}
