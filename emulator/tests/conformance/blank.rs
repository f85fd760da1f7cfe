//! Fresh large pages, whose garbage the emulator puts off.

use crate::run::check;
use conformance::layout::{FREE, INNER, shared};
use conformance::{Guest, Program, header};
use snp_abi::PageSize::{Size2M, Size4K};
use snp_abi::Vmpl::Vmpl0;
use snp_abi::ghcb::{ExitCode, Field, PageOperation, PageStateEntry};
use snp_abi::{Gpa, HUGE_PAGE_SIZE};
use std::os::unix::fs::FileExt;
use zerocopy::IntoBytes;

const GARBAGE: u64 = 0xcccc_cccc_cccc_cccc;
const SIZE: u64 = HUGE_PAGE_SIZE as u64;
const WORDS: u64 = SIZE / 8;
/// mov rdi, rdx; rep stosq
const FILL: [u8; 6] = [0x48, 0x89, 0xd7, 0xf3, 0x48, 0xab];

fn convert(program: &mut Program, address: u64, operation: PageOperation) {
    let entry = PageStateEntry::new(Gpa(address).frame(), Size2M, operation);
    program.raw_request(&header(ExitCode::PAGE_STATE_CHANGE, [0; 2]), [0, entry.bits].as_bytes());
}

fn accept(program: &mut Program, address: u64) {
    convert(program, address, PageOperation::PRIVATE);
    program.pvalidate(address, Size2M, true).gives(0u64);
}

#[test]
fn a_fresh_page_holds_garbage_wherever_it_was_not_written() {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    let [stored, zeroed, next, short, filled, used, split] =
        std::array::from_fn(|index| INNER + index as u64 * SIZE);
    program.store(shared(used) + 0x1000, 7);
    for page in [stored, zeroed, next, short, filled, used, split] {
        accept(program, page);
        program.load(page + SIZE - 8).gives(GARBAGE);
    }
    program.store(stored + 8, 1);
    program.step(&FILL, [0, WORDS + 1, zeroed]);
    program.step(&FILL, [0, WORDS - 1, short]);
    program.step(&FILL, [2, WORDS, filled]);
    program.step(&FILL, [0, WORDS, used]);
    let last = SIZE - 8;
    for (address, value) in [
        (stored, GARBAGE),
        (stored + 8, 1),
        (zeroed, 0),
        (zeroed + last, 0),
        (next, 0),
        (next + 8, GARBAGE),
        (short + last - 8, 0),
        (short + last, GARBAGE),
        (filled + last, 2),
        (used + 0x1000, 0),
    ] {
        program.load(address).gives(value);
    }

    // Zeroing stops at a part that is not validated.
    program.pvalidate(split + 0x1000, Size4K, false).gives(0u64);
    program.step(&FILL, [0, WORDS, split]).raises(29, 0x404);
    program.load(split).gives(0u64);
    program.load(split + 0x2000).gives(GARBAGE);

    // A page is fresh only once.
    program.store(zeroed + 0x1000, 3);
    convert(program, zeroed, PageOperation::SHARED);
    accept(program, zeroed);
    program.step(&FILL, [0, WORDS, zeroed]);
    program.load(zeroed + 0x1000).gives(0u64);
    check(&guest.finishes_at(Vmpl0));
}

#[test]
fn zeroing_a_fresh_page_erases_what_a_device_wrote_there() {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    let targets = [INNER, INNER + 2 * SIZE - 8, INNER + 2 * SIZE + 0x1000];
    for target in targets {
        let page = target - target % SIZE;
        let is_accepted_first = page == INNER;
        if is_accepted_first {
            accept(program, page);
        }
        // fw_cfg's signature, by DMA.
        program.store(shared(FREE), (0xa_u64 << 32 | 4).swap_bytes());
        program.store(shared(FREE + 8), target.swap_bytes());
        let request = (FREE as u32).swap_bytes().into();
        program.request(ExitCode::IOIO, [0x518 << 16 | 1 << 6, 0], &[(Field::Rax, request)]);
        if !is_accepted_first {
            accept(program, page);
        }
    }
    for target in &targets[..2] {
        program.step(&FILL, [0, WORDS, target - target % SIZE]);
        program.load(*target).gives(0u64);
    }
    let mut untouched = [0; 4];
    check(&guest.finishes_at(Vmpl0)).ram.read_exact_at(&mut untouched, targets[2]).unwrap();
    assert_eq!(&untouched, b"QEMU");
}
