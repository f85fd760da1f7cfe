//! Why an image cannot be read or built.

use snp_abi::Frame;

/// Its `Display` is one line for the user.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant has its message")]
pub enum Error {
    #[error("not an IGVM file")]
    NotIgvm,
    #[error("the IGVM file is truncated: it has {actual} of {expected} bytes")]
    Truncated { actual: usize, expected: usize },
    #[error("IGVM format version {0} is not supported, only 1 and 2")]
    UnsupportedVersion(u32),
    #[error("the IGVM file is corrupt: its headers do not match their checksum")]
    BadChecksum,
    #[error("the IGVM file is corrupt: {0}")]
    Corrupt(String),
    #[error("the IGVM file has a header of type {0:#x}, which is not supported")]
    UnsupportedHeader(u32),
    #[error("the IGVM file is not for the SEV-SNP platform")]
    NotSnp,
    #[error("the image is too large: the limits are {} pages and a file of 4 GiB", crate::MAX_PAGES)]
    TooLarge,
    #[error("there is no memory for another {0} bytes")]
    OutOfMemory(usize),
    #[error("the image asks for more than {} launch parameters", crate::MAX_PARAMETERS)]
    TooManyParameters,
    #[error("the image loads the page at {0} twice")]
    DuplicatePage(Frame),
    #[error("IGVM has no way to express the page at {0}")]
    Inexpressible(Frame),
    #[error("a launch parameter does not fit the parameter area at {0}")]
    ParameterOverflow(Frame),
    #[error("unusable OVMF firmware: {0}")]
    Firmware(&'static str),
    #[error("unusable ELF executable: {0}")]
    Executable(String),
    #[error("unusable Linux kernel: {0}")]
    Kernel(String),
    #[error("unusable initramfs: {0}")]
    Initramfs(String),
    #[error("unusable kernel command line: {0}")]
    CommandLine(String),
    #[error("cannot lay out the image: {0}")]
    Layout(String),
    #[error("the {0} key did not sign: {1}")]
    NotSigned(&'static str, String),
    #[error(
        "the {0} key's signature does not verify: it is by another key, over other bytes, or not with SHA-384"
    )]
    WrongSignature(&'static str),
}

impl Error {
    pub(crate) const NO_KERNEL_HASHES: Self =
        Self::Firmware("it does not enforce kernel hashes; use the AmdSev build");
}
