//! The virtio devices, driven well and badly.

use super::driver::*;
use super::{PRIVATE, RAM, SECRET, with_guest};
use crate::virtio::{Block, Console, Net, Vsock};
use nested_guest_abi::board::DEVICE_BASE;
use rand_chacha::ChaCha8Rng;
use rand_core::{RngCore, SeedableRng};
use std::fs;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use tempfile::NamedTempFile;
use vm_memory::GuestAddress;

fn disk() -> (NamedTempFile, Box<Block>) {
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
        let header = [(DATA, 5, NEXT, 1), (DATA + 5, 0, NEXT, 2), (DATA + 5, 111, NEXT, 3)];
        let rest = [(DATA + 0x1000, 924, NEXT, 4), (REPLY, 1, WRITE, 0)];
        assert_eq!(guest.submit(0, &[&header[..], &rest].concat()), Some(1));

        guest.write(DATA, &[0u64, 1]);
        guest.write(REPLY, &[9u8; 1024]);
        let chain = [(DATA, 16, NEXT, 1), (REPLY + 0x1000, 1000, NEXT | WRITE, 2), (REPLY, 25, WRITE, 0)];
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
    let header = (DATA, 16, NEXT, 1);
    let status = (REPLY, 1, WRITE, 0);
    let chains: [&[Descriptor]; _] = [
        &[header, (REPLY, 1, WRITE | NEXT, 0)],
        &[header, (REPLY, 1, WRITE | NEXT, SIZE)],
        &[header, (PRIVATE, 512, NEXT, 2), status],
        &[header, (PRIVATE - 1, 513, WRITE, 0)],
        &[header, (u64::MAX, 2, WRITE, 0)],
        &[header, (DATA, u32::MAX, WRITE, 0)],
        &[(DATA, 8, NEXT, 1), status],
        &[(DATA, 16, 0, 0)],
        &[(PRIVATE, 32, INDIRECT, 0)],
        &[(RAM.start, 16, INDIRECT, 0)],
    ];
    let (file, block) = disk();
    with_guest(vec![block], |guest| {
        for chain in chains {
            guest.start_device();
            guest.write(DATA, &[1u64, 0]);
            assert_eq!((guest.submit(0, chain), guest.needs_reset()), (None, true), "{chain:x?}");
        }
        // More chains than the queue holds, and then a ring in private memory.
        guest.start_device();
        guest.write(queue_page(0) + AVAILABLE + 2, &1000u16);
        assert_eq!((guest.submit(0, &[header, status]), guest.needs_reset()), (None, true));
        guest.start_device();
        [(0x30, 0), (0xa0, PRIVATE as u32)].into_iter().for_each(|(at, value)| guest.register(at, value));
        assert_eq!((guest.submit(0, &[header, status]), guest.needs_reset()), (None, true));
        guest.start_device();
        assert_eq!(guest.disk_request(0, 0, 512), 0);
    });
    assert_eq!(fs::read(file).unwrap(), [b'd'; 2048]);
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
    drop(Vsock::bind(&path).unwrap());
    let listener = UnixListener::bind(folder.path().join("vsock_80")).unwrap();
    with_guest(vec![Box::new(Vsock::bind(&path).unwrap())], |guest| {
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
    let vsock = Box::new(Vsock::bind(&folder.path().join("vsock")).unwrap());
    for device in [block as Box<dyn crate::virtio::Device>, vsock, Box::<Console>::default()] {
        let text = with_guest(vec![device], |guest| {
            let mut pick = |choices: &[u64]| choices[random.next_u32() as usize % choices.len()];
            let mut used = 0;
            for _ in 0..2000 {
                guest.start_device_with(pick(&[0, EVENT_INDEX.into()]) as u32);
                guest.write(DATA, &[(); 11].map(|()| pick(&[0, 0, 0, 1, 2, 0x1_0001, u64::MAX]) as u32));
                let chain = [(); 3].map(|()| {
                    let address = pick(&[DATA, DATA, DATA, RAM.start, PRIVATE - 16, PRIVATE, u64::MAX]);
                    let length = pick(&[0, 1, 16, 44, 512, 513, u64::MAX]) as u32;
                    (address, length, pick(&[0, 1, 1, 2, 3, 4]) as u16, pick(&[0, 1, 1, 2, 2, 9]) as u16)
                });
                used += u32::from(guest.submit(pick(&[0, 1]) as u32, &chain).is_some());
            }
            assert!(used > 0);
        });
        assert!(!text.as_bytes().contains(&SECRET));
    }
    assert!(!fs::read(file).unwrap().contains(&SECRET));
}
