//! A Linux guest's command lines, as `inspect` and `diff` show them.

use igvm_images::Plan;
use serde::{Serialize, Serializer};
use std::fmt::{self, Write};

#[derive(Serialize)]
pub struct CommandLines {
    pub command_line: Option<Line>,
    pub dedicated_command_line: Option<Line>,
}

impl CommandLines {
    pub fn of(plan: &Plan) -> Self {
        let lines = plan.command_lines();
        Self {
            command_line: lines.map(|lines| Line(lines.usual.into())),
            dedicated_command_line: lines.and_then(|lines| Some(Line(lines.dedicated?.into()))),
        }
    }
}

/// It displays as one line of ASCII, which no other bytes give.
#[derive(PartialEq)]
pub struct Line(Vec<u8>);

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| match byte {
            b'"' | b'\'' => f.write_char(byte.into()),
            _ => write!(f, "{}", byte.escape_ascii()),
        })
    }
}

impl Serialize for Line {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&String::from_utf8_lossy(&self.0))
    }
}
