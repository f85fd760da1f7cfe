//! Giving up root before a guest's first byte is read.

use rustix::io::{Errno, Result};
use rustix::process::{self, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

const NOBODY: u32 = 65534;

/// The caller's uid and gid, or nobody's if the caller is root.
pub fn unprivileged_user() -> (u32, u32) {
    match process::geteuid().as_raw() {
        0 => (NOBODY, NOBODY),
        uid => (uid, process::getegid().as_raw()),
    }
}

/// Makes this thread, and those that it starts, that user's, with no capability and no way to gain one.
pub fn give_up_privileges((uid, gid): (u32, u32)) -> Result<()> {
    // To Linux, these mean "no change".
    if uid == u32::MAX || gid == u32::MAX {
        return Err(Errno::INVAL);
    }
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    // A change of user clears it.
    let at_parents_death = process::parent_process_death_signal()?;
    if process::geteuid().is_root() {
        thread::set_thread_groups(&[])?;
    }
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    process::set_parent_process_death_signal(at_parents_death)?;
    thread::set_no_new_privs(true)
}
