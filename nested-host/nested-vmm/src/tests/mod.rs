//! A machine whose guest is the test, and whose memory is a file.

mod arena;
mod driver;
mod fuzz;
mod ghcb;
mod sandbox;
mod streams;
mod virtio;

use crate::backend::Backend;
use crate::certificates::table_of;
use crate::clock::{Clock, moment};
use crate::ending::Stop;
use crate::kind::{Kind, VmplKind};
use crate::machine::{Machine, Parts, PortDevice};
use crate::memory::{Memory, Region};
use crate::vcpu::Vcpu;
use crate::virtio::{Device, Dialler, Vsock};
use crate::{cpuid, lock};
use nested_host::{Error, RunState};
use snp_abi::firmware::Status;
use snp_abi::ghcb::{MsrCode, PageOperation, msr_page_state};
use snp_abi::message::Message;
use snp_abi::{Gpa, PAGE_SIZE};
use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{LazyLock, Mutex};
use vm_memory::{FileOffset, GuestAddress, MmapRegion};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The guest's memory, which L1 has elsewhere. The first half is shared when a test starts.
const RAM: Range<u64> = 0x20_0000..0x28_0000;
const PRIVATE: u64 = 0x24_0000;
const BACKING: u64 = 0x800_0000;
const SECRET: u8 = 0x5e;
const EVIDENCE: [u8; 5000] = [b'e'; _];

/// The levels beneath the VMM. Its AMD-SP refuses a message with no tag, and echoes any other.
#[derive(Default)]
struct FakeBackend {
    shared: Mutex<BTreeSet<u64>>,
    ever_shared: Mutex<BTreeSet<u64>>,
    /// What a vCPU's thread does in place of its guest.
    on_run: Option<fn()>,
    served: Mutex<u32>,
    rung: Mutex<Vec<u8>>,
}

impl Backend for FakeBackend {
    fn acquire(&self, _: u8, _: Gpa) -> Result<(), Error> {
        Ok(())
    }

    fn release(&self, _: u8) -> Result<(), Error> {
        Ok(())
    }

    fn run(&self, _: u8, _: &mut RunState) -> Result<(), Error> {
        self.on_run.inspect(|deed| deed());
        Err(Error::NoNestedRun)
    }

    fn kick(&self, _: u8) -> Result<(), Error> {
        Ok(())
    }

    fn serve(&self, _: u8) -> Result<(), Error> {
        *lock(&self.served) += 1;
        Ok(())
    }

    fn set_shared(&self, pages: Range<Gpa>, shared: bool) -> Result<(), Error> {
        assert!(BACKING <= pages.start.0 && pages.end.0 <= BACKING + RAM.end - RAM.start, "{pages:?}");
        let mut set = lock(&self.shared);
        for page in (pages.start.0..pages.end.0).step_by(PAGE_SIZE) {
            let _ = if shared { set.insert(page) } else { set.remove(&page) };
            lock(&self.ever_shared).extend(shared.then_some(page));
        }
        Ok(())
    }

    fn start_dedicated(&self, _: BorrowedFd<'_>) -> Result<(), Error> {
        Ok(())
    }

    fn ring(&self, vector: u8) -> Result<(), Error> {
        lock(&self.rung).push(vector);
        Ok(())
    }

    fn smash(&self, _: Gpa) -> Result<(), Error> {
        Ok(())
    }

    fn guest_request(&self, request: &Message) -> Result<Message, Error> {
        let refusal = Error::Firmware { action: "", status: Status::INVALID_PARAM };
        if request.as_bytes()[..32] == [0; 32] { Err(refusal) } else { Ok(*request) }
    }
}

struct Guest<'a, 'm> {
    machine: &'a Machine<'m>,
    backend: &'a FakeBackend,
    vcpu: Vcpu<'a, 'm>,
    ram: File,
}

fn vsock(path: &Path) -> Box<Vsock> {
    Box::new(Vsock::bind(path, Dialler::on_thread(path)).unwrap())
}

/// Only the first waits for its calibration.
fn clock() -> Clock {
    static FIRST: LazyLock<hypervisor::clock::Moment<std::time::Instant>> = LazyLock::new(moment);
    Clock::start(*FIRST)
}

/// A `vmpl` guest's, with two vCPUs and no devices.
fn parts<'a>(backend: &'a FakeBackend, memory: Region, output: &'a mut Vec<u8>) -> Parts<'a> {
    Parts {
        is_dedicated: false,
        mailbox: Default::default(),
        backend,
        memory: Memory(vec![memory]),
        kind: &VmplKind,
        cpus: 2,
        vmsas: Vec::new(),
        port_devices: Vec::new(),
        cpuid: cpuid::page(2),
        clock: clock(),
        certificates: table_of(&[(snp_abi::cert_table::PARENT_EVIDENCE, EVIDENCE.to_vec())]).unwrap(),
        devices: Vec::new(),
        output,
    }
}

fn with_guest(devices: Vec<Box<dyn Device>>, test: impl FnOnce(&mut Guest)) -> String {
    with_guest_of(&VmplKind, Vec::new(), devices, test)
}

/// Runs `test`, checks that the VMM wrote no private page, and returns the console's text.
fn with_guest_of(
    kind: &dyn Kind,
    port_devices: Vec<Box<dyn PortDevice>>,
    devices: Vec<Box<dyn Device>>,
    test: impl FnOnce(&mut Guest),
) -> String {
    let backend = FakeBackend::default();
    let ram = tempfile::tempfile().unwrap();
    let mut output = Vec::new();
    let secrets = vec![SECRET; (RAM.end - PRIVATE) as usize];
    ram.write_all_at(&secrets, PRIVATE - RAM.start).unwrap();
    let file = FileOffset::new(ram.try_clone().unwrap(), 0);
    let mapping = MmapRegion::from_file(file, (RAM.end - RAM.start) as usize).unwrap();
    let memory = Region::new(GuestAddress(RAM.start), Gpa(BACKING), mapping);
    let machine =
        Machine::new(Parts { kind, port_devices, devices, ..parts(&backend, memory, &mut output) }).unwrap();
    let mut guest = Guest { machine: &machine, backend: &backend, vcpu: Vcpu::new(&machine, 0), ram };
    for page in (RAM.start..PRIVATE).step_by(PAGE_SIZE) {
        assert!(guest.set_page_state(page, PageOperation::SHARED));
    }
    test(&mut guest);
    for page in (PRIVATE..RAM.end).step_by(PAGE_SIZE) {
        let was_shared = lock(&backend.ever_shared).contains(&(page - RAM.start + BACKING));
        assert!(
            was_shared || guest.bytes(page, PAGE_SIZE) == [SECRET; PAGE_SIZE],
            "the VMM wrote to private memory"
        );
    }
    machine.conclude().unwrap();
    String::from_utf8(output).unwrap()
}

impl Guest<'_, '_> {
    fn write<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        self.ram.write_all_at(value.as_bytes(), address - RAM.start).unwrap();
    }

    fn bytes(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.ram.read_exact_at(&mut bytes, address - RAM.start).unwrap();
        bytes
    }

    fn read<T: FromBytes>(&self, address: u64) -> T {
        T::read_from_bytes(&self.bytes(address, size_of::<T>())).unwrap()
    }

    fn vmgexit(&mut self, msr: u64) -> Result<u64, Stop> {
        self.vcpu.run_state().ghcb_msr = msr;
        self.vcpu.serve_vmgexit().map(|()| self.vcpu.run_state().ghcb_msr)
    }

    fn set_page_state(&mut self, page: u64, operation: PageOperation) -> bool {
        let response = self.vmgexit(msr_page_state(Gpa(page).frame(), operation)).unwrap();
        response == MsrCode::PAGE_STATE_RESPONSE.with(0)
    }
}
