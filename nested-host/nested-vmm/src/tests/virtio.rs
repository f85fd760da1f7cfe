//! The virtio devices, driven well and badly.

use super::driver::*;
use super::{PRIVATE, RAM, SECRET, vsock, with_guest};
use crate::virtio::{Block, Console, Net};
use nested_guest_abi::board::DEVICE_BASE;
use rand_chacha::ChaCha8Rng;
use rand_core::{RngCore, SeedableRng};
use std::fs;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use tempfile::NamedTempFile;
use vm_memory::GuestAddress;

pub fn disk() -> (NamedTempFile, Box<Block>) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, [b'd'; 2048]).unwrap();
    let block = Block::open(file.path(), false).unwrap();
    (file, Box::new(block))
}

#[test]
fn a_disk_serves_whole_sectors_within_its_size_to_one_guest() {
    let (file, block) = disk();
    assert!(Block::open(file.path(), false).is_err_and(|error| error.to_string().contains("in use")));
    with_guest(vec![block], |guest| {
        guest.start_device();
        assert_eq!(guest.machine.read_mmio(GuestAddress(DEVICE_BASE + 0x100)), 4);
        guest.write(DATA + 16, &[b'g'; 1024]);
        assert_eq!(guest.disk_request(1, 3, 512), 0);
        for (sector, length) in [(3, 1024), (4, 512), (u64::MAX, 512), (1 << 55, 512), (0, 100)] {
            assert_eq!(guest.disk_request(1, sector, length), 1, "{sector} {length}");
        }
        assert_eq!([guest.disk_request(99, 0, 512), guest.disk_request(0, 2, 1024)], [2, 0]);
        assert_eq!(guest.bytes(DATA + 16, 1024), [[b'd'; 512], [b'g'; 512]].concat());
    });
    assert_eq!(fs::read(file).unwrap(), [&[b'd'; 1536][..], &[b'g'; 512]].concat());
}

#[test]
fn a_request_may_be_cut_into_buffers_anywhere() {
    let (file, block) = disk();
    let data: Vec<_> = (0..1024).map(|index| (index % 251) as u8).collect();
    with_guest(vec![block], |guest| {
        guest.start_device();
        guest.write(DATA, &[1u64, 1]);
        guest.write(DATA + 16, &data[..100]);
        guest.write(DATA + 0x1000, &data[100..]);
        let header = [(DATA, 5, NEXT), (DATA + 5, 0, NEXT), (DATA + 5, 111, NEXT)];
        let rest = [(DATA + 0x1000, 924, NEXT), (REPLY, 1, WRITE)];
        assert_eq!(guest.submit(0, &[&header[..], &rest].concat()), Some(1));

        guest.write(DATA, &[0u64, 1]);
        guest.write(REPLY, &[9u8; 1024]);
        let chain = [(DATA, 16, NEXT), (REPLY + 0x1000, 1000, NEXT | WRITE), (REPLY, 25, WRITE)];
        assert_eq!(guest.submit(0, &chain), Some(1025));
        assert_eq!(guest.bytes(REPLY + 0x1000, 1000), data[..1000]);
        assert_eq!(guest.bytes(REPLY, 26), [&data[1000..], &[0, 9]].concat());
    });
    assert_eq!(fs::read(file).unwrap(), [&[b'd'; 512], &data[..], &[b'd'; 512]].concat());
}

#[test]
fn a_disk_that_has_shrunk_gives_an_error() {
    let (file, block) = disk();
    file.as_file().set_len(512).unwrap();
    with_guest(vec![block], |guest| {
        guest.start_device();
        assert_eq!([guest.disk_request(0, 0, 1024), guest.disk_request(0, 0, 512)], [1, 0]);
    });
}

#[test]
fn guests_can_share_a_read_only_disk() {
    let (file, _) = disk();
    let [block, _other] = [(); 2].map(|()| Box::new(Block::open(file.path(), true).unwrap()));
    with_guest(vec![block], |guest| {
        guest.start_device();
        assert_ne!(guest.machine.read_mmio(GuestAddress(DEVICE_BASE + 0x10)) & 1 << 5, 0);
        assert_eq!([guest.disk_request(1, 0, 512), guest.disk_request(0, 0, 512)], [1, 0]);
    });
    assert_eq!(fs::read(file).unwrap(), [b'd'; 2048]);
}

#[test]
fn a_malformed_chain_stops_the_device_until_it_is_reset() {
    let header = (DATA, 16, NEXT);
    let status = (REPLY, 1, WRITE);
    let chains: [&[Descriptor]; _] = [
        &[header; SIZE as usize],
        &[header, (REPLY, 1, WRITE | NEXT)],
        &[header, (PRIVATE, 512, NEXT), status],
        &[header, (PRIVATE - 1, 513, WRITE)],
        &[header, (u64::MAX, 2, WRITE)],
        &[header, (DATA, u32::MAX, WRITE)],
        &[(DATA, 8, NEXT), status],
        &[(DATA, 16, 0)],
        &[(PRIVATE, 32, INDIRECT)],
        &[(RAM.start, 16, INDIRECT)],
        &[header, (REPLY, 16, WRITE | INDIRECT)],
    ];
    let (file, block) = disk();
    with_guest(vec![block], |guest| {
        for chain in chains {
            guest.start_device();
            guest.write(DATA, &[1u64, 0]);
            assert_eq!((guest.submit(0, chain), guest.needs_reset()), (None, true), "{chain:x?}");
        }
        // A size that the queue cannot have, and then each of its parts out of place.
        let sizes = [0, 513, 0x1_0008].map(|size| (0x38, size));
        let places =
            [0x80, 0x90, 0xa0].map(|at| [(at, PRIVATE as u32), (at, DATA as u32 + 2), (at + 4, u32::MAX)]);
        for &(at, value) in sizes.iter().chain(places.as_flattened()).chain(&[(0x80, PRIVATE as u32 - 16)]) {
            guest.start_device();
            guest.register(0x30, 0);
            guest.register(at, value);
            assert_eq!(
                (guest.submit(0, &[header, status]), guest.needs_reset()),
                (None, true),
                "{at:x} {value:x}"
            );
        }
        guest.start_device();
        assert_eq!(guest.disk_request(0, 0, 512), 0);
    });
    assert_eq!(fs::read(file).unwrap(), [b'd'; 2048]);
}

#[test]
fn a_driver_that_refuses_packed_rings_is_not_served() {
    let (_file, block) = disk();
    with_guest(vec![block], |guest| {
        guest.register(0x14, 1);
        assert_eq!(guest.machine.read_mmio(GuestAddress(DEVICE_BASE + 0x10)), (MODERN | PACKED) >> 32);
        guest.start_device();
        assert_eq!(guest.device_status(), 15);

        guest.set_up_device(MODERN | EVENT_INDEX, SIZE);
        guest.write(DATA, &[4u64, 0]);
        assert_eq!(guest.submit(0, &[(DATA, 16, NEXT), (REPLY, 1, WRITE)]), None);
        assert_eq!((guest.device_status(), guest.take_interrupt()), (7, false));

        // A reset forgets what the last driver took.
        guest.start_device();
        [0, 11].into_iter().for_each(|status| guest.register(0x70, status));
        assert_eq!(guest.device_status(), 3);
    });
}

#[test]
fn chains_and_events_wrap_around_a_ring_of_any_size() {
    let (_file, block) = disk();
    with_guest(vec![block], |guest| {
        for size in 3..=SIZE {
            guest.set_up_device(MODERN | PACKED | EVENT_INDEX, size);
            // A request has three descriptors. Any of them brings the interrupt, and no other of two laps does.
            for ahead in (0..2 * u64::from(size)).flat_map(|ahead| [ahead; 7]) {
                guest.ask_for_interrupts(0, AT_DESCRIPTOR, ahead);
                guest.write(DATA + 16, &[0u8; 512]);
                assert_eq!((guest.disk_request(0, 1, 512), guest.read(DATA + 16)), (0, [b'd'; 512]));
                assert_eq!(guest.take_interrupt(), ahead < 3, "{size} {ahead}");
                assert_eq!(guest.descriptors_until_notice(0), Some(1));
            }
        }
    });
}

#[test]
fn chains_that_are_put_back_keep_their_turn_and_need_no_notification() {
    for features in [0, EVENT_INDEX] {
        let (wire, tap) = UnixDatagram::pair().unwrap();
        tap.set_nonblocking(true).unwrap();
        with_guest(vec![Box::new(Net::new(OwnedFd::from(tap).into()))], |guest| {
            guest.set_up_device(MODERN | PACKED | features, 5);
            for round in 0..10 {
                let buffers = [REPLY, REPLY + 0x100];
                buffers.iter().for_each(|&at| guest.offer(0, &[(DATA, 12, WRITE | NEXT), (at, 2, WRITE)]));
                for (buffer, left, notice) in [(buffers[0], 1, None), (buffers[1], 0, Some(1))] {
                    wire.send(&[round, left]).unwrap();
                    guest.machine.serve_device(0).unwrap();
                    assert_eq!(guest.read::<[u8; 2]>(buffer), [round, left]);
                    assert_eq!(
                        (guest.unfinished(0), guest.descriptors_until_notice(0)),
                        (left.into(), notice)
                    );
                }
            }
        });
    }
}

#[test]
fn frames_pass_both_ways_and_one_that_does_not_fit_is_dropped() {
    let (wire, tap) = UnixDatagram::pair().unwrap();
    tap.set_nonblocking(true).unwrap();
    with_guest(vec![Box::new(Net::new(OwnedFd::from(tap).into()))], |guest| {
        guest.start_device();
        guest.send(1, b"\0\0\0\0\0\0\0\0\0\0\0\0out");
        let mut frame = [0; 8];
        assert_eq!((wire.recv(&mut frame).unwrap(), &frame[..3]), (3, &b"out"[..]));
        [&[1; 4000][..], b"in"].into_iter().for_each(|frame| assert!(wire.send(frame).is_ok()));
        assert_eq!(guest.receive()[12..], *b"in");
    });
}

#[test]
fn vsock_connects_both_ways_and_keeps_to_the_guests_credit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vsock");
    drop(vsock(&path));
    let listener = UnixListener::bind(folder.path().join("vsock_80")).unwrap();
    with_guest(vec![vsock(&path)], |guest| {
        guest.start_device();
        guest.send_vsock(81, 1, 0, 4, b"");
        assert_eq!(guest.receive_vsock(), (81, 3, vec![]));

        guest.send_vsock(80, 1, 0, 4, b"");
        assert_eq!(guest.receive_vsock(), (80, 2, vec![]));
        let mut server = listener.accept().unwrap().0;
        let mut text = String::new();
        server.write_all(b"answer").unwrap();
        assert_eq!(guest.receive_vsock(), (80, 5, b"answ".into()));
        guest.send_vsock(80, 5, 0, 8, b"question");
        // Linux sends no more than its own buffer holds, so it is due credit already.
        assert_eq!(guest.receive_vsock(), (80, 6, vec![]));
        assert_eq!(guest.receive_vsock(), (80, 5, b"er".into()));
        guest.send_vsock(80, 4, 3, 8, b"");
        assert_eq!((server.read_to_string(&mut text).unwrap(), guest.receive_vsock().1), (8, 3));

        let mut client = UnixStream::connect(&path).unwrap();
        client.write_all(b"CONNECT 50\nhello").unwrap();
        let (port, operation, _) = guest.receive_vsock();
        guest.send_vsock(port, 2, 0, 100, b"");
        assert_eq!((operation, guest.receive_vsock()), (1, (port, 5, b"hello".into())));

        // A guest that ignores the VMM's credit loses the connection.
        (0..100).for_each(|_| guest.send_vsock(port, 5, 0, 100, &[b'x'; 64 << 10]));
        assert_eq!(guest.receive_vsock(), (port, 3, vec![]));
        client.read_to_string(&mut text).unwrap();
        assert!(text.starts_with(&format!("questionOK {port}\nxxx")) && text.len() < 100 << 16);
    });
}

#[test]
fn random_chains_neither_panic_nor_reach_private_memory() {
    let mut random = ChaCha8Rng::seed_from_u64(6);
    let folder = tempfile::tempdir().unwrap();
    let (file, block) = disk();
    let vsock = vsock(&folder.path().join("vsock"));
    for device in [block as Box<dyn crate::virtio::Device>, vsock, Box::<Console>::default()] {
        let text = with_guest(vec![device], |guest| {
            let mut pick = |choices: &[u64]| choices[random.next_u32() as usize % choices.len()];
            let mut used = 0;
            for _ in 0..2000 {
                guest.start_device_with(pick(&[0, EVENT_INDEX]));
                guest.write(DATA, &[(); 11].map(|()| pick(&[0, 0, 0, 1, 2, 0x1_0001, u64::MAX]) as u32));
                let chain = [(); 3].map(|()| {
                    let address = pick(&[DATA, DATA, DATA, RAM.start, PRIVATE - 16, PRIVATE, u64::MAX]);
                    let length = pick(&[0, 1, 16, 44, 512, 513, u64::MAX]) as u32;
                    (address, length, pick(&[0, 1, 1, 2, 3, 4]) as u16)
                });
                let length =
                    chain.iter().position(|(.., flags)| flags & NEXT == 0).map_or(3, |last| last + 1);
                used += u32::from(guest.submit(pick(&[0, 1]) as u32, &chain[..length]).is_some());
            }
            assert!(used > 0);
        });
        assert!(!text.as_bytes().contains(&SECRET));
    }
    assert!(!fs::read(file).unwrap().contains(&SECRET));
}
