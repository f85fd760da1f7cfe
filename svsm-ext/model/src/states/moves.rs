//! What the host, L1 and running guests can do to one page without the SVSM. A move that cannot be made is an error.

use super::Deed;
use crate::{GuestCpu, L1, Party, Refusal, Vm, secret_word};
use snp_abi::{Permissions, Vmpl};

pub(super) fn possible(is_possible: bool) -> Result<(), Refusal> {
    is_possible.then_some(()).ok_or(Refusal::Unanswered)
}

/// The vCPUs of guests that the host can run now, mapped or not.
pub(super) fn runnable_guests(vm: &Vm) -> Vec<GuestCpu<'_>> {
    let hardware = vm.hardware();
    let vmsas = hardware
        .referee
        .vmsas
        .iter()
        .filter(|(vmsa, party)| **party != Party::L1 && hardware.is_runnable(**vmsa));
    vmsas.map(|(&vmsa, &party)| GuestCpu { vm, vmsa, vmpl: hardware.vmpl_of(vmsa), party }).collect()
}

/// The host has one spare page for each address.
pub(super) fn hide<const PAGE: u64>(l1: L1<'_>) -> Result<(), Refusal> {
    let mut hardware = l1.vm.hardware();
    let mut spares = (hardware.mapping.len()..hardware.memory.len()).map(rmp::SystemPage);
    possible(!spares.any(|spare| {
        hardware.mapping[PAGE as usize] == spare
            || hardware.rmp.entry(spare).is_some_and(|entry| entry.frame == crate::frame(PAGE))
    }))?;
    hardware.hide(PAGE);
    Ok(())
}

pub(super) fn of_host<const PAGE: u64>() -> Vec<Deed> {
    vec![
        Deed { name: "the host hides the page behind a fresh one", run: hide::<PAGE> },
        Deed {
            name: "the host maps the other page",
            run: |l1| {
                l1.vm.hardware().replay(PAGE);
                Ok(())
            },
        },
        Deed {
            name: "the host takes the page and assigns it again",
            run: |l1| {
                let mut hardware = l1.vm.hardware();
                let page = hardware.mapping[PAGE as usize];
                hardware.assign(page, None);
                hardware.assign(page, Some(crate::frame(PAGE)));
                Ok(())
            },
        },
    ]
}

pub(super) fn l1_grants<const PAGE: u64, const VMPL: u64>(l1: L1<'_>) -> Result<(), Refusal> {
    let target = Vmpl::new(VMPL).unwrap();
    possible(l1.vm.hardware().share(Party::L1, Vmpl::Vmpl1, PAGE, target, Permissions::all()))
}

pub(super) fn of_l1<const PAGE: u64>() -> Vec<Deed> {
    vec![
        Deed {
            name: "L1 writes a secret",
            run: |l1| possible(l1.write(secret_word(PAGE), &Party::L1.secret())),
        },
        Deed { name: "L1 grants the page to VMPL2", run: l1_grants::<PAGE, 2> },
    ]
}

pub(super) fn guest_works<const PAGE: u64>() -> Deed {
    let run = |l1: L1<'_>| {
        let guests = runnable_guests(l1.vm);
        guests.iter().for_each(|cpu| cpu.rewrite(PAGE, |_| 1));
        possible(!guests.is_empty())
    };
    Deed { name: "the guest checks the page and writes a secret", run }
}

pub(super) fn guest_grants<const PAGE: u64>() -> Deed {
    let run = |l1: L1<'_>| {
        possible(runnable_guests(l1.vm).iter().any(|cpu| cpu.share(PAGE, Vmpl::Vmpl3, Permissions::all())))
    };
    Deed { name: "the guest grants the page to VMPL3", run }
}
