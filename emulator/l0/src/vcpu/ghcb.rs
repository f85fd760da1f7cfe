//! L0's part in the requests that [`hypervisor::ghcb`] serves, and the requests that only L0 has.

use super::{Vcpu, nested};
use crate::hw::topology;
use crate::peers::{self, Replacement};
use crate::place::Place;
use core::convert::Infallible;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use emulator::abi::ending::Cause;
use hypervisor::apic::{self, LocalApic};
use hypervisor::ghcb::{ApCreation, Refusal, Request, Server, Setback, SharedMemory, serve_msr, serve_page};
use snp_abi::ghcb::{ApRequest, ExitCode, Field, GUEST_REQUEST_BUSY, HypervisorFeatures, Malformed, MsrCode};
use snp_abi::message::Message;
use snp_abi::termination::Termination;
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Frame, Gpa, PageSize, Vmpl, nested_run, nested_snp};
use zerocopy::IntoBytes;

impl Vcpu {
    pub(super) fn serve_ghcb(&mut self) {
        let msr = self.plane().ghcb_msr;
        let code = MsrCode::of(msr);
        if code == MsrCode::GHCB_ADDRESS && msr != 0 {
            return self.serve_ghcb_page(Gpa(msr));
        }
        self.status.msr_requests.add(code.0.into());
        trace!("vcpu {} {}: MSR request {code}, data {:#x}", self.index, self.vmpl, msr >> 12);
        if code == MsrCode::RUN_VMPL_REQUEST && !self.withhold(HypervisorFeatures::MULTI_VMPL).is_empty() {
            return;
        }
        let Ok(response) = serve_msr(self, msr);
        self.plane().ghcb_msr = response;
    }

    fn serve_ghcb_page(&mut self, ghcb: Gpa) {
        if self.plane().ghcb != Some(ghcb.frame()) {
            self.fail(format_args!("the guest used a GHCB at {ghcb} that it has not registered"));
        }
        let Some(fields) = self.read_shared(ghcb) else {
            self.fail(format_args!("the guest's GHCB at {ghcb} is not shared memory"));
        };
        let Ok(reply) = serve_page(self, ghcb, fields);
        if let [Some(info1 @ 1..), Some(info2)] =
            [Field::ExitInfo1, Field::ExitInfo2].map(|info| reply.get(info))
        {
            trace!("vcpu {} {}: refused with {info1:#x} {info2:#x}", self.index, self.vmpl);
        }
        // A guest that has just made its own GHCB private gets no reply.
        self.write_shared(ghcb, reply.as_bytes());
    }

    fn offered_vmsa(&self, frame: Frame, vmpl: Vmpl, request: &Request) -> Result<Place, Malformed> {
        let features = SevFeatures(request.get(Field::Rax)?);
        let has_same_features = *self.guest.features[vmpl.index()].call_once(|| features) == features;
        let place = self.guest.memory.read().place(frame).ok_or(Malformed::INVALID_INPUT)?;
        // KVM refuses a VMSA on a 2 MiB boundary, because of an erratum.
        let acceptable = has_same_features && !frame.is_aligned(PageSize::Size2M);
        if acceptable { Ok(place) } else { Err(Malformed::INVALID_INPUT) }
    }
}

impl Server for Vcpu {
    const PAGE_STATE_BATCH: usize = 1;
    const HAS_HV_TIMER: bool = false;
    /// A SIPI changes it afterwards.
    const RESET_HOLD_RESULT: u64 = 0;

    fn features(&self) -> u64 {
        let offered = HypervisorFeatures::all() - HypervisorFeatures::RESTRICTED_INJECTION_TIMER;
        let standard = (offered - self.withhold(offered)).0;
        standard | if nested::is_offered() { (nested_run::FEATURE | nested_snp::FEATURE).0 } else { 0 }
    }

    fn apic_ids(&self) -> impl Iterator<Item = u32> {
        topology::apic_ids().iter().copied()
    }

    fn with_apic<T>(&mut self, action: impl FnOnce(&mut LocalApic) -> T) -> T {
        action(&mut self.plane().apic.local)
    }

    fn is_restricted(&self) -> bool {
        self.vmcb.state.sev_features.contains(SevFeatures::RESTRICTED_INJECTION)
    }

    fn register_ghcb(&mut self, page: Frame) {
        self.plane().ghcb = Some(page);
    }

    /// With batches of one entry, this is one page of either size.
    fn convert(&self, first: Frame, pages: u64, private: bool) -> bool {
        let size = if pages == 1 { PageSize::Size4K } else { PageSize::Size2M };
        if private && size == PageSize::Size2M {
            self.note_small_pages(first);
        }
        self.guest.memory.write().convert(first, size, private).is_ok()
    }

    fn setback(&self, first: Frame, is_in_list: bool) -> Option<Setback> {
        self.choose_setback(first, is_in_list)
    }

    fn run_vmpl(&mut self, vmpl: Vmpl) -> Result<bool, Infallible> {
        let exists = peers::has_plane(self.index, vmpl);
        if exists {
            self.yield_to(vmpl);
        } else if MsrCode::of(self.plane().ghcb_msr) == MsrCode::RUN_VMPL_REQUEST {
            // KVM turns this error into a reply only for a request in a page.
            self.fail(format_args!("the guest asked to run {vmpl}, for which this vCPU has no plane"));
        }
        Ok(exists)
    }

    fn hold_for_reset(&mut self) {
        self.hold();
    }

    fn create_vcpu(&mut self, creation: ApCreation, request: &Request) -> Result<(), Refusal<Infallible>> {
        let ApCreation { apic_id, vmpl, action, vmsa } = creation;
        // KVM asks QEMU to make the plane, and QEMU gives up.
        let Some(target) = topology::index_of(apic_id) else {
            self.fail(format_args!(
                "the guest asked for AP Creation on APIC id {apic_id}, which no vCPU has"
            ));
        };
        if vmpl == Vmpl::Vmpl0 && (target == self.index || self.current != Vmpl::Vmpl0) {
            return Err(Malformed::INVALID_INPUT.into());
        }
        let offered = vmsa.map(|frame| self.offered_vmsa(frame, vmpl, request)).transpose();
        // Even a request that is refused makes the plane.
        peers::post(target, vmpl, |letter| {
            if let Ok(vmsa) = offered {
                let is_ready = action == ApRequest::CREATE;
                letter.replacement = Some(Replacement { vmsa, is_ready });
                letter.wakes |= is_ready;
            }
        });
        // As in KVM since its commit 309d28576f0a. OVMF makes the VMSA an ordinary page next, which fails while it runs.
        if action == ApRequest::DESTROY && offered.is_ok() && target != self.index {
            peers::await_unload(target, vmpl);
        }
        Ok(offered.map(drop)?)
    }

    fn certificates(&self) -> &[u8] {
        &self.guest.certificates
    }

    fn ask_amd_sp(&self, message: &mut Message) -> Result<u64, Infallible> {
        // The AMD-SP never sees the request, so its sequence number stays as it is.
        if self.is_busy() {
            return Ok(u64::from(GUEST_REQUEST_BUSY) << 32);
        }
        Ok(self.guest.amd_sp.lock().outer.answer(message).err().map_or(0, |status| status.0.into()))
    }

    fn terminate(&self, reason: Termination) -> Infallible {
        self.end(Cause::Termination(reason), format_args!("the guest asked to be terminated: {reason}"))
    }

    fn admit(&mut self, &Request { code, info1, info2, .. }: &Request) -> Result<(), Malformed> {
        self.status.page_requests.add(code.0);
        trace!("vcpu {} {}: {code} {info1:#x} {info2:#x}", self.index, self.vmpl);
        let needed = match code {
            ExitCode::AP_CREATION => HypervisorFeatures::AP_CREATION,
            ExitCode::HV_DOORBELL | ExitCode::HV_IPI => HypervisorFeatures::RESTRICTED_INJECTION,
            ExitCode::APIC_ID_LIST => HypervisorFeatures::APIC_ID_LIST,
            ExitCode::RUN_VMPL => HypervisorFeatures::MULTI_VMPL,
            _ => return Ok(()),
        };
        if self.withhold(needed).is_empty() { Ok(()) } else { Err(Malformed::INVALID_EVENT) }
    }

    fn other_request(&mut self, request: &mut Request) -> Result<(), Refusal<Infallible>> {
        static JUMP_TABLE: AtomicU64 = AtomicU64::new(0);
        match (request.code, request.info1) {
            (ExitCode::AP_JUMP_TABLE, 0) => JUMP_TABLE.store(request.info2, SeqCst),
            (ExitCode::AP_JUMP_TABLE, 1) => request.set(Field::ExitInfo2, JUMP_TABLE.load(SeqCst)),
            (ExitCode::AP_JUMP_TABLE, _) => return Err(Malformed::INVALID_INPUT.into()),
            (ExitCode::HV_IPI, command) if self.is_restricted() => {
                self.send_ipi(apic::Message::from_command(command))
            }
            (ExitCode::UNSUPPORTED_EVENT, cause) => self.end(
                Cause::UnhandledVc,
                format_args!("the guest could not handle a #VC with error code {}", ExitCode(cause)),
            ),
            _ => return Err(Malformed::INVALID_EVENT.into()),
        }
        Ok(())
    }

    fn other_msr_request(&mut self, msr: u64) -> Result<u64, Infallible> {
        let block = Gpa(msr).frame().start();
        Ok(match MsrCode::of(msr) {
            MsrCode::NESTED_RUN_REQUEST if nested::is_offered() => {
                MsrCode::NESTED_RUN_RESPONSE.with(u64::from(self.start_nested(block).0) << 20)
            }
            MsrCode::NESTED_SNP_REQUEST if nested::is_offered() => {
                MsrCode::NESTED_SNP_RESPONSE.with(self.serve_call_block(block).map_or(2 << 20, |()| 0))
            }
            // Like KVM, the host leaves the MSR as it is if it does not know the request.
            code => self.serve_dishonestly(code, msr >> 12).unwrap_or(msr),
        })
    }
}
