//! How each register that L1 offers a guest may differ from the SVSM's.

use crate::running;
use snp_abi::cpuid::{CpuidFunction, CpuidPage};
use snp_abi::message::MessageType;
use svsm_model::{Channel, Options, Vm};
use zerocopy::{FromBytes, IntoBytes};

/// In each of the SVSM's registers.
const OWN: u32 = 0x8000_0100;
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
    (7, 0, [AT_MOST, FEWER, [0x8000_0110, 0x10], FEWER]),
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
    (0x8000_001f, 0, [[0x9000_0100, 0], SAME, AT_MOST, AT_MOST]),
    (0x8000_0021, 0, [FEWER; 4]),
];

fn function(leaf: u32, subleaf: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> CpuidFunction {
    CpuidFunction { leaf, subleaf, eax, ebx, ecx, edx, ..CpuidFunction::default() }
}

#[test]
fn each_register_is_corrected_by_its_own_rule() {
    let own = Box::leak(Box::new(CpuidPage { count: CASES.len() as u32, ..CpuidPage::default() }));
    for (slot, (leaf, subleaf, _)) in own.functions.iter_mut().zip(CASES) {
        *slot = function(leaf, subleaf, [OWN; 4]);
    }
    let vm = Vm::try_boot(Options::default(), |config| config.cpuid = own).unwrap();
    let l1 = vm.cpu(0);
    let mut channel = Channel::open(&running(l1, 0), l1).unwrap();
    for (leaf, subleaf, outcomes) in CASES {
        for (index, offer) in OFFERS.into_iter().enumerate() {
            let offered = CpuidFunction { reserved: 1, ..function(leaf, subleaf, [offer; 4]) };
            let request = [[1u32, 0, 0, 0].as_bytes(), offered.as_bytes()].concat();
            let response = channel.relay(l1, &channel.seal(MessageType::CPUID_REQUEST, &request)).unwrap();
            let expected = function(leaf, subleaf, outcomes.map(|outcome| outcome[index]));
            assert_eq!(CpuidFunction::read_from_bytes(&response[16..]).unwrap(), expected);
        }
    }
}
