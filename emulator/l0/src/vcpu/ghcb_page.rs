//! The GHCB page protocol (56421 section 4): the checks on a request, and the events that stand for an
//! instruction. A field counts only if its valid bit is set.

use super::Vcpu;
use super::event::exception;
use super::ghcb_msr::features;
use crate::cpuid::cpuid;
use core::mem::offset_of;
use snp_abi::Gpa;
use snp_abi::ghcb::{
    ExitCode, Field, Ghcb, Malformed, PROTOCOL_VERSION, REPLY_EXCEPTION, REPLY_MALFORMED, SHARED_BUFFER_SIZE,
    SaveArea,
};
use zerocopy::IntoBytes;

/// The most that a scratch area outside the GHCB may hold, as in KVM.
const MAX_SCRATCH: u64 = 0x1_0000;

/// Why a request is not served.
pub enum Refusal {
    Malformed(Malformed),
    GeneralProtection,
}

pub const INVALID_INPUT: Refusal = Refusal::Malformed(Malformed::INVALID_INPUT);
pub const INVALID_SCRATCH: Refusal = Refusal::Malformed(Malformed::INVALID_SCRATCH);

/// A request as the guest left it, and the reply so far.
pub struct Request {
    ghcb: Gpa,
    save: SaveArea,
    /// The valid bits of the reply. Those in `save` stay the guest's until the end.
    replied: SaveArea,
    pub info1: u64,
    pub info2: u64,
}

impl Request {
    pub fn get(&self, field: Field) -> Result<u64, Refusal> {
        self.save.get(field).ok_or(Refusal::Malformed(Malformed::MISSING_INPUT))
    }

    pub fn set(&mut self, field: Field, value: u64) {
        self.replied.set(field, value);
    }

    /// The scratch area. If it starts in the GHCB, it must lie within the shared buffer.
    pub fn scratch(&self, length: u64) -> Result<Gpa, Refusal> {
        let start = Gpa(self.get(Field::Scratch)?);
        let fits = if start.frame() == self.ghcb.frame() {
            let offset = start.page_offset().checked_sub(offset_of!(Ghcb, shared_buffer));
            offset.is_some_and(|offset| length <= SHARED_BUFFER_SIZE.saturating_sub(offset) as u64)
        } else {
            length <= MAX_SCRATCH && start.checked_add(length).is_some()
        };
        if fits { Ok(start) } else { Err(INVALID_SCRATCH) }
    }
}

impl Vcpu {
    pub(super) fn serve_ghcb_page(&mut self, ghcb: Gpa) {
        if self.level().ghcb != Some(ghcb.frame()) {
            self.fail(format_args!("the guest used a GHCB at {ghcb} that it has not registered"));
        }
        let Some(save) = self.read_shared::<SaveArea>(ghcb) else {
            self.fail(format_args!("the guest's GHCB at {ghcb} is not shared memory"));
        };
        let replied = SaveArea { valid: [0; 2], ..save };
        let mut request = Request { ghcb, save, replied, info1: 0, info2: 0 };
        request.set(Field::ExitInfo1, 0);
        request.set(Field::ExitInfo2, 0);
        if let Err(refusal) = self.dispatch(&mut request) {
            let (info1, info2) = match refusal {
                Refusal::Malformed(reason) => (REPLY_MALFORMED, reason.0),
                Refusal::GeneralProtection => (REPLY_EXCEPTION, exception(13, Some(0))),
            };
            trace!("vcpu {} {}: refused with {info1:#x} {info2:#x}", self.index, self.vmpl);
            request.set(Field::ExitInfo1, info1);
            request.set(Field::ExitInfo2, info2);
        }
        // A guest that has just made its own GHCB private gets no reply.
        self.write_shared(ghcb, request.replied.as_bytes());
    }

    fn dispatch(&mut self, request: &mut Request) -> Result<(), Refusal> {
        let trailer = Gpa(request.ghcb.0 + offset_of!(Ghcb, protocol_version) as u64);
        match self.read_shared::<[u16; 3]>(trailer) {
            Some([0..=PROTOCOL_VERSION, 0, 0]) => {}
            _ => return Err(Refusal::Malformed(Malformed::INVALID_USAGE)),
        }
        let code = ExitCode(request.get(Field::ExitCode)?);
        (request.info1, request.info2) = (request.get(Field::ExitInfo1)?, request.get(Field::ExitInfo2)?);
        self.status.page_requests.add(code.0);
        trace!("vcpu {} {}: {code} {:#x} {:#x}", self.index, self.vmpl, request.info1, request.info2);
        match code {
            ExitCode::CPUID => cpuid_event(request)?,
            ExitCode::IOIO => self.port_event(request)?,
            ExitCode::MSR => self.msr_event(request)?,
            ExitCode::MMIO_READ | ExitCode::MMIO_WRITE => {
                self.mmio_event(request, code == ExitCode::MMIO_WRITE)?
            }
            ExitCode::DR7_READ | ExitCode::INVD | ExitCode::WBINVD => {}
            ExitCode::DR7_WRITE => _ = request.get(Field::Rax)?,
            ExitCode::RDPMC => return request.get(Field::Rcx).and(Err(Refusal::GeneralProtection)),
            ExitCode::VMMCALL => {
                const KVM_ENOSYS: i64 = -1000;
                request.get(Field::Rax).and(request.get(Field::Cpl))?;
                request.set(Field::Rax, KVM_ENOSYS as u64);
            }
            ExitCode::NMI_COMPLETE => self.level().nmi_masked = false,
            ExitCode::AP_RESET_HOLD => {
                request.set(Field::ExitInfo2, 1);
                self.hold_for_reset();
            }
            ExitCode::AP_JUMP_TABLE => self.jump_table(request)?,
            ExitCode::PAGE_STATE_CHANGE => self.page_state_change(request)?,
            ExitCode::GUEST_REQUEST => self.guest_request(request, false)?,
            ExitCode::EXTENDED_GUEST_REQUEST => self.guest_request(request, true)?,
            ExitCode::AP_CREATION => self.ap_creation(request)?,
            ExitCode::APIC_ID_LIST => self.apic_id_list(request)?,
            ExitCode::HV_DOORBELL => self.doorbell_event(request)?,
            ExitCode::HV_IPI if self.is_restricted() => self.send_ipi(request.info1),
            ExitCode::HV_TIMER => self.timer_event(request)?,
            ExitCode::RUN_VMPL => self.run_vmpl(self.level_to_run(request.info1).ok_or(INVALID_INPUT)?),
            ExitCode::FEATURES => request.set(Field::ExitInfo2, features()),
            ExitCode::TERMINATE => self.terminate(request.info1),
            ExitCode::UNSUPPORTED_EVENT => {
                let cause = ExitCode(request.info1);
                self.fail(format_args!("the guest could not handle a #VC with error code {cause}"))
            }
            _ => return Err(Refusal::Malformed(Malformed::INVALID_EVENT)),
        }
        Ok(())
    }
}

fn cpuid_event(request: &mut Request) -> Result<(), Refusal> {
    let (leaf, subleaf) = (request.get(Field::Rax)? as u32, request.get(Field::Rcx)? as u32);
    if leaf == 0xd {
        request.get(Field::Xcr0)?;
    }
    for (field, value) in
        [Field::Rax, Field::Rbx, Field::Rcx, Field::Rdx].into_iter().zip(cpuid(leaf, subleaf))
    {
        request.set(field, value.into());
    }
    Ok(())
}
