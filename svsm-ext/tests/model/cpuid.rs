//! How each register that L1 offers a guest may differ from the SVSM's.

use crate::running;
use snp_abi::cpuid::{CpuidFunction, CpuidPage};
use snp_abi::message::MessageType;
use svsm_model::{Channel, Options, Vm};
use zerocopy::{FromBytes, IntoBytes};

/// In each of the SVSM's registers.
const OWN: u32 = 0x100;
/// One has every bit, and the other is smaller and has none of those.
const OFFERS: [u32; 2] = [!0, 0xff];

const SAME: [u32; 2] = [OWN, OWN];
const AT_MOST: [u32; 2] = [OWN, 0xff];
const FEWER: [u32; 2] = [OWN, 0];
const FREE: [u32; 2] = OFFERS;

/// A leaf, a subleaf, and what comes of the offers in EAX, EBX, ECX and EDX.
const CASES: [(u32, u32, [[u32; 2]; 4]); 19] = [
    (0, 0, [AT_MOST, SAME, SAME, SAME]),
    // OSXSAVE and the hypervisor's bit.
    (1, 0, [SAME, FREE, [0x8800_0100, 0], FEWER]),
    (4, 1, [FREE, SAME, SAME, SAME]),
    (5, 0, [SAME; 4]),
    (6, 0, [FEWER; 4]),
    // OSPKE.
    (7, 0, [AT_MOST, FEWER, [0x110, 0x10], FEWER]),
    (7, 1, [FEWER; 4]),
    (0xb, 0, [FREE; 4]),
    (0xd, 0, [FEWER, FREE, AT_MOST, FEWER]),
    (0xd, 1, [FEWER, FREE, FEWER, FEWER]),
    (0xd, 2, [SAME; 4]),
    (0x4000_0000, 0, [FREE; 4]),
    (0x8000_0000, 0, [AT_MOST, SAME, SAME, SAME]),
    (0x8000_0001, 0, [SAME, SAME, FEWER, FEWER]),
    (0x8000_0008, 0, [SAME, FEWER, FREE, SAME]),
    (0x8000_001d, 0, [FREE, SAME, SAME, SAME]),
    (0x8000_001e, 0, [FREE; 4]),
    // An SVSM's announcement.
    (0x8000_001f, 0, [[0x1000_0100, 0], SAME, AT_MOST, AT_MOST]),
    (0x8000_0021, 0, [FEWER; 4]),
];

fn function(leaf: u32, subleaf: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> CpuidFunction {
    CpuidFunction { leaf, subleaf, eax, ebx, ecx, edx, ..CpuidFunction::default() }
}

/// What the SVSM makes of each offer, if it has these functions itself.
fn corrector(own: &[CpuidFunction]) -> impl FnMut(CpuidFunction) -> CpuidFunction + use<> {
    let page = Box::leak(Box::new(CpuidPage { count: own.len() as u32, ..CpuidPage::default() }));
    page.functions[..own.len()].copy_from_slice(own);
    let vm = Vm::try_boot(Options::default(), |config| config.cpuid = page).unwrap();
    let mut channel = Channel::open(&running(vm.cpu(0), 0), vm.cpu(0)).unwrap();
    move |offered| {
        let request = [[1u32, 0, 0, 0].as_bytes(), offered.as_bytes()].concat();
        let response = channel.relay(vm.cpu(0), &channel.seal(MessageType::CPUID_REQUEST, &request)).unwrap();
        CpuidFunction::read_from_bytes(&response[16..]).unwrap()
    }
}

#[test]
fn each_register_is_corrected_by_its_own_rule() {
    let mut correct = corrector(&CASES.map(|(leaf, subleaf, _)| function(leaf, subleaf, [OWN; 4])));
    for (leaf, subleaf, outcomes) in CASES {
        for (index, offer) in OFFERS.into_iter().enumerate() {
            let offered = CpuidFunction { reserved: 1, ..function(leaf, subleaf, [offer; 4]) };
            assert_eq!(correct(offered), function(leaf, subleaf, outcomes.map(|outcome| outcome[index])));
        }
    }
}

#[test]
fn the_svsms_own_values_need_no_correction() {
    let own = CASES.map(|(leaf, subleaf, _)| function(leaf, subleaf, [!0; 4]));
    assert_eq!(own.map(corrector(&own)), own);
}
