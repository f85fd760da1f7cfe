//! The emulator judges the firmware, so these tests judge the emulator: tiny guests run the instructions and
//! requests of SEV-SNP on it, and must get what the APM and the GHCB specification say.
//!
//! "Patch N/60" is one of the series "KVM Planes + SEV-SNP Support", as posted on 8 June 2026.

mod guest;
mod program;
mod requests;

mod apic;
mod creation;
mod ghcb;
mod host;
mod nested_run;
mod nested_snp;
mod planes;
mod rmp;
mod scheduling;
mod stubs;
