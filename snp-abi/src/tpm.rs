//! The vTPM protocol (58019 section 8), and the manifests with which the attestation protocol binds its keys.

/// The high half of RAX for a [`TpmCall`].
pub const PROTOCOL: u32 = 2;

wire_code! {
    /// The calls of the vTPM protocol.
    TpmCall(u32) {
        /// RCX gets a bit for each platform command that is offered, and RDX the features.
        QUERY = 0,
        /// RCX is the address of a request, which its response overwrites.
        COMMAND = 1,
    }
}

/// The only platform command that a vTPM must have.
pub const SEND_COMMAND: u32 = 8;

/// The most bytes of a TPM command or response.
pub const MAX_COMMAND: usize = 4096;

wire_struct! {
    /// Precedes the TPM command. Its numbers are little-endian. The response has only a size before it.
    SendCommand[9] {
        platform_command: [u8; 4],
        locality: u8,
        size: [u8; 4],
    }
}

/// The standard attestation service of a vTPM, as configfs-tsm's `service_guid` takes it.
pub const SERVICE_GUID_TEXT: &str = "c476f1eb-0123-45a5-9641-b4e7dde5bfe3";

/// [`SERVICE_GUID_TEXT`] in the byte order of an attestation call.
pub const SERVICE_GUID: [u8; 16] =
    [0xeb, 0xf1, 0x76, 0xc4, 0x23, 0x01, 0xa5, 0x45, 0x96, 0x41, 0xb4, 0xe7, 0xdd, 0xe5, 0xbf, 0xe3];

/// The TPMT_PUBLIC of the endorsement key up to its last field: template L-1 of the TCG's EK Credential Profile.
#[rustfmt::skip]
pub const ENDORSEMENT_KEY: [u8; 56] = [
    0x00, 0x01, // RSA
    0x00, 0x0b, // SHA-256
    0x00, 0x03, 0x00, 0xb2, // fixedTPM, fixedParent, sensitiveDataOrigin, adminWithPolicy, restricted, decrypt
    0x00, 0x20, // The policy is PolicySecret(TPM_RH_ENDORSEMENT).
    0x83, 0x71, 0x97, 0x67, 0x44, 0x84, 0xb3, 0xf8, 0x1a, 0x90, 0xcc, 0x8d, 0x46, 0xa5, 0xd7, 0x24,
    0xfd, 0x52, 0xd7, 0x6e, 0x06, 0x52, 0x0b, 0x64, 0xf2, 0xa1, 0xda, 0x1b, 0x33, 0x14, 0x69, 0xaa,
    0x00, 0x06, 0x00, 0x80, 0x00, 0x43, // AES-128 in CFB mode
    0x00, 0x10, // no scheme
    0x08, 0x00, // 2048 bits
    0x00, 0x00, 0x00, 0x00, // the default exponent
];

wire_struct! {
    /// The manifest of [`SERVICE_GUID`], version 0: the TPMT_PUBLIC of the endorsement key. With a modulus of zeros it
    /// is that key's template.
    EndorsementManifest[314] {
        template: [u8; 56],
        modulus_size: [u8; 2],
        modulus: [u8; 256],
    }
}

impl EndorsementManifest {
    /// With the template.
    pub const fn new(modulus: [u8; 256]) -> Self {
        Self { template: ENDORSEMENT_KEY, modulus_size: 256u16.to_be_bytes(), modulus }
    }
}

/// This project's attestation service whose manifest is [`QuotingManifest`].
pub const QUOTING_GUID_TEXT: &str = "b1d7a2c4-58e3-4f0a-9c61-2e84f7a35d19";

/// [`QUOTING_GUID_TEXT`] in the byte order of an attestation call.
pub const QUOTING_GUID: [u8; 16] =
    [0xc4, 0xa2, 0xd7, 0xb1, 0xe3, 0x58, 0x0a, 0x4f, 0x9c, 0x61, 0x2e, 0x84, 0xf7, 0xa3, 0x5d, 0x19];

/// The whole template of the quoting key, a primary key of the null hierarchy.
///
/// That hierarchy has no password, and gets a new seed at each boot. So two VMs that the host starts from copies of one
/// state have the same endorsement key, but cannot quote for each other.
#[rustfmt::skip]
pub const QUOTING_KEY: [u8; 24] = [
    0x00, 0x23, // ECC
    0x00, 0x0b, // SHA-256
    0x00, 0x05, 0x04, 0x72, // fixedTPM, fixedParent, sensitiveDataOrigin, userWithAuth, noDA, restricted, sign
    0x00, 0x00, // no policy
    0x00, 0x10, // no cipher
    0x00, 0x18, 0x00, 0x0b, // ECDSA with SHA-256
    0x00, 0x03, // P-256
    0x00, 0x10, // no KDF
    0x00, 0x00, 0x00, 0x00, // an empty point
];

wire_struct! {
    /// What the SVSM says about the key that signs its TPM's quotes until the VM ends.
    QuotingManifest[84] {
        magic: [u8; 16],
        version @ 0x10: u32,
        /// On P-256: X and then Y, big-endian.
        point @ 0x14: [u8; 64],
    }
}

impl QuotingManifest {
    /// Starts every such manifest.
    pub const MAGIC: [u8; 16] = *b"nested-svsm tpm\0";
    /// The only one so far.
    pub const VERSION: u32 = 1;

    /// With the magic and the version.
    pub const fn new(point: [u8; 64]) -> Self {
        Self { magic: Self::MAGIC, version: Self::VERSION, point }
    }
}
