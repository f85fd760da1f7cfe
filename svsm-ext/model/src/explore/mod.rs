//! Random sequences of L1's calls, guests' calls, their own RMPADJUSTs and the host's moves.
//!
//! A step is one thing that L1 or the host decides to do, with all that guests and the other CPU do inside
//! it. The host also moves between the platform operations of a call. The referee judges every instruction.

mod confinement;
mod dedicated;
mod errands;
mod guests;
mod host;
mod keyed;
mod stray;

use crate::{Channel, Event, Guest, L1, Operation, Options, Refusal, Replies, Success, Vm, address};
use fuzzing::Choices;
use snp_abi::nested::NestedCall;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{PageSize, Vmpl};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

/// The host soon ruins a machine, so each is booted afresh after this many steps.
pub const STEPS_PER_BOOT: u64 = 200;

const GUESTS: u64 = 4;

/// What an exploration got done, as proof that it reached the states that matter.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "each field counts what it names")]
pub struct Tally {
    pub steps: u64,
    pub platform_operations: u64,
    pub host_moves_within_calls: u64,
    pub calls_beside_a_running_guest: u64,
    pub launches: u64,
    pub relocated_launches: u64,
    pub guest_runs: u64,
    pub direct_entries: u64,
    pub reports: u64,
    pub plain_reports: u64,
    pub teardowns: u64,
    pub ejections: u64,
    pub dedicated_runs: u64,
    pub dedicated_vcpus_created: u64,
    pub decommissions_while_bound: u64,
    pub keyed_launches: u64,
    pub dishonest_answers: u64,
    /// Each kind of call that has succeeded.
    pub successes: BTreeSet<Success>,
}

/// One boot and at most [`STEPS_PER_BOOT`] steps, all decided by `seed`.
pub fn seeded(seed: u64, tally: &mut Tally) {
    explore(&Choices::new(&mut fuzzing::noise(seed)), tally);
}

/// The same, decided by `choices` and ending with them.
pub fn explore(choices: &Choices<'_>, tally: &mut Tally) {
    let guest_vmpls = choices.pick(&[&[Vmpl::Vmpl2, Vmpl::Vmpl3][..], &[Vmpl::Vmpl2], &[Vmpl::Vmpl3]]);
    let record_heap = choices.one_in(4).then_some(0);
    let programs = Some(Replies::ECHO);
    let vm = Vm::boot(Options {
        huge_pages: 1,
        cpus: 4,
        guest_vmpls,
        record_heap,
        programs,
        nested_snp: choices.one_in(2),
        ..Options::default()
    });
    let explorer = Explorer::new(&vm, choices, std::mem::take(tally));
    for _ in 0..STEPS_PER_BOOT {
        if explorer.choices.is_spent() || explorer.lost_track.get() {
            break;
        }
        explorer.step();
    }
    *tally = explorer.tally.take();
    tally.successes.append(&mut vm.successes.lock().unwrap());
}

/// One guest's place, and how far L1 thinks it has come.
struct Slot {
    guest: Guest,
    stage: Cell<usize>,
    is_keyed: Cell<bool>,
    channel: Cell<Option<Channel>>,
}

/// The first stage at which a slot's guest can run.
const RUNNING: usize = 9;

struct Explorer<'a, 'c> {
    vm: &'a Vm,
    choices: &'a Choices<'c>,
    slots: Vec<Slot>,
    /// One step in this many is the host's.
    calm: u64,
    /// The moves to make within this step's calls.
    ambushes: RefCell<Vec<host::Ambush>>,
    /// A call went unanswered, so the referee cannot know what it did.
    lost_track: Cell<bool>,
    /// The host has entered VMPL0 on a CPU that L1 can give away. It enters one at a time.
    is_in_spare_cpu: Cell<bool>,
    tally: RefCell<Tally>,
}

impl<'a, 'c> Explorer<'a, 'c> {
    fn new(vm: &'a Vm, choices: &'a Choices<'c>, tally: Tally) -> Self {
        let slot = |number| {
            let is_relocatable = number == 1 && choices.one_in(4);
            let mut guest = if is_relocatable { Guest::relocatable(number, 512) } else { Guest::new(number) };
            guest.policy.set(GuestPolicy::DEBUG, choices.one_in(4));
            guest.vmsa.cpl = choices.pick(&[0, 3]);
            if number == 0 && choices.one_in(4) {
                guest.more = 512..1024;
            }
            Slot { guest, stage: Cell::new(0), is_keyed: Cell::new(false), channel: Cell::new(None) }
        };
        let slots: Vec<_> = (0..GUESTS).map(slot).collect();
        if choices.one_in(2) {
            vm.cpu(0).validate(512..1024).unwrap();
        }
        vm.cpu(0).create_stub(dedicated::STUB).unwrap();
        let calm = choices.pick(&[256, 64, 32, 8]);
        Self {
            vm,
            choices,
            slots,
            calm,
            ambushes: vec![].into(),
            lost_track: false.into(),
            is_in_spare_cpu: false.into(),
            tally: tally.into(),
        }
    }

    fn count(&self, counter: impl FnOnce(&mut Tally) -> &mut u64) {
        *counter(&mut self.tally.borrow_mut()) += 1;
    }

    fn slot(&self) -> &Slot {
        &self.slots[self.choices.below(GUESTS) as usize]
    }

    /// A page of any guest's, or one of a few others.
    fn page(&self) -> u64 {
        match self.choices.below(8) {
            7 => self.choices.pick(&[
                Vm::FREE,
                Vm::FREE + 1,
                dedicated::STUB,
                Vm::VALID,
                Vm::VALID + 1,
                512,
                513,
                self.vm.svsm_page(),
            ]),
            _ => {
                let guest = &self.slot().guest;
                self.choices.below(Guest::PAGES + 1).checked_sub(1).map_or(guest.context, |at| guest.page(at))
            }
        }
    }

    fn size_for(&self, page: u64) -> PageSize {
        PageSize::from_bit((page == 512 && !self.choices.one_in(4)).into())
    }

    fn step(&self) {
        self.count(|tally| &mut tally.steps);
        if self.choices.one_in(self.calm) {
            self.host_move(self.page());
            self.vm.hardware().check();
            return;
        }
        self.plan_ambushes();
        let hook = |event: Event<'_>| match event {
            Event::Before(operation, page) => {
                self.count(|tally| &mut tally.platform_operations);
                self.spring_ambushes(page);
                self.choose_answer(operation);
                if operation == Operation::ClearSvme && self.choices.one_in(64) {
                    self.other_cpu();
                }
            }
            Event::Run(cpu) => self.guest_program(cpu),
        };
        self.l1_step(self.vm.cpu(0).with(&hook));
        self.vm.hardware().check();
    }

    /// A step on the second CPU, while the first is inside the SVSM and outside its lock.
    fn other_cpu(&self) {
        self.l1_step(self.vm.cpu(1));
    }

    fn l1_step(&self, l1: L1<'_>) {
        let result = match self.choices.below(16) {
            0..=10 => self.advance(l1, self.slot()),
            11 => self.errand(l1),
            _ => self.stray(l1),
        };
        match result {
            Err(Refusal::Unanswered) if self.cpu_is_lost(l1) => self.lost_track.set(true),
            Err(Refusal::Svsm(SvsmStatus::NEEDS_ONE_PAGE)) => {
                let _ = l1.deposit(Vm::VALID - 1 - self.choices.below(4), PageSize::Size4K);
            }
            _ => {}
        }
    }

    fn cpu_is_lost(&self, l1: L1<'_>) -> bool {
        let hardware = self.vm.hardware();
        !hardware.is_runnable(hardware.mapping[l1.vmsa as usize])
            || hardware.read(Vmpl::Vmpl1, address(l1.calling_area)) != Some(0u8)
    }

    fn decommission(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        let is_bound = !self.cpus_of(slot).is_empty();
        slot.guest.decommission(l1)?;
        self.tally.borrow_mut().decommissions_while_bound += u64::from(is_bound);
        Ok(())
    }

    /// Does what an honest L1 would do next for this guest. After a refusal it may start again.
    fn advance(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        let guest = &slot.guest;
        let stage = slot.stage.get();
        let result = match stage {
            0 => {
                guest.load(l1);
                slot.channel.set(None);
                self.create(l1, slot)
            }
            1 => guest.give(l1),
            2 => self.start(l1, slot),
            6 if !slot.is_keyed.get() && self.choices.one_in(2) => guest.page_call(
                l1,
                NestedCall::LAUNCH_MEMORY,
                guest.page(Guest::DATA)..guest.page(Guest::VMSA),
            ),
            3..8 => guest.update(l1, Guest::LAUNCH[stage - 3].0, Guest::LAUNCH[stage - 3].1),
            8 => guest.finish(l1).inspect(|()| {
                self.count(|tally| &mut tally.launches);
                self.tally.borrow_mut().relocated_launches += u64::from(guest.relocatable);
                self.tally.borrow_mut().keyed_launches += u64::from(slot.is_keyed.get());
            }),
            RUNNING if !self.choices.one_in(16) => return self.use_guest(l1, slot),
            RUNNING => self.decommission(l1, slot),
            _ => guest.take(l1).inspect(|()| self.count(|tally| &mut tally.teardowns)),
        };
        match result {
            Ok(()) => slot.stage.set((stage + 1) % (RUNNING + 2)),
            Err(_) if self.choices.one_in(2) => {
                let _ = guest.decommission(l1);
                for page in [guest.context].into_iter().chain(guest.base..guest.base + Guest::PAGES) {
                    let _ = l1.take(page..page + 1).or_else(|_| l1.delete_vcpu(page));
                    let _ = l1.pvalidate(page, PageSize::Size4K, true);
                }
                let _ = l1.take(guest.more.clone());
                slot.stage.set(0);
            }
            Err(_) => {}
        }
        result
    }
}
