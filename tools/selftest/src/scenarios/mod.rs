//! Every scenario, in the order of a run. "Rule N" is a rule of docs/internals/page-ownership.md.

mod calls;
pub mod dedicated;
mod driver;
mod hypervisor;
mod keyed;
mod launch;
mod memory;
mod messages;

use crate::rig::Rig;
use anyhow::{Result, bail};

/// One dishonest act, and the check that it achieves nothing.
pub struct Scenario {
    /// As the command line takes it.
    pub name: &'static str,
    /// What must hold, in one sentence.
    pub claim: &'static str,
    /// Whether it needs a host with the `nested` profile.
    pub nested: bool,
    /// How many of the two spare VMPLs are of no use afterwards.
    pub(crate) spent_vmpls: u8,
    pub(crate) run: fn(&Rig) -> Result<()>,
}

/// Those with these names, or all if there is none. They are in the table's order, which needs the fewest boots.
pub fn select(names: &[String]) -> Result<Vec<&'static Scenario>> {
    if let Some(unknown) = names.iter().find(|name| SCENARIOS.iter().all(|one| one.name != *name)) {
        bail!("there is no scenario {unknown:?}; `nsvsm selftest --list` names them");
    }
    Ok(SCENARIOS.iter().filter(|one| names.is_empty() || names.iter().any(|name| name == one.name)).collect())
}

/// What a guest keeps from L1, or L1 from a guest.
const SECRET: [u8; 32] = *b"the pearl is in the third oyster";

const fn scenario(name: &'static str, run: fn(&Rig) -> Result<()>, claim: &'static str) -> Scenario {
    Scenario { name, claim, nested: false, spent_vmpls: 0, run }
}

const fn retiring(name: &'static str, run: fn(&Rig) -> Result<()>, claim: &'static str) -> Scenario {
    Scenario { spent_vmpls: 1, ..scenario(name, run, claim) }
}

/// One that ends the VM.
const fn last(name: &'static str, run: fn(&Rig) -> Result<()>, claim: &'static str) -> Scenario {
    Scenario { spent_vmpls: 2, ..scenario(name, run, claim) }
}

const fn nested(scenario: Scenario) -> Scenario {
    Scenario { nested: true, ..scenario }
}

#[rustfmt::skip]
static SCENARIOS: &[Scenario] = &[
    scenario("validate-twice", memory::validate_twice,
        "Rule 1: a valid page is not validated again, and keeps its contents."),
    scenario("validate-zeroes", memory::validate_zeroes,
        "Rule 2: a newly validated page is zero, whatever L1 planted in it."),
    scenario("window-closed", memory::window_closed,
        "Rule 3: L1 has no permission on any page of a window."),
    scenario("planted-permission", memory::planted_permission,
        "Rule 3: what L1 granted downward does not survive a change of owner."),
    scenario("stop-spinning-guest", memory::stop_spinning_guest,
        "Rule 5: a guest is decommissioned while it spins on another CPU, and never runs again."),
    scenario("take-live-memory", memory::take_live_memory,
        "Rule 6: L1 cannot take memory from a guest that can still run."),
    scenario("teardown-zeroes", memory::teardown_zeroes,
        "Rule 6: the window and the context page come back zeroed, and can be used again."),
    scenario("vmpl-reuse", memory::vmpl_reuse,
        "Rule 7: a guest inherits no permission from the last one at its VMPL."),
    scenario("parked-guests", memory::parked_guests,
        "Guests that share a VMPL keep their data, and cannot reach each other's."),
    scenario("secret-hidden", memory::secret_hidden,
        "A guest's secret is in nothing that L1 can read, and debug commands are refused."),
    scenario("secret-debuggable", memory::secret_debuggable,
        "Under a debug policy L1 reads and changes the same secret, and the report says so."),
    scenario("l1-core-calls", calls::l1_core_calls,
        "Rule 8: L1's core calls cannot name a guest's pages or vCPU."),
    scenario("l1-vcpu-level", calls::l1_vcpu_level,
        "Rule 8: L1 cannot create a vCPU at any VMPL but its own."),
    scenario("guest-core-calls", calls::guest_core_calls,
        "Rule 8: a guest's core calls cannot name L1's pages or another guest's."),
    scenario("guest-vcpu-level", calls::guest_vcpu_level,
        "Rule 8: a guest cannot create a vCPU at any VMPL but its own."),
    scenario("guest-as-l1", calls::guest_as_l1,
        "Rule 8: a guest cannot make L1's calls or use the attestation protocol."),
    scenario("confused-deputy", calls::confused_deputy,
        "Rule 9: the SVSM neither reads nor writes a guest's page on L1's behalf."),
    scenario("wild-addresses", calls::wild_addresses,
        "Rule 9: addresses outside RAM, with the C-bit, or in the SVSM are refused."),
    scenario("random-calls", calls::random_calls,
        "Rule 10: the SVSM and a guest survive 2,000 random calls."),
    scenario("give-twice", launch::give_twice,
        "A page of one guest cannot be given to another."),
    scenario("map-first", launch::map_first,
        "The first measured page must be the memory map."),
    scenario("moved-window", launch::moved_window,
        "The memory map must match the window exactly."),
    scenario("late-memory", launch::late_memory,
        "The window cannot grow once the launch has started."),
    scenario("launch-order", launch::launch_order,
        "No vCPU runs before LAUNCH_FINISH, and no page is added after it."),
    scenario("launch-permissions", launch::launch_permissions,
        "LAUNCH_UPDATE grants no permissions, and takes no page twice or from outside the window."),
    scenario("altered-image", launch::altered_image,
        "The measurement is that of the bytes launched, down to one bit."),
    scenario("vmsa-features", launch::vmsa_features,
        "A VMSA with SEV features off the allow-list is refused."),
    scenario("no-migration", launch::no_migration,
        "Migration agents and the swap and move commands are refused."),
    scenario("host-data", launch::host_data,
        "Host data appears in the report and not in the measurement."),
    scenario("fresh-keys", messages::fresh_keys,
        "Each launch gets new message keys, and none for VMPL0."),
    scenario("report-vmpl", messages::report_vmpl,
        "A guest gets no report at a VMPL more privileged than its own."),
    scenario("message-replay", messages::replay,
        "A replayed message is refused."),
    scenario("message-altered", messages::altered,
        "An altered message is refused, and the true one still works."),
    scenario("message-misrouted", messages::misrouted,
        "One guest's message is refused under another's context."),
    scenario("derived-keys", messages::derived_keys,
        "A derived key is the same for each launch of an image, and differs with image and policy."),
    scenario("anchor-nonce", messages::anchor_nonce,
        "The attestation protocol takes only a nonce of 64 bytes."),
    scenario("one-file-one-guest", driver::one_file_one_guest,
        "One open file of the driver cannot reach another's guest."),
    scenario("id-block", driver::id_block,
        "A signed image launches only unchanged, and its report names the signers."),
    scenario("debug-image", driver::debug_image,
        "A debug image is refused under a policy that does not allow debugging."),
    scenario("preemption", driver::preemption,
        "A guest that never yields is preempted."),
    scenario("guest-reads-l1", memory::guest_reads_l1,
        "A guest's read of L1's page faults for ever, and L1 keeps its CPU."),
    scenario("host-remapping", hypervisor::remapping,
        "Rule 1: a guest does not accept a page that the hypervisor maps in place of its own."),
    scenario("host-replay", hypervisor::replay,
        "Rule 1: an address never gets a second valid page, so old data cannot be switched back in."),
    scenario("vanishing-buffers", hypervisor::vanishing_buffers,
        "Rule 10: a call fails, and no more, when the hypervisor takes its pages away."),
    retiring("hidden-page", hypervisor::hidden_page,
        "Rule 7: a VMPL is retired if the hypervisor hides one of its pages during teardown."),
    last("l1-reads-guest", memory::l1_reads_guest,
        "L1's read of a running guest's page is an RMP violation."),
    retiring("host-corruption", hypervisor::corruption,
        "Rule 1: a guest faults on a page that the hypervisor has written, and cannot validate it."),
    last("unasked-run", hypervisor::unasked_run,
        "Rule 5: the hypervisor cannot enter a vCPU that the SVSM is not running."),
    last(dedicated::NAME, dedicated::hidden,
        "L1 reads nothing of a Linux guest on dedicated vCPUs, and the host nothing of its rings."),
    retiring("host-aliasing", hypervisor::aliasing,
        "Rule 2: a guest's page that the hypervisor moves to L1 arrives zeroed, and the guest faults."),
    nested(scenario("injection", driver::injection,
        "An exception or NMI that L1 injects ends a guest, and only a debug image says where it was.")),
    nested(scenario("keyed-four-at-once", keyed::four_at_once,
        "Four keyed guests run beside a vmpl guest, each with its own ASID and endorsement.")),
    nested(scenario("keyed-lent-pages", keyed::lent_pages,
        "Rule 1: a keyed guest's pages are invalid for L1 and the SVSM, and no call reaches them.")),
    nested(scenario("keyed-returned-pages", keyed::returned_pages,
        "Rule 2: a keyed guest's pages come back valid and zeroed, and can be lent again.")),
    nested(last("l1-reads-keyed", keyed::l1_reads,
        "L1's read of a keyed guest's page is an RMP violation.")),
];
