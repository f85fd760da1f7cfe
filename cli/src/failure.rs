//! The exit codes of every command: 0 success, 1 refused or failed, 2 unreadable input or wrong usage.

use std::path::Path;
use std::process::ExitCode;

/// What a command returns.
pub type Outcome = Result<(), Failure>;

/// `?` makes any error a `Failed`. Mark the user's mistakes with [`OrBadInput`].
#[derive(Debug)]
pub enum Failure {
    Failed(anyhow::Error),
    BadInput(anyhow::Error),
    /// An exit code with nothing more to print: that of a verdict, or of a program that the command ran.
    Status(u8),
}

impl Failure {
    pub fn into_bad_input(self) -> Self {
        if let Self::Failed(error) = self { Self::BadInput(error) } else { self }
    }

    /// Prints the error with its causes and gives the exit code.
    pub fn report(self) -> ExitCode {
        self.print().into()
    }

    /// Prints it now, for a process that a signal may end before it returns.
    pub fn reported(self) -> Self {
        Self::Status(self.print())
    }

    fn print(self) -> u8 {
        let (error, code) = match self {
            Self::Failed(error) => (error, 1),
            Self::BadInput(error) => (error, 2),
            Self::Status(code) => return code,
        };
        eprintln!("error: {error:#}");
        code
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// Ends a command with this code. `true` counts as 1.
pub fn exit_with(code: impl Into<u8>) -> Outcome {
    match code.into() {
        0 => Ok(()),
        code => Err(Failure::Status(code)),
    }
}

/// Goes on after a failure, as kill(1) does.
pub fn for_each<T>(items: &[T], action: impl Fn(&T) -> anyhow::Result<()>) -> Outcome {
    let mut outcome = Ok(());
    for error in items.iter().filter_map(|item| action(item).err()) {
        Failure::from(error).report();
        outcome = exit_with(1);
    }
    outcome
}

pub fn bad_input<T>(message: &'static str) -> Result<T, Failure> {
    Err(Failure::BadInput(anyhow::Error::msg(message)))
}

pub trait OrBadInput<T> {
    fn or_bad_input(self) -> Result<T, Failure>;

    /// Blames the user's file: "cannot `verb` `path`".
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T, Failure>;
}

impl<T, E: Into<anyhow::Error>> OrBadInput<T> for Result<T, E> {
    fn or_bad_input(self) -> Result<T, Failure> {
        self.map_err(|error| Failure::BadInput(error.into()))
    }

    fn or_cannot(self, verb: &str, path: &Path) -> Result<T, Failure> {
        self.map_err(|error| error.into().context(format!("cannot {verb} {}", path.display()))).or_bad_input()
    }
}
