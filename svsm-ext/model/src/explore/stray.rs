//! What a dishonest or broken L1 does: any call, on any page, at any time.

use super::Explorer;
use crate::{Guest, L1, Refusal, Registers, Vm, address};
use snp_abi::digest::PageType;
use snp_abi::firmware::{Command, DebugCommand, LaunchUpdate};
use snp_abi::nested::{NestedCall, PROTOCOL};
use snp_abi::svsm::{ATTEST_PROTOCOL, AttestCall, CORE_PROTOCOL, CoreCall, call_id};
use snp_abi::vmsa::Vmsa;
use snp_abi::{tpm, uefi};
use zerocopy::IntoBytes;

impl Explorer<'_, '_> {
    /// An address, a count or noise. Never one of the pages that L1's CPUs work in.
    pub(super) fn argument(&self) -> u64 {
        let page = address(self.page()).0;
        let value = match self.choices.below(16) {
            0..=7 => page,
            8 => page + self.choices.pick(&[1, 8, 0xff8, 0xfff]),
            9 => page | 1 << self.choices.pick(&[47, 51, 63]),
            10 => !self.choices.below(2) << self.choices.pick(&[0, 3, 12]),
            11 => self.choices.word(),
            12 => return self.choices.below(9),
            13 => return self.choices.pick(&[512, 0x30000, 1 << 32 | 1]) & !0x1000,
            _ => return 0,
        };
        value.max(address(Vm::FREE).0)
    }

    /// Mostly a named one, from `first` on.
    fn code(&self, first: u32, is_named: impl Fn(u32) -> bool) -> u32 {
        let named = (first..first + 0x80).filter(|&number| is_named(number));
        self.choices.pick(&named.chain([first + 0x7f, !0]).collect::<Vec<_>>())
    }

    pub(super) fn stray_registers(&self) -> Registers {
        let rare = self.choices.pick(&[tpm::PROTOCOL, uefi::PROTOCOL, 5]);
        let protocol =
            self.choices.pick(&[CORE_PROTOCOL, PROTOCOL, ATTEST_PROTOCOL, CORE_PROTOCOL, PROTOCOL, rare]);
        let call = match protocol {
            PROTOCOL => self.code(0, |number| NestedCall(number).name().is_some()),
            _ => self.choices.below(9) as u32,
        };
        Registers::new(protocol, call, std::array::from_fn(|_| self.argument()))
    }

    pub(super) fn stray(&self, l1: L1<'_>) -> Result<(), Refusal> {
        let page = self.page();
        let context = self.slot().guest.context;
        match self.choices.below(27) {
            0..=3 => l1.pvalidate(page, self.size_for(page), !self.choices.one_in(2)),
            4 => {
                let vmpl = self.choices.pick(&[1, 1, 0, 2, 3]);
                // The APIC id of a CPU that never calls.
                l1.create_vcpu(page, self.page(), 2, &Vmsa { vmpl, ..Vmsa::at_reset() })
            }
            5 => l1.delete_vcpu(page),
            6 => l1.give(context, page..page + self.choices.pick(&[1, 2, 512])),
            7 => l1.take(page..page + self.choices.pick(&[1, 8, 512])),
            8 => {
                let kind = PageType(self.choices.below(8) as u8);
                l1.command(
                    Command::LAUNCH_UPDATE,
                    &LaunchUpdate::new(address(context), address(page), self.size_for(page), kind),
                )
            }
            9 => {
                let [context, source, destination] = [context, page, self.page()].map(address);
                let command = self.choices.pick(&[Command::DBG_DECRYPT, Command::DBG_ENCRYPT]);
                l1.command(command, &DebugCommand { context, source, destination })
            }
            10 => match self.choices.one_in(2) {
                true => l1.deposit(page, self.size_for(page)),
                false => l1.withdraw().map(drop),
            },
            11 => {
                let guest = &self.slot().guest;
                guest.run_vcpu(l1, self.choices.below(Guest::PAGES), |cpu| self.guest_program(cpu))
            }
            12 | 13 => self.stray_command(l1, context),
            14 => self.stray_attestation(l1),
            15 | 16 => self.stray_call(l1),
            17 => {
                let call = self.choices.pick(&[
                    NestedCall::SHARE_MEMORY,
                    NestedCall::UNSHARE_MEMORY,
                    NestedCall::LAUNCH_MEMORY,
                ]);
                self.slot().guest.page_call(l1, call, page..page + self.choices.pick(&[1, 2, 512]))
            }
            18 => {
                let call = self.choices.pick(&[
                    NestedCall::ACQUIRE_VCPU,
                    NestedCall::SERVE_VCPU,
                    NestedCall::RELEASE_VCPU,
                    NestedCall::BEGIN_RUN,
                    NestedCall::END_RUN,
                ]);
                self.slot().guest.vcpu_call(l1, call, self.choices.pick(&[Guest::VMSA, Guest::UNLAUNCHED]))
            }
            25.. => self.confine(l1, &self.slot().guest),
            22..25 => self.stray_dedication(l1, self.slot()),
            19 => {
                l1.enter_svsm();
                Ok(())
            }
            _ => {
                self.meddle(page);
                Ok(())
            }
        }
    }

    fn stray_command(&self, l1: L1<'_>, context: u64) -> Result<(), Refusal> {
        let mut buffer: [u64; 8] = std::array::from_fn(|index| if index < 4 { self.argument() } else { 0 });
        if !self.choices.one_in(4) {
            buffer[0] = address(context).0;
        }
        l1.command(Command(self.code(0x80, |number| Command(number).name().is_some())), &buffer)
    }

    fn stray_attestation(&self, l1: L1<'_>) -> Result<(), Refusal> {
        let mut request = l1.attest_request();
        let word = self.choices.below(11) as usize * 8;
        self.argument().write_to_prefix(&mut request.as_mut_bytes()[word..]).unwrap();
        l1.attest(AttestCall(self.choices.below(3) as u32), &request).map(drop)
    }

    /// Any registers, with a list of any entries at the address in RCX.
    fn stray_call(&self, l1: L1<'_>) -> Result<(), Refusal> {
        let mut registers = self.stray_registers();
        let is = |protocol, call| registers.rax == call_id(protocol, call);
        // The model follows commands only in their usual buffer, and keeps its own vCPUs and CPUs as they are.
        let unfollowed = is(PROTOCOL, NestedCall::COMMAND.0)
            || is(CORE_PROTOCOL, CoreCall::REMAP_CA.0)
            || (is(PROTOCOL, NestedCall::BIND_CPU.0) && registers.r8 < 2)
            || (is(CORE_PROTOCOL, CoreCall::CREATE_VCPU.0) && (registers.r8 as u32) < 2);
        if unfollowed {
            registers.rcx |= 1 << 47;
        } else if self.choices.one_in(2) {
            let entries = [(); 3].map(|()| address(self.page()).0 | self.choices.below(32));
            l1.write(
                address(l1.buffer()),
                &[self.choices.below(5) | self.choices.below(3) << 16, entries[0], entries[1], entries[2]],
            );
            registers.rcx = address(l1.buffer()).0;
        }
        l1.call_once(registers).map(drop)
    }
}
