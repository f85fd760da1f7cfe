//! What one CPU may ask of another: to read its mail, or to drop its TLB.

use crate::hw::{cpu, launcher::boot_info, topology};
use crate::place::Place;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst, fence};
use emulator::abi::MAX_CPUS;
use hypervisor::apic::Signals;
use snp_abi::Vmpl;
use spin::Mutex;

/// What an AP Creation leaves for a plane.
#[derive(Clone, Copy)]
pub struct Replacement {
    /// `None` after AP Destroy.
    pub vmsa: Option<Place>,
    /// Whether the plane can do without an INIT and a SIPI.
    pub is_ready: bool,
}

/// Requests for one plane of one vCPU.
#[derive(Clone, Copy, Default)]
pub struct Letter {
    pub replacement: Option<Replacement>,
    /// Ends a halt or reset hold of the vCPU's current plane, whichever that is.
    pub wakes: bool,
    pub signals: Signals,
}

pub type Mail = [Letter; 4];

struct Peer {
    /// Zero outside the guest. Inside, a number that no other run had, with the VMPL in bits 1:0.
    run: AtomicU64,
    /// The same for a plane's VMSA, which stays loaded between runs.
    loaded: AtomicU64,
    has_mail: AtomicBool,
    /// One bit for each CPU that sleeps until one of those changes.
    watchers: AtomicU32,
    mail: Mutex<Option<Mail>>,
    /// One bit for each plane that exists.
    planes: AtomicU8,
}

impl Peer {
    fn wake_watchers(&self) {
        if self.watchers.load(SeqCst) != 0 {
            let watchers = self.watchers.swap(0, SeqCst);
            (0..count()).filter(|index| watchers >> index & 1 == 1).for_each(topology::kick);
        }
    }

    /// Spins briefly, then sleeps: on a busy machine, the peer may need this CPU's core to go on.
    fn wait_until(&self, done: impl Fn() -> bool) {
        if (0..SPINS).any(|_| done()) {
            return;
        }
        let own = topology::own_index();
        while !done() {
            self.watchers.fetch_or(1 << own, SeqCst);
            if !done() {
                cpu::sleep();
            }
        }
        // The sleep may have swallowed an alarm.
        topology::kick(own);
    }
}

const SPINS: u32 = 5000;

static PEERS: [Peer; MAX_CPUS] = [const {
    Peer {
        run: AtomicU64::new(0),
        loaded: AtomicU64::new(0),
        has_mail: AtomicBool::new(false),
        watchers: AtomicU32::new(0),
        mail: Mutex::new(None),
        planes: AtomicU8::new(1),
    }
}; _];

/// One bit for each CPU that only mail can wake.
static STOPPED: AtomicU32 = AtomicU32::new(0);

pub fn count() -> usize {
    boot_info().cpus as usize
}

/// Marks the CPU `index` as being in the guest while `run` runs. `serial` is never 0, and new each time.
pub fn in_guest(index: usize, serial: u64, vmpl: Vmpl, run: impl FnOnce()) {
    PEERS[index].run.store(serial << 2 | vmpl as u64, SeqCst);
    run();
    PEERS[index].run.store(0, SeqCst);
    PEERS[index].wake_watchers();
}

/// Waits until each CPU that is running one of the marked VMPLs has left the guest, which empties its TLB in QEMU.
/// They need no lock for that, so the caller may hold any.
pub fn flush(vmpls: [bool; 4]) {
    fence(SeqCst);
    let mut runs = [0; MAX_CPUS];
    for (index, peer) in PEERS[..count()].iter().enumerate() {
        let run = peer.run.load(SeqCst);
        if run != 0 && vmpls[run as usize % 4] {
            runs[index] = run;
            topology::kick(index);
        }
    }
    for (peer, run) in PEERS[..count()].iter().zip(runs) {
        peer.wait_until(|| run == 0 || peer.run.load(SeqCst) != run);
    }
}

/// `serial` is never 0, and new each time.
pub fn set_loaded(index: usize, plane: Option<(u64, Vmpl)>) {
    PEERS[index].loaded.store(plane.map_or(0, |(serial, vmpl)| serial << 2 | vmpl as u64), SeqCst);
    PEERS[index].wake_watchers();
}

/// Waits until the CPU `index`, which has been told to, has left the VMSA of `plane`. The caller's own mail ends the
/// wait, since that CPU may be waiting for it in turn.
pub fn await_unload(index: usize, plane: Vmpl) {
    let peer = &PEERS[index];
    let loaded = peer.loaded.load(SeqCst);
    if loaded != 0 && loaded % 4 == plane as u64 {
        let own = topology::own_index();
        peer.wait_until(|| peer.loaded.load(SeqCst) != loaded || has_mail(own));
    }
}

pub fn has_plane(index: usize, vmpl: Vmpl) -> bool {
    PEERS[index].planes.load(SeqCst) >> vmpl.index() & 1 == 1
}

/// The plane exists from here on. Whoever sees that also finds the letter.
pub fn post(index: usize, vmpl: Vmpl, write: impl FnOnce(&mut Letter)) {
    let mut mail = PEERS[index].mail.lock();
    write(&mut mail.get_or_insert_default()[vmpl.index()]);
    PEERS[index].has_mail.store(true, SeqCst);
    PEERS[index].planes.fetch_or(1 << vmpl.index(), SeqCst);
    STOPPED.fetch_and(!(1 << index), SeqCst);
    drop(mail);
    // A CPU looks for mail before each run.
    if index != topology::own_index() {
        topology::kick(index);
    }
}

pub fn has_mail(index: usize) -> bool {
    PEERS[index].has_mail.load(SeqCst)
}

pub fn take_mail(index: usize) -> Option<Mail> {
    if !has_mail(index) {
        return None;
    }
    let mut mail = PEERS[index].mail.lock();
    PEERS[index].has_mail.store(false, SeqCst);
    mail.take()
}

/// Whether every other CPU waits for mail.
pub fn others_have_stopped(index: usize) -> bool {
    STOPPED.load(SeqCst) | 1 << index == (1 << count()) - 1
}

/// Notes that only mail can wake this CPU. Returns whether that is now so for all of them.
pub fn stop(index: usize) -> bool {
    let mail = PEERS[index].mail.lock();
    mail.is_none() && STOPPED.fetch_or(1 << index, SeqCst) | 1 << index == (1 << count()) - 1
}
