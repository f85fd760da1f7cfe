//! The reasons for which a guest asks its host to end it.

use crate::ghcb::MsrCode;
use core::fmt;

/// A reason code within its set. AMD owns set 0, Linux uses set 1, and this project's firmware uses set 7.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Termination {
    /// Only its low four bits reach the host.
    pub set: u8,
    /// Means something only within its set.
    pub code: u8,
}

macro_rules! reasons {
    ($($name:ident = ($set:literal, $code:literal) $text:literal,)*) => {
        impl Termination {
            $(#[doc = $text] pub const $name: Self = Self { set: $set, code: $code };)*

            /// For the user. `None` for a reason without a name here.
            pub const fn meaning(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some($text),)*
                    _ => None,
                }
            }
        }
    };
}

reasons! {
    GENERAL = (0, 0) "general termination",
    GHCB_VERSION = (0, 1) "the host's GHCB protocol versions are not supported",
    SNP_FEATURES = (0, 2) "the SEV-SNP features are not supported",
    LINUX_REGISTER = (1, 0) "Linux could not register its GHCB",
    LINUX_PAGE_STATE = (1, 1) "Linux's page state change failed",
    LINUX_PVALIDATE = (1, 2) "Linux could not validate a page",
    LINUX_NOT_VMPL0 = (1, 3) "Linux is not at VMPL0 and found no SVSM",
    LINUX_CPUID = (1, 4) "Linux refused the CPUID page",
    LINUX_CPUID_HOST = (1, 5) "Linux's CPUID request to the host failed",
    LINUX_SECRETS = (1, 6) "Linux found no secrets page",
    LINUX_NO_SVSM = (1, 7) "Linux found no SVSM in the secrets page",
    LINUX_SVSM_VMPL0 = (1, 8) "Linux was told by the SVSM that it runs at VMPL0",
    LINUX_SVSM_CAA = (1, 9) "Linux's calling area is not page-aligned",
    LINUX_CA_REMAP = (1, 11) "Linux could not move its calling area",
    SVSM_PANIC = (7, 0) "the SVSM hit an internal error",
    SVSM_NO_SNP = (7, 1) "the SVSM needs SEV-SNP",
    SVSM_NO_AP_CREATION = (7, 2) "the SVSM needs the host feature AP Creation",
    SVSM_NO_RESTRICTED_INJECTION = (7, 3) "the SVSM needs the host feature Restricted Injection",
    SVSM_NO_MULTI_VMPL = (7, 4) "the SVSM needs the host feature Multi-VMPL",
    SVSM_NO_APIC_ID_LIST = (7, 5) "the SVSM needs the host feature APIC ID List",
    SVSM_NO_RANDOMNESS = (7, 6) "the SVSM needs a working RDRAND",
    SVSM_HOST_REFUSED = (7, 7) "the host refused a request that the SVSM needs to start",
    SVSM_BAD_MACHINE = (7, 8) "the host's memory map or list of CPUs is unusable",
    SVSM_BAD_PAGE = (7, 9) "a page is not in the state that the SVSM's image gives it",
    SVSM_BAD_IMAGE = (7, 10) "the SVSM's boot parameters do not suit its kernel",
    SVSM_OUT_OF_MEMORY = (7, 11) "the SVSM's memory is too small for this much RAM and this many CPUs",
    SVSM_STATE_DAMAGED = (7, 12) "the state file is damaged",
    SVSM_STATE_FOREIGN = (7, 13) "the state file belongs to another image, guest policy or chip",
    SVSM_STATE_NEWER = (7, 14) "the state file was written by a newer image",
    SVSM_STATE_DISK = (7, 15) "the host could not read or write the state file",
    SVSM_NO_STATE_KEY = (7, 16) "the AMD-SP gave no key for the state file",
    SVSM_PROGRAM_FAILED = (7, 17) "the TPM or the variable store could not start",
    OVMF_KERNEL_HASHES = (7, 0x80) "OVMF was given a kernel, initrd or command line that the image does not allow",
    GUEST_HYPERVISOR = (7, 0x81) "the CPUID page names a hypervisor that the Linux image was not built for",
    GUEST_MACHINE = (7, 0x82) "the memory map or the number of vCPUs does not suit the Linux image",
    OVMF_SECURE_BOOT = (7, 0x83) "Secure Boot refused the kernel",
    OVMF_NO_SERVICE = (7, 0x84) "the TPM or the variable store does not answer OVMF",
    OVMF_NOTHING_TO_BOOT = (7, 0x85) "OVMF found nothing that it can boot",
}

impl Termination {
    /// The GHCB MSR value that makes the request.
    pub const fn to_msr(self) -> u64 {
        MsrCode::TERMINATE.with((self.code as u64) << 4 | (self.set & 0xf) as u64)
    }

    /// From the data of the MSR request, or SW_EXITINFO1 of the page request.
    pub const fn from_bits(bits: u64) -> Self {
        Self { set: bits as u8 & 0xf, code: (bits >> 4) as u8 }
    }
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = self.meaning().unwrap_or("unknown reason");
        write!(f, "{meaning} (set {}, code {:#x})", self.set, self.code)
    }
}
