//! Why a run ends before its workload does.

use container_abi::protocol::{Event, FAILED};

/// `?` makes one with the status [`FAILED`].
#[derive(Clone)]
pub struct Failure {
    pub status: u8,
    /// L1 reads it, so it holds nothing that the workload chose.
    pub message: String,
}

impl Failure {
    pub fn new(status: u8, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn event(self) -> Event {
        Event::Failed { status: self.status, message: self.message }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(FAILED, format!("{:#}", error.into()))
    }
}
