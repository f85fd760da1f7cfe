//! The two ways in which L0 speaks: the trace, and the reason for ending the VM.

use super::{cpu, launcher};
use arrayvec::ArrayString;
use core::fmt::{self, Write};
use emulator::abi::ending::{Cause, EndRecord, Position};
use emulator::abi::{EXIT_PORT, TRACE_PORT};
use spin::Mutex;

/// Writes a line to the trace, if there is one.
macro_rules! trace {
    ($($text:tt)*) => {
        if $crate::hw::launcher::boot_info().trace != 0 {
            $crate::hw::log::trace(format_args!($($text)*));
        }
    };
}

/// Refuses the launch, and leaves the reason for the launcher.
macro_rules! end {
    ($($text:tt)*) => {
        $crate::hw::log::end(emulator::abi::ending::Cause::RefusedLaunch, None, format_args!($($text)*))
    };
}

fn line(text: fmt::Arguments<'_>) -> ArrayString<1024> {
    let mut line = ArrayString::new();
    // Only a full buffer fails, and what fitted is still worth having.
    let _ = line.write_fmt(text);
    line
}

pub fn trace(text: fmt::Arguments<'_>) {
    static PORT: Mutex<()> = Mutex::new(());
    let line = line(format_args!("{text}\n"));
    let _port = PORT.lock();
    for byte in line.bytes() {
        cpu::write_port(TRACE_PORT, 1, byte.into());
    }
}

/// Ends the VM.
pub fn end(cause: Cause, position: Option<Position>, text: fmt::Arguments<'_>) -> ! {
    if launcher::set_ending(EndRecord::new(cause, position, line(text).as_bytes())) {
        trace!("end: {text}");
        cpu::write_port(EXIT_PORT, 1, 0);
    }
    loop {
        cpu::sleep();
    }
}
