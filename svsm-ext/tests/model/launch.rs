//! The launch rules of docs/reference/nested-protocol.md.

use crate::{firmware, running, svsm};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{self, SigningKey};
use sha2::{Digest, Sha384};
use snp_abi::cpuid::CpuidPage;
use snp_abi::digest::PageType;
use snp_abi::firmware::{Command, FinishFlags, LaunchFinish, LaunchStart, LaunchUpdate, Status};
use snp_abi::id_block::{CURVE_P384, EcdsaKey, IdAuth, IdBlock};
use snp_abi::nested::{MAX_VCPUS, MemoryMapPage, NestedCall};
use snp_abi::report::{GuestPolicy, KeyInfo, Signature};
use snp_abi::secrets::SecretsPage;
use snp_abi::svsm::SvsmStatus;
use snp_abi::vmsa::{EFER_SVME, SevFeatures, Vmsa};
use snp_abi::{PAGE_SIZE, PageSize, Permissions};
use svsm_model::{Channel, Guest, Refusal, Vm, address, cpuid_page, data_word};
use zerocopy::{FromBytes, IntoBytes};

fn measurement(vm: &Vm, guest: &Guest) -> [u8; 48] {
    Channel::open(guest, vm.cpu(0)).unwrap().report(vm.cpu(0), [0; 64]).unwrap().measurement
}

#[test]
fn the_window_is_given_before_the_start_and_l1_loses_it_at_once() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    let l1 = vm.cpu(0);
    guest.create(l1).unwrap();
    assert_eq!(guest.start(l1), firmware(Status::INVALID_CONFIG));
    guest.give(l1).unwrap();
    assert!(!l1.write(data_word(guest.page(Guest::DATA)), &1u64));
    guest.start(l1).unwrap();
    assert_eq!(l1.give(guest.context, 33..34), svsm(SvsmStatus::INVALID_REQUEST));
}

#[test]
fn a_range_is_launched_as_its_pages_are_and_under_the_same_rules() {
    let launch = |add: &dyn Fn(&Vm, &Guest)| {
        let vm = Vm::default();
        let guest = Guest { more: 500..1030, ..Guest::new(0) };
        guest.prepare(vm.cpu(0)).unwrap();
        add(&vm, &guest);
        guest.finish(vm.cpu(0)).unwrap();
        assert_eq!(
            guest.page_call(vm.cpu(0), NestedCall::LAUNCH_MEMORY, 1029..1030),
            svsm(SvsmStatus::INVALID_REQUEST)
        );
        assert_eq!(measurement(&vm, &guest), guest.true_measurement(&vm));
        guest.true_measurement(&vm)
    };
    let by_page = launch(&|vm, guest| {
        (500..1029).for_each(|page| guest.update(vm.cpu(0), page - guest.base, PageType::NORMAL).unwrap());
    });
    let by_range = launch(&|vm, guest| {
        let add = |pages| guest.page_call(vm.cpu(0), NestedCall::LAUNCH_MEMORY, pages);
        add(500..1029).unwrap();
        for pages in [1028..1030, 499..500, guest.context..guest.context + 1] {
            assert_eq!(add(pages), svsm(SvsmStatus::INVALID_ADDRESS));
        }
    });
    assert_eq!(by_page, by_range);

    let vm = Vm::default();
    let guest = Guest::new(0);
    guest.load(vm.cpu(0));
    guest.open(vm.cpu(0)).unwrap();
    let as_map = guest.page_call(vm.cpu(0), NestedCall::LAUNCH_MEMORY, guest.base..guest.base + 1);
    assert_eq!(as_map, svsm(SvsmStatus::INVALID_REQUEST));
}

#[test]
fn only_unlaunched_pages_of_the_guests_own_window_are_launched() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    let other = Guest::new(1);
    let l1 = vm.cpu(0);
    guest.prepare(l1).and(other.open(l1)).unwrap();
    for page in [33, guest.context, guest.page(Guest::DATA), guest.page(Guest::VMSA), other.base] {
        let update =
            LaunchUpdate::new(address(guest.context), address(page), PageSize::Size4K, PageType::NORMAL);
        assert_eq!(l1.command(Command::LAUNCH_UPDATE, &update), firmware(Status::INVALID_PAGE_STATE));
    }
}

#[test]
fn an_update_carries_no_permissions_and_no_unknown_bits() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    guest.prepare(vm.cpu(0)).unwrap();
    let page = address(guest.page(Guest::UNLAUNCHED));
    let good = LaunchUpdate::new(address(guest.context), page, PageSize::Size4K, PageType::NORMAL);
    let readable = [Permissions::READ, Permissions::empty(), Permissions::empty()];
    let flags = [0, 7 << 1, good.flags | 1 << 4].map(|flags| LaunchUpdate { flags, ..good });
    for update in flags.into_iter().chain([LaunchUpdate { permissions: readable, ..good }]) {
        assert_eq!(vm.cpu(0).command(Command::LAUNCH_UPDATE, &update), firmware(Status::INVALID_PARAM));
    }
}

#[test]
fn nothing_is_open_or_runnable_before_the_finish() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    guest.prepare(vm.cpu(0)).unwrap();
    assert_eq!(guest.work(vm.cpu(0)), svsm(SvsmStatus::INVALID_REQUEST));
    for page in guest.ranges().flatten() {
        assert_eq!(vm.hardware().entry(page).unwrap().permissions[1..], [Permissions::empty(); 3]);
    }
    let vmsa = Vmsa::read_from_bytes(&*vm.hardware().contents(guest.page(Guest::VMSA))).unwrap();
    assert_eq!(vmsa.efer & EFER_SVME, 0);
    guest.finish(vm.cpu(0)).unwrap();
    assert_eq!(
        guest.update(vm.cpu(0), Guest::UNLAUNCHED, PageType::ZERO),
        firmware(Status::INVALID_GUEST_STATE)
    );
}

#[test]
fn the_first_page_is_a_map_of_exactly_the_window() {
    let changes: [fn(&mut MemoryMapPage); 9] = [
        |map| map.tag[0] ^= 1,
        |map| map.version = 2,
        |map| map.range_count = 2,
        |map| map.ranges[0].pages += 1,
        |map| map.ranges[0].pages -= 1,
        |map| map.ranges[5].pages = 1,
        |map| map.calling_area = address(33),
        |map| map.reserved[9] = 1,
        |map| map.debug_only = 2,
    ];
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    for (change, guest) in changes.into_iter().zip((0..).map(Guest::new)) {
        let mut map = guest.memory_map();
        change(&mut map);
        l1.write(address(guest.base), &map);
        guest.open(l1).unwrap();
        assert_eq!(guest.update(l1, Guest::MAP, PageType::NORMAL), firmware(Status::INVALID_PARAM));
    }
    let guest = Guest::new(9);
    guest.load(l1);
    guest.open(l1).unwrap();
    assert_eq!(guest.update(l1, Guest::MAP, PageType::UNMEASURED), firmware(Status::INVALID_PARAM));
    assert_eq!(guest.update(l1, Guest::DATA, PageType::NORMAL), firmware(Status::INVALID_PARAM));
}

#[test]
fn the_measurement_is_of_the_image_as_given_at_either_vmpl() {
    let measure = |earlier_guests, guest: &Guest| {
        let vm = Vm::default();
        (0..earlier_guests).for_each(|number| drop(running(vm.cpu(0), 5 + number)));
        guest.launch(vm.cpu(0)).unwrap();
        assert_eq!(measurement(&vm, guest), guest.true_measurement(&vm));
        guest.true_measurement(&vm)
    };
    let guest = Guest::new(0);
    assert_eq!(measure(0, &guest), measure(1, &guest));
    assert_ne!(measure(0, &guest), measure(0, &Guest { code: 99, ..Guest::new(0) }));
    assert_ne!(measure(0, &guest), measure(0, &Guest { code: guest.code, ..Guest::new(1) }));
}

#[test]
fn large_and_invalid_pages_are_launched_and_come_back_as_they_were_given() {
    let vm = Vm::default();
    let guest = Guest { more: 512..1536, ..Guest::new(0) };
    let l1 = vm.cpu(0);
    l1.validate(512..1024).unwrap();
    l1.write(data_word(700), &7u64);
    guest.prepare(l1).unwrap();
    let update = |page, kind| {
        l1.command(
            Command::LAUNCH_UPDATE,
            &LaunchUpdate::new(address(guest.context), address(page), PageSize::Size2M, kind),
        )
    };
    assert_eq!(update(512, PageType::SECRETS), firmware(Status::INVALID_PAGE_SIZE));
    assert_eq!(update(513, PageType::NORMAL), firmware(Status::INVALID_ADDRESS));
    update(512, PageType::NORMAL).and(update(1024, PageType::NORMAL)).and(guest.finish(l1)).unwrap();
    assert_eq!(
        guest.run(l1, |cpu| [700, 1535].map(|page| cpu.read(data_word(page)))),
        Ok([Some(7u64), Some(0)])
    );
    assert_eq!(measurement(&vm, &guest), guest.true_measurement(&vm));

    guest.destroy(l1).unwrap();
    assert_eq!([700, 1535].map(|page| l1.read(data_word(page))), [Some(0u64), None]);
    assert_eq!(l1.pvalidate(1024, PageSize::Size2M, true), Ok(()));
    assert_eq!(vm.hardware().entry(512).unwrap().size, PageSize::Size2M);
}

#[test]
fn the_svsm_sets_the_vmpl_and_clears_a_real_mode_idt() {
    for (cr0, limit) in [(0x10, 0), (0x11, 0xffff)] {
        let vm = Vm::default();
        let mut guest = Guest::new(0);
        guest.vmsa.cr0 = cr0;
        guest.vmsa.vmpl = 0;
        guest.vmsa.pcpu_id = 5;
        guest.launch(vm.cpu(0)).unwrap();
        let vmsa = Vmsa::read_from_bytes(&*vm.hardware().contents(guest.page(Guest::VMSA))).unwrap();
        assert_eq!((vmsa.vmpl, vmsa.idtr.limit, vmsa.pcpu_id), (2, limit, 0));
    }
}

#[test]
fn sev_features_are_allow_listed() {
    let vm = Vm::default();
    let with = |bit: u32| SevFeatures(1 ^ 1 << bit);
    for bit in 0..64 {
        let mut guest = Guest::new(0);
        guest.vmsa.sev_features = with(bit);
        assert_eq!(guest.launch(vm.cpu(0)), firmware(Status::INVALID_PARAM), "bit {bit}");
        guest.destroy(vm.cpu(0)).unwrap();
    }
}

#[test]
fn a_vmsa_stays_off_2_mib_boundaries() {
    let vm = Vm::default();
    let guest = Guest { base: 512 - Guest::VMSA, ..Guest::new(0) };
    vm.cpu(0).validate(500..520).unwrap();
    assert_eq!(guest.launch(vm.cpu(0)), firmware(Status::INVALID_ADDRESS));
}

#[test]
fn a_launch_needs_a_vcpu_with_a_launched_calling_area() {
    for missing in [Guest::VMSA, Guest::CALLING_AREA] {
        let vm = Vm::default();
        let guest = Guest::new(0);
        let l1 = vm.cpu(0);
        guest.load(l1);
        guest.open(l1).unwrap();
        for (index, kind) in Guest::LAUNCH.into_iter().filter(|(index, _)| *index != missing) {
            guest.update(l1, index, kind).unwrap();
        }
        assert_eq!(guest.finish(l1), firmware(Status::INVALID_CONFIG));
    }
}

#[test]
fn the_secrets_page_is_the_svsms_and_holds_one_fresh_key() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let keys = [(0, 2), (1, 3)].map(|(number, vmpl)| {
        let guest = Guest::new(number);
        l1.write(address(guest.page(Guest::SECRETS)), &[0xeeu8; PAGE_SIZE]);
        guest.launch(l1).unwrap();
        let secrets: SecretsPage =
            guest.run(l1, |cpu| cpu.read(address(guest.page(Guest::SECRETS)))).unwrap().unwrap();
        let mut expected = SecretsPage {
            version: 3,
            fms: 0xa0_0f11,
            svsm_base: address(vm.svsm_page()),
            svsm_size: 0x4000,
            svsm_caa: address(guest.page(Guest::CALLING_AREA)),
            svsm_max_version: 1,
            svsm_guest_vmpl: vmpl as u8,
            ..SecretsPage::default()
        };
        expected.vmpck[vmpl] = secrets.vmpck[vmpl];
        assert_eq!(secrets, expected);
        secrets.vmpck[vmpl]
    });
    assert!(keys[0] != keys[1] && !keys.contains(&[0; 32]));
}

#[test]
fn a_cpuid_page_may_hide_features_but_not_invent_them() {
    type Change = fn(&mut CpuidPage);
    let cases: [(Change, bool); 7] = [
        (|page| page.functions[1].ecx = 0x0f, true),
        (|page| page.functions[2].leaf = 0x4000_0000, true),
        (|page| page.functions[1].ecx = 0x100, false),
        (|page| page.functions[0].eax += 1, false),
        (|page| page.functions[2].ebx = 51, false),
        (|page| page.functions[2].leaf = 0x8000_0005, false),
        (|page| page.count = 65, false),
    ];
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    for ((change, accepted), guest) in cases.into_iter().zip((0..).map(Guest::new)) {
        let mut page = cpuid_page();
        let at = guest.page(Guest::UNLAUNCHED);
        change(&mut page);
        guest.load(l1);
        l1.write(address(at), &CpuidPage { reserved_c10: [0xcc; _], ..page });
        guest.open(l1).and(guest.update_all(l1)).unwrap();
        let result = guest.update(l1, Guest::UNLAUNCHED, PageType::CPUID);
        assert_eq!(result, if accepted { Ok(()) } else { firmware(Status::INVALID_PARAM) });
        assert_eq!(*vm.hardware().contents(at) == page.as_bytes(), accepted);
    }
}

#[test]
fn a_debug_image_launches_only_under_a_policy_that_allows_debugging() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    for (number, policy, outcome) in [(0, 0x30000, firmware(Status::POLICY_FAILURE)), (1, 0xb0000, Ok(()))] {
        let mut guest = Guest::new(number);
        guest.policy = GuestPolicy(policy);
        l1.write(address(guest.base), &MemoryMapPage { debug_only: 1, ..guest.memory_map() });
        guest.open(l1).unwrap();
        assert_eq!(guest.update(l1, Guest::MAP, PageType::NORMAL), outcome);
        assert_eq!(guest.update(l1, Guest::DATA, PageType::NORMAL).is_ok(), outcome.is_ok());
    }
}

#[test]
fn a_policy_that_the_vm_cannot_keep_is_refused() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    let l1 = vm.cpu(0);
    guest.create(l1).and(guest.give(l1)).unwrap();
    let command =
        LaunchStart { context: address(guest.context), policy: guest.policy, ..LaunchStart::default() };
    let start =
        |policy| l1.command(Command::LAUNCH_START, &LaunchStart { policy: GuestPolicy(policy), ..command });
    for policy in [0x10000, 0x30000 | 1 << 26] {
        assert_eq!(start(policy), firmware(Status::INVALID_PARAM));
    }
    for policy in [0x20000, 0x30138, 0x30200, 0x30000 | 1 << 24, 0x30000 | 1 << 25] {
        assert_eq!(start(policy), firmware(Status::POLICY_FAILURE), "{policy:#x}");
    }
    assert_eq!(
        l1.command(Command::LAUNCH_START, &LaunchStart { flags: 1, ..command }),
        firmware(Status::UNSUPPORTED)
    );
    assert_eq!(start(0x30137 | GuestPolicy::SINGLE_SOCKET.0), Ok(()));
}

fn wire_key(key: &SigningKey) -> EcdsaKey {
    let point = key.verifying_key().to_encoded_point(false);
    let Signature { r: x, s: y, .. } = Signature::from_big_endian(point.as_bytes()[1..].try_into().unwrap());
    EcdsaKey { curve: CURVE_P384, x, y, ..EcdsaKey::default() }
}

fn sign(key: &SigningKey, message: &[u8]) -> Signature {
    let signature: ecdsa::Signature = key.sign(message);
    Signature::from_big_endian(signature.to_bytes()[..].try_into().unwrap())
}

#[test]
fn an_id_block_must_match_and_be_signed_and_then_shows_in_reports() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    let l1 = vm.cpu(0);
    guest.prepare(l1).unwrap();
    let [id_key, author_key] = [1, 2].map(|byte| SigningKey::from_slice(&[byte; 48]).unwrap());
    let measurement = guest.true_measurement(&vm);
    let policy = guest.policy;
    let block =
        IdBlock { measurement, family_id: [3; 16], image_id: [4; 16], version: 1, guest_svn: 5, policy };
    let finish = |block: IdBlock, spoil: fn(&mut IdAuth)| -> Result<(), Refusal> {
        let mut auth = IdAuth {
            id_key_algo: 1,
            author_key_algo: 1,
            id_block_signature: sign(&id_key, block.as_bytes()),
            id_key: wire_key(&id_key),
            id_key_signature: sign(&author_key, wire_key(&id_key).as_bytes()),
            author_key: wire_key(&author_key),
            ..IdAuth::default()
        };
        spoil(&mut auth);
        let [context, id_block, id_auth] = [guest.context, 33, 34].map(address);
        assert!(l1.write(id_block, &block) && l1.write(id_auth, &auth));
        let flags = FinishFlags::ID_BLOCK | FinishFlags::AUTHOR_KEY;
        l1.command(
            Command::LAUNCH_FINISH,
            &LaunchFinish { context, id_block, id_auth, flags, host_data: [6; 32] },
        )
    };
    assert_eq!(finish(IdBlock { measurement: [0; 48], ..block }, |_| ()), firmware(Status::BAD_MEASUREMENT));
    assert_eq!(
        finish(IdBlock { policy: policy | GuestPolicy::DEBUG, ..block }, |_| ()),
        firmware(Status::POLICY_FAILURE)
    );
    assert_eq!(finish(IdBlock { version: 2, ..block }, |_| ()), firmware(Status::INVALID_PARAM));
    assert_eq!(finish(block, |auth| auth.id_key.curve = 1), firmware(Status::INVALID_PARAM));
    assert_eq!(finish(block, |auth| auth.id_block_signature.r[0] ^= 1), firmware(Status::BAD_SIGNATURE));
    assert_eq!(finish(block, |auth| auth.id_key_signature.s[0] ^= 1), firmware(Status::BAD_SIGNATURE));
    assert_eq!(finish(block, |auth| auth.author_key.x[0] ^= 1), firmware(Status::BAD_SIGNATURE));
    finish(block, |_| ()).unwrap();

    let report = Channel::open(&guest, l1).unwrap().report(l1, [0; 64]).unwrap();
    assert_eq!(
        (report.family_id, report.image_id, report.guest_svn, report.host_data),
        ([3; 16], [4; 16], 5, [6; 32])
    );
    let digests =
        [&id_key, &author_key].map(|key| <[u8; 48]>::from(Sha384::digest(wire_key(key).as_bytes())));
    assert_eq!(
        ([report.id_key_digest, report.author_key_digest], report.key_info),
        (digests, KeyInfo::AUTHOR_KEY)
    );
}

#[test]
fn the_author_key_flag_means_nothing_without_an_id_block() {
    let vm = Vm::default();
    let guest = Guest::new(0);
    let l1 = vm.cpu(0);
    guest.prepare(l1).unwrap();
    let finish = LaunchFinish {
        context: address(guest.context),
        flags: FinishFlags::AUTHOR_KEY,
        ..Default::default()
    };
    l1.command(Command::LAUNCH_FINISH, &finish).unwrap();
    assert_eq!(Channel::open(&guest, l1).unwrap().report(l1, [0; 64]).unwrap().key_info, KeyInfo::empty());
}

#[test]
fn one_vcpu_too_many_is_refused_and_its_page_stays_unlaunched() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let guest = Guest { more: 200..200 + MAX_VCPUS as u64, ..Guest::new(0) };
    l1.validate(guest.more.clone()).unwrap();
    guest.more.clone().for_each(|page| assert!(l1.write(address(page), &Vmsa::at_reset())));
    guest.prepare(l1).unwrap();
    let update = |page, kind| guest.update(l1, page - guest.base, kind);
    let last = guest.more.end - 1;
    (guest.more.start..last).for_each(|page| update(page, PageType::VMSA).unwrap());
    assert_eq!(update(last, PageType::VMSA), firmware(Status::RESOURCE_LIMIT));
    assert_eq!(update(last, PageType::NORMAL), Ok(()));
}
