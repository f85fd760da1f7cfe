//! One vCPU turns a PCI device's registers on and off, while another uses a device that lies behind them.
//!
//! Left to itself, QEMU then sends a few of the second vCPU's 50,000 reads to the wrong device. That is a race, so a
//! broken emulator can pass by luck.

use crate::run::check;
use conformance::layout::IMAGE;
use conformance::{Flag, Guest, Program};
use snp_abi::Vmpl::Vmpl0;
use snp_abi::ghcb::{ExitCode, Field};

/// Devices of q35, and their configuration registers.
const HOST_BRIDGE: u64 = 0;
const WINDOW_BASE: u64 = 0x60;
const SATA: u64 = 0x1f << 3 | 2;
const COMMAND: u64 = 4;
const LAST_BAR: u64 = 0x24;
const MEMORY_ON: u32 = 2;

/// Where OVMF maps the configuration registers.
const WINDOW: u64 = 0xe000_0000;
/// A register that keeps what is written to it.
const IO_APIC_SELECTOR: u64 = 0xfec0_0000;

fn by_port(program: &mut Program, device: u64, register: u64, value: u32) {
    for (port, value) in [(0xcf8, 1 << 31 | device << 8 | register), (0xcfc, value.into())] {
        program.request(ExitCode::IOIO, [port << 16 | 1 << 6, 0], &[(Field::Rax, value)]);
    }
}

#[test]
fn every_read_reaches_its_device() {
    const READS: u32 = 50_000;
    const SUM: u64 = IMAGE.start + 0xf800;
    let mut guest = Guest::new();
    let mut other = guest.add_vcpu();
    by_port(&mut other, HOST_BRIDGE, WINDOW_BASE, WINDOW as u32 | 1);
    by_port(&mut other, SATA, LAST_BAR, 0x8000_0000);
    other.repeat(8000, |other| {
        by_port(other, SATA, COMMAND, MEMORY_ON);
        other.write_register(WINDOW | SATA << 12 | COMMAND, 0);
        other.raise(Flag(0));
    });
    other.rest();
    guest.further.push(other);

    let first = &mut guest.programs[0];
    first.await_flag(Flag(0));
    first.write_register(IO_APIC_SELECTOR, 1);
    first.repeat(READS, |first| {
        first.read_register(IO_APIC_SELECTOR);
        let outcome = first.outcome_of(first.steps.len() - 1);
        // cmp qword [rax], 1; sete al; movzx eax, al; add [rcx], rax
        first.step(
            &[0x48, 0x83, 0x38, 1, 0x0f, 0x94, 0xc0, 0x0f, 0xb6, 0xc0, 0x48, 0x01, 0x01],
            [outcome, SUM, 0],
        );
    });
    first.load(SUM).gives(READS);
    check(&guest.finishes_at(Vmpl0));
}
