//! The loader of a Linux guest.

#![no_std]
#![no_main]

mod hw;

use linux_loader::{Machine, describe, names_only_the_board, write_unaccepted};
use snp_abi::termination::Termination;

/// Returns only if the guest must not run.
fn load(mut image: hw::Image) -> Termination {
    if !names_only_the_board(image.cpuid()) {
        return Termination::GUEST_HYPERVISOR;
    }
    let settings = image.settings();
    let machine = Machine::new(image.base(), settings, image.memory_map(), image.vcpus());
    let Some(machine) = machine.and_then(|machine| machine.dedicated(image.dedication(), image.c_bit()))
    else {
        return Termination::GUEST_MACHINE;
    };
    // A `keyed` guest's slice never moves, and is launched.
    if settings.keyed == 0 && !image.validate(machine.low.clone()) {
        return Termination::GUEST_MACHINE;
    }
    describe(&machine, |table, page| image.write(table, page));
    write_unaccepted(&machine, image.unaccepted());
    image.enter_kernel()
}
