//! Interferes once with each operation in the life of two guests that share one VMPL.

use crate::{Event, Guest, L1, Options, Party, Vm, address};
use snp_abi::vmsa::Vmsa;
use snp_abi::{PageSize, Permissions, Vmpl};
use std::cell::Cell;

fn boot(huge_pages: u64) -> Vm {
    Vm::boot(Options { huge_pages, cpus: 1, guest_vmpls: &[Vmpl::Vmpl2], ..Options::default() })
}

/// Two launches, validation both ways, parking both ways, a teardown, and a launch in the same pages.
fn life(l1: L1<'_>) {
    let first = Guest::new(0);
    let second = Guest::new(1);
    let free = first.page(Guest::UNLAUNCHED);
    _ = (
        first.launch(l1),
        second.launch(l1),
        first.pvalidate(l1, free, PageSize::Size4K, true),
        first.work(l1),
    );
    _ = (
        first.pvalidate(l1, free, PageSize::Size4K, false),
        second.work(l1),
        first.work(l1),
        first.destroy(l1),
    );
    _ = (second.work(l1), first.launch(l1), first.work(l1));
}

/// Lives that life once for each platform operation on a guest's page and each way to interfere with that
/// page just before it. Returns how many lives that was.
pub fn every_interruption() -> usize {
    interrupt(0, life)
}

/// The same for the launch of a relocatable image, in which L1 tries each refused page again. The SVSM changes two
/// of its pages after measuring them, so a second try must not pass for the first.
pub fn every_interrupted_relocation() -> usize {
    let guest = Guest::relocatable(0, 512);
    let honest = boot(1);
    guest.launch(honest.cpu(0)).unwrap();
    let measurement = guest.true_measurement(&honest);
    let rip = guest.vmsa.rip.wrapping_add(address(guest.base).0).wrapping_sub(Guest::FILE_START.0);
    interrupt(1, |l1| {
        guest.load(l1);
        let add = |(index, kind)| guest.update(l1, index, kind).or_else(|_| guest.update(l1, index, kind));
        let launched = guest.open(l1).and_then(|()| Guest::LAUNCH.into_iter().try_for_each(add));
        if launched.and_then(|()| guest.finish(l1)).is_ok() {
            let found = guest.run(l1, |cpu| cpu.read::<Vmsa>(address(guest.page(Guest::VMSA))));
            let is_same_image = guest.true_measurement(l1.vm) == measurement;
            assert!(!is_same_image || found.ok().flatten().is_none_or(|vmsa| vmsa.rip == rip));
        }
        _ = guest.destroy(l1);
    })
}

fn interrupt(huge_pages: u64, life: impl Fn(L1<'_>)) -> usize {
    let is_guests =
        |page| (Vm::FREE..Vm::VALID).contains(&page) || (512..512 * (1 + huge_pages)).contains(&page);
    let operations = Cell::new(0);
    let count = |event: Event<'_>| {
        operations
            .set(operations.get() + usize::from(matches!(event, Event::Before(_, page) if is_guests(page))));
    };
    life(boot(huge_pages).cpu(0).with(&count));

    const WAYS: usize = 4;
    for case in 0..operations.get() * WAYS {
        let vm = boot(huge_pages);
        let seen = Cell::new(0);
        let hidden = Cell::new(None);
        let interfere = |event: Event<'_>| {
            let Event::Before(_, page) = event else { return };
            let mut hardware = vm.hardware();
            if let Some(page) = hidden.take() {
                hardware.replay(page);
            }
            if !is_guests(page) || seen.replace(seen.get() + 1) != case / WAYS {
                return;
            }
            match case % WAYS {
                0 => hardware.hide(page),
                1 => {
                    hardware.hide(page);
                    hidden.set(Some(page));
                }
                2 => hardware.corrupt(page),
                _ => {
                    hardware.share(Party::L1, Vmpl::Vmpl1, page, Vmpl::Vmpl2, Permissions::all());
                    hardware.write(Vmpl::Vmpl1, crate::data_word(page), &[0xee]);
                    hardware.run_everything();
                }
            }
        };
        life(vm.cpu(0).with(&interfere));
    }
    operations.get() * WAYS
}
