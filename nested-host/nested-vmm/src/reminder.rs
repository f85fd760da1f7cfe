//! When to look at a device whose guest has been told not to announce each request.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

/// The longest that a request waits while the guest is busy, but for the time to L1's next tick.
pub const PATIENCE: Duration = Duration::from_millis(10);

/// A time on the machine's clock in microseconds, or zero. Every vCPU reads it at its exits, so it has no lock.
#[derive(Default)]
pub struct Reminder(AtomicU64);

impl Reminder {
    pub fn set(&self, now: Duration) {
        self.0.store((now + PATIENCE).as_micros() as u64, SeqCst);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst) != 0
    }

    /// Clears it if it is due, and returns whether it was.
    pub fn take(&self, now: Duration) -> bool {
        let is_due = |due: u64| due != 0 && Duration::from_micros(due) <= now;
        self.0.fetch_update(SeqCst, SeqCst, |due| is_due(due).then_some(0)).is_ok()
    }
}
