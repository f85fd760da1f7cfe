//! What an IGVM file says about itself, whatever platforms it is for.

use super::{container, read};
use crate::Error;
use igvm_defs::IgvmPlatformType;

/// What can be told without reading a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// 1 or 2.
    pub format_version: u32,
    /// Names such as `SEV-SNP` and `TDX`, in the file's order.
    pub platforms: Vec<String>,
}

impl FileInfo {
    /// Checks the file's frame and checksum, but needs no SEV-SNP platform in it.
    pub fn read(file: &[u8]) -> Result<Self, Error> {
        let platforms = read::platforms(&container::headers(file)?)?;
        let platforms = platforms.iter().map(|platform| name(platform.platform_type)).collect();
        Ok(Self { format_version: container::fixed_header(file)?.0.format_version, platforms })
    }
}

fn name(platform: IgvmPlatformType) -> String {
    let name = match platform {
        IgvmPlatformType::NATIVE => "native",
        IgvmPlatformType::VSM_ISOLATION => "VSM",
        IgvmPlatformType::SEV_SNP => "SEV-SNP",
        IgvmPlatformType::TDX => "TDX",
        IgvmPlatformType::SEV => "SEV",
        IgvmPlatformType::SEV_ES => "SEV-ES",
        IgvmPlatformType::CCA => "CCA",
        other => return format!("{:#x}", other.0),
    };
    name.into()
}
