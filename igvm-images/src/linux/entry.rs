//! The guest's first instructions, which check the CPUID page before Linux reads it.
//!
//! That page is not measured, and no AMD-SP checks the hypervisor's leaves in it. Linux picks its
//! paravirtual code by them: as Hyper-V's root partition it calls a page that its host fills, and as any
//! Hyper-V guest it hands over its registers at a panic. So only the board's own leaves may be there.

use super::{Layout, Table};
use nested_guest_abi::board::HYPERVISOR_LEAVES;
use snp_abi::cpuid::{CpuidPage, MAX_FUNCTIONS};
use snp_abi::termination::Termination;
use snp_abi::vmsa::Vmsa;
use std::mem::offset_of;
use zerocopy::IntoBytes;

/// Its arguments are the registers that [`start`] sets. It looks at every slot, whatever the page's count.
const CODE: &[&[u8]] = &[
    &[0x8b, 0x03],                   // slot: mov eax, [rbx]       the leaf
    &[0xa9, 0x00, 0x00, 0xff, 0x7f], //       test eax, 0x7fff0000
    &[0x74, 0x23],                   //       jz next              it is one of the processor's
    &[0x2d, 0x00, 0x00, 0x00, 0x40], //       sub eax, 0x40000000
    &[0x83, 0xf8, 0x02],             //       cmp eax, 2
    &[0x73, 0x22],                   //       jae stop
    &[0xc1, 0xe0, 0x04],             //       shl eax, 4
    &[0x48, 0x8b, 0x53, 0x18],       //       mov rdx, [rbx+24]    its EAX and EBX
    &[0x48, 0x3b, 0x54, 0x05, 0x00], //       cmp rdx, [rbp+rax]
    &[0x75, 0x14],                   //       jne stop
    &[0x48, 0x8b, 0x53, 0x20],       //       mov rdx, [rbx+32]    its ECX and EDX
    &[0x48, 0x3b, 0x54, 0x05, 0x08], //       cmp rdx, [rbp+rax+8]
    &[0x75, 0x09],                   //       jne stop
    &[0x48, 0x83, 0xc3, 0x30],       // next: add rbx, 48
    &[0xe2, 0xce],                   //       loop slot
    &[0x41, 0xff, 0xe0],             //       jmp r8
    &[0xb9, 0x30, 0x01, 0x01, 0xc0], // stop: mov ecx, 0xc0010130  the GHCB MSR
    &[0x44, 0x89, 0xc8],             //       mov eax, r9d
    &[0x31, 0xd2],                   //       xor edx, edx
    &[0x0f, 0x30],                   //       wrmsr
    &[0xf3, 0x0f, 0x01, 0xd9],       //       vmgexit
    &[0xeb, 0xee],                   //       jmp stop
];

/// The leaves to compare with, and then the code.
pub(super) fn page() -> Vec<u8> {
    let leaves: &[[u32; 4]; 2] = &HYPERVISOR_LEAVES;
    [leaves.as_bytes(), &CODE.concat()].concat()
}

/// Makes `kernel`, a VMSA that would enter Linux, pass through the check first.
pub(super) fn start(layout: &Layout, kernel: Vmsa) -> Vmsa {
    let page = layout.table(Table::Entry).0;
    Vmsa {
        rip: page + size_of_val(&HYPERVISOR_LEAVES) as u64,
        rbx: layout.table(Table::Cpuid).0 + offset_of!(CpuidPage, functions) as u64,
        rcx: MAX_FUNCTIONS as u64,
        rbp: page,
        r8: kernel.rip,
        r9: Termination::GUEST_HYPERVISOR.to_msr(),
        ..kernel
    }
}
