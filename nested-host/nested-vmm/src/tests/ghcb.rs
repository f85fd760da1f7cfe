//! The GHCB protocols, used well and badly.

use super::{BACKING, EVIDENCE, Guest, PRIVATE, RAM, SECRET, with_guest};
use crate::cpu::Letter;
use crate::ending::{Ending, Stop};
use crate::lock;
use rand_chacha::ChaCha8Rng;
use rand_core::{RngCore, SeedableRng};
use snp_abi::cert_table::{Entry, PARENT_EVIDENCE};
use snp_abi::ghcb::Field::{self, ExitInfo1, ExitInfo2, Rax, Rbx, Rcx, Rdx, Scratch};
use snp_abi::ghcb::{
    ExitCode, Malformed, MsrCode, PageOperation, PageStateEntry, REPLY_EXCEPTION, REPLY_MALFORMED, SaveArea,
};
use snp_abi::message::{Message, MessageType};
use snp_abi::{Gpa, PageSize};

const GHCB: u64 = RAM.start;
const BUFFER: u64 = GHCB + 0x800;
const VERSION_AND_USAGE: u64 = GHCB + 0xffa;
const PAGE: u64 = GHCB + 0x1000;
const MESSAGE_TYPE: u64 = PAGE + std::mem::offset_of!(Message, header.message_type) as u64;

/// SW_EXITINFO1 of a one-byte OUT to the serial port, and the bit that makes it a string.
const SERIAL_OUT: u64 = 0x3f8 << 16 | 0x10;
const STRING: u64 = 4;

impl Guest<'_, '_> {
    pub fn try_call(&mut self, code: ExitCode, fields: &[(Field, u64)]) -> Result<SaveArea, Stop> {
        let mut request = SaveArea::default();
        let header = [(Field::ExitCode, code.0), (ExitInfo1, 0), (ExitInfo2, 0)];
        header.iter().chain(fields).for_each(|&(field, value)| request.set(field, value));
        self.write(GHCB, &request);
        self.write(VERSION_AND_USAGE, &[2u16, 0, 0]);
        self.vmgexit(MsrCode::REGISTER_GHCB_REQUEST.with(GHCB >> 12))?;
        self.vmgexit(GHCB).map(|_| self.read(GHCB))
    }

    /// SW_EXITINFO1 and SW_EXITINFO2 of the reply.
    fn call(&mut self, code: ExitCode, fields: &[(Field, u64)]) -> [u64; 2] {
        let reply = self.try_call(code, fields).unwrap();
        [ExitInfo1, ExitInfo2].map(|field| reply.get(field).unwrap())
    }
}

fn ending<T: std::fmt::Debug>(result: Result<T, Stop>) -> String {
    match result {
        Err(Stop::Guest(ending)) => ending.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn ports_reach_the_console_and_the_power_switch() {
    let text = with_guest(vec![], |guest| {
        assert_eq!(guest.call(ExitCode::IOIO, &[(ExitInfo1, SERIAL_OUT), (Rax, 0x4141)]), [0, 0]);
        guest.write(BUFFER, b"b\x1b\r\n");
        guest.call(ExitCode::IOIO, &[(ExitInfo1, SERIAL_OUT | STRING), (ExitInfo2, 4), (Scratch, BUFFER)]);
        let nothing = guest.try_call(ExitCode::IOIO, &[(ExitInfo1, 0xcfc << 16 | 0x41)]).unwrap();
        assert_eq!(nothing.get(Rax), Some(0xffff_ffff));
        let off = guest.try_call(ExitCode::IOIO, &[(ExitInfo1, 0x600 << 16 | 0x10), (Rax, 0x34)]);
        assert_eq!(ending(off), Ending::PoweredOff.to_string());
    });
    assert_eq!(text, "Ab\u{fffd}\n");
}

#[test]
fn each_malformed_request_is_refused_with_its_reason() {
    let string = (ExitInfo1, SERIAL_OUT | STRING);
    type Case<'a> = (ExitCode, &'a [(Field, u64)], Malformed);
    let cases: [Case; _] = [
        (ExitCode(0x1234), &[], Malformed::INVALID_EVENT),
        (ExitCode::IOIO, &[(ExitInfo1, SERIAL_OUT)], Malformed::MISSING_INPUT),
        (ExitCode::IOIO, &[(ExitInfo1, SERIAL_OUT | 0x20), (Rax, 0)], Malformed::INVALID_INPUT),
        (ExitCode::IOIO, &[string, (ExitInfo2, u64::MAX), (Scratch, BUFFER)], Malformed::INVALID_INPUT),
        (ExitCode::IOIO, &[string, (ExitInfo2, 8), (Scratch, PRIVATE - 4)], Malformed::INVALID_SCRATCH),
        (ExitCode::MMIO_READ, &[(ExitInfo1, 0), (ExitInfo2, 9), (Scratch, BUFFER)], Malformed::INVALID_INPUT),
        (
            ExitCode::MMIO_READ,
            &[(ExitInfo1, 0), (ExitInfo2, 8), (Scratch, PRIVATE)],
            Malformed::INVALID_SCRATCH,
        ),
        (ExitCode::PAGE_STATE_CHANGE, &[(Scratch, u64::MAX)], Malformed::INVALID_SCRATCH),
        (ExitCode::GUEST_REQUEST, &[(ExitInfo1, PAGE), (ExitInfo2, PRIVATE)], Malformed::INVALID_INPUT),
        (ExitCode::GUEST_REQUEST, &[(ExitInfo1, PRIVATE), (ExitInfo2, PAGE)], Malformed::INVALID_INPUT),
        (
            ExitCode::EXTENDED_GUEST_REQUEST,
            &[(ExitInfo1, PAGE), (ExitInfo2, PAGE + 0x1000), (Rax, PRIVATE - 0x1000), (Rbx, 2)],
            Malformed::INVALID_INPUT,
        ),
        (ExitCode::AP_CREATION, &[(ExitInfo1, 2 << 32 | 1), (ExitInfo2, PRIVATE)], Malformed::INVALID_INPUT),
        (ExitCode::AP_CREATION, &[(ExitInfo1, 1 << 32 | 1), (ExitInfo2, RAM.end)], Malformed::INVALID_INPUT),
        (ExitCode::RUN_VMPL, &[(ExitInfo1, 1)], Malformed::INVALID_INPUT),
    ];
    let text = with_guest(vec![], |guest| {
        guest.write(MESSAGE_TYPE, &MessageType::REPORT_REQUEST);
        for (code, fields, reason) in cases {
            assert_eq!(guest.call(code, fields), [REPLY_MALFORMED, reason.0], "{code} {fields:x?}");
        }
        assert_eq!(guest.call(ExitCode::MSR, &[(ExitInfo1, 0), (Rcx, 0x8ff)])[0], REPLY_EXCEPTION);
        guest.vmgexit(PAGE).unwrap();
        assert_eq!(guest.read::<SaveArea>(PAGE).get(ExitInfo2), Some(Malformed::NOT_REGISTERED.0));
        assert_eq!(*lock(&guest.backend.served), 0);
    });
    assert_eq!(text, "");
}

#[test]
fn a_request_that_cannot_be_answered_ends_the_guest() {
    with_guest(vec![], |guest| {
        assert!(ending(guest.vmgexit(0xabc)).contains("unknown request"));
        assert!(ending(guest.vmgexit(PRIVATE)).contains("not in its shared memory"));
        assert!(guest.set_page_state(GHCB, PageOperation::PRIVATE));
        assert!(ending(guest.try_call(ExitCode::WBINVD, &[])).contains("not in its shared memory"));
    });
}

#[test]
fn page_state_changes_reach_the_backend_at_l1s_addresses_and_stop_at_a_bad_entry() {
    with_guest(vec![], |guest| {
        let entry =
            |address, size| PageStateEntry::new(Gpa(address).frame(), size, PageOperation::SHARED).bits;
        let small = |address| entry(address, PageSize::Size4K);
        guest
            .write(BUFFER, &[3 << 16, small(PRIVATE), small(PRIVATE + 0x1000), small(0), small(RAM.end - 1)]);
        assert_eq!(guest.call(ExitCode::PAGE_STATE_CHANGE, &[(Scratch, BUFFER)]), [0, 1 << 32 | 2]);
        assert_eq!(guest.read::<u16>(BUFFER), 2);
        assert_eq!(lock(&guest.backend.shared).last(), Some(&(BACKING + PRIVATE + 0x1000 - RAM.start)));

        guest.write(BUFFER, &[0, entry(RAM.start, PageSize::Size2M)]);
        assert_eq!(guest.call(ExitCode::PAGE_STATE_CHANGE, &[(Scratch, BUFFER)]), [0, 1 << 32 | 2]);
        guest.write(BUFFER, &(253u64 << 16));
        assert_eq!(guest.call(ExitCode::PAGE_STATE_CHANGE, &[(Scratch, BUFFER)]), [0, 1 << 32 | 1]);
        assert!(!guest.set_page_state(RAM.end, PageOperation::SHARED));
        assert!(!guest.set_page_state(PRIVATE, PageOperation(9)));
    });
}

#[test]
fn an_extended_request_says_how_much_room_it_needs_and_carries_the_evidence() {
    with_guest(vec![], |guest| {
        let response = PAGE + 0x1000;
        let table = PAGE + 0x2000;
        let fields = |pages| [(ExitInfo1, PAGE), (ExitInfo2, response), (Rax, table), (Rbx, pages)];
        guest.write(MESSAGE_TYPE, &MessageType::REPORT_REQUEST);
        assert_eq!(guest.call(ExitCode::EXTENDED_GUEST_REQUEST, &fields(2)), [0, 0x16]);
        guest.write(PAGE, b"sealed");
        let short = guest.try_call(ExitCode::EXTENDED_GUEST_REQUEST, &fields(1)).unwrap();
        assert_eq!([short.get(ExitInfo2), short.get(Rbx)], [Some(1 << 32), Some(2)]);
        assert_eq!(guest.call(ExitCode::EXTENDED_GUEST_REQUEST, &fields(2)), [0, 0]);
        assert_eq!(guest.bytes(response, 6), b"sealed");
        let [entry, last]: [Entry; 2] = guest.read(table);
        assert_eq!((entry.guid, last), (PARENT_EVIDENCE, Entry::default()));
        assert_eq!(guest.bytes(table + u64::from(entry.offset), entry.length as usize), EVIDENCE);
    });
}

#[test]
fn one_vcpu_starts_and_interrupts_another() {
    with_guest(vec![], |guest| {
        assert_eq!(
            guest.call(ExitCode::AP_CREATION, &[(ExitInfo1, 1 << 32 | 1), (ExitInfo2, PRIVATE)]),
            [0, 0]
        );
        assert_eq!(guest.call(ExitCode::MSR, &[(ExitInfo1, 1), (Rcx, 0x830), (Rdx, 1), (Rax, 0xfd)]), [0, 0]);
        let [own, other] = [0, 1].map(|index| lock(&guest.machine.cpus[index].state));
        assert_eq!(other.mail[0], Some(Letter::Create(Gpa(BACKING + PRIVATE - RAM.start), true)));
        assert_eq!([own.apic.deliverable(), other.apic.deliverable()], [None, Some(0xfd)]);
    });
}

#[test]
fn random_requests_neither_panic_nor_reach_private_memory() {
    let mut random = ChaCha8Rng::seed_from_u64(6);
    let codes = [0x72, 0x7b, 0x7c, 0x8000_0001, 0x8000_0002, 0x8000_0011, 0x8000_0012, 0x8000_0013];
    let near =
        [0, 8, 0x800, 0x838, SERIAL_OUT, PAGE, PRIVATE, RAM.end, 0x4b56_4d00, 0xfe00_0040, 0xfec0_0010];
    let text = with_guest(vec![], |guest| {
        let mut answered = 0;
        for _ in 0..20_000 {
            let fields = [ExitInfo1, ExitInfo2, Scratch, Rax, Rbx, Rcx, Rdx].map(|field| {
                let base = near[random.next_u32() as usize % near.len()];
                let noise = random.next_u64();
                (field, [base, base.wrapping_add(noise % 32).wrapping_sub(16), noise][noise as usize % 3])
            });
            match guest.try_call(ExitCode(codes[random.next_u32() as usize % codes.len()]), &fields) {
                Ok(reply) => answered += u32::from(reply.get(ExitInfo1) == Some(0)),
                Err(stop) => assert!(matches!(stop, Stop::Guest(_)), "{stop:?}"),
            }
        }
        assert!(answered > 2000, "{answered}");
        assert!(
            !guest.bytes(RAM.start, (PRIVATE - RAM.start) as usize).windows(4).any(|it| it == [SECRET; 4])
        );
    });
    assert!(!text.as_bytes().windows(4).any(|it| it == [SECRET; 4]));
}
