//! The MSR protocol (56421 section 2.3).

use super::Server;
use snp_abi::cpuid::LEAF_ENCRYPTION;
use snp_abi::ghcb::{MsrCode, PROTOCOL_VERSION, PageOperation};
use snp_abi::termination::Termination;
use snp_abi::{Gpa, Vmpl};

/// The data of a response that reports an error in bits 63:32.
const FAILED: u64 = 1 << 20;
const NO_PREFERENCE: u64 = (1 << 52) - 1;

/// The MSR's value after reset: the highest and lowest protocol version, and the C-bit that `cpuid` shows.
pub fn sev_info(cpuid: impl FnOnce(u32, u32) -> [u32; 4]) -> u64 {
    let c_bit = cpuid(LEAF_ENCRYPTION, 0)[1] & 0x3f;
    MsrCode::SEV_INFO.with(u64::from(PROTOCOL_VERSION) << 36 | 1 << 20 | u64::from(c_bit) << 12)
}

/// Returns the response to `msr`. The address of a GHCB is for [`serve_page`](super::serve_page) instead.
pub fn serve_msr<S: Server>(server: &mut S, msr: u64) -> Result<u64, S::Stop> {
    let status = |done: bool| if done { 0 } else { FAILED };
    Ok(match MsrCode::of(msr) {
        MsrCode::SEV_INFO_REQUEST => sev_info(|leaf, subleaf| server.cpuid(leaf, subleaf)),
        MsrCode::FEATURES_REQUEST => MsrCode::FEATURES_RESPONSE.with(server.features()),
        MsrCode::PREFERRED_GHCB_REQUEST => MsrCode::PREFERRED_GHCB_RESPONSE.with(NO_PREFERENCE),
        MsrCode::CPUID_REQUEST => {
            let register = msr >> 30 & 3;
            let value = server.cpuid((msr >> 32) as u32, 0)[register as usize];
            MsrCode::CPUID_RESPONSE.with(u64::from(value) << 20 | register << 18)
        }
        MsrCode::REGISTER_GHCB_REQUEST => {
            server.register_ghcb(Gpa(msr).frame());
            MsrCode::REGISTER_GHCB_RESPONSE.with(msr >> 12)
        }
        MsrCode::PAGE_STATE_REQUEST => {
            let frame = Gpa(msr & ((1 << 52) - 1)).frame();
            let operation = PageOperation((msr >> 52) as u8);
            let changed = matches!(operation, PageOperation::PRIVATE | PageOperation::SHARED)
                && server.setback(frame, false).is_none()
                && server.convert(frame, 1, operation == PageOperation::PRIVATE);
            MsrCode::PAGE_STATE_RESPONSE.with(status(changed))
        }
        MsrCode::RUN_VMPL_REQUEST => {
            let runs = Vmpl::new(msr >> 32).map_or(Ok(false), |vmpl| server.run_vmpl(vmpl))?;
            MsrCode::RUN_VMPL_RESPONSE.with(status(runs))
        }
        MsrCode::AP_RESET_HOLD_REQUEST => {
            server.hold_for_reset();
            MsrCode::AP_RESET_HOLD_RESPONSE.with(S::RESET_HOLD_RESULT)
        }
        MsrCode::TERMINATE => return Err(server.terminate(Termination::from_bits(msr >> 12))),
        _ => server.other_msr_request(msr)?,
    })
}
