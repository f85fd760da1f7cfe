//! Which guest policies the emulated host launches.
//!
//! The rules are those of `snp_launch_start` in Linux's `arch/x86/kvm/svm/sev.c`, and of SNP_LAUNCH_START in the
//! firmware that AMD published (AMD-ASPFW, `sev_mcmd.c`). The chip is in one socket, with SMT off, so
//! it meets a policy that demands either.

use snp_abi::report::{AttestationReport, GuestPolicy};

/// The published firmware is Genoa's, and takes none of the [`FEATURES`]. Turin's other three need a host that was set
/// up for them, or firmware 1.58.
const OFFERED_BY_TURIN: GuestPolicy = GuestPolicy::CXL_ALLOWED.union(GuestPolicy::AES_256_XTS);
const TURIN_FAMILY: u8 = 0x1a;

/// Bits that KVM takes only from firmware which announces the feature.
const FEATURES: [(GuestPolicy, &str); 5] = [
    (GuestPolicy::CXL_ALLOWED, "CXL"),
    (GuestPolicy::AES_256_XTS, "AES-256-XTS"),
    (GuestPolicy::RAPL_DISABLED, "turning RAPL off"),
    (GuestPolicy::CIPHERTEXT_HIDING, "ciphertext hiding"),
    (GuestPolicy::PAGE_SWAP_DISABLED, "turning page swapping off"),
];

/// Why a launch with some policy does not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Bit 17 is clear.
    #[error("bit 17 (0x20000) must be set")]
    MustBeOne,
    /// This reserved bit is set.
    #[error("bit {0} is reserved, and must be clear")]
    Reserved(u32),
    /// KVM has no migration agents.
    #[error("bit 18 allows a migration agent, which KVM does not support")]
    MigrationAgent,
    /// This bit is about a feature that the host does not offer.
    #[error("bit {0} is for {1}, which the emulated chip does not offer")]
    Feature(u32, &'static str),
    /// It asks for newer firmware. These are its major and minor version, and then the host's.
    #[error("it needs firmware {0}.{1}, and the emulated AMD-SP has {2}.{3}")]
    Firmware(u8, u8, u8, u8),
}

/// The first rule that `policy` breaks, if any, on the chip that makes reports like `host`.
pub fn check(policy: GuestPolicy, host: &AttestationReport) -> Result<(), Refusal> {
    let lacking = if host.cpuid_family == TURIN_FAMILY { policy - OFFERED_BY_TURIN } else { policy };
    let firmware = host.current_version;
    let reserved = policy.0 & !GuestPolicy::all().0;
    let (major, minor) = policy.minimum_abi();
    if reserved != 0 {
        Err(Refusal::Reserved(reserved.trailing_zeros()))
    } else if !policy.contains(GuestPolicy::MUST_BE_ONE) {
        Err(Refusal::MustBeOne)
    } else if policy.contains(GuestPolicy::MIGRATION_AGENT) {
        Err(Refusal::MigrationAgent)
    } else if let Some((bit, name)) = FEATURES.iter().find(|(bit, _)| lacking.contains(*bit)) {
        Err(Refusal::Feature(bit.0.trailing_zeros(), name))
    } else if (major, minor) > (firmware.major, firmware.minor) {
        Err(Refusal::Firmware(major, minor, firmware.major, firmware.minor))
    } else {
        Ok(())
    }
}
