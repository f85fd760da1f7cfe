//! The exit codes of every command: 0 success, 1 refused or failed, 2 unreadable input or wrong usage.

use std::process::ExitCode;

/// What a command returns: its exit code, or why it stopped.
pub type Outcome = Result<ExitCode, Failure>;

/// `?` makes any error a `Failed`. Mark the user's mistakes with [`OrBadInput::or_bad_input`].
#[derive(Debug)]
pub enum Failure {
    Failed(anyhow::Error),
    BadInput(anyhow::Error),
}

impl Failure {
    pub fn into_bad_input(self) -> Self {
        let (Self::Failed(error) | Self::BadInput(error)) = self;
        Self::BadInput(error)
    }

    /// Prints the error with its causes and gives the exit code.
    pub fn report(self) -> ExitCode {
        let (error, code) = match self {
            Self::Failed(error) => (error, 1),
            Self::BadInput(error) => (error, 2),
        };
        eprintln!("error: {error:#}");
        ExitCode::from(code)
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub trait OrBadInput<T> {
    fn or_bad_input(self) -> Result<T, Failure>;
}

impl<T, E: Into<anyhow::Error>> OrBadInput<T> for Result<T, E> {
    fn or_bad_input(self) -> Result<T, Failure> {
        self.map_err(|error| Failure::BadInput(error.into()))
    }
}
