//! The small machines of the state check. Each has a few calls, and moves on one or two pages.

use super::Deed;
use super::moves::{self, possible, runnable_guests};
use crate::call::page_list;
use crate::{Guest, KeyedGuest, L1, Options, Refusal, Registers, address, frame};
use snp_abi::PageSize::{self, Size2M, Size4K};
use snp_abi::digest::PageType;
use snp_abi::firmware::{Command, LaunchStart};
use snp_abi::nested::NestedCall;
use snp_abi::passthrough::PageAccess;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::{CoreCall, PvalidateEntry};
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, Vmpl};
use std::mem::offset_of;

/// One machine, with all that may happen in it.
#[derive(Clone)]
pub struct Scenario {
    /// As the docs call it.
    pub name: &'static str,
    pub(super) options: Options,
    /// Leads to the first state, under an honest host.
    pub(super) prelude: fn(L1<'_>) -> Outcome,
    /// All that the moves can touch.
    pub(super) pages: Vec<u64>,
    pub(super) calls: Vec<Deed>,
    pub(super) moves: Vec<Deed>,
    /// L1 can make one of these on its other CPU, wherever a call has let go of the lock.
    pub(super) beside: Vec<Deed>,
    /// Whether the host also misbehaves at AP Creation and Run VMPL.
    pub(super) has_planes: bool,
}

type Outcome = Result<(), Refusal>;

/// The page that most scenarios are about, and another that L1 has not validated.
const PAGE: u64 = 100;
const ELSEWHERE: u64 = 130;
/// A 2 MiB page, and a part of it.
const HUGE: u64 = 512;
const PART: u64 = 513;
/// Of the first guest.
const CONTEXT: u64 = 40;
const VMSA: u64 = CONTEXT + 1 + Guest::VMSA;
const STUB: u64 = 34;
const SPARE_CPU: u32 = 2;

const fn deed(name: &'static str, run: fn(L1<'_>) -> Outcome) -> Deed {
    Deed { name, run }
}

/// The guest whose window has the page.
fn owner() -> Guest {
    Guest { more: PAGE..PAGE + 1, ..Guest::new(0) }
}

fn huge_owner() -> Guest {
    Guest { more: HUGE..2 * HUGE, ..Guest::new(0) }
}

/// The same window without that page, in user mode and open to debugging.
fn confined() -> Guest {
    let mut guest = Guest::new(0);
    guest.policy |= GuestPolicy::DEBUG;
    guest.vmsa.cpl = 3;
    guest
}

fn neighbour() -> Guest {
    Guest::new(1)
}

/// The next to be given the page.
fn heir() -> Guest {
    Guest { more: PAGE..PAGE + 1, ..Guest::new(2) }
}

fn keyed() -> KeyedGuest {
    KeyedGuest { context: CONTEXT, window: PAGE..PAGE + 2 }
}

/// Each context serves one guest, which keeps the number of states finite.
fn is_unused(l1: L1<'_>, context: u64) -> Outcome {
    possible(!l1.vm.hardware().referee.contexts.contains_key(&frame(context)))
}

fn launch(l1: L1<'_>, guest: &Guest, with_page: bool) -> Outcome {
    is_unused(l1, guest.context)?;
    guest.prepare(l1)?;
    if with_page {
        guest.update(l1, guest.more.start - guest.base, PageType::NORMAL)?;
    }
    guest.finish(l1)
}

fn run(l1: L1<'_>, guest: &Guest) -> Outcome {
    guest.run(l1, |_| ())
}

/// The guest's PVALIDATE, in one run. Its list is erased afterwards.
fn guest_pvalidate(l1: L1<'_>, guest: &Guest, page: u64, size: PageSize, validate: bool) -> Outcome {
    let area = guest.page(Guest::CALLING_AREA);
    let result = guest.run(l1, |cpu| cpu.pvalidate(area, page, size, validate));
    let mut hardware = l1.vm.hardware();
    let [area, vmsa] = [area, guest.page(Guest::VMSA)].map(|page| hardware.mapping[page as usize]);
    result.inspect(|()| hardware.poke(area, 8, &[0u64; 2]))?;
    hardware.registers(vmsa).result().map(drop)
}

/// For a call that must never work. The referee says which rule breaks if it does.
fn refused<T>(result: Result<T, Refusal>) -> Outcome {
    possible(result.is_err())
}

/// The guest's vCPU leaves with a call, whether or not the SVSM is looking.
fn exit_with(l1: L1<'_>, registers: Registers) -> Outcome {
    let cpu = runnable_guests(l1.vm).into_iter().find(|cpu| cpu.party == crate::Party::Guest(0));
    cpu.ok_or(Refusal::Unanswered)?.call(confined().page(Guest::CALLING_AREA), registers);
    Ok(())
}

const L1_VALIDATES: Deed = deed("L1 validates the page", |l1| l1.pvalidate(PAGE, Size4K, true));
const L1_INVALIDATES: Deed = deed("L1 invalidates the page", |l1| l1.pvalidate(PAGE, Size4K, false));
const OWNER_VALIDATES: Deed =
    deed("the guest validates the page", |l1| guest_pvalidate(l1, &owner(), PAGE, Size4K, true));
const OWNER_INVALIDATES: Deed =
    deed("the guest invalidates the page", |l1| guest_pvalidate(l1, &owner(), PAGE, Size4K, false));
const OWNER_RUNS: Deed = deed("L1 runs the guest", |l1| run(l1, &owner()));
const NEIGHBOUR_RUNS: Deed = deed("L1 runs the neighbour", |l1| run(l1, &neighbour()));
const DECOMMISSION: Deed = deed("L1 decommissions the guest", |l1| owner().decommission(l1));
const TAKE: Deed = deed("L1 takes the page back", |l1| l1.take(PAGE..PAGE + 1));
const ACQUIRE: Deed =
    deed("L1 acquires the vCPU", |l1| owner().vcpu_call(l1, NestedCall::ACQUIRE_VCPU, Guest::VMSA));
const SERVE: Deed =
    deed("L1 has the vCPU served", |l1| owner().vcpu_call(l1, NestedCall::SERVE_VCPU, Guest::VMSA));
const RELEASE: Deed =
    deed("L1 releases the vCPU", |l1| owner().vcpu_call(l1, NestedCall::RELEASE_VCPU, Guest::VMSA));
const TRAP: Deed = deed("L1 traps the vCPU", |l1| owner().vcpu_call(l1, NestedCall::TRAP_VCPU, Guest::VMSA));
const UNBIND: Deed = deed("L1 unbinds the guest's CPUs", |l1| owner().unbind(l1));
const GUEST_CALLS: Deed =
    deed("the guest leaves with a call", |l1| exit_with(l1, Registers::nested(NestedCall::QUERY, [0; 3])));
const KEYED_WORKS: Deed = deed("the keyed guest writes a secret", |l1| {
    keyed().work_on(l1.vm, PAGE, Size4K);
    Ok(())
});
const HOST_ENTERS: Deed = deed("the host enters the vCPU", |l1| possible(l1.vm.enter(frame(VMSA)).is_some()));

impl Scenario {
    /// All of them, in the order of the docs.
    pub fn all() -> Vec<Self> {
        let scenarios = [
            Self::page,
            Self::two_vmpls,
            Self::two_addresses,
            Self::strangers,
            Self::parking,
            Self::confinement,
            Self::huge_page,
            Self::context,
            Self::deposit,
            Self::lending,
            Self::keyed_launch,
            Self::new_vcpu,
            Self::vcpu,
            Self::two_cpus,
            Self::bound_cpu,
        ];
        scenarios.map(|scenario| scenario()).into()
    }

    /// One spare VMPL, and every move of the host, L1 and a guest on one page.
    fn about<const AT: u64>(name: &'static str) -> Self {
        Self {
            name,
            options: Options {
                small_pages: 200,
                huge_pages: 0,
                cpus: 2,
                guest_vmpls: &[Vmpl::Vmpl2],
                ..Options::default()
            },
            prelude: |_| Ok(()),
            pages: vec![AT],
            calls: vec![],
            moves: [moves::of_host::<AT>(), moves::of_l1::<AT>(), vec![moves::guest_works::<AT>()]].concat(),
            beside: vec![],
            has_planes: false,
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    fn with_huge_page(self) -> Self {
        self.with(|options| *options = Options { small_pages: 512, huge_pages: 1, ..options.clone() })
    }

    fn page() -> Self {
        let calls = vec![
            L1_VALIDATES,
            L1_INVALIDATES,
            deed("L1 launches a guest with the page", |l1| launch(l1, &owner(), true)),
            deed("L1 launches a guest, and leaves the page out", |l1| launch(l1, &owner(), false)),
            OWNER_RUNS,
            OWNER_VALIDATES,
            OWNER_INVALIDATES,
            deed("L1 shares the page", |l1| owner().page_call(l1, NestedCall::SHARE_MEMORY, PAGE..PAGE + 1)),
            deed("L1 unshares the page", |l1| {
                owner().page_call(l1, NestedCall::UNSHARE_MEMORY, PAGE..PAGE + 1)
            }),
            DECOMMISSION,
            TAKE,
        ];
        Self { calls, ..Self::about::<PAGE>("a page") }
    }

    /// The neighbour runs at VMPL3 all the time, and the page's owner can pass the page down to it.
    fn two_vmpls() -> Self {
        let prelude = |l1: L1<'_>| {
            owner().create(l1)?;
            launch(l1, &Guest::new(3), false)?;
            launch(l1, &neighbour(), false)?;
            Guest::new(3).destroy(l1)?;
            neighbour().vcpu_call(l1, NestedCall::ACQUIRE_VCPU, Guest::VMSA)
        };
        let rest_of_launch = |l1: L1<'_>| {
            let guest = owner();
            guest.load(l1);
            guest.give(l1).and_then(|()| guest.start(l1)).and_then(|()| guest.update_all(l1))?;
            guest.update(l1, PAGE - guest.base, PageType::NORMAL).and_then(|()| guest.finish(l1))
        };
        let calls = vec![
            deed("L1 launches a guest with the page", rest_of_launch),
            ACQUIRE,
            OWNER_INVALIDATES,
            DECOMMISSION,
            TAKE,
        ];
        let mut scenario = Self { prelude, calls, ..Self::about::<PAGE>("two VMPLs") };
        scenario.moves.push(deed("L1 grants the page to VMPL3", moves::l1_grants::<PAGE, 3>));
        scenario.moves.push(moves::guest_grants::<PAGE>());
        scenario.with(|options| options.guest_vmpls = &[Vmpl::Vmpl2, Vmpl::Vmpl3])
    }

    fn two_addresses() -> Self {
        let calls = vec![
            deed("L1 validates the other address", |l1| l1.pvalidate(ELSEWHERE, Size4K, true)),
            deed("L1 invalidates the other address", |l1| l1.pvalidate(ELSEWHERE, Size4K, false)),
            OWNER_RUNS,
            OWNER_VALIDATES,
            OWNER_INVALIDATES,
        ];
        let moves = vec![
            deed("the host maps the page at the other address", |l1| {
                l1.vm.hardware().alias(ELSEWHERE, PAGE);
                Ok(())
            }),
            deed("the host maps the other address's page in the window", |l1| {
                l1.vm.hardware().alias(PAGE, ELSEWHERE);
                Ok(())
            }),
            moves::of_host::<PAGE>()[1],
            moves::of_host::<ELSEWHERE>()[1],
            moves::of_l1::<ELSEWHERE>()[0],
            moves::guest_works::<PAGE>(),
        ];
        let prelude = |l1: L1<'_>| launch(l1, &owner(), true);
        Self { prelude, pages: vec![PAGE, ELSEWHERE], calls, moves, ..Self::about::<PAGE>("two addresses") }
    }

    /// Calls that name what is not the caller's.
    fn strangers() -> Self {
        fn list_at(l1: L1<'_>, list: u64) -> Outcome {
            refused(l1.call(Registers::core(CoreCall::PVALIDATE, [list, 0, 0])))
        }
        let calls = vec![
            deed("L1 invalidates the guest's page", |l1| refused(l1.pvalidate(PAGE, Size4K, false))),
            deed("L1 deposits the guest's page", |l1| refused(l1.deposit(PAGE, Size4K))),
            deed("L1 takes the page of a live guest", |l1| refused(l1.take(PAGE..PAGE + 1))),
            deed("L1's list is in the guest's page", |l1| list_at(l1, address(PAGE).0)),
            deed("L1's list is in the SVSM", |l1| list_at(l1, address(l1.vm.svsm_page()).0)),
            deed("L1's list has the C-bit", |l1| list_at(l1, address(l1.buffer()).0 | 1 << 47)),
            deed("the neighbour invalidates the guest's page", |l1| {
                refused(guest_pvalidate(l1, &neighbour(), PAGE, Size4K, false))
            }),
            deed("the neighbour unbinds the guest's CPUs", |l1| {
                refused(
                    neighbour()
                        .call(l1, Registers::nested(NestedCall::UNBIND_CPUS, [address(CONTEXT).0, 0, 0])),
                )
            }),
            deed("L1 asks for the guest's status", |l1| {
                l1.command(Command::GUEST_STATUS, &[address(CONTEXT), address(l1.scratch(0))])
            }),
            OWNER_RUNS,
        ];
        Self { calls, prelude: Self::parking().prelude, ..Self::about::<PAGE>("strangers") }
    }

    fn parking() -> Self {
        let calls = vec![
            OWNER_RUNS,
            NEIGHBOUR_RUNS,
            DECOMMISSION,
            TAKE,
            deed("L1 launches an heir with the page", |l1| launch(l1, &heir(), true)),
            deed("L1 runs the heir", |l1| run(l1, &heir())),
        ];
        let prelude = |l1: L1<'_>| launch(l1, &owner(), true).and_then(|()| launch(l1, &neighbour(), false));
        Self { prelude, calls, ..Self::about::<PAGE>("parking and reuse") }
    }

    fn confinement() -> Self {
        fn set(l1: L1<'_>, access: PageAccess) -> Outcome {
            let arguments = [address(CONTEXT).0, address(PAGE).0 | access as u64, 1];
            l1.call(Registers::nested(NestedCall::SET_ACCESS, arguments)).map(drop)
        }
        let calls = vec![
            deed("L1 finishes the launch", |l1| owner().finish(l1)),
            deed("L1 makes the page code", |l1| set(l1, PageAccess::UserCode)),
            deed("L1 opens the page to itself", |l1| set(l1, PageAccess::Open)),
            OWNER_RUNS,
            NEIGHBOUR_RUNS,
            DECOMMISSION,
            TAKE,
        ];
        let prelude = |l1: L1<'_>| {
            let guest = Guest { more: owner().more, ..confined() };
            guest.prepare(l1).and_then(|()| guest.update(l1, PAGE - guest.base, PageType::NORMAL))?;
            launch(l1, &neighbour(), false)
        };
        Self { prelude, calls, ..Self::about::<PAGE>("confinement") }
    }

    fn huge_page() -> Self {
        let calls = vec![
            deed("L1 validates 2 MiB", |l1| l1.pvalidate(HUGE, Size2M, true)),
            deed("L1 invalidates 2 MiB", |l1| l1.pvalidate(HUGE, Size2M, false)),
            deed("L1 launches a guest with them", |l1| launch(l1, &huge_owner(), false)),
            deed("the guest validates 2 MiB", |l1| guest_pvalidate(l1, &huge_owner(), HUGE, Size2M, true)),
            deed("the guest invalidates a part", |l1| {
                guest_pvalidate(l1, &huge_owner(), PART, Size4K, false)
            }),
            DECOMMISSION,
            deed("L1 takes them back", |l1| l1.take(huge_owner().more)),
        ];
        let smash = deed("the host splits the entry", |l1| {
            l1.vm.hardware().smash(HUGE);
            Ok(())
        });
        let moves = [&moves::of_host::<PART>()[..2], &[smash, moves::guest_works::<PART>()]].concat();
        Self { pages: vec![HUGE, PART], calls, moves, ..Self::about::<PART>("a 2 MiB page") }.with_huge_page()
    }

    fn context() -> Self {
        let calls = vec![
            deed("L1 launches a guest", |l1| launch(l1, &Guest::new(0), false)),
            OWNER_RUNS,
            NEIGHBOUR_RUNS,
            ACQUIRE,
            RELEASE,
            DECOMMISSION,
            deed("L1 takes all back", |l1| Guest::new(0).take(l1)),
        ];
        let prelude = |l1: L1<'_>| launch(l1, &neighbour(), false);
        let mut scenario = Self { prelude, calls, ..Self::about::<CONTEXT>("a context page") };
        scenario.moves.pop();
        scenario
    }

    /// The page holds the records of the 2 MiB page's parts.
    fn deposit() -> Self {
        let calls = vec![
            deed("L1 deposits the page", |l1| l1.deposit(PAGE, Size4K)),
            deed("L1 withdraws it", |l1| l1.withdraw().and_then(|pages| possible(pages == [PAGE]))),
            deed("L1 validates a part", |l1| l1.pvalidate(PART, Size4K, true)),
            deed("L1 invalidates a part", |l1| l1.pvalidate(PART, Size4K, false)),
        ];
        let mut scenario = Self { pages: vec![PAGE, PART], calls, ..Self::about::<PAGE>("a deposit") };
        scenario.moves.pop();
        scenario.moves.push(deed("the host hides the part", moves::hide::<PART>));
        scenario.with_huge_page().with(|options| options.record_heap = Some(0))
    }

    fn lending() -> Self {
        let calls = vec![
            L1_VALIDATES,
            L1_INVALIDATES,
            deed("L1 lends the page", |l1| l1.give(CONTEXT, PAGE..PAGE + 1)),
            DECOMMISSION,
            TAKE,
        ];
        let mut scenario = Self { prelude: |l1| keyed().create(l1), calls, ..Self::about::<PAGE>("lending") };
        scenario.moves.pop();
        scenario.moves.push(KEYED_WORKS);
        scenario.with(|options| options.nested_snp = true)
    }

    /// The host also lies about each command for the real AMD-SP.
    fn keyed_launch() -> Self {
        fn start(l1: L1<'_>, flags: u32) -> Outcome {
            l1.command(Command::LAUNCH_START, &LaunchStart { flags, ..keyed().start_command() })
        }
        let calls = vec![
            deed("L1 starts the launch", |l1| start(l1, 0)),
            deed("L1 asks for a migration agent", |l1| refused(start(l1, 1))),
            deed("L1 finishes the launch", |l1| owner().finish(l1)),
            DECOMMISSION,
            deed("L1 takes all back", |l1| l1.take(keyed().window)),
        ];
        let prelude = |l1: L1<'_>| keyed().create(l1).and_then(|()| l1.give(CONTEXT, keyed().window));
        let scenario =
            Self { prelude, calls, moves: vec![KEYED_WORKS], ..Self::about::<PAGE>("a keyed launch") };
        scenario.with(|options| options.nested_snp = true)
    }

    /// The page becomes a VMSA of L1's, which tries to change its VMPL on the way.
    fn new_vcpu() -> Self {
        fn write_vmpl<const VMPL: u8>(l1: L1<'_>) -> Outcome {
            possible(l1.write(Gpa(address(PAGE).0 + offset_of!(Vmsa, vmpl) as u64), &VMPL))
        }
        let calls = vec![
            deed("L1 creates a vCPU", |l1| l1.create_stub(PAGE)),
            deed("L1 deletes it", |l1| l1.delete_vcpu(PAGE)),
            deed("L1 invalidates the page with a list of two", |l1| {
                let entries =
                    [false, true].map(|validate| PvalidateEntry::new(frame(PAGE), Size4K, validate));
                l1.call_with(CoreCall::PVALIDATE, &page_list(&entries))
            }),
        ];
        let enter = deed("the host enters every vCPU", |l1| {
            let mut hardware = l1.vm.hardware();
            let page = hardware.mapping[PAGE as usize];
            possible(hardware.is_runnable(page) && hardware.rmp.enter_vmsa(page, frame(PAGE)).is_ok())
        });
        let others = [deed("L1 writes VMPL0 into it", write_vmpl::<0>), moves::of_l1::<PAGE>()[1], enter];
        let moves = [&moves::of_host::<PAGE>()[..], &others].concat();
        Self { calls, moves, ..Self::about::<PAGE>("a new vCPU") }
    }

    fn about_vcpu(name: &'static str) -> Self {
        let prelude =
            |l1: L1<'_>| launch(l1, &confined(), false).and_then(|()| launch(l1, &neighbour(), false));
        Self { prelude, moves: vec![GUEST_CALLS, HOST_ENTERS], ..Self::about::<VMSA>(name) }
    }

    fn vcpu() -> Self {
        let calls = vec![
            OWNER_RUNS,
            ACQUIRE,
            SERVE,
            RELEASE,
            TRAP,
            NEIGHBOUR_RUNS,
            DECOMMISSION,
            deed("L1 takes the VMSA back", |l1| l1.take(VMSA..VMSA + 1)),
        ];
        let mut scenario = Self { calls, ..Self::about_vcpu("a vCPU") };
        scenario.moves.extend(moves::of_host::<VMSA>());
        scenario
    }

    fn two_cpus() -> Self {
        let calls = vec![OWNER_RUNS, ACQUIRE, SERVE, RELEASE, NEIGHBOUR_RUNS, DECOMMISSION];
        let beside = [&calls[..], &[TRAP]].concat();
        Self { calls, beside, ..Self::about_vcpu("two CPUs") }
    }

    fn bound_cpu() -> Self {
        let calls = vec![
            deed("L1 binds a CPU to the guest", |l1| owner().dedicate(l1, &[SPARE_CPU])),
            deed("L1 ejects whoever runs there", |l1| l1.eject(SPARE_CPU.into(), STUB, 2)),
            deed("the host enters VMPL0 there", |l1| {
                l1.vm.cpu(SPARE_CPU).with(l1.hook).enter_svsm();
                Ok(())
            }),
            UNBIND,
            RELEASE,
            DECOMMISSION,
        ];
        let prelude = |l1: L1<'_>| (Self::about_vcpu("").prelude)(l1).and_then(|()| l1.create_stub(STUB));
        let beside = vec![UNBIND, DECOMMISSION];
        let scenario = Self { prelude, calls, beside, has_planes: true, ..Self::about_vcpu("a bound CPU") };
        scenario.with(|options| *options = Options { cpus: 3, turns: 1, ..options.clone() })
    }
}
