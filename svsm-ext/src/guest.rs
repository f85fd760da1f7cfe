//! All that the SVSM keeps about one guest. It lives in the guest's context page, so guests cost no heap.

use crate::pages::Owner;
use crate::vcpu::{Vcpu, VcpuFlags};
use crate::window::{Placement, Window};
use snp_abi::digest::Measurement;
use snp_abi::firmware::FinishFlags;
use snp_abi::keyed::Statement;
use snp_abi::nested::MAX_VCPUS;
use snp_abi::report::GuestPolicy;
use snp_abi::secrets::Vmpck;
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Gpa, PAGE_SIZE, Vmpl};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Phase(u32);

impl Phase {
    /// L1 gives memory. A page of zeros is a guest in this phase.
    pub const INIT: Self = Self(0);
    /// A `keyed` guest's window is fixed, but the real AMD-SP has yet to accept LAUNCH_START.
    pub const STARTING: Self = Self(1);
    /// A `vmpl` guest's next page must be the memory map.
    pub const STARTED: Self = Self(2);
    pub const LAUNCH: Self = Self(3);
    pub const RUNNING: Self = Self(4);
    /// DECOMMISSION has begun, and nothing else is allowed.
    pub const ENDING: Self = Self(5);
}

/// What a guest's reports and derived keys say about it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Identity {
    pub policy: GuestPolicy,
    pub flags: FinishFlags,
    /// The digest so far, until the launch is finished.
    pub measurement: Measurement,
    pub host_data: [u8; 32],
    pub report_id: [u8; 32],
    pub family_id: [u8; 16],
    pub image_id: [u8; 16],
    pub id_key_digest: [u8; 48],
    pub author_key_digest: [u8; 48],
    pub guest_svn: u32,
    /// 0 until LAUNCH_START, and for a `keyed` guest.
    pub vmpl: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Guest {
    pub phase: Phase,
    pub launched_vcpus: u32,
    pub identity: Identity,
    pub gosvw: [u8; 16],
    pub vmpck: Vmpck,
    /// The root of derived keys that last for this launch only.
    pub vmrk: [u8; 32],
    /// The number of the last response under `vmpck`.
    pub sequence: u64,
    /// Of the boot vCPU.
    pub calling_area: Gpa,
    /// The number of the first page that DECOMMISSION has not released.
    pub released: u64,
    /// For a `keyed` guest: the real AMD-SP's context page, the last of the window. 0 while there is none.
    pub real_context: Gpa,
    /// For a `keyed` guest: what ENDORSE signs.
    pub statement: Statement,
    pub window: Window,
    /// A `vmpl` guest's first page sets it, for all the others.
    pub placement: Placement,
    pub vcpus: [Vcpu; MAX_VCPUS],
}

const _: () = assert!(size_of::<Guest>() <= PAGE_SIZE);

/// What a core call may act on.
pub struct Domain<'a> {
    pub owner: Owner<'a>,
    pub features: SevFeatures,
    pub vcpus: &'a mut [Vcpu],
}

impl Guest {
    /// Of every VMSA. KVM keeps the first features that it sees at a VMPL, so all guests must have the same. Most
    /// others need a more privileged VMPL to act for the guest, or change what its addresses or its VMSA mean.
    pub const FEATURES: SevFeatures = SevFeatures::SNP_ACTIVE;

    /// `None` until LAUNCH_START.
    pub fn vmpl(&self) -> Option<Vmpl> {
        Vmpl::new(self.identity.vmpl.into()).filter(|&vmpl| vmpl != Vmpl::Vmpl0)
    }

    /// A guest without a VMPL has no launched page to use one on.
    fn owning_vmpl(&self) -> Vmpl {
        self.vmpl().unwrap_or(Vmpl::Vmpl3)
    }

    pub fn acquired_vcpu(&self) -> Option<Vcpu> {
        self.vcpus.iter().find(|vcpu| vcpu.flags.contains(VcpuFlags::ACQUIRED)).copied()
    }

    pub fn owner(&self) -> Owner<'_> {
        Owner::guest(self.owning_vmpl(), &self.window)
    }

    pub fn domain(&mut self) -> Domain<'_> {
        let owner = Owner::guest(self.owning_vmpl(), &self.window);
        Domain { owner, features: Self::FEATURES, vcpus: &mut self.vcpus }
    }
}
