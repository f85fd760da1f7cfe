//! The log, on COM1. L1 shares the port, and each byte costs two exits.

use crate::hw::ghcb::Ghcb;
use core::fmt::{self, Write};
use core::sync::atomic::{AtomicBool, Ordering};
use log::{LevelFilter, Log, Metadata, Record};
use spin::Mutex;

const DATA_PORT: u16 = 0x3f8;
const STATUS_PORT: u16 = DATA_PORT + 5;
const READY_TO_SEND: u8 = 1 << 5;

/// A port that never gets ready must not stop the SVSM.
const MAX_POLLS: usize = 1000;

struct Serial(Ghcb);

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            for _ in 0..MAX_POLLS {
                if self.0.read_port(STATUS_PORT).map_err(|_| fmt::Error)? & READY_TO_SEND != 0 {
                    break;
                }
            }
            self.0.write_port(DATA_PORT, byte).map_err(|_| fmt::Error)?;
        }
        Ok(())
    }
}

fn write_line(line: fmt::Arguments) {
    if let Some(ghcb) = Ghcb::current() {
        // There is nowhere else to report a host that refuses the log.
        let _ = write!(Serial(ghcb), "svsm: {line}\r\n");
    }
}

/// Its lock keeps the lines of different CPUs apart.
struct Console(Mutex<()>);

impl Log for Console {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let _turn = self.0.lock();
        write_line(*record.args());
    }

    fn flush(&self) {}
}

pub fn init(level: LevelFilter) {
    static CONSOLE: Console = Console(Mutex::new(()));
    if log::set_logger(&CONSOLE).is_ok() {
        log::set_max_level(level);
    }
}

/// Logs why the VM ends. It takes no lock, and only the first call writes: logging may be what failed.
pub fn last_words(line: fmt::Arguments) {
    static SPOKEN: AtomicBool = AtomicBool::new(false);
    if log::max_level() != LevelFilter::Off && !SPOKEN.swap(true, Ordering::Relaxed) {
        write_line(line);
    }
}
