//! What a container's init attests. It hashes each statement under the tag of its purpose, and attests nothing else,
//! so no data that a workload chooses can pass for a receipt or for one of init's keys.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256, Sha512};
use std::io::{self, Write};

const RECEIPT_TAG: &[u8; 32] = b"nested-svsm container receipt 1\0";
const WORKLOAD_TAG: &[u8; 32] = b"nested-svsm workload's data 1\0\0\0";
const KEY_TAG: &[u8; 32] = b"nested-svsm key for secrets 1\0\0\0";
const CHANNEL_TAG: &[u8; 32] = b"nested-svsm channel's key 1\0\0\0\0\0";

/// All the bytes of a stream, up to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stream {
    /// As `sha256sum` gives it.
    #[serde(with = "hex")]
    pub sha256: [u8; 32],
    /// In bytes.
    pub size: u64,
}

/// Sums up what is written to it as a [`Stream`].
#[derive(Clone, Default)]
pub struct Digester {
    hash: Sha256,
    size: u64,
}

impl Digester {
    /// Adds the stream's next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.size += bytes.len() as u64;
    }

    /// Ends the stream.
    pub fn finish(self) -> Stream {
        Stream { sha256: self.hash.finalize().into(), size: self.size }
    }
}

impl Write for Digester {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A run that came to its own end: L1 sent no signal, no disk failed, and nothing ran out of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    /// What L1 gave init before the workload started. The workload never sees it.
    #[serde(with = "hex")]
    pub challenge: [u8; 64],
    /// Standard input, whether or not the workload read all of it.
    pub input: Stream,
    /// Standard output.
    pub output: Stream,
    /// Standard error.
    pub errors: Stream,
    /// The exit status, or 128 and the number of the signal that ended it.
    pub status: u8,
    /// The bytes of RAM that were left to Linux, of those that L1 gave the guest.
    pub memory: u64,
    /// The vCPUs that L1 gave it.
    pub cpus: u16,
    /// How many bytes at the end of the input the workload did not read.
    pub unread: u64,
    /// Whether the workload ended before its input did, so that it cannot have seen the input's end.
    pub ended_first: bool,
}

/// A TLS connection that init ends, and passes on to the workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Channel {
    /// What the caller sent.
    #[serde(with = "hex")]
    pub challenge: [u8; 64],
    /// The SHA-256 of init's TLS key, as a SubjectPublicKeyInfo in DER.
    #[serde(with = "hex")]
    pub key: [u8; 32],
    /// The workload's port.
    pub port: u16,
}

/// What the leaf of a container's evidence commits to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub enum Statement {
    /// Init's own, when the workload has ended.
    Receipt(Receipt),
    /// Bytes that the running workload chose.
    Workload(#[serde(with = "hex")] [u8; 64]),
    /// The KBS protocol's hash of a broker's nonce and of a key that init made, for secrets to be encrypted to.
    Key(#[serde(with = "hex")] [u8; 64]),
    /// Init's own, for a caller at a TLS port.
    Channel(Channel),
}

impl Statement {
    /// What init asks to have attested.
    pub fn report_data(&self) -> [u8; 64] {
        let hash = match self {
            Self::Workload(data) => Sha512::new_with_prefix(WORKLOAD_TAG).chain_update(data),
            Self::Key(binding) => Sha512::new_with_prefix(KEY_TAG).chain_update(binding),
            Self::Channel(Channel { challenge, key, port }) => Sha512::new_with_prefix(CHANNEL_TAG)
                .chain_update(challenge)
                .chain_update(key)
                .chain_update(port.to_le_bytes()),
            Self::Receipt(Receipt {
                challenge,
                input,
                output,
                errors,
                status,
                memory,
                cpus,
                unread,
                ended_first,
            }) => {
                let mut hash = Sha512::new_with_prefix(RECEIPT_TAG).chain_update(challenge);
                for Stream { sha256, size } in [input, output, errors] {
                    hash.update(sha256);
                    hash.update(size.to_le_bytes());
                }
                hash.chain_update([*status])
                    .chain_update(memory.to_le_bytes())
                    .chain_update(cpus.to_le_bytes())
                    .chain_update(unread.to_le_bytes())
                    .chain_update([u8::from(*ended_first)])
            }
        };
        hash.finalize().into()
    }

    /// What a relying party's challenge is compared with.
    pub fn challenge(&self) -> &[u8; 64] {
        match self {
            Self::Receipt(receipt) => &receipt.challenge,
            Self::Workload(data) | Self::Key(data) => data,
            Self::Channel(channel) => &channel.challenge,
        }
    }
}
