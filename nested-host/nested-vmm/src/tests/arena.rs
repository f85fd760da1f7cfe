//! A guest on dedicated vCPUs, which posts its accesses in the arena.

use super::{FakeBackend, parts};
use crate::machine::{Machine, Parts};
use crate::mailbox::{Challenge, Mailbox};
use crate::memory::Region;
use crate::{Ending, Error, cpuid, lock};
use nested_guest_abi::board::{DEVICE_BASE, NONCE_PORTS, STATUS_PORT};
use nested_guest_abi::dedicated::{ARENA_SIZE, CERTIFICATES, RING, RING_SIZE, Request, Word};
use snp_abi::Gpa;
use vm_memory::{GuestAddress, MmapRegion};

fn with_machine<T>(test: impl FnOnce(Machine<'_>, &FakeBackend) -> T) -> T {
    let backend = FakeBackend::default();
    let arena = Region::new(GuestAddress(0), Gpa(0), MmapRegion::new(ARENA_SIZE).unwrap()).shared_but([]);
    let mut output = Vec::new();
    let parts = Parts {
        is_dedicated: true,
        mailbox: Mailbox::new(Challenge { nonce: [0x4c; 64], evidence: None }),
        cpuid: cpuid::page_for_any_ids(2),
        certificates: b"table".to_vec(),
        ..parts(&backend, arena, &mut output)
    };
    test(Machine::new(parts).unwrap(), &backend)
}

fn set(machine: &Machine<'_>, word: Word, value: u32) {
    machine.shared().put(GuestAddress(word as u64), &value).unwrap();
}

fn get(machine: &Machine<'_>, word: Word) -> u32 {
    machine.shared().get(GuestAddress(word as u64)).unwrap()
}

/// Of a guest that has posted these and powered off before the VMM looks.
fn outcome(requests: &[(u32, u32, u32)], posted: u32) -> (u32, Result<Ending, Error>) {
    with_machine(|machine, _| {
        for (&(access, address, value), place) in requests.iter().zip((RING..).step_by(size_of::<Request>()))
        {
            machine
                .shared()
                .put(GuestAddress(place), &Request { access, address, value, reserved: 0 })
                .unwrap();
        }
        set(&machine, Word::Posted, posted);
        set(&machine, Word::Ending, 1);
        machine.finish(machine.serve_arena(machine.doorbell.as_ref().unwrap()).unwrap_err());
        (get(&machine, Word::Answer), machine.conclude())
    })
}

#[test]
fn what_a_guest_posts_before_it_ends_is_served_in_order() {
    let status = (Request::WRITE_PORT, STATUS_PORT.into(), 7);
    let nonce = (Request::READ_PORT, NONCE_PORTS.start.into(), 0);
    let magic = (Request::READ_MMIO, DEVICE_BASE as u32, 0);
    assert!(matches!(outcome(&[magic, status, nonce], 3), (0x4c, Ok(Ending::JobFailed(7)))));
    let (answer, ending) = outcome(&[nonce, magic, status], 2);
    assert_eq!((answer.to_le_bytes(), ending.unwrap()), (*b"virt", Ending::PoweredOff));
}

#[test]
fn a_guest_that_breaks_its_ring_ends() {
    for (requests, posted) in [(&[][..], RING_SIZE + 1), (&[], u32::MAX), (&[(4, 0, 0)], 1)] {
        assert!(matches!(outcome(requests, posted).1, Ok(Ending::Misbehaved(_))), "{posted}");
    }
}

#[test]
fn the_guest_is_rung_once_until_it_has_looked_and_never_with_an_exceptions_vector() {
    with_machine(|machine, backend| {
        assert_eq!(machine.shared().get(GuestAddress(CERTIFICATES)), Some(*b"table"));
        for vector in [0, 29, 0x140, 0x41] {
            set(&machine, Word::Vector, vector);
            set(&machine, Word::Interrupts, 0);
            machine.ring_guest(0).unwrap();
            machine.ring_guest(2).unwrap();
            assert_eq!(get(&machine, Word::Interrupts), 0b101);
        }
        assert_eq!(*lock(&backend.rung), [0x41]);
    });
}
