//! Every rule of the `standard` profile that a guest can ask any host about.
//!
//! "Patch N/60" is one of the series "KVM Planes + SEV-SNP Support", as posted on 8 June 2026.

mod apic;
mod creation;
mod ghcb;
mod planes;
mod rmp;
mod scheduling;
mod stubs;

use crate::guest::Guest;

/// One rule, and the guest that tries it.
pub struct Case {
    function: &'static str,
    /// What must hold, in one sentence.
    pub rule: &'static str,
    /// Makes the guest, whose steps say what the emulator must answer.
    pub guest: fn() -> Guest,
}

impl Case {
    /// As the command line takes it.
    pub fn name(&self) -> String {
        self.function.replace('_', "-")
    }
}

/// Gives the macro `$then` each group of cases, with each case's function and rule. So a test can be made of each.
#[macro_export]
macro_rules! with_cases {
    ($then:ident) => {
        $then! {
            ghcb {
                vc_exceptions "Intercepted instructions raise #VC, and the host names its protocol and features."
                xsaveopt "XSAVEOPT is there for firmware that needs it."
                valid_bits "A field of the GHCB counts only with its valid bit."
                unknown_msr "An MSR that KVM does not know gives #GP."
                unregistered_ghcb "Using a GHCB that is not registered ends the VM."
                doorbell "An interrupt rings the #HV doorbell, and the next waits for an EOI."
            }
            rmp {
                validation "A page is usable only while it is validated."
                conversion "A page's contents do not survive a conversion."
                large_pages "A 2 MiB entry of the RMP splits, and then mismatches."
                implicit_conversion "A shared access to a private page converts it."
            }
            planes {
                vmpl_permissions "A VMPL can pass on only what it was granted."
                vmpl_switch "A switch of VMPLs goes through the VMSA."
                busy_vmsa "A running VMSA is busy."
                disabled_vmsa "Entering a VMSA without EFER.SVME ends the VM."
                forbidden_access "A forbidden access goes on once it is allowed."
            }
            scheduling {
                preempted_plane "A preempted plane runs before a higher one that is asked for."
                halt_keeps_vcpu "A plane that halts keeps the vCPU."
                hold_keeps_vcpu "A plane in a reset hold keeps the vCPU."
                default_plane "Plane 0 runs if no plane is runnable."
                missing_plane "Asking for a missing plane is refused in a page, and ends the VM in the MSR."
                plane_timers "A timer fires only while its plane is current."
                plane_1_sleeps_on "An event for plane 0 does not wake the device plane from a halt."
                plane_2_sleeps_on "An event for plane 0 does not wake a higher plane from a halt."
            }
            creation {
                creation_rights "AP Creation guards only plane 0, and a plane keeps its first features."
                replace_plane_1 "A VMSA of VMPL1 replaces the current plane 1 at once, and its APIC is reset."
                replace_plane_2 "A VMSA of VMPL1 replaces the current plane 2 at once, and its APIC is reset."
                replace_plane_3 "A VMSA of VMPL1 replaces the current plane 3 at once, and its APIC is reset."
                create_wakes "AP Create wakes the current plane, and starts none."
                create_awaits_sipi "Create on INIT waits for a SIPI, and a later one ends a reset hold."
                create_awaits_run "Create on INIT waits for Run VMPL."
                destroyed_plane "Waking a destroyed plane ends the VM."
                missing_vcpu "AP Creation on an APIC id that no vCPU has ends the VM."
            }
            apic {
                apic_modes "A plane starts in xAPIC mode, and changes it only in legal ways."
                logical_ids "An xAPIC is reached by the logical id that it was given."
                apic_priorities "Vectors need the software enable bit, and wait for IF and their priority."
                apic_timer "The timer ends a halt, and interrupts a loop."
                second_nmi "A second NMI waits until the first is complete."
                paravirtual_eoi "Clearing a flag ends an interrupt that no other waits for."
                plane_ipi "An IPI stays in its plane, and wakes another vCPU."
            }
            stubs {
                stub_ends_spin "A stub takes a vCPU from a guest that spins."
                stub_ends_halt "A stub takes a vCPU from a guest that halts."
                stub_ends_fault "A stub takes a vCPU from a guest that faults."
                stub_lends_vcpu "A stub lends an offline vCPU to a guest, and interrupts L1."
                stub_interrupts "A stub on the guest's plane interrupts the guest for L1."
            }
        }
    };
}

macro_rules! table {
    ($($group:ident { $($function:ident $rule:literal)* })*) => {
        &[$($(Case { function: stringify!($function), rule: $rule, guest: $group::$function },)*)*]
    };
}

/// Every case. The simplest come first.
pub static CASES: &[Case] = with_cases!(table);

#[cfg(test)]
mod tests {
    use super::*;
    use igvm_images::{Launches, VmsaPlacement, ZeroPages};

    #[test]
    fn qemu_and_kvm_would_launch_each_guest_as_it_is() {
        for case in CASES {
            for placement in [VmsaPlacement::Fixed, VmsaPlacement::Memory] {
                let plan = (case.guest)().with_vmsa(placement).plan();
                assert_eq!(plan.vmsa_placement(), Some(placement));
                assert!(plan.pages.iter().all(|page| !page.shared), "{}", case.name());
                let launches = Launches::read(&plan.to_igvm().unwrap(), ZeroPages::Normal).unwrap();
                assert_eq!(launches.qemu_problems(), [""; 0], "{}", case.name());
            }
        }
    }
}
