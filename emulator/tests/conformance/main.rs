//! The emulator judges the firmware, so these tests judge the emulator: tiny guests run the instructions and
//! requests of SEV-SNP on it, and must get what the APM and the GHCB specification say.
//!
//! The guests that any host can run are the cases in emulator/conformance, which cite KVM's patches.

mod messages;
mod run;

mod blank;
mod cases;
mod chips;
mod faults;
mod host;
mod nested_run;
mod nested_snp;
mod remapping;
mod watchdog;
