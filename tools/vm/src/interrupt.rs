//! Putting off Ctrl-C and `kill` until QEMU and its files are gone.

use crate::End;
use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::{flag, low_level};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

/// The handlers last as long as the process. While `idle` is set, they act as the default ones do.
struct Handlers {
    idle: Arc<AtomicBool>,
    pending: Arc<AtomicUsize>,
    holders: usize,
}

static HANDLERS: Mutex<Option<Handlers>> = Mutex::new(None);

impl Handlers {
    fn install() -> Result<Self> {
        let handlers = Self { idle: Arc::new(true.into()), pending: Arc::default(), holders: 0 };
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, handlers.idle.clone())?;
            flag::register_usize(signal, handlers.pending.clone(), signal as usize)?;
        }
        Ok(handlers)
    }
}

/// While one exists, a signal to end the process is only noted. It takes effect when the last is dropped.
pub struct Deferral(Arc<AtomicUsize>);

impl Deferral {
    /// The first call installs handlers for SIGHUP, SIGINT and SIGTERM.
    pub fn begin() -> Result<Self> {
        let mut slot = HANDLERS.lock().unwrap_or_else(PoisonError::into_inner);
        let handlers = match &mut *slot {
            Some(handlers) => handlers,
            empty => empty.insert(Handlers::install()?),
        };
        handlers.holders += 1;
        handlers.idle.store(false, SeqCst);
        Ok(Self(handlers.pending.clone()))
    }

    /// Fails once a signal has come.
    pub fn check(&self) -> Result<()> {
        ensure!(self.0.load(SeqCst) == 0, End::Interrupted.with("interrupted"));
        Ok(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        let mut slot = HANDLERS.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(handlers) = &mut *slot else { return };
        handlers.holders -= 1;
        if handlers.holders == 0 {
            handlers.idle.store(true, SeqCst);
            if let signal @ 1.. = self.0.load(SeqCst) {
                // This fails only for an unknown signal.
                let _ = low_level::emulate_default_handler(signal as i32);
            }
        }
    }
}
