//! vCPUs, their VMSAs, and the calling convention (58019 section 5).

use crate::error::PageError;
use crate::pages::{Memory, Owner};
use crate::{Fault, Platform};
use core::mem::offset_of;
use snp_abi::rmp::Adjustment;
use snp_abi::svsm::SvsmStatus;
use snp_abi::vmsa::{EFER_SVME, EXIT_VMGEXIT, SevFeatures, Vmsa};
use snp_abi::{Frame, Gpa, PageSize, Permissions, Vmpl};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const CR0_PROTECTED_MODE: u64 = 1;
const RFLAGS_TRAP: u64 = 1 << 8;

#[derive(Clone, Copy, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct VcpuFlags(u32);

bitflags::bitflags! {
    impl VcpuFlags: u32 {
        /// One CPU serves, runs or deletes this vCPU, and no other may touch its VMSA.
        const CLAIMED = 1 << 0;
        /// Of an owner's vCPUs with this APIC id, the one whose calls are served.
        const NEWEST = 1 << 1;
        /// A nested guest's host call waits for its reply.
        const IN_HOST_CALL = 1 << 2;
        /// L1 enters this nested vCPU by itself, so its EFER.SVME may be set at any time.
        const ACQUIRED = 1 << 3;
        /// A bound CPU serves this nested vCPU, and runs it.
        const DEDICATED = 1 << 4;
        /// With neither, a nested vCPU is stopped.
        const IN_USE = Self::CLAIMED.0 | Self::ACQUIRED.0;
    }
}

/// One slot of a vCPU table. A free slot is all zeros: no VMSA lies on a 2 MiB boundary.
#[derive(Clone, Copy, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Vcpu {
    pub vmsa: Gpa,
    pub calling_area: Gpa,
    pub apic_id: u32,
    pub flags: VcpuFlags,
}

impl Vcpu {
    pub fn new(vmsa: Frame, calling_area: Frame, apic_id: u32) -> Self {
        Self { vmsa: vmsa.start(), calling_area: calling_area.start(), apic_id, flags: VcpuFlags::NEWEST }
    }

    pub fn is_free(&self) -> bool {
        self.vmsa == Gpa(0)
    }

    pub fn claim(&mut self) -> Result<Self, SvsmStatus> {
        if self.flags.contains(VcpuFlags::CLAIMED) {
            return Err(SvsmStatus::BUSY);
        }
        self.flags.insert(VcpuFlags::CLAIMED);
        Ok(*self)
    }
}

pub fn find(vcpus: &mut [Vcpu], vmsa: Gpa) -> Result<&mut Vcpu, SvsmStatus> {
    vcpus.iter_mut().find(|vcpu| vcpu.vmsa == vmsa && !vcpu.is_free()).ok_or(SvsmStatus::INVALID_PARAMETER)
}

/// Makes way for a newer vCPU with this APIC id.
pub fn supersede(vcpus: &mut [Vcpu], apic_id: u32) {
    for older in vcpus.iter_mut().filter(|vcpu| vcpu.apic_id == apic_id) {
        older.flags.remove(VcpuFlags::NEWEST);
    }
}

/// Some CPUs mistake a VMSA on a 2 MiB boundary for part of a large page.
pub fn can_hold_vmsa(frame: Frame) -> bool {
    !frame.is_aligned(PageSize::Size2M)
}

/// The fields of a VMSA that no CPU is running and no guest VMPL can write.
#[derive(Clone, Copy)]
pub struct SaveArea<'a> {
    platform: &'a dyn Platform,
    frame: Frame,
}

impl<'a> SaveArea<'a> {
    pub fn new(platform: &'a dyn Platform, frame: Frame) -> Self {
        Self { platform, frame }
    }

    fn get<T: FromBytes + IntoBytes>(self, offset: usize) -> Result<T, Fault> {
        let mut value = T::new_zeroed();
        self.platform.read(Gpa(self.frame.start().0 | offset as u64), value.as_mut_bytes()).map(|()| value)
    }

    fn put<T: IntoBytes + Immutable>(self, offset: usize, value: T) -> Result<(), Fault> {
        self.platform.write(Gpa(self.frame.start().0 | offset as u64), value.as_bytes())
    }

    /// Whether the VMSA is enabled, at `vmpl`, with exactly `features`.
    pub fn matches(self, vmpl: Vmpl, features: SevFeatures) -> Result<bool, Fault> {
        Ok(self.get::<u8>(offset_of!(Vmsa, vmpl))? == vmpl as u8
            && self.get::<SevFeatures>(offset_of!(Vmsa, sev_features))? == features
            && self.get::<u64>(offset_of!(Vmsa, efer))? & EFER_SVME != 0)
    }

    pub fn trap_user_mode(self) -> Result<(), Fault> {
        if self.get::<u8>(offset_of!(Vmsa, cpl))? != 3 {
            return Ok(());
        }
        self.put(offset_of!(Vmsa, rflags), self.get::<u64>(offset_of!(Vmsa, rflags))? | RFLAGS_TRAP)
    }

    /// Sets the two registers that follow a relocatable image.
    pub fn start_at(self, rip: u64, rsp: u64) -> Result<(), Fault> {
        self.put(offset_of!(Vmsa, rip), rip)?;
        self.put(offset_of!(Vmsa, rsp), rsp)
    }

    /// Overwrites what `owner` may not choose in a new VMSA. A nested guest's is left stopped.
    pub fn prepare(self, owner: Owner<'_>) -> Result<(), Fault> {
        self.put(offset_of!(Vmsa, vmpl), owner.vmpl as u8)?;
        // Hardware tells by these two whether the TLB entries of a CPU are this vCPU's.
        self.put(offset_of!(Vmsa, tlb_id), 0u64)?;
        self.put(offset_of!(Vmsa, pcpu_id), 0u64)?;
        // The interrupt vectors at address 0 may be another's to write, and the host can inject at any time.
        if self.get::<u64>(offset_of!(Vmsa, cr0))? & CR0_PROTECTED_MODE == 0 {
            self.put(offset_of!(Vmsa, idtr.limit), 0u32)?;
        }
        // Only a vCPU that has run can have a call pending.
        self.put(offset_of!(Vmsa, guest_exit_code), 0u64)?;
        if owner.is_l1() {
            return Ok(());
        }
        self.put(offset_of!(Vmsa, efer), self.get::<u64>(offset_of!(Vmsa, efer))? & !EFER_SVME)
    }
}

pub fn install_boot_vmsa(platform: &dyn Platform, frame: Frame, vmsa: &Vmsa, vmpl: Vmpl) -> Option<()> {
    platform.write(frame.start(), vmsa.as_bytes()).ok()?;
    let area = SaveArea::new(platform, frame);
    area.prepare(Owner::l1(vmpl)).ok()?;
    area.put(offset_of!(Vmsa, efer), vmsa.efer | EFER_SVME).ok()?;
    let adjustment = Adjustment { target: Vmpl::Vmpl1, permissions: Permissions::empty(), vmsa: true };
    platform.rmpadjust(frame, PageSize::Size4K, adjustment).ok()
}

/// A call of a stopped vCPU. Handlers leave their results in the registers.
pub struct Call {
    /// As it was when the call began.
    pub vcpu: Vcpu,
    pub protocol: u32,
    pub number: u32,
    pub rcx: u64,
    pub rdx: u64,
    pub r8: u64,
    /// The caller has deleted itself, so its VMSA is ordinary memory again.
    pub caller_deleted: bool,
}

impl Call {
    /// The call that a claimed and stopped vCPU is making, if any.
    pub fn pending(
        platform: &dyn Platform,
        memory: &Memory<'_>,
        owner: Owner<'_>,
        vcpu: Vcpu,
    ) -> Option<Self> {
        let area = SaveArea::new(platform, vcpu.vmsa.frame());
        let at_vmgexit = area.get::<u64>(offset_of!(Vmsa, guest_exit_code)).ok()? == EXIT_VMGEXIT;
        if !at_vmgexit || memory.read::<u8>(owner, vcpu.calling_area).ok()? != 1 {
            return None;
        }
        let rax: u64 = area.get(offset_of!(Vmsa, rax)).ok()?;
        let [rcx, rdx] = area.get(offset_of!(Vmsa, rcx)).ok()?;
        let r8 = area.get(offset_of!(Vmsa, r8)).ok()?;
        Some(Self {
            vcpu,
            protocol: (rax >> 32) as u32,
            number: rax as u32,
            rcx,
            rdx,
            r8,
            caller_deleted: false,
        })
    }

    /// Writes the results and consumes the exit (rule 5). After a failure the vCPU must not run again: it
    /// could take half a result for a whole one, or have the call done twice.
    pub fn complete(
        &self,
        platform: &dyn Platform,
        memory: &Memory<'_>,
        owner: Owner<'_>,
        result: Result<(), SvsmStatus>,
    ) -> Result<(), PageError> {
        let area = SaveArea::new(platform, self.vcpu.vmsa.frame());
        area.put(offset_of!(Vmsa, guest_exit_code), 0u64)?;
        area.put(offset_of!(Vmsa, rax), u64::from(result.err().unwrap_or(SvsmStatus::SUCCESS).0))?;
        area.put(offset_of!(Vmsa, rcx), [self.rcx, self.rdx])?;
        area.put(offset_of!(Vmsa, r8), self.r8)?;
        let memory_available = owner.is_l1() && memory.can_withdraw();
        match memory.write(owner, self.vcpu.calling_area, &[0, memory_available.into()]) {
            // The caller has given up its own calling area.
            Err(PageError::Refused) => Ok(()),
            result => result,
        }
    }
}
