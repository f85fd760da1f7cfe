//! #VC, the checks on GHCB requests, and Restricted Injection.

use crate::guest::Guest;
use crate::layout::{FREE, IMAGE, shared};
use crate::program::{RDMSR, header};
use crate::requests::{END_OF_INTERRUPT, NMI, TO_SELF};
use snp_abi::Vmpl;
use snp_abi::ghcb::{ExitCode, Field, Malformed, MsrCode, REPLY_MALFORMED};

const CPUID: [u8; 2] = [0x0f, 0xa2];

pub fn vc_exceptions() -> Guest {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.step(&CPUID, [0; 3]).raises(29, ExitCode::CPUID.0);
    program.step(&[0xec], [0, 0, 0x3f8]).raises(29, ExitCode::IOIO.0);
    program.step(&RDMSR, [0, 0x1b, 0]).raises(29, ExitCode::MSR.0);
    program.step(&[0x0f, 0x01, 0xd9], [0; 3]).raises(29, ExitCode::VMMCALL.0);
    program.load(shared(0x3000_0000)).raises(29, ExitCode::NESTED_PAGE_FAULT.0);
    // SEV, SEV-ES, SNP and Restricted Injection.
    program.step(&RDMSR, [0, 0xc001_0131, 0]).answers(0x27);
    program.msr_request(MsrCode::SEV_INFO_REQUEST.with(0)).answers(0x0002_0001_3300_0001);
    program.msr_request(MsrCode::FEATURES_REQUEST.with(0)).answers(0x37081);
    guest.finishes_at(Vmpl::Vmpl0)
}

pub fn xsaveopt() -> Guest {
    const SET_OSXSAVE: [u8; 3] = [0x0f, 0x22, 0xe0];
    const XSETBV: [u8; 3] = [0x0f, 0x01, 0xd1];
    const XSAVEOPT_AT_RCX: [u8; 3] = [0x0f, 0xae, 0x31];
    let mut guest = Guest::new();
    let area = IMAGE.end - 0x400;
    let program = &mut guest.programs[0];
    program.request(ExitCode::CPUID, [0; 2], &[(Field::Rax, 0xd), (Field::Rcx, 1), (Field::Xcr0, 1)]);
    program.reply(Field::Rax).gives(1u64).of_which_count(1);
    program.step(&SET_OSXSAVE, [0x4_0660, 0, 0]);
    program.step(&XSETBV, [3, 0, 0]);
    program.step(&XSAVEOPT_AT_RCX, [3, area, 0]);
    // MXCSR and its mask.
    program.load(area + 24).gives(0xffff_0000_1f80u64).of_which_count(0xffff_ffff);
    guest.finishes_at(Vmpl::Vmpl0)
}

pub fn valid_bits() -> Guest {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    let whole =
        [&header(ExitCode::CPUID, [0; 2])[..], &[(Field::Rax, 0x8000_001f), (Field::Rcx, 0)]].concat();
    for missing in 0..whole.len() {
        program.raw_request(&[&whole[..missing], &whole[missing + 1..]].concat(), &[]);
        program.reply(Field::ExitInfo1).gives(REPLY_MALFORMED);
        program.reply(Field::ExitInfo2).gives(Malformed::MISSING_INPUT.0);
    }
    program.raw_request(&whole, &[]);
    program.reply(Field::ExitInfo1).gives(0u64);
    program.reply(Field::Rbx).gives(0x4073u64).of_which_count(0x3f);
    program.request(ExitCode(0x8000_1234), [0; 2], &[]);
    program.reply(Field::ExitInfo2).gives(Malformed::INVALID_EVENT.0);
    program.request(ExitCode::MMIO_READ, [0xfec0_0000, 4], &[(Field::Scratch, 0x10_0000)]);
    program.reply(Field::ExitInfo2).gives(Malformed::INVALID_SCRATCH.0);
    guest.finishes_at(Vmpl::Vmpl0)
}

/// From `kvm_get_msr_common` and `kvm_set_msr_common`, which the series leaves as they are.
pub fn unknown_msr() -> Guest {
    const LS_CFG: u64 = 0xc001_1020;
    const SYSCFG: u64 = 0xc001_0010;
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.read_msr(LS_CFG);
    program.is_told_to_raise_gp();
    program.write_msr(LS_CFG, 0);
    program.is_told_to_raise_gp();
    program.read_msr(SYSCFG).gives(0u64);
    program.reply(Field::ExitInfo1).gives(0u64);
    program.write_msr(SYSCFG, 0);
    program.is_told_to_raise_gp();
    guest.finishes_at(Vmpl::Vmpl0)
}

pub fn unregistered_ghcb() -> Guest {
    let mut guest = Guest::new();
    guest.programs[0].report();
    guest.programs[0].msr_request(FREE).never_completes();
    guest.ends_with("a GHCB at 0x400000 that it has not registered")
}

pub fn doorbell() -> Guest {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.enable_apic();
    program.request(ExitCode::HV_DOORBELL, [1, FREE], &[]);
    program.request(ExitCode::HV_IPI, [TO_SELF | 0x31, 0], &[]).raises(28, 0);
    program.load(shared(FREE)).gives(0x8031u64);
    program.store(shared(FREE), 0);
    program.request(ExitCode::HV_IPI, [TO_SELF | 0x32, 0], &[]);
    program.load(shared(FREE)).gives(0u64);
    program.write_msr(END_OF_INTERRUPT, 0).raises(28, 0);
    program.load(shared(FREE)).gives(0x8032u64);
    program.store(shared(FREE), 0);
    program.send(0, NMI).raises(28, 0);
    program.load(shared(FREE)).gives(0x8100u64);
    guest.finishes_at(Vmpl::Vmpl0)
}
