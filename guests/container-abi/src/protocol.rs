//! What L1 and init say to each other, over vsock. A built app keeps its guest, so L1 must go on speaking this.
//!
//! Init connects to L1's [`CONTROL`], and then to a port for each stream. L1 reaches a published port of the workload
//! at the guest's vsock port of the same number.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::Ipv4Addr;

/// Of this protocol.
pub const VERSION: u32 = 1;

/// Carries [`Event`]s from init and [`Order`]s from L1, as lines of JSON.
pub const CONTROL: u32 = 1;
/// Carries standard input, if the description has it.
pub const STDIN: u32 = 2;
/// Carries standard output.
pub const STDOUT: u32 = 3;
/// Carries standard error.
pub const STDERR: u32 = 4;
/// Each connection to it leads to the app's broker, if the description has one. It carries TLS.
pub const BROKER: u32 = 5;

/// The guest's address, whether or not it has a network card.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 127, 2);
/// L1's, if the guest has a network card.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 168, 127, 1);
/// Where L1 answers DNS.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(192, 168, 127, 3);
/// The length of their common prefix.
pub const PREFIX_LENGTH: u8 = 24;

/// Where the workload asks init for evidence: it sends a line of hex, and reads the file.
pub const EVIDENCE_SOCKET: &str = "/dev/attest.sock";

/// Each byte of the guest's memory holds the tags for this many of the scratch disk.
pub const SCRATCH_PER_MEMORY: u64 = 128;

const MAX_LINE: u64 = 4 << 20;

/// All that L1 can tell init.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub enum Order {
    /// The answer to [`Event::Hello`].
    Start {
        /// The text whose hash is HOST_DATA.
        initdata: String,
        /// For the receipt.
        #[serde(with = "hex")]
        challenge: [u8; 64],
    },
    /// For the workload's first process. The run then has no receipt.
    Signal(u8),
}

/// What init tells L1, in this order. It may fail at any point.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    /// With its [`VERSION`].
    Hello(u32),
    /// The workload's program is running.
    Started,
    /// The workload is over. Init still reads the input to its end, for the receipt.
    Exited,
    /// Init has sent all of the output. It powers off once L1 closes this connection.
    Finished {
        /// The workload's.
        status: u8,
        /// The bytes of standard output and of standard error, so that L1 can tell if any were lost.
        sent: [u64; 2],
        /// The file, or why there is none.
        receipt: Result<String, String>,
    },
    /// The workload could not start or go on.
    Failed {
        /// [`FAILED`], or one of the other statuses here.
        status: u8,
        /// It holds nothing that the workload chose.
        message: String,
    },
}

/// The status of a run that failed for another reason than its program, as with `docker run`.
pub const FAILED: u8 = 125;
/// The program cannot be run.
pub const NOT_EXECUTABLE: u8 = 126;
/// There is no such program.
pub const NOT_FOUND: u8 = 127;
/// The guest ran out of memory.
pub const OUT_OF_MEMORY: u8 = 137;

/// Writes one message.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Reads one message of at most 4 MiB.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    from.take(MAX_LINE).read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&line)?)
}
