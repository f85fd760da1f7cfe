//! The store on the program's own allocator. This is a program with one test, since all of it shares that heap.

#[allow(dead_code)]
#[path = "service/client.rs"]
mod client;

use client::*;
use program_runtime::Heap;
use rand_chacha::ChaCha8Rng;
use rand_core::{RngCore, SeedableRng};
use snp_abi::program::{MAX_STATE, Mailbox};
use uefi::Status;

/// The mailbox and the stored state are the kernel's. The test's requests come out of the program's share.
#[global_allocator]
static HEAP: Heap<{ variable_store::HEAP + size_of::<Mailbox>() + MAX_STATE }> = Heap::new();

static DATA: [u8; 65000] = [1; 65000];

#[test]
fn full_stores_and_holes_never_exhaust_the_heap() {
    // A backtrace would not fit the heap, and the test would hang instead of failing.
    std::panic::set_hook(Box::new(|panic| eprintln!("{panic}")));
    let mut vm = Vm::start(&secure_boot(&[&DATA]), &[]).unwrap();
    vm.state.reserve_exact(MAX_STATE - vm.state.len());
    let mut statuses = (0..).map(|index| vm.register(&policy((SHIM, &format!("P{index}")), 0, (SHIM, "S"))));
    assert_eq!(statuses.find(|status| status.is_error()), Some(Status::OUT_OF_RESOURCES));

    // Each round fills both stores with larger variables, and leaves some of them between the holes.
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for (round, size) in [1, 200, 700, 2000, 6000, 20000, 60000].repeat(3).into_iter().enumerate() {
        let name = |attributes: u32, index: usize| format!("{round}-{attributes}-{index}");
        let counts = [LASTING, BS].map(|attributes| {
            let fits = |index: &usize| {
                vm.set((SHIM, &name(attributes, *index)), attributes, &DATA[..size]).is_success()
            };
            let count = (0..).take_while(fits).count();
            assert!(
                vm.space(attributes)[2] < size + 32,
                "the heap ran out before the quota, in round {round}"
            );
            (attributes, count)
        });
        for (attributes, count) in counts {
            for index in (0..count).filter(|_| !random.next_u32().is_multiple_of(16)) {
                vm.put((SHIM, &name(attributes, index)), 0, &[]);
            }
        }
    }

    // With no large hole left, writes are refused, while reads and deletions go on.
    vm.put((SHIM, "A"), LASTING, b"x");
    let take = || {
        Some(Vec::<u8>::new()).and_then(|mut block| block.try_reserve_exact(100 << 10).ok().map(|()| block))
    };
    let mut blocks = Vec::from_iter(std::iter::from_fn(take));
    blocks.pop();
    assert_eq!(vm.set((SHIM, "A"), LASTING, b"y"), Status::OUT_OF_RESOURCES);
    assert_eq!(vm.get((SHIM, "A")).unwrap(), b"x");
    vm.put((SHIM, "A"), 0, &[]);
    drop(blocks);
    vm.put((SHIM, "A"), LASTING, b"y");
}
