//! What the search finds.

use crate::{CpuSignature, Loader, OvmfLaunch, VmmType, ZeroPages};
use snp_abi::digest::Measurement;
use snp_abi::vmsa::SevFeatures;

/// One way in which a real launch differs from the predicted one. It holds the real value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The number of a plain OVMF's vCPUs.
    Vcpus(u16),
    /// What the VMSAs that KVM makes have in RDX.
    Model(CpuSignature),
    /// SEV_FEATURES of every VMSA.
    Features(SevFeatures),
    /// What launched a plain OVMF.
    Vmm(VmmType),
    /// The digest covers no kernel.
    NoKernelHashes,
    /// The kernel hashes are those of a boot without an initramfs.
    NoInitrd,
    /// The kernel hashes are those of an empty command line.
    NoCommandLine,
    /// The order of an IGVM file's pages.
    Loader(Loader),
    /// The type of its pages without data.
    ZeroPages(ZeroPages),
    /// KVM added this many VMSAs to the file's, one for each further vCPU.
    ExtraVmsas(u16),
    /// KVM left MXCSR and the x87 control word of the file's VMSAs zero.
    ZeroFpu,
    /// The host gave those registers their values after a reset.
    ResetFpu,
    /// KVM set bits of CR0 or CR4 that the file's VMSAs lack.
    ControlBits,
}

/// The choices from which this crate predicts a digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launch {
    /// Of a plain OVMF.
    Ovmf(OvmfLaunch),
    /// Of an IGVM file.
    Igvm(Loader, ZeroPages),
}

/// A launch that has a reported digest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    /// That digest.
    pub digest: Measurement,
    /// How it differs from the predicted launch. Empty if it does not.
    pub causes: Vec<Cause>,
    /// What predicts it. `None` if the host changed or added to an IGVM file's VMSAs.
    pub launch: Option<Launch>,
}

/// The outcome of a search.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    /// The digest of the launch from which the search started.
    pub predicted: Measurement,
    /// `None` if no combination of `suspects` gives a reported digest.
    pub found: Option<Found>,
    /// The values that the search combines. A count stands for all counts up to it.
    pub suspects: Vec<Cause>,
    /// Whether the firmware has a place for kernel hashes and none were given. They cannot be guessed.
    pub may_have_kernel: bool,
}
