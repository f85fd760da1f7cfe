//! The launch digest: the chain of SHA-384 hashes that SNP_LAUNCH_UPDATE extends (56860 table 74).

use crate::{Gpa, Page};
use sha2::{Digest, Sha384};
use zerocopy::IntoBytes;

/// A launch digest: a SHA-384 hash.
pub type Measurement = [u8; 48];

wire_code! {
    /// How LAUNCH_UPDATE treats a page.
    PageType(u8) {
        NORMAL = 1,
        VMSA = 2,
        ZERO = 3,
        UNMEASURED = 4,
        SECRETS = 5,
        CPUID = 6,
    }
}

impl PageType {
    /// Whether the page's bytes enter the digest. Its address and type always do.
    pub const fn measures_contents(self) -> bool {
        matches!(self, Self::NORMAL | Self::VMSA)
    }
}

wire_struct! {
    /// What is hashed for each page.
    PageInfo[0x70] {
        digest: Measurement,
        contents: Measurement,
        length @ 0x60: u16,
        page_type: PageType,
        imi_page: u8,
        /// Indexed by VMPL. Every launch here leaves them zero, as KVM does.
        permissions @ 0x64: [u8; 4],
        gpa @ 0x68: Gpa,
    }
}

/// The digest of the pages added so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchDigest(pub Measurement);

impl Default for LaunchDigest {
    fn default() -> Self {
        Self([0; 48])
    }
}

impl PageInfo {
    /// For one 4 KiB page, in any launch. A 2 MiB page counts as its 512 parts.
    pub fn new(page_type: PageType, gpa: Gpa, contents: &Page) -> Self {
        let mut info = Self { length: size_of::<Self>() as u16, page_type, gpa, ..Self::default() };
        if page_type.measures_contents() {
            info.contents = Sha384::digest(contents).into();
        }
        info
    }
}

impl LaunchDigest {
    /// Adds one 4 KiB page.
    pub fn extend(&mut self, page_type: PageType, gpa: Gpa, contents: &Page) {
        *self = self.with(PageInfo::new(page_type, gpa, contents));
    }

    /// The digest after a page whose contents are hashed already.
    pub fn with(self, page: PageInfo) -> Self {
        Self(Sha384::digest(PageInfo { digest: self.0, ..page }.as_bytes()).into())
    }
}
