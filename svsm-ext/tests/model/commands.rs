//! The firmware commands around a launch, and the calls that move a window.

use crate::{firmware, running, svsm};
use snp_abi::firmware::{
    Command, DebugCommand, FinishFlags, GuestState, GuestStatus, GuestStatusCommand, LaunchFinish,
    LaunchStart, PlatformStatus, Status,
};
use snp_abi::nested::NestedCall;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::SvsmStatus;
use svsm_model::{Guest, L1, Options, Party, Refusal, Registers, Vm, address, data_word, secret_word};

pub fn guest_count(l1: L1<'_>) -> u32 {
    l1.command(Command::PLATFORM_STATUS, &address(33)).unwrap();
    l1.read::<PlatformStatus>(address(33)).unwrap().guest_count
}

pub fn status(l1: L1<'_>, guest: &Guest) -> Result<GuestStatus, Refusal> {
    l1.command(
        Command::GUEST_STATUS,
        &GuestStatusCommand { context: address(guest.context), status: address(33) },
    )?;
    Ok(l1.read(address(33)).unwrap())
}

fn debug(l1: L1<'_>, command: Command, pages: [u64; 3]) -> Result<(), Refusal> {
    let [context, source, destination] = pages.map(address);
    l1.command(command, &DebugCommand { context, source, destination })
}

#[test]
fn a_guest_goes_through_the_abis_states() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    let l1 = vm.cpu(0);
    let state = || status(l1, &guest).map(|status| status.state);
    assert_eq!(state(), firmware(Status::INVALID_GUEST));
    guest.load(l1);
    guest.create(l1).unwrap();
    assert_eq!((state(), guest_count(l1)), (Ok(GuestState::INIT), 1));
    assert_eq!(guest.create(l1), firmware(Status::INVALID_PAGE_STATE));
    assert_eq!(guest.finish(l1), firmware(Status::INVALID_GUEST_STATE));
    guest.give(l1).and(guest.start(l1)).unwrap();
    assert_eq!((state(), guest.start(l1)), (Ok(GuestState::LAUNCH), firmware(Status::INVALID_GUEST_STATE)));
    guest.update_all(l1).and(guest.finish(l1)).unwrap();
    let expected =
        GuestStatus { policy: guest.policy, asid: 2, state: GuestState::RUNNING, ..Default::default() };
    assert_eq!(status(l1, &guest), Ok(expected));
    guest.decommission(l1).unwrap();
    assert_eq!((state(), guest_count(l1)), (firmware(Status::INVALID_GUEST), 0));
}

#[test]
fn a_guest_gets_the_vmpl_that_l1_wishes_for_if_that_is_spare() {
    for (wish, vmpl) in [(2, 2), (3, 3), (0, 2), (1, 2), (4, 2), (1 << 32 | 3, 2)] {
        let vm = Vm::default();
        let guest = Guest::new(0);
        let l1 = vm.cpu(0);
        guest.create(l1).and(guest.give(l1)).unwrap();
        let start =
            LaunchStart { context: address(guest.context), policy: guest.policy, ..Default::default() };
        l1.write(address(33), &start);
        l1.call(Registers::nested(
            NestedCall::COMMAND,
            [Command::LAUNCH_START.0.into(), address(33).0, wish],
        ))
        .unwrap();
        assert_eq!(status(l1, &guest).map(|status| status.asid), Ok(vmpl), "{wish}");
    }
}

#[test]
fn the_platform_status_copies_the_hardwares_once_it_answers() {
    let vm = Vm::default();
    vm.set_amd_sp_answers(false);
    assert_eq!(vm.cpu(0).command(Command::PLATFORM_STATUS, &address(33)), firmware(Status::HWERROR_PLATFORM));
    vm.set_amd_sp_answers(true);
    vm.cpu(0).command(Command::PLATFORM_STATUS, &address(33)).unwrap();
    let status: PlatformStatus = vm.cpu(0).read(address(33)).unwrap();
    assert_eq!((status.api_major, status.api_minor, status.build, status.state), (1, 55, 7, 1));
}

#[test]
fn migration_swap_and_platform_commands_are_refused() {
    let vm = Vm::default();
    let refusal = |code| vm.cpu(0).command(Command(code), &[0u8; 64]);
    for code in [0x82, 0x84, 0x86, 0x91, 0x95, 0xc0, 0xc1, 0xc2, 0xc3, 0xc6, 0xc8, 0xc9] {
        assert_eq!(refusal(code), firmware(Status::UNSUPPORTED));
    }
    assert_eq!([0x81, 0x85].map(refusal), [firmware(Status::INVALID_PLATFORM_STATE); 2]);
    assert_eq!([0, 0xc4, 0xcc].map(refusal), [firmware(Status::INVALID_COMMAND); 3]);
}

#[test]
fn page_reclaim_takes_back_one_released_page() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let guest = running(vm.cpu(0), 0);
    let page = guest.page(Guest::DATA);
    assert_eq!(l1.command(Command::PAGE_RECLAIM, &address(page)), firmware(Status::INVALID_PAGE_STATE));
    guest.decommission(l1).and(l1.command(Command::PAGE_RECLAIM, &address(page))).unwrap();
    assert_eq!(l1.read(secret_word(page)), Some(0u64));
}

#[test]
fn debug_commands_need_the_debug_policy() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let guest = running(vm.cpu(0), 0);
    let page = guest.page(Guest::DATA);
    assert_eq!(debug(l1, Command::DBG_DECRYPT, [guest.context, page, 33]), firmware(Status::POLICY_FAILURE));
    assert_eq!(debug(l1, Command::DBG_ENCRYPT, [guest.context, 33, page]), firmware(Status::POLICY_FAILURE));
}

#[test]
fn a_debug_policy_opens_that_guests_memory_and_nothing_else() {
    let vm = Vm::default();
    let mut guest = Guest::new(0);
    let l1 = vm.cpu(0);
    guest.policy |= GuestPolicy::DEBUG;
    guest.launch(l1).and(guest.work(l1)).unwrap();
    let page = guest.page(Guest::DATA);
    let other = running(l1, 1).page(Guest::DATA);

    debug(l1, Command::DBG_DECRYPT, [guest.context, page, 33]).unwrap();
    assert_eq!(l1.read(secret_word(33)), Some(Party::Guest(0).secret()));
    l1.write(data_word(33), &77u64);
    debug(l1, Command::DBG_ENCRYPT, [guest.context, 33, page]).unwrap();
    assert_eq!(guest.run(l1, |cpu| cpu.read(data_word(page))), Ok(Some(77u64)));

    let refused = firmware(Status::INVALID_PAGE_STATE);
    assert_eq!(debug(l1, Command::DBG_DECRYPT, [guest.context, guest.page(Guest::VMSA), 33]), Ok(()));
    assert_eq!(debug(l1, Command::DBG_ENCRYPT, [guest.context, 33, guest.page(Guest::VMSA)]), refused);
    for foreign in [other, guest.context] {
        assert_eq!(debug(l1, Command::DBG_DECRYPT, [guest.context, foreign, 33]), refused);
        assert_eq!(debug(l1, Command::DBG_DECRYPT, [guest.context, page, foreign]), refused);
        assert_eq!(debug(l1, Command::DBG_ENCRYPT, [guest.context, foreign, page]), refused);
        assert_eq!(debug(l1, Command::DBG_ENCRYPT, [guest.context, 33, foreign]), refused);
    }
}

#[test]
fn a_window_has_at_most_16_ranges_and_neighbours_merge() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    let give = |page| vm.cpu(0).give(guest.context, page..page + 1);
    guest.create(vm.cpu(0)).unwrap();
    (0..16).rev().try_for_each(|index| give(60 + 2 * index)).unwrap();
    assert_eq!(give(100), svsm(SvsmStatus::INVALID_REQUEST));
    assert!(vm.cpu(0).write(address(100), &0u8));
    assert_eq!((give(61), give(100)), (Ok(()), Ok(())));
}

#[test]
fn a_failed_give_says_where_it_stopped() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    guest.create(vm.cpu(0)).unwrap();
    let give =
        |arguments| vm.cpu(0).call_once(Registers::nested(NestedCall::GIVE_MEMORY, arguments)).unwrap();
    let context = address(guest.context).0;
    let after = give([context, address(guest.context - 3).0, 10]);
    assert_eq!((after.status(), after.rdx, after.r8), (SvsmStatus::INVALID_ADDRESS, context, 7));
    for arguments in
        [[address(33).0, address(50).0, 1], [context, address(50).0 + 1, 1], [context, address(50).0, 0]]
    {
        assert_eq!(give(arguments).status(), SvsmStatus::INVALID_PARAMETER);
    }
}

#[test]
fn a_large_window_moves_in_bounded_steps() {
    let vm = Vm::boot(Options { huge_pages: 4, ..Options::default() });
    let l1 = vm.cpu(0);
    let guest = Guest { more: 512..2560, ..Guest::new(0) };
    l1.validate(guest.more.clone()).unwrap();
    guest.more.clone().for_each(|page| vm.hardware().smash(page));
    guest.load(l1);
    guest.create(l1).and(l1.give(guest.context, guest.base..guest.page(Guest::PAGES))).unwrap();
    let arguments = [address(guest.context).0, address(512).0, 2048];
    let first = l1.call_once(Registers::nested(NestedCall::GIVE_MEMORY, arguments)).unwrap();
    assert_eq!((first.status(), first.rdx, first.r8), (SvsmStatus::INCOMPLETE, address(1536).0, 1024));

    l1.give(guest.context, 1536..2560)
        .and(guest.start(l1))
        .and(guest.update_all(l1))
        .and(guest.finish(l1))
        .unwrap();
    guest.work(l1).and(guest.destroy(l1)).unwrap();
    assert!(guest.more.clone().all(|page| l1.read(data_word(page)) == Some(0u64)));
}

#[test]
fn a_context_that_is_not_ram_has_a_bad_address_and_not_a_bad_state() {
    let vm = Vm::default();
    for page in [vm.svsm_page(), 1 << 30] {
        let outcome = vm.cpu(0).command(Command::GCTX_CREATE, &address(page));
        assert_eq!(outcome, firmware(Status::INVALID_ADDRESS));
    }
}

#[test]
fn the_status_shows_that_a_launch_has_disabled_the_vcek() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let guest = Guest::new(0);
    let finish = LaunchFinish {
        context: address(guest.context),
        flags: FinishFlags::VCEK_DISABLED,
        ..Default::default()
    };
    guest.prepare(l1).and(l1.command(Command::LAUNCH_FINISH, &finish)).unwrap();
    assert_eq!(status(l1, &guest).map(|status| status.vcek_disabled), Ok(1));
}
