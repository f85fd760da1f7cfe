//! What the searches for both kinds of file share: the values to try, and a cheap way to add VMSAs to a digest.

use crate::{CpuSignature, PlannedPage};
use snp_abi::digest::{LaunchDigest, Measurement, PageInfo, PageType};
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, SevFeatures, Vmsa};

/// Every number of vCPUs up to this one is tried.
pub(super) const MAX_VCPUS: u16 = 512;

/// What RDX may hold beside QEMU's models. `-cpu host` gives a real chip's signature: Milan-X, Genoa, Genoa-X,
/// two steppings of Bergamo and Siena, Turin and its dense kind. A VMM that sets none leaves KVM's, or zero.
const OTHER_SIGNATURES: [u32; 9] =
    [0xa0_0f12, 0xa1_0f11, 0xa1_0f12, 0xaa_0f01, 0xaa_0f02, 0xb0_0f21, 0xb1_0f10, 0x600, 0];

/// What a host may turn on or off. KVM offers the first two, which so come together too.
const FEATURES: [SevFeatures; 9] = [
    SevFeatures::DEBUG_SWAP,
    SevFeatures::SECURE_TSC,
    SevFeatures::DEBUG_SWAP.union(SevFeatures::SECURE_TSC),
    SevFeatures::RESTRICTED_INJECTION,
    SevFeatures::ALTERNATE_INJECTION,
    SevFeatures::PREVENT_HOST_IBS,
    SevFeatures::BTB_ISOLATION,
    SevFeatures::VMSA_REG_PROT,
    SevFeatures::SMT_PROTECTION,
];

/// What a report or a chain of them says about a launch.
#[derive(Clone, Debug, Default)]
pub struct Reported {
    /// The search ends at the first launch that has any of these digests.
    pub digests: Vec<Measurement>,
    /// The chip's own signature, which the vCPUs have under `-cpu host`.
    pub chip: Option<CpuSignature>,
}

impl Reported {
    /// The signatures to try, from `first` on.
    pub(super) fn signatures(&self, first: CpuSignature) -> Vec<CpuSignature> {
        let models = CpuSignature::MODELS.map(|(_, signature, _)| signature);
        distinct([first].into_iter().chain(models).chain(self.chip).chain(OTHER_SIGNATURES.map(CpuSignature)))
    }

    /// Adds `vmsa` to `digest` up to `most` times, and gives the count and the digest once that is a reported one.
    pub(super) fn reach(
        &self,
        digest: Measurement,
        vmsa: &HashedVmsa,
        most: u16,
    ) -> Option<(u16, Measurement)> {
        let digests = std::iter::successors(Some(digest), |digest| Some(vmsa.after(*digest)));
        (0..=most).zip(digests).find(|(_, digest)| self.digests.contains(digest))
    }
}

/// The values of SEV_FEATURES to try, from `first` on.
pub(super) fn features(first: SevFeatures) -> Vec<SevFeatures> {
    let toggled = FEATURES.map(|bits| SevFeatures(first.0 ^ bits.0));
    distinct([first, SevFeatures::SNP_ACTIVE].into_iter().chain(toggled))
}

/// The first of each value, in order.
pub(super) fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}

/// The digest after `pages`, which follow those of `digest`.
pub(super) fn after(digest: Measurement, pages: &[PlannedPage]) -> Measurement {
    let mut digest = LaunchDigest(digest);
    for page in pages.iter().filter(|page| !page.shared) {
        digest.extend(page.page_type, page.frame.start(), page.contents());
    }
    digest.0
}

/// A VMSA at KVM's address whose contents are hashed already.
pub(super) struct HashedVmsa(PageInfo);

impl HashedVmsa {
    pub fn new(vmsa: &Vmsa) -> Self {
        Self(PageInfo::new(PageType::VMSA, LAUNCH_VMSA_GPA, zerocopy::transmute_ref!(vmsa)))
    }

    /// The digest once it is added to `digest`.
    pub fn after(&self, digest: Measurement) -> Measurement {
        LaunchDigest(digest).with(self.0).0
    }
}
