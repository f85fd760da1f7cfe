//! What a command says beside its output.

use std::io::{self, Write};

/// A line of progress. A closed standard error is no reason to stop.
pub fn say(quiet: bool, line: &str) {
    if !quiet {
        let _ = writeln!(io::stderr(), "{line}");
    }
}
