//! The GHCB MSR protocol, which needs no shared memory.

use core::arch::asm;
use snp_abi::Frame;
use snp_abi::ghcb::{HypervisorFeatures, MSR_GHCB, MsrCode, PROTOCOL_VERSION, PageOperation, msr_page_state};
use snp_abi::termination::Termination;
use snp_abi::vmsa::{MSR_SEV_STATUS, SevFeatures};
use svsm_ext::Unavailable;
use x86_64::registers::model_specific::Msr;

/// Puts `value` in the GHCB MSR and exits to the host. Returns what the MSR holds afterwards.
pub(super) fn exit(value: u64) -> u64 {
    let mut msr = Msr::new(MSR_GHCB);
    // SAFETY: the MSR is only a mailbox, and the host can write nothing but shared memory, which is
    // reached through atomics alone.
    unsafe {
        msr.write(value);
        asm!("rep vmmcall", options(nostack));
        msr.read()
    }
}

/// Bits 63:12 of the response, if it has the `expected` code.
fn request(value: u64, expected: MsrCode) -> Result<u64, Unavailable> {
    let response = exit(value);
    (MsrCode::of(response) == expected).then_some(response >> 12).ok_or(Unavailable)
}

pub fn terminate(reason: Termination) -> ! {
    loop {
        exit(reason.to_msr());
        x86_64::instructions::hlt();
    }
}

/// The features of the VMSA that this runs on.
pub fn sev_features() -> SevFeatures {
    // SAFETY: the MSR is read-only, and the host cannot intercept it.
    SevFeatures(unsafe { Msr::new(MSR_SEV_STATUS).read() } >> 2)
}

/// Ends the VM unless this is an SEV-SNP guest whose host speaks our version of the GHCB.
pub fn negotiate() {
    if !sev_features().contains(SevFeatures::SNP_ACTIVE) {
        terminate(Termination::SVSM_NO_SNP);
    }
    let info = request(MsrCode::SEV_INFO_REQUEST.with(0), MsrCode::SEV_INFO).unwrap_or(0);
    if !((info >> 20) as u16..=(info >> 36) as u16).contains(&PROTOCOL_VERSION) {
        terminate(Termination::GHCB_VERSION);
    }
}

pub fn hypervisor_features() -> HypervisorFeatures {
    HypervisorFeatures(request(MsrCode::FEATURES_REQUEST.with(0), MsrCode::FEATURES_RESPONSE).unwrap_or(0))
}

pub(super) fn change_page_state(frame: Frame, operation: PageOperation) -> Result<(), Unavailable> {
    let error = request(msr_page_state(frame, operation), MsrCode::PAGE_STATE_RESPONSE)?;
    (error == 0).then_some(()).ok_or(Unavailable)
}

pub(super) fn register_ghcb(frame: Frame) -> Result<(), Unavailable> {
    let accepted =
        request(MsrCode::REGISTER_GHCB_REQUEST.with(frame.number()), MsrCode::REGISTER_GHCB_RESPONSE)?;
    (accepted == frame.number()).then_some(()).ok_or(Unavailable)
}

/// Has the host make the calls in the shared page `block`.
pub fn nested_snp(block: Frame) -> Result<(), Unavailable> {
    let error = request(snp_abi::nested_snp::request(block), MsrCode::NESTED_SNP_RESPONSE)?;
    (error == 0).then_some(()).ok_or(Unavailable)
}
