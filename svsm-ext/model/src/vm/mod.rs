//! One boot of the SVSM.
//!
//! RAM starts with 2 MiB of 4 KiB pages, whose first [`Vm::VALID`] are valid. The rest is 2 MiB pages. The
//! SVSM lies above it, in a range that the host falsely lists as RAM too.

mod chip;
mod guest_cpu;
mod l1;
mod nested_snp;
mod platform;
mod programs;

pub use guest_cpu::GuestCpu;
pub use l1::L1;
pub use platform::{CERTIFICATES, COPY_PROTOCOL, Event, Operation, cpuid_page};
pub use programs::Replies;

use crate::{Hardware, Party, Signing, address, frame};
use platform::{Cpu, OUTER_POLICY};
use rand_chacha::ChaCha8Rng;
use rand_core::SeedableRng;
use rmp::SystemPage;
use snp_abi::firmware::Command;
use snp_abi::report::{GuestPolicy, TcbVersion};
use snp_abi::vmsa::Vmsa;
use snp_abi::{PageSize, Vmpl};
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use svsm_ext::{Boot, BootError, Config, Svsm};

const SVSM_PAGES: u64 = 4;

/// The machine to boot.
#[derive(Clone)]
pub struct Options {
    /// The number of 4 KiB pages. It is 512 if there are 2 MiB pages, and at least 200.
    pub small_pages: u64,
    /// The number of 2 MiB pages.
    pub huge_pages: u64,
    /// At most 4.
    pub cpus: u32,
    /// The spare ones. L1 is at VMPL1.
    pub guest_vmpls: &'static [Vmpl],
    /// How often the host runs a guest in one entry into VMPL0. Then it refuses, which ends a bound CPU's loop.
    pub turns: u32,
    /// The heap that page records may take after boot.
    pub record_heap: Option<usize>,
    /// For the hardware's random numbers.
    pub seed: u64,
    /// Stands for the SVSM's measurement.
    pub svsm_version: u8,
    /// The SVSM's ID block, if it has one.
    pub svsm_signing: Option<Signing>,
    /// The policy that the SVSM was launched with.
    pub policy: GuestPolicy,
    /// The platform's committed TCB.
    pub tcb: TcbVersion,
    /// Whether the host lets the VM have `keyed` guests.
    pub nested_snp: bool,
    /// The TPM and the variable store, if the image has them.
    pub programs: Option<Replies>,
}

impl Default for Options {
    fn default() -> Self {
        let guest_vmpls = &[Vmpl::Vmpl2, Vmpl::Vmpl3];
        Self {
            small_pages: 512,
            huge_pages: 2,
            cpus: 2,
            guest_vmpls,
            turns: 3,
            record_heap: None,
            seed: 0,
            svsm_version: 1,
            svsm_signing: None,
            policy: OUTER_POLICY,
            tcb: TcbVersion::default(),
            nested_snp: false,
            programs: None,
        }
    }
}

impl Options {
    fn svsm_page(&self) -> u64 {
        self.small_pages + 512 * self.huge_pages
    }
}

/// A kind of call that the SVSM has carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the fields say what they name")]
pub enum Success {
    /// RAX has the protocol and the call.
    Call { rax: u64, by_guest: bool },
    /// A firmware command.
    Command { command: Command, is_keyed: bool },
}

/// The hardware, with the real `svsm-ext` on it.
pub struct Vm {
    hardware: Mutex<Hardware>,
    pub(crate) svsm: OnceLock<Svsm>,
    pub(crate) options: Options,
    pub(crate) random: Mutex<ChaCha8Rng>,
    amd_sp_answers: AtomicBool,
    pub(crate) successes: Mutex<BTreeSet<Success>>,
}

impl Default for Vm {
    fn default() -> Self {
        Self::boot(Options::default())
    }
}

impl Vm {
    /// The pages below this number are valid at boot.
    pub const VALID: u64 = 128;
    /// The first page that L1's CPUs leave free.
    pub const FREE: u64 = 32;

    /// Boots the SVSM, and has L1 make a vCPU for each further CPU.
    pub fn boot(options: Options) -> Self {
        let vm = Self::try_boot(options, |_| ()).unwrap();
        for cpu in 1..vm.options.cpus {
            let L1 { vmsa, calling_area, .. } = vm.cpu(cpu);
            vm.cpu(0).create_vcpu(vmsa, calling_area, cpu, &Vmsa { vmpl: 1, ..Vmsa::at_reset() }).unwrap();
        }
        vm
    }

    /// Boots the first CPU, with a configuration that `change` may spoil.
    pub fn try_boot(options: Options, change: impl FnOnce(&mut Config<'_>)) -> Result<Self, BootError> {
        let svsm = options.svsm_page();
        let mut hardware = Hardware::new((svsm + SVSM_PAGES) as usize, 512..svsm as usize);
        let calling_area = l1::own_page(0, l1::CALLING_AREA);
        let vmsa = svsm + 1;
        for page in (svsm..svsm + SVSM_PAGES).chain([calling_area]) {
            hardware.rmp.launch(SystemPage(page as usize), frame(page), PageSize::Size4K, false).unwrap();
            hardware.note_validated(frame(page), SystemPage(page as usize));
        }
        hardware.zero(frame(calling_area)).unwrap();
        hardware.referee.owners[svsm as usize..].fill(Party::Svsm);
        hardware.referee.forbidden =
            (svsm..svsm + SVSM_PAGES).filter(|&page| page != vmsa).map(frame).collect();

        let vm = Self {
            hardware: Mutex::new(hardware),
            svsm: OnceLock::new(),
            random: Mutex::new(ChaCha8Rng::seed_from_u64(options.seed)),
            amd_sp_answers: AtomicBool::new(true),
            successes: Mutex::default(),
            options,
        };
        let platform = Cpu::new(&vm, 0, &|| Party::L1, &|_| ());
        let apic_ids: Vec<_> = (0..vm.options.cpus).collect();
        let mut config = Config {
            l1_vmpl: Vmpl::Vmpl1,
            guest_vmpls: vm.options.guest_vmpls,
            c_bit: 47,
            svsm: address(svsm)..address(svsm + SVSM_PAGES),
            ram: &[address(100)..address(svsm + SVSM_PAGES), address(0)..address(200)],
            firmware: &[address(0)..address(Self::VALID)],
            apic_ids: &apic_ids,
            cpuid: &cpuid_page(),
        };
        change(&mut config);
        let mut boot = Boot::new(&platform, &config)?;
        boot.grant_zeroed(address(0)..address(calling_area))?;
        boot.grant_launched(address(calling_area)..address(calling_area + 1))?;
        boot.grant_zeroed(address(calling_area + 1)..address(Self::VALID))?;
        if let Some(bytes) = vm.options.record_heap {
            boot.limit_record_heap(bytes);
        }
        let _ = vm.svsm.set(boot.finish(frame(vmsa), &Vmsa::at_reset(), frame(calling_area))?);
        vm.hardware().planes.put(0, Vmpl::Vmpl1, vmsa);
        Ok(vm)
    }

    /// The first page of the SVSM's memory. The next is L1's boot VMSA.
    pub fn svsm_page(&self) -> u64 {
        self.options.svsm_page()
    }

    fn note(&self, success: Success) {
        self.successes.lock().unwrap().insert(success);
    }

    /// Locks it. Drop the guard before the next call of the SVSM.
    pub fn hardware(&self) -> MutexGuard<'_, Hardware> {
        // The SVSM flushes while a failed check unwinds through it.
        self.hardware.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// L1, on one of its CPUs.
    pub fn cpu(&self, apic_id: u32) -> L1<'_> {
        let vmsa = if apic_id == 0 { self.svsm_page() + 1 } else { l1::own_page(apic_id, l1::VMSA) };
        L1 { vm: self, apic_id, vmsa, calling_area: l1::own_page(apic_id, l1::CALLING_AREA), hook: &|_| () }
    }

    /// Makes the host drop, or pass on again, the SVSM's requests to the AMD-SP.
    pub fn set_amd_sp_answers(&self, answers: bool) {
        self.amd_sp_answers.store(answers, Ordering::Relaxed);
    }
}
