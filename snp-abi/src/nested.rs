//! The nested protocol: the SVSM calls that launch and serve nested guests. See docs/reference/nested-protocol.md.
//!
//! Arguments and results travel in RCX, RDX and R8. RAX returns an [`SvsmStatus`](crate::svsm::SvsmStatus).

use crate::{Gpa, PAGE_SIZE};

/// Not registered with AMD, so a caller confirms it with [`NestedCall::QUERY`].
pub const PROTOCOL: u32 = 0x4e53_5600;
/// What [`NestedCall::QUERY`] returns in RDX.
pub const VERSION: u32 = 1;
/// What it returns in RCX.
pub const MAGIC: u64 = u64::from_le_bytes(*b"vAMD-SP\0");

wire_code! {
    /// The low half of RAX. Each says first who may make it.
    NestedCall(u32) {
        /// Any caller. Returns [`MAGIC`] in RCX and [`VERSION`] in RDX.
        QUERY = 0,
        /// L1. Runs the firmware command RCX with its buffer at RDX, and returns its status in RCX.
        COMMAND = 1,
        /// L1. Adds R8 pages at RDX to the window of the context RCX. `INCOMPLETE` advances RDX and R8
        /// past the pages done, and asks to be called again. An error leaves them at the failed page.
        GIVE_MEMORY = 2,
        /// L1. Takes back, zeroed, R8 pages at RDX of a decommissioned guest, or its context page. RCX
        /// is zero. RDX and R8 advance as for `GIVE_MEMORY`.
        TAKE_MEMORY = 3,
        /// L1. Runs the vCPU of the context RCX whose VMSA is at RDX, with the [`RunPage`] at R8.
        RUN_VCPU = 4,
        /// A nested guest. Hands L1 the code RCX and R8 bytes from the start of its page RDX. Returns
        /// L1's code in RCX, and in R8 how many bytes L1 put at the start of that page.
        HOST_CALL = 5,
        /// L1. Makes the vCPU of the context RCX whose VMSA is at RDX runnable until it is released, for L1
        /// to enter through the host's nested run.
        ACQUIRE_VCPU = 6,
        /// L1. Serves the pending call of an acquired vCPU, if it has one.
        SERVE_VCPU = 7,
        /// L1. Stops an acquired vCPU.
        RELEASE_VCPU = 8,
        /// L1. Notes that R8 invalid pages at RDX of the context RCX become shared, so that the guest cannot
        /// validate them. RDX and R8 advance as for `GIVE_MEMORY`.
        SHARE_MEMORY = 9,
        /// L1. Undoes `SHARE_MEMORY`.
        UNSHARE_MEMORY = 10,
        /// L1. Does LAUNCH_UPDATE of type NORMAL on each of R8 pages at RDX of the context RCX, after the
        /// memory map. RDX and R8 advance as for `GIVE_MEMORY`.
        LAUNCH_MEMORY = 11,
        /// L1. The first half of `RUN_VCPU`, with its arguments: delivers the reply, and leaves the vCPU acquired.
        BEGIN_RUN = 12,
        /// L1. The second half: stops the acquired vCPU, and serves its call or copies it to the run page.
        END_RUN = 13,
        /// L1, if the guest of the context RCX allows debugging. Gives R8 pages at RDX the
        /// [`PageAccess`](crate::passthrough::PageAccess) in RDX's low bits. Both advance as for `GIVE_MEMORY`.
        SET_ACCESS = 16,
        /// L1, if the guest of the context RCX allows debugging. Sets RFLAGS.TF in the stopped vCPU whose
        /// VMSA is at RDX, if that is in user mode.
        TRAP_VCPU = 17,
        /// L1. Writes the [`Endorsement`](crate::keyed::Endorsement) of the `keyed` guest RCX to RDX.
        ENDORSE = 24,
        /// L1. Has the host put L1's stub, whose VMSA is at RDX, on the plane R8 of the CPU with the APIC id RCX, in
        /// place of whatever runs there.
        EJECT = 32,
        /// L1. Has the CPU with the APIC id R8 serve the guest RCX in place of L1. RDX is the VMSA of an acquired
        /// vCPU that is to run there, or 0 if the guest will create one.
        BIND_CPU = 33,
        /// L1. Has all CPUs that are bound to the guest RCX serve L1 again.
        UNBIND_CPUS = 34,
        /// A nested guest. Answers the request for a report or a key at the start of its page RDX, in place and
        /// without encryption. RCX is the [`MessageType`](crate::message::MessageType), and R8 the address of its VMPCK.
        GUEST_MESSAGE = 35,
    }
}

/// The APIC id with which L1's CREATE_VCPU makes a stub: a vCPU that belongs to no CPU, and whose calls nobody serves.
pub const STUB_APIC_ID: u32 = u32::MAX;

wire_code! {
    /// Why [`NestedCall::RUN_VCPU`] returned.
    RunExit(u32) {
        /// The guest made a host call. The next run carries the reply.
        HOST_CALL = 1,
        /// The guest's time slice ended, or the SVSM served a call of its own. Run it again.
        PREEMPTED = 2,
    }
}

/// In bytes, each way: what a [`RunPage`] has room for.
pub const MAX_HOST_CALL_DATA: usize = PAGE_SIZE - 32;

wire_struct! {
    /// L1's page for one vCPU. The SVSM reads the reply to an open host call, then writes the next exit.
    RunPage[PAGE_SIZE] {
        exit: RunExit,
        length: u32,
        code: u64,
        reserved: [u64; 2],
        data @ 0x20: [u8; MAX_HOST_CALL_DATA],
    }
}

/// The most vCPUs that one guest may have at a time.
pub const MAX_VCPUS: usize = 64;

/// Counted after neighbours have merged.
pub const MAX_WINDOW_RANGES: usize = 16;

/// A relocatable image ends at or below this. It starts without paging, where a higher address would wrap round.
pub const RELOCATION_LIMIT: Gpa = Gpa(1 << 32);

wire_struct! {
    /// Adjacent 4 KiB pages of a guest's window.
    WindowRange[16] {
        start: Gpa,
        pages: u64,
    }
}

wire_struct! {
    /// The first measured page of a `vmpl` guest. The SVSM checks it against what L1 gave up.
    MemoryMapPage[PAGE_SIZE] {
        tag: [u8; 32],
        version @ 0x20: u32,
        range_count: u32,
        /// The boot vCPU's calling area, a page that the launch adds to the guest. Each further launched
        /// vCPU has the next page.
        calling_area @ 0x28: Gpa,
        /// Ascending, with a gap between neighbours. Unused entries are zero.
        ranges @ 0x30: [WindowRange; MAX_WINDOW_RANGES],
        /// 1 in a debug image, which the SVSM launches only under a policy that allows debugging. Else 0.
        debug_only @ 0x130: u8,
        reserved: [u8; 3791],
    }
}

impl MemoryMapPage {
    /// Marks an image as a `vmpl` guest's.
    pub const TAG: [u8; 32] = *b"nested-svsm vmpl guest window\0\0\0";
    /// The ranges are the window.
    pub const VERSION: u32 = 1;
    /// The one range starts with this page and holds the whole image, which may lie anywhere below
    /// [`RELOCATION_LIMIT`]. The SVSM measures the page, and then makes it a map of the true window.
    pub const RELOCATABLE: u32 = 2;

    /// The file's addresses of an image that may be moved, or `None` if this page declares none.
    pub fn relocatable_extent(&self) -> Option<WindowRange> {
        let [extent, unused @ ..] = self.ranges;
        let known = self.tag == Self::TAG && self.version == Self::RELOCATABLE && self.range_count == 1;
        (known && unused.iter().all(|range| *range == WindowRange::default())).then_some(extent)
    }

    /// The ranges in use, or `None` if this is not a memory map of a known version.
    pub fn window(&self) -> Option<&[WindowRange]> {
        let known = self.tag == Self::TAG && self.version == Self::VERSION;
        self.ranges.get(..self.range_count as usize).filter(|ranges| known && !ranges.is_empty())
    }
}
