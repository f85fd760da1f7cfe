//! `nsvsm guest list`.

use crate::document::{Addresses, Document, Format};
use crate::failure::Outcome;
use serde::Serialize;
use snp_abi::Gpa;
use std::fmt;
use std::ops::Range;

#[derive(Serialize)]
struct Guests {
    guests: Vec<Guest>,
}

impl Document for Guests {
    const FORMAT: &str = "nested-svsm-guests";
}

#[derive(Serialize)]
struct Guest {
    pid: u32,
    window: Vec<Addresses>,
    memory_bytes: u64,
    command: Vec<String>,
}

pub fn run(format: &Format) -> Outcome {
    let running = nested_host::running_guests()?;
    let guests = running.into_iter().map(|guest| Guest::new(guest.pid, &guest.window, guest.command));
    Ok(format.print(&Guests { guests: guests.collect() })?)
}

impl Guest {
    fn new(pid: u32, window: &[Range<Gpa>], command: Vec<String>) -> Self {
        let memory_bytes = window.iter().map(|range| range.end.0 - range.start.0).sum();
        Self { pid, window: window.iter().map(Addresses::from).collect(), memory_bytes, command }
    }

    fn ranges(&self) -> String {
        Vec::from_iter(self.window.iter().map(Addresses::to_string)).join(",")
    }
}

impl fmt::Display for Guests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.guests.iter().map(|guest| guest.ranges().len()).fold(22, usize::max);
        writeln!(f, "{:<7} {:<width$} {:>10}  COMMAND", "PID", "WINDOW", "MEMORY")?;
        for guest in &self.guests {
            let kib = guest.memory_bytes / 1024;
            let command = guest.command.join(" ").replace(char::is_control, "?");
            writeln!(f, "{:<7} {:<width$} {kib:>6} KiB  {command}", guest.pid, guest.ranges())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_keeps_its_columns_beside_a_window_of_two_ranges() {
        let linux = [Gpa(0x1_0000)..Gpa(0x2_0000), Gpa(0x800_0000)..Gpa(0x1800_0000)];
        let small = [Gpa(0x1800_0000)..Gpa(0x1840_0000)];
        let guests = vec![
            Guest::new(7, &linux, vec!["run".into(), "a".into()]),
            Guest::new(81, &small, vec!["run\nb".into()]),
        ];
        let expected = [
            "PID     WINDOW                                     MEMORY  COMMAND",
            "7       0x10000..0x20000,0x8000000..0x18000000 262208 KiB  run a",
            "81      0x18000000..0x18400000                   4096 KiB  run?b",
        ];
        assert_eq!(Vec::from_iter(Guests { guests }.to_string().lines()), expected);
    }
}
