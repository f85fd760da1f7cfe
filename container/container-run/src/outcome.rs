//! What a run reports.

use container_abi::protocol::FAILED;
use serde::{Deserialize, Serialize};

const MAX_MESSAGE: usize = 1000;

/// A run whose workload came to an end.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finished {
    /// The workload's.
    pub status: u8,
    /// The file, or why there is none.
    pub receipt: Result<String, String>,
    /// Whether it was sent a signal, or its reader left. That it has no receipt is then no surprise.
    pub interrupted: bool,
}

/// Any other end.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What the command should exit with.
    pub status: u8,
    /// The cause.
    pub message: String,
}

impl Failure {
    /// By the word of the guest or of L1, who must not pass it off as a success.
    pub(crate) fn told(status: u8, message: &str) -> Self {
        Self { status: if status == 0 { FAILED } else { status }, message: printable(message) }
    }

    /// By a signal that the workload did not get.
    pub fn interrupted(signal: u8) -> Self {
        Self { status: 128 | signal, message: "the run was interrupted".into() }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { status: FAILED, message: format!("{error:#}") }
    }
}

/// Another party's words, fit for a terminal.
pub fn printable(text: &str) -> String {
    text.trim().chars().take(MAX_MESSAGE).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    /// The workload's program runs.
    Started,
    /// It has ended. The run lasts until its input has, too.
    Exited,
}
