//! The table by which OVMF's AmdSev build checks the kernel that QEMU hands it.

use crate::ovmf::guid;
use sha2::{Digest, Sha256};

const TABLE: [u8; 16] = guid(0x9438d606, 0x4f22, 0x4cc9, 0xb479_a793d411fd21);
const COMMAND_LINE: [u8; 16] = guid(0x97d02dd8, 0xbd20, 0x4c94, 0xaa78_e7714d36ab2a);
const INITRD: [u8; 16] = guid(0x44baf731, 0x3a2f, 0x4bd7, 0x9af1_41e29169781d);
const KERNEL: [u8; 16] = guid(0x4de79437, 0xabd2, 0x427f, 0xb835_d5b172d2045b);

/// The SHA-256 hashes of what L1 may boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelHashes {
    kernel: [u8; 32],
    initrd: [u8; 32],
    command_line: [u8; 32],
}

impl KernelHashes {
    /// From the files of QEMU's `-kernel` and `-initrd` and the text of `-append`. What is absent is empty.
    pub fn new(kernel: &[u8], initrd: &[u8], command_line: &str) -> Self {
        Self::of_hashes(Sha256::digest(kernel).into(), Sha256::digest(initrd).into(), command_line)
    }

    /// The same, from the SHA-256 of each file.
    pub fn of_hashes(kernel: [u8; 32], initrd: [u8; 32], command_line: &str) -> Self {
        Self {
            kernel,
            initrd,
            command_line: Sha256::new_with_prefix(command_line).chain_update([0]).finalize().into(),
        }
    }

    pub(crate) fn without_initrd(self) -> Self {
        Self { initrd: Sha256::digest([]).into(), ..self }
    }

    pub(crate) fn without_command_line(self) -> Self {
        Self::of_hashes(self.kernel, self.initrd, "")
    }

    pub(crate) fn is_table(bytes: &[u8]) -> bool {
        bytes.starts_with(&TABLE)
    }

    pub(crate) fn table(&self) -> Vec<u8> {
        let entries = [(COMMAND_LINE, self.command_line), (INITRD, self.initrd), (KERNEL, self.kernel)];
        tagged(TABLE, &entries.map(|(guid, hash)| tagged(guid, &hash)).concat())
    }
}

/// A GUID, the length of the whole entry, then the data.
fn tagged(guid: [u8; 16], data: &[u8]) -> Vec<u8> {
    let length = (guid.len() + size_of::<u16>() + data.len()) as u16;
    [&guid, length.to_le_bytes().as_slice(), data].concat()
}
