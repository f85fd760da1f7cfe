//! What the emulated chips have in common with real ones. The values are those of published reports and certificates.

use crate::Product;
use snp_abi::report::{FirmwareVersion, PlatformInfo};

/// A processor, with the firmware that it runs.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Model {
    /// Decides the layout of its TCB and certificates.
    pub product: Product,
    /// The family, model and stepping in its reports.
    pub cpuid: [u8; 3],
    /// The version of the AMD-SP's firmware.
    pub firmware: FirmwareVersion,
    pub(crate) tcb: [u8; 8],
    /// The rest of CHIP_ID is zero.
    pub(crate) id_bytes: usize,
    /// The ASK has the next.
    pub(crate) root_serial: u32,
    pub(crate) report_version: u32,
    pub(crate) platform: PlatformInfo,
    pub(crate) mitigations: u64,
}

const fn firmware(build: u8) -> FirmwareVersion {
    FirmwareVersion { major: 1, minor: 55, build, reserved: 0 }
}

const CHECKED_MEMORY: PlatformInfo = PlatformInfo::ECC.union(PlatformInfo::ALIAS_CHECK_COMPLETE);

impl Model {
    /// Boot loader 4, TEE 0, SNP 24, microcode 219.
    pub const MILAN: &Self = &Self {
        product: Product::Milan,
        cpuid: [0x19, 0x01, 1],
        tcb: [4, 0, 0, 0, 0, 0, 24, 219],
        id_bytes: 64,
        root_serial: 0x1_0000,
        report_version: 3,
        firmware: firmware(29),
        platform: PlatformInfo::empty(),
        mitigations: 0,
    };

    /// Boot loader 10, TEE 0, SNP 25, microcode 84.
    pub const GENOA: &Self = &Self {
        product: Product::Genoa,
        cpuid: [0x19, 0x11, 1],
        tcb: [10, 0, 0, 0, 0, 0, 25, 84],
        id_bytes: 64,
        root_serial: 0x2_0000,
        report_version: 5,
        firmware: firmware(43),
        platform: CHECKED_MEMORY,
        mitigations: 0x1,
    };

    /// FMC 1, boot loader 1, TEE 1, SNP 4, microcode 81.
    pub const TURIN: &Self = &Self {
        product: Product::Turin,
        cpuid: [0x1a, 0x02, 1],
        tcb: [1, 1, 1, 4, 0, 0, 0, 81],
        id_bytes: 8,
        root_serial: 0x3_0000,
        report_version: 5,
        firmware: firmware(65),
        platform: CHECKED_MEMORY,
        mitigations: 0x3f,
    };

    /// The one that runs a guest whose CPUID has this family and model, if any does. A host can pass for an older CPU.
    pub fn hosting(family: u16, model: u8) -> Option<&'static Self> {
        match (family, model) {
            (..0x19, _) | (0x19, 0x00..=0x0f) => Some(Self::MILAN),
            (0x19, 0x10..=0x1f | 0xa0..=0xaf) => Some(Self::GENOA),
            (0x1a, 0x00..=0x1f) => Some(Self::TURIN),
            _ => None,
        }
    }
}
