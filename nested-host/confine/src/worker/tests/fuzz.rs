//! Any message in a slot.

use super::Bench;
use crate::worker::server::Step;
use confine_kernel::calls::{Argument, Call, Size};
use confine_kernel::shared::{Message, SLOT_BYTES, kind};
use fuzzing::Choices;
use std::fs;
use syscalls::Sysno::{self, *};

/// The mask is the test process's too, and the other would fill the disk.
const LEFT_OUT: [Sysno; 2] = [umask, fallocate];

/// No path starts at the root, and the policy alone keeps it from climbing there.
const NAMES: [&str; 12] =
    ["out", "in", "out/a", "out/keys", ".", "..", "far", "up", "loop", "new", "secret", ""];

fn path(choices: &Choices<'_>) -> Vec<u8> {
    let names = Vec::from_iter((0..1 + choices.below(3)).map(|_| choices.pick(&NAMES)));
    names.join("/").trim_start_matches('/').into()
}

/// Mostly with the buffers that its call needs.
fn message(choices: &Choices<'_>, calls: &[Sysno]) -> (Message, Vec<u8>) {
    let number = choices.pick(calls).id() as u32;
    let value = || choices.near(&[0, 1, 2, 3, 4, 0o102, 64, 0x1000, -100i64 as u64, 1 << 63]);
    let mut message =
        Message { kind: kind::CALL, number, arguments: [(); 6].map(|()| value()), ..Message::default() };
    let mut data = Vec::new();
    let arguments = Call::find(number, &message.arguments).map_or(&[][..], |call| call.arguments);
    for (length, argument) in message.lengths.iter_mut().zip(arguments) {
        let bytes = match (argument, argument.size()) {
            (Argument::Path | Argument::Text, _) => path(choices),
            (_, Some(Size::Fixed(size))) => vec![choices.byte(); size],
            (_, Some(_)) => (0..8 * choices.below(3)).map(|_| choices.pick(&[0, 0, 1, 0xff])).collect(),
            (_, None) => continue,
        };
        *length = bytes.len() as u32;
        data.extend(bytes.into_iter().filter(|_| argument.is_input()));
    }
    match choices.below(16) {
        15 => message.lengths[choices.index(6)] = choices.near(&[0, 4096, u32::MAX.into()]) as u32,
        14 => message.staged = choices.near(&[16]),
        12 | 13 => message = Message { kind: choices.below(20) as u32, result: value() as i64, ..message },
        _ => {}
    }
    (message, data)
}

#[test]
fn fuzz_slots() {
    let is_known = |call: &Sysno| Call::find(call.id() as u32, &[1; 6]).is_some();
    let mut calls = Vec::from_iter(Sysno::iter().filter(is_known).filter(|call| !LEFT_OUT.contains(call)));
    calls.extend([open; 20]);
    fuzzing::scripts(200, 1000, |choices| {
        let mut bench = Bench::new("");
        let mut successes = 0;
        while !choices.is_spent() {
            let (message, data) = message(choices, &calls);
            if let Step::Reply(reply, data) = bench.send(message, &data) {
                assert!(data.len() <= SLOT_BYTES && reply.lengths.iter().sum::<u32>() as usize <= data.len());
                assert!(!data.starts_with(b"top secret"));
                successes += u64::from(reply.result >= 0 && message.kind == kind::CALL);
            }
        }
        let root = bench.root.path();
        assert_eq!(
            [root.join("work/in"), root.join("secret")].map(|path| fs::read(path).unwrap()),
            [&b"input"[..], b"top secret"]
        );
        assert!(!root.join("planted").exists());
        successes
    });
}
