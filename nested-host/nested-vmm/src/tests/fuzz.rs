//! A guest that does anything at all. The VMM may end it, but must not fail or reach its private memory.

use super::driver::*;
use super::virtio::disk;
use super::{Guest, PRIVATE, RAM, SECRET, vsock, with_guest, with_guest_of};
use crate::ending::Stop;
use crate::keyed::chipset::Chipset;
use crate::keyed::fw_cfg::FwCfg;
use crate::kind::KeyedKind;
use crate::virtio::{Console, Device, Net};
use fuzzing::Choices;
use snp_abi::ghcb::ExitCode;
use snp_abi::ghcb::Field::{ExitInfo1, ExitInfo2, Rax, Rbx, Rcx, Rdx, Scratch};
use snp_abi::vmsa::SevFeatures;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

const BUFFER: u64 = RAM.start + 0x800;
const PAGE: u64 = RAM.start + 0x1000;
const ADDRESSES: [u64; 9] =
    [BUFFER, PAGE, BUFFER, 0, PRIVATE - 8, PRIVATE, RAM.end, 0xfe00_0040, 0xfec0_0010];
const PORTS: [u64; 10] = [0x3f8, 0x3fc, 0x70, 0x510, 0x514, 0x518, 0x603, 0xcf8, 0xcfc, 0xb008];
const MSRS: [u64; 9] = [0x1b, 0x80b, 0x80f, 0x830, 0x832, 0x838, 0x4b56_4d00, 0x4b56_4d01, 0x4b56_4d04];

/// Returns whether the request was served.
fn request(guest: &mut Guest, choices: &Choices<'_>) -> Result<bool, Stop> {
    let named = (0..0x90).chain(0x8000_0000..0x8000_0020).chain(0x8000_fffd..0x8001_0000).map(ExitCode);
    let any = choices.pick(&Vec::from_iter(named.filter(|code| code.name().is_some())));
    let code = choices.pick(&[any, any, ExitCode::IOIO, ExitCode::MSR, ExitCode::PAGE_STATE_CHANGE]);
    let small = || choices.near(&[0, 1, 2, 4, 8, 1 << 16 | 1, 1 << 32 | 1]);
    let address = || choices.near(&ADDRESSES);
    let either = || if choices.one_in(2) { address() } else { small() };
    let first = match code {
        ExitCode::IOIO => {
            choices.near(&PORTS) << 16 | choices.pick(&[0x10, 0x20, 0x40, 0x70]) | choices.below(16)
        }
        _ => either(),
    };
    // A list of page state changes, or a request of fw_cfg.
    let entry = || address() | choices.below(5) << 52 | choices.below(2) << 56;
    let words = match choices.one_in(4) {
        true => [small(), small(), address().swap_bytes()],
        false => [choices.near(&[0, 1 << 16]), entry(), entry()],
    };
    guest.write(choices.pick(&[BUFFER, PAGE]), &words);
    let rax = choices.pick(&[either(), (address() as u32).swap_bytes().into()]);
    let fields = [
        (ExitInfo1, first),
        (ExitInfo2, either()),
        (Scratch, address()),
        (Rax, rax),
        (Rbx, small()),
        (Rcx, choices.near(&MSRS)),
        (Rdx, small()),
    ];
    Ok(guest.try_call(code, &fields)?.get(ExitInfo1) == Some(0))
}

#[test]
fn fuzz_ghcb() {
    fuzzing::scripts(200, 1500, |choices| {
        let mut served = 0;
        let play = |guest: &mut Guest| {
            while !choices.is_spent() {
                let outcome = match choices.one_in(8) {
                    true => guest
                        .vmgexit(choices.near(&ADDRESSES) << choices.pick(&[0, 20, 32]) | choices.below(0x20))
                        .map(|_| true),
                    false => request(guest, choices),
                };
                assert!(!matches!(outcome, Err(Stop::Failed(_))), "{outcome:?}");
                served += u64::from(outcome.unwrap_or(false));
            }
        };
        if choices.one_in(2) {
            let chipset = Chipset::new(FwCfg::new(1 << 30, 2, vec![1; 9000], Vec::new(), "quiet"));
            let kind = KeyedKind::new(SevFeatures::SNP_ACTIVE | SevFeatures::RESTRICTED_INJECTION);
            with_guest_of(&kind, vec![Box::new(chipset)], Vec::new(), play);
        } else {
            with_guest(Vec::new(), play);
        }
        served
    });
}

/// Returns whether the device used it.
fn submit(guest: &Guest, choices: &Choices<'_>) -> bool {
    let word =
        |usual: u64| if choices.one_in(8) { choices.near(&[0, 1, 2, u64::MAX]) as u32 } else { usual as u32 };
    // The header of a vsock packet, or of a disk's request.
    let header = match choices.one_in(2) {
        true => {
            [3, 0, 2, 0, 50, 80, choices.pick(&[0, 4]), choices.below(8) << 16 | 1, choices.below(4), 64, 0]
        }
        false => [choices.pick(&[0, 1, 4]), 0, choices.below(4), 0, 0, 0, 0, 0, 0, 0, 0],
    };
    guest.write(DATA, &header.map(word));
    let count = 1 + choices.below(3);
    let chain = Vec::from_iter((1..=count).map(|number| {
        let address = choices.near(&[DATA, DATA, DATA, DATA, REPLY, REPLY, PRIVATE - 16, PRIVATE]);
        let flags = choices.pick(&[0, 0, 0, WRITE, WRITE, WRITE, WRITE, INDIRECT])
            | if number < count { NEXT } else { 0 };
        (address, choices.near(&[1, 16, 44, 48, 512, 2048]) as u32, flags)
    }));
    let queue = choices.below(2) as u32;
    guest.offer_unchecked(queue, &chain);
    guest.register(0x50, queue);
    guest.take_interrupt()
}

#[test]
fn fuzz_virtio() {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("vsock_80")).unwrap();
    listener.set_nonblocking(true).unwrap();
    fuzzing::scripts(200, 1000, |choices| {
        let (file, block) = disk();
        let (wire, mut peer) = UnixStream::pair().unwrap();
        let device: Box<dyn Device> = match choices.below(4) {
            0 => block,
            1 => vsock(&folder.path().join("vsock")),
            2 => Box::new(Net::on_stream(wire).unwrap()),
            _ => Box::<Console>::default(),
        };
        let mut used = 0;
        let mut sent = Vec::new();
        let text = with_guest(vec![device], |guest| {
            guest.start_device();
            while !choices.is_spent() {
                peer = listener.accept().map_or(peer.try_clone().unwrap(), |(caller, _)| caller);
                peer.set_nonblocking(true).unwrap();
                match choices.below(16) {
                    _ if guest.needs_reset() => guest.start_device_with(choices.pick(&[0, EVENT_INDEX])),
                    15 => guest
                        .register(4 * choices.below(0x44), choices.near(&[0, 1, 15, 512, PRIVATE]) as u32),
                    14 => guest.write(
                        queue_page(choices.below(2) as u32) + 4 * choices.below(0x101),
                        &choices.word(),
                    ),
                    13 => drop(peer.write(&[0, 0, 0, 2, choices.byte(), 0])),
                    _ => used += u64::from(submit(guest, choices)),
                }
                let _ = peer.read_to_end(&mut sent);
            }
        });
        // The guest itself could write a few such bytes.
        let leaks = |bytes: &[u8]| bytes.windows(16).any(|window| window == [SECRET; 16]);
        assert!(![text.as_bytes(), &std::fs::read(file).unwrap(), &sent].into_iter().any(leaks));
        used
    });
}
