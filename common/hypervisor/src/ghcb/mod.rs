//! The hypervisor's side of the GHCB (56421). All that the guest writes is copied once and then checked.
//!
//! Every address here is the guest's.

mod doorbell;
mod instructions;
mod msr;
mod page;
mod requests;

pub use doorbell::ring_doorbell;
pub use msr::{serve_msr, sev_info};
pub use page::serve_page;

use crate::apic::LocalApic;
use core::mem::offset_of;
use snp_abi::ghcb::{ApRequest, ExitCode, Field, Ghcb, Malformed, SHARED_BUFFER_SIZE, SaveArea};
use snp_abi::message::Message;
use snp_abi::termination::Termination;
use snp_abi::{Frame, Gpa, Vmpl};
use zerocopy::{FromBytes, IntoBytes};

/// The most that a scratch area outside the GHCB may hold.
const MAX_SCRATCH: u64 = 0x1_0000;

/// The guest's shared pages. An access gives `None` if a page is private or is not memory.
pub trait SharedMemory {
    /// Fills `bytes`.
    fn read_shared_bytes(&self, address: Gpa, bytes: &mut [u8]) -> Option<()>;

    /// After a failure, the first part may have been written.
    fn write_shared(&self, address: Gpa, bytes: &[u8]) -> Option<()>;

    /// A copy that the guest cannot change.
    fn read_shared<T: FromBytes + IntoBytes>(&self, address: Gpa) -> Option<T> {
        let mut value = T::new_zeroed();
        self.read_shared_bytes(address, value.as_mut_bytes())?;
        Some(value)
    }
}

/// What one vCPU's instructions reach. Each access is a read if `written` is `None`.
pub trait Devices: SharedMemory {
    /// Why the guest ends in the middle of a request.
    type Stop;

    /// EAX, EBX, ECX and EDX.
    fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4];

    /// `size` is 1, 2 or 4.
    fn access_port(&mut self, port: u16, size: usize, written: Option<u32>) -> Result<u32, Self::Stop>;

    /// May refuse a string of port accesses before the first is made.
    fn check_string(&self, _scratch: Gpa, _bytes: u64) -> Result<(), Malformed> {
        Ok(())
    }

    /// `size` is 1, 2, 4 or 8.
    fn access_mmio(&mut self, address: u64, size: usize, written: Option<u64>) -> Result<u64, Self::Stop>;

    /// `None` is a #GP.
    fn access_msr(&mut self, msr: u32, written: Option<u64>) -> Result<Option<u64>, Self::Stop>;
}

/// One vCPU, whose current plane has made a request.
pub trait Server: Devices {
    /// How many entries of a page state change are read at a time. Neighbours among them change together.
    const PAGE_STATE_BATCH: usize;

    /// Without it, a request for the #HV timer is an unknown one.
    const HAS_HV_TIMER: bool = true;

    /// The result of an AP reset hold. Only a SIPI may end one with a result other than 0.
    const RESET_HOLD_RESULT: u64 = 1;

    /// The bitmap of hypervisor features to announce.
    fn features(&self) -> u64;

    /// The APIC id of each vCPU.
    fn apic_ids(&self) -> impl Iterator<Item = u32>;

    /// The plane's APIC.
    fn with_apic<T>(&mut self, action: impl FnOnce(&mut LocalApic) -> T) -> T;

    /// Whether the plane has Restricted Injection.
    fn is_restricted(&self) -> bool;

    /// The plane will make its requests in this page.
    fn register_ghcb(&mut self, page: Frame);

    /// Makes pages private or shared, and returns whether it could.
    fn convert(&self, first: Frame, pages: u64, private: bool) -> bool;

    /// Asked before pages are converted, from `first` on. Only a change in a list can be interrupted.
    fn setback(&self, _first: Frame, _is_in_list: bool) -> Option<Setback> {
        None
    }

    /// Has `vmpl` run before the plane goes on. Returns false if this vCPU has nothing to run there.
    fn run_vmpl(&mut self, vmpl: Vmpl) -> Result<bool, Self::Stop>;

    /// Stops the plane until another vCPU starts it again.
    fn hold_for_reset(&mut self);

    /// RAX of `request` has the SEV features of a new VMSA.
    fn create_vcpu(&mut self, creation: ApCreation, request: &Request) -> Result<(), Refusal<Self::Stop>>;

    /// The certificate table of an extended report.
    fn certificates(&self) -> &[u8];

    /// Returns the SW_EXITINFO2 of a guest request. If that is 0, `message` has become the response.
    fn ask_amd_sp(&self, message: &mut Message) -> Result<u64, Self::Stop>;

    /// The guest wants to end.
    fn terminate(&self, reason: Termination) -> Self::Stop;

    /// Sees each request in a page before it is served, and may refuse it.
    fn admit(&mut self, _request: &Request) -> Result<(), Malformed> {
        Ok(())
    }

    /// Serves a request in a page that this module does not know.
    fn other_request(&mut self, request: &mut Request) -> Result<(), Refusal<Self::Stop>>;

    /// The same for a request in the MSR. Returns the response.
    fn other_msr_request(&mut self, msr: u64) -> Result<u64, Self::Stop>;
}

/// A request to change a plane of some vCPU (56421 section 4.1.9).
#[derive(Clone, Copy)]
pub struct ApCreation {
    /// It may be no vCPU's.
    pub apic_id: u32,
    /// Names the plane.
    pub vmpl: Vmpl,
    /// One of the three that are defined.
    pub action: ApRequest,
    /// `None` only for [`ApRequest::DESTROY`].
    pub vmsa: Option<Frame>,
}

/// How a host may leave a sound page state change undone (56421 section 4.1.6).
pub enum Setback {
    /// The guest is to ask again for the rest.
    Interrupted,
    /// The reply is an error.
    Refused,
}

/// Why a request has no ordinary reply.
pub enum Refusal<Stop> {
    /// The reply gives this reason.
    Malformed(Malformed),
    /// The reply has the guest raise this [event](crate::event).
    Exception(u64),
    /// There is no reply.
    Stop(Stop),
}

impl<Stop> From<Malformed> for Refusal<Stop> {
    fn from(reason: Malformed) -> Self {
        Self::Malformed(reason)
    }
}

/// A request as the guest left it in its GHCB, and the reply so far.
pub struct Request {
    ghcb: Gpa,
    fields: SaveArea,
    reply: SaveArea,
    /// SW_EXITCODE.
    pub code: ExitCode,
    /// SW_EXITINFO1.
    pub info1: u64,
    /// SW_EXITINFO2.
    pub info2: u64,
}

impl Request {
    /// A field counts only if its valid bit is set.
    pub fn get(&self, field: Field) -> Result<u64, Malformed> {
        self.fields.get(field).ok_or(Malformed::MISSING_INPUT)
    }

    /// Sets a field of the reply.
    pub fn set(&mut self, field: Field, value: u64) {
        self.reply.set(field, value);
    }

    /// The scratch area. If it starts in the GHCB, it must lie within the shared buffer.
    fn scratch(&self, length: u64) -> Result<Gpa, Malformed> {
        let start = Gpa(self.get(Field::Scratch)?);
        let fits = if start.frame() == self.ghcb.frame() {
            let offset = start.page_offset().checked_sub(offset_of!(Ghcb, shared_buffer));
            offset.is_some_and(|offset| length <= SHARED_BUFFER_SIZE.saturating_sub(offset) as u64)
        } else {
            length <= MAX_SCRATCH && start.checked_add(length).is_some()
        };
        if fits { Ok(start) } else { Err(Malformed::INVALID_SCRATCH) }
    }
}

fn aligned(address: u64) -> Result<Frame, Malformed> {
    Frame::starting_at(Gpa(address)).ok_or(Malformed::INVALID_INPUT)
}
