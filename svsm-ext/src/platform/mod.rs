//! What this crate needs from the SVSM that links it.

mod nested_snp;
mod programs;
mod service;

pub use nested_snp::NestedSnp;
pub use programs::Programs;
pub(crate) use service::L1Memory;
pub use service::{Request, Service};

use snp_abi::ghcb::PageOperation;
use snp_abi::message::KeyRequest;
use snp_abi::report::AttestationReport;
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Frame, Gpa, PageSize, Vmpl};

/// The size of the certificate buffer that [`Platform::report`] is given.
pub const MAX_CERTIFICATES: usize = 0x4000;

/// An access raised #VC 0x404: the page that the host maps at this address is not validated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// Why PVALIDATE or RMPADJUST did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RmpError {
    /// See [`Fault`].
    Fault,
    /// What the instruction left in EAX. Never `SUCCESS`.
    Status(RmpStatus),
}

/// The host, the AMD-SP or the random number generator did not deliver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

/// The hardware, as seen from VMPL0 on one CPU.
///
/// The methods are raw: they check no ownership, and must not panic or call back into this crate. Every
/// address is a private guest-physical address without the C-bit, and lies in a range given to
/// [`Boot`](crate::Boot) or is the boot VMSA. All CPUs call their platforms at once.
pub trait Platform {
    /// The APIC id of the CPU that this is called on.
    fn apic_id(&self) -> u32;

    /// Copies guest memory, reading each byte once. The range stays within one 4 KiB page.
    fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), Fault>;

    /// Copies to guest memory. The range stays within one 4 KiB page.
    fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), Fault>;

    /// Fills a page with zeros. Every newly validated page comes here first, so this is also the place
    /// for the cache eviction that CVE-2024-36331 calls for.
    fn zero(&self, frame: Frame, size: PageSize) -> Result<(), Fault>;

    /// PVALIDATE. Returns whether the state changed, that is, whether the carry flag was clear.
    fn pvalidate(&self, frame: Frame, size: PageSize, validate: bool) -> Result<bool, RmpError>;

    /// RMPADJUST.
    fn rmpadjust(&self, frame: Frame, size: PageSize, adjustment: Adjustment) -> Result<(), RmpError>;

    /// INVLPGB for the whole ASID with global pages, then TLBSYNC. Never a request to the host.
    fn flush(&self);

    /// Asks the host to make a page private or shared. Without it there are no `keyed` guests, and the host converts
    /// the pool's unaccepted memory 4 KiB at a time.
    fn change_page_state(&self, _: Frame, _: PageSize, _: PageOperation) -> Result<(), Unavailable> {
        Err(Unavailable)
    }

    /// Sets or clears EFER.SVME in a VMSA with one locked instruction. Hardware holds the write back for
    /// as long as a CPU runs that VMSA, so this may block.
    fn set_svme(&self, vmsa: Frame, enabled: bool) -> Result<(), Fault>;

    /// AP Creation for this CPU: makes `vmsa` the one that the host runs here at `vmpl`, without running it.
    fn attach_vmsa(&self, vmsa: Frame, vmpl: Vmpl, features: SevFeatures) -> Result<(), Unavailable>;

    /// AP Creation for any CPU, at once: `vmsa` takes the place of what that CPU has on `plane`, and the CPU wakes.
    /// Without it, L1 can neither take a CPU back from a guest nor give one away.
    fn replace_vmsa(
        &self,
        _apic_id: u32,
        _vmsa: Frame,
        _plane: Vmpl,
        _: SevFeatures,
    ) -> Result<(), Unavailable> {
        Err(Unavailable)
    }

    /// Run VMPL for a nested guest. Returns when VMPL0 runs again, for whatever reason. If the host offers the #HV
    /// timer, the platform bounds the wait with that. Otherwise L1 does, from another CPU.
    fn run_guest(&self, vmpl: Vmpl) -> Result<(), Unavailable>;

    /// Fills `bytes` from a generator that the host can neither see nor steer.
    fn random(&self, bytes: &mut [u8]) -> Result<(), Unavailable>;

    /// A hardware report at VMPL0 over `report_data`.
    ///
    /// `certificates` is empty, or [`MAX_CERTIFICATES`] zero bytes to overwrite with the host's certificate
    /// table, if it has one. The platform owns VMPCK0 and its sequence numbers, and serializes requests.
    fn report(
        &self,
        report_data: &[u8; 64],
        certificates: &mut [u8],
    ) -> Result<AttestationReport, Unavailable>;

    /// The hardware's answer to `request`, sent under VMPCK0.
    fn derived_key(&self, request: &KeyRequest) -> Result<[u8; 32], Unavailable>;

    /// The way to the real AMD-SP, if the host offers one. Without it there are no `keyed` guests.
    fn nested_snp(&self) -> Option<&dyn NestedSnp> {
        None
    }

    /// The TPM and the variable store. Without them, their protocols are left to [`Self::service`].
    fn programs(&self) -> Option<&dyn Programs> {
        None
    }

    /// The linking SVSM's own protocol with this number. It cannot replace one of this crate's.
    fn service(&self, _protocol: u32) -> Option<&dyn Service> {
        None
    }
}
