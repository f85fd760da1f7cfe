//! The real crate on the model of the platform. The model's referee checks isolation after every
//! instruction of every test here, on top of what the test itself asserts.

mod attestation;
mod boot;
mod commands;
mod core_protocol;
mod coverage;
mod cpuid;
mod dedicated;
mod deposit;
mod documents;
mod exploration;
mod keyed;
mod launch;
mod messages;
mod nested_run;
mod ownership;
mod parking;
mod passthrough;
mod plain_messages;
mod planes;
mod programs;
mod relocation;
mod running;
mod sealing;
mod states;

use snp_abi::firmware::Status;
use snp_abi::svsm::SvsmStatus;
use svsm_model::{Guest, L1, Refusal};

fn svsm<T>(status: SvsmStatus) -> Result<T, Refusal> {
    Err(Refusal::Svsm(status))
}

fn firmware<T>(status: Status) -> Result<T, Refusal> {
    Err(Refusal::Firmware(status))
}

/// A guest that has run once, and so has a secret in each of its launched pages.
fn running(l1: L1<'_>, number: u64) -> Guest {
    let guest = Guest::new(number);
    guest.launch(l1).unwrap();
    guest.work(l1).unwrap();
    guest
}

/// A machine on which all guests share VMPL2.
fn one_vmpl() -> svsm_model::Vm {
    svsm_model::Vm::boot(svsm_model::Options { guest_vmpls: &[snp_abi::Vmpl::Vmpl2], ..Default::default() })
}
