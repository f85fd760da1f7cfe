//! The emulator's account of a VM that ends badly, with guests of a few instructions.

use crate::harness::{Folder, tiny_image};
use snp_abi::termination::Termination;

pub fn terminating_image(reason: Termination) -> Vec<u8> {
    let code: [&[u8]; 5] = [
        b"\x66\xb9\x30\x01\x01\xc0", // mov ecx, the GHCB MSR
        b"\x66\xb8",                 // mov eax, the request
        &(reason.to_msr() as u32).to_le_bytes(),
        b"\x66\x31\xd2\x0f\x30", // xor edx, edx; wrmsr
        b"\xf3\x0f\x01\xd9",     // vmgexit
    ];
    tiny_image(&code.concat())
}

#[test]
fn a_termination_request_is_decoded() {
    let folder = Folder::new();
    folder.write("image", terminating_image(Termination::SVSM_NO_AP_CREATION));
    let run = folder.in_l1(&["image", "--trace", "trace"], &[], "true");
    run.exits(1).complains("the SVSM needs the host feature AP Creation (set 7, code 0x2)");
    assert_ne!(folder.text("trace"), "");
}

#[test]
fn a_hang_says_where_each_vcpu_is() {
    let folder = Folder::new();
    folder.write("image", tiny_image(b"\xeb\xfe")); // jmp to itself
    let run = folder.in_l1(&["image", "--smp", "2", "--timeout", "2"], &[], "true");
    run.exits(1).complains("timed out after 2 s\n  vCPU 0 ").complains("\n  vCPU 1 ");
}

#[test]
fn a_halt_for_good_ends_the_vm_at_once() {
    let folder = Folder::new();
    folder.write("image", tiny_image(b"\xf4")); // hlt
    folder.in_l1(&["image"], &[], "true").exits(1).complains("every vCPU has halted").complains("RIP 0xf001");
}
