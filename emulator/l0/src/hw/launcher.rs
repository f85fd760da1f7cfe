//! The pages that L0 shares with the launcher.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use emulator::abi::ending::EndRecord;
use emulator::abi::{BOOT_INFO_OFFSET, BootInfo, STATUS_OFFSET, Status, VIRTUAL_BASE};

pub(super) const STATUS: *mut Status = (VIRTUAL_BASE + STATUS_OFFSET) as *mut Status;

pub fn boot_info() -> &'static BootInfo {
    // SAFETY: the launcher maps it there, any bytes are a valid value, and nobody writes to it.
    unsafe { &*((VIRTUAL_BASE + BOOT_INFO_OFFSET) as *const BootInfo) }
}

/// How often the host has committed each fault.
pub fn acts() -> &'static [AtomicU64] {
    // SAFETY: the launcher maps the status, and this part of it is only ever shared.
    unsafe { &(*STATUS).acts }
}

/// Records why the VM ends. Returns false if another CPU was first.
pub fn set_ending(ending: EndRecord) -> bool {
    static ENDED: AtomicBool = AtomicBool::new(false);
    let first = !ENDED.swap(true, Ordering::SeqCst);
    if first {
        // SAFETY: the launcher maps the status, and only one CPU ever gets here.
        unsafe { (&raw mut (*STATUS).ending).write_volatile(ending) };
    }
    first
}
