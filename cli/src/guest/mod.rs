//! `nsvsm guest`: nested guests, from inside L1.

mod dump;
mod init;
pub mod run;

use crate::failure::{Outcome, for_each};
use clap::Subcommand;
use snp_abi::Gpa;
use std::io::{self, Write};
use std::ops::Range;

#[derive(Subcommand)]
pub enum Command {
    /// Launches a guest, prints what it prints, and exits with its status.
    Run(Box<run::Arguments>),
    /// Prints the registers or the memory of a guest whose policy allows debugging.
    Dump(dump::Arguments),
    /// Lists the running guests.
    List,
    /// Prints what the virtual AMD-SP says about itself, and how much of the pool is free.
    Status,
    /// Tears guests down by ending their VMMs.
    Stop {
        /// As `nsvsm guest list` shows them.
        #[arg(value_name = "PID", required = true)]
        pids: Vec<u32>,
    },
    #[command(subcommand, hide = true)]
    Init(init::Command),
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Run(arguments) => run::run(&arguments, false),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Init(command) => init::run(command),
        Command::List => list(),
        Command::Status => status(),
        Command::Stop { pids } => for_each(&pids, |pid| Ok(nested_host::stop(*pid)?)),
    }
}

fn list() -> Outcome {
    let guests = nested_host::running_guests()?;
    let rows: Vec<_> =
        guests.iter().map(|guest| (guest.pid, &guest.window[..], guest.command.join(" "))).collect();
    Ok(print_guests(&mut io::stdout(), &rows)?)
}

/// Each row is a VMM's process, its guest's window, and its command line.
fn print_guests(out: &mut impl Write, rows: &[(u32, &[Range<Gpa>], String)]) -> io::Result<()> {
    let ranges = |window: &[Range<Gpa>]| {
        window.iter().map(|range| format!("{}..{}", range.start, range.end)).collect::<Vec<_>>().join(",")
    };
    let width = rows.iter().map(|(_, window, _)| ranges(window).len()).fold(22, usize::max);
    writeln!(out, "{:<7} {:<width$} {:>10}  COMMAND", "PID", "WINDOW", "MEMORY")?;
    for (pid, window, command) in rows {
        let kib = window.iter().map(|range| range.end.0 - range.start.0).sum::<u64>() / 1024;
        let command = command.replace(char::is_control, "?");
        writeln!(out, "{pid:<7} {:<width$} {kib:>6} KiB  {command}", ranges(window))?;
    }
    Ok(())
}

fn status() -> Outcome {
    let status = nested_host::platform_status()?;
    let mut out = io::stdout().lock();
    writeln!(out, "Firmware ABI  {}.{}", status.api_major, status.api_minor)?;
    writeln!(out, "Guests        {}", status.guest_count)?;
    Ok(writeln!(out, "Pool          {}", nested_host::pool_status()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_keeps_its_columns_beside_a_window_of_two_ranges() {
        let linux = [Gpa(0x1_0000)..Gpa(0x2_0000), Gpa(0x800_0000)..Gpa(0x1800_0000)];
        let small = [Gpa(0x1800_0000)..Gpa(0x1840_0000)];
        let mut out = Vec::new();
        print_guests(&mut out, &[(7, &linux, "run a".into()), (81, &small, "run\nb".into())]).unwrap();
        let expected = [
            "PID     WINDOW                                     MEMORY  COMMAND",
            "7       0x10000..0x20000,0x8000000..0x18000000 262208 KiB  run a",
            "81      0x18000000..0x18400000                   4096 KiB  run?b",
        ];
        assert_eq!(Vec::from_iter(str::from_utf8(&out).unwrap().lines()), expected);
    }
}
