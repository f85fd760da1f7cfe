//! Bulk data over vsock, with as few notifications and interrupts as lose nothing.

use super::driver::*;
use super::{Guest, with_guest};
use crate::reminder::PATIENCE;
use rustix::event::{Timespec, epoll};
use snp_abi::ghcb::ExitCode;
use snp_abi::nested_run::exit;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;
use zerocopy::IntoBytes;

const RECEIVE: u32 = 0;
const TRANSMIT: u32 = 1;
const PORT: u32 = 80;
/// The guest's, as Linux has it by default.
const WINDOW: u32 = 256 << 10;
static FULL: [u8; 64 << 10] = [b'x'; _];

impl Guest<'_, '_> {
    fn offer_data(&self, data: &[u8]) {
        self.offer_data_in(1, data);
    }

    /// Each of the descriptors but the last has one byte of the packet.
    fn offer_data_in(&self, descriptors: u32, data: &[u8]) {
        let header = [3, 0, 2, 0, 50, PORT, data.len() as u32, 5 << 16 | 1, 0, WINDOW, 0];
        self.write(DATA, &[header.as_bytes(), data].concat()[..]);
        let last = descriptors - 1;
        let mut chain: Vec<_> = (0..last).map(|index| (DATA + u64::from(index), 1, NEXT)).collect();
        chain.push((DATA + u64::from(last), 44 + data.len() as u32 - last, 0));
        self.offer(TRANSMIT, &chain);
    }

    fn leave(&mut self, reason: ExitCode) {
        *self.vcpu.run_state() = zerocopy::transmute!([0, 0, 0, reason.0, 0, 0]);
        self.vcpu.serve_exit().unwrap();
    }

    /// Does what the devices' thread would, and returns whether that had been woken.
    fn take_news(&self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 8];
        let (news, _) = epoll::wait(&self.machine.events, &mut buffer, Some(&Timespec::default())).unwrap();
        news.iter().for_each(|_| self.machine.serve_device(0).unwrap());
        !news.is_empty()
    }
}

/// Runs `test` with a connection that the guest has made, and returns L1's end of it.
fn with_stream(features: u64, test: impl FnOnce(&mut Guest, &UnixStream)) -> UnixStream {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join(format!("vsock_{PORT}"))).unwrap();
    let mut stream = None;
    with_guest(vec![super::vsock(&folder.path().join("vsock"))], |guest| {
        guest.start_device_with(features);
        guest.send_vsock(PORT, 1, 0, WINDOW, b"");
        assert_eq!(guest.receive_vsock(), (PORT, 2, vec![]));
        test(guest, stream.insert(listener.accept().unwrap().0));
    });
    stream.unwrap()
}

#[test]
fn a_stream_notifies_once_for_a_window_and_a_small_packet_at_once() {
    with_stream(EVENT_INDEX, |guest, _| {
        guest.offer_data(b"small");
        guest.register(0x50, TRANSMIT);
        assert_eq!(guest.descriptors_until_notice(TRANSMIT), Some(1));
        guest.offer(RECEIVE, &[(REPLY, 2048, WRITE)]);
        guest.offer_data(&FULL);
        guest.register(0x50, TRANSMIT);
        assert_eq!((guest.descriptors_until_notice(TRANSMIT), guest.unfinished(TRANSMIT)), (Some(4), 0));
        // The stream has dried up.
        guest.leave(exit::HLT);
        assert_eq!(guest.descriptors_until_notice(TRANSMIT), Some(1));
    });
}

#[test]
fn a_window_is_counted_in_descriptors_and_ends_within_the_ring() {
    // The first descriptor of the fourth chain, or of the last that fits. Without the feature there is no window.
    for (features, descriptors, expected) in
        [(EVENT_INDEX, 2, 7), (EVENT_INDEX, 3, 4), (EVENT_INDEX, 5, 1), (0, 2, 1)]
    {
        with_stream(features, |guest, _| {
            guest.offer(RECEIVE, &[(REPLY, 2048, WRITE)]);
            guest.offer_data_in(descriptors, &FULL);
            // A credit update is no measure of the packets to come.
            guest.write(REPLY - 44, &[3, 0, 2, 0, 50, PORT, 0, 6 << 16 | 1, 0, WINDOW, 0]);
            guest.offer(TRANSMIT, &[(REPLY - 44, 44, 0)]);
            guest.register(0x50, TRANSMIT);
            assert_eq!(guest.descriptors_until_notice(TRANSMIT), Some(expected), "{descriptors}");
        });
    }
}

#[test]
fn what_is_sent_in_silence_arrives_whatever_the_guest_does_next() {
    let sequels: [fn(&mut Guest); _] = [
        |guest| guest.leave(exit::HLT),
        |guest| {
            guest.machine.collect_batches(Duration::ZERO).unwrap();
            assert_eq!(guest.unfinished(TRANSMIT), 1);
            thread::sleep(PATIENCE);
            guest.leave(exit::INTERRUPT);
        },
        |guest| guest.register(0x70, 0),
        // It ends.
        |_| {},
    ];
    for (index, sequel) in sequels.into_iter().enumerate() {
        let stream = with_stream(EVENT_INDEX, |guest, _| {
            guest.offer_data(&FULL);
            guest.register(0x50, TRANSMIT);
            guest.offer_data(b"end");
            sequel(guest);
            assert_eq!(guest.unfinished(TRANSMIT), u64::from(index == 3));
        });
        let text = std::io::read_to_string(stream).unwrap();
        assert!(text.len() == FULL.len() + 3 && text.ends_with("xend"), "{index}");
    }
}

#[test]
fn a_guest_gets_the_interrupts_that_it_asks_for() {
    for (features, mode, expected) in [
        (EVENT_INDEX, ENABLE, [true; 3]),
        (EVENT_INDEX, DISABLE, [false; 3]),
        (EVENT_INDEX, AT_DESCRIPTOR, [false, true, false]),
        (0, ENABLE, [true; 3]),
        (0, DISABLE, [false; 3]),
        (0, AT_DESCRIPTOR, [true; 3]),
    ] {
        with_stream(features, |guest, _| {
            assert!(guest.take_interrupt());
            guest.ask_for_interrupts(TRANSMIT, mode, 1);
            let interrupts = [(); 3].map(|()| {
                guest.offer_data(b"x");
                guest.register(0x50, TRANSMIT);
                guest.take_interrupt()
            });
            assert_eq!(interrupts, expected, "{features:x} {mode}");
        });
    }
}

#[test]
fn data_fills_the_guests_buffers_in_order_and_leaves_the_rest() {
    with_stream(EVENT_INDEX, |guest, mut stream| {
        let buffer = |index: u64| REPLY + 0x100 * index;
        let packet = |guest: &Guest, index| {
            let length: u32 = guest.read(buffer(index) + 24);
            (guest.read::<u16>(buffer(index) + 30), guest.bytes(buffer(index) + 44, length as usize))
        };
        (0..4).for_each(|index| guest.offer(RECEIVE, &[(buffer(index), 44 + 4, WRITE)]));
        stream.write_all(b"0123456789").unwrap();
        assert!(guest.take_news());
        let packets = [0, 1, 2].map(|index| packet(guest, index));
        assert_eq!(packets, [(5, b"0123".into()), (5, b"4567".into()), (5, b"89".into())]);
        assert_eq!((guest.unfinished(RECEIVE), guest.descriptors_until_notice(RECEIVE)), (1, None));

        stream.write_all(b"abcde").unwrap();
        assert!(guest.take_news());
        assert_eq!(
            (packet(guest, 3), guest.descriptors_until_notice(RECEIVE)),
            ((5, b"abcd".into()), Some(1))
        );
        // With no buffer for it, more data wakes no thread.
        stream.write_all(b"f").unwrap();
        assert!(!guest.take_news());
        stream.shutdown(Shutdown::Write).unwrap();
        (4..7).for_each(|index| guest.offer(RECEIVE, &[(buffer(index), 44 + 4, WRITE)]));
        guest.register(0x50, RECEIVE);
        assert_eq!([4, 5].map(|index| packet(guest, index)), [(5, b"ef".into()), (4, vec![])]);
        assert_eq!(guest.unfinished(RECEIVE), 1);
    });
}

#[test]
fn a_reader_that_stalls_loses_nothing() {
    stall(false);
}

#[test]
fn a_reader_that_stalls_loses_nothing_when_the_guest_resets_the_connection() {
    stall(true);
}

fn stall(resets: bool) {
    with_stream(0, |guest, mut stream| {
        // The guest goes on until the VMM has stopped giving it credit, and so holds data back.
        let mut sent = Vec::new();
        let mut forwarded = 0;
        guest.offer(RECEIVE, &[(REPLY, 2048, WRITE)]);
        while sent.len() + FULL.len() <= forwarded + WINDOW as usize {
            let data: Vec<_> = (sent.len()..).take(FULL.len()).map(|index| (index % 251) as u8).collect();
            guest.offer_data(&data);
            guest.register(0x50, TRANSMIT);
            sent.extend(data);
            if guest.unfinished(RECEIVE) == 0 {
                forwarded = guest.read::<u32>(REPLY + 40) as usize;
                guest.offer(RECEIVE, &[(REPLY, 2048, WRITE)]);
            }
        }
        if resets {
            guest.write(DATA, &[3, 0, 2, 0, 50, PORT, 0, 3 << 16 | 1, 0, WINDOW, 0]);
            guest.offer(TRANSMIT, &[(DATA, 44, 0)]);
            guest.register(0x50, TRANSMIT);
        }
        stream.set_nonblocking(true).unwrap();
        let mut received = Vec::new();
        while stream.read_to_end(&mut received).is_err() && received.len() < sent.len() {
            assert!(guest.take_news());
        }
        assert!(forwarded < sent.len() && received == sent);
        assert!(!guest.take_news());
    });
}

#[test]
fn a_buffer_without_room_for_data_stops_the_device() {
    with_stream(0, |guest, mut stream| {
        stream.write_all(b"x").unwrap();
        assert_eq!((guest.submit(RECEIVE, &[(REPLY, 44, WRITE)]), guest.needs_reset()), (None, true));
    });
}
