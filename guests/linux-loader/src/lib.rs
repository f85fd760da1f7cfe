//! The first code of a Linux guest, and what it agrees on with the builder of its image. See docs/internals/vmm.md.
//!
//! There is no firmware. The loader checks the machine that it finds, leaves in memory all that firmware and a boot
//! loader would, and goes to the kernel's 64-bit entry. This library is the part that touches no hardware.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

extern crate alloc;

mod acpi;
mod boot_params;
mod efi;
mod layout;
mod machine;
#[cfg(test)]
mod tests;

pub use acpi::{board_tables, madt};
pub use efi::{UnacceptedTable, write_unaccepted};
pub use layout::{LINK_ORIGIN, SECOND_LINE, Settings, Table, UNIT};
pub use machine::{Machine, names_only_the_board};

use snp_abi::Page;

/// Gives `write` each page that describes `machine` to Linux, but for [`Table::Unaccepted`].
pub fn describe(machine: &Machine, mut write: impl FnMut(Table, &Page)) {
    write(Table::BootParams, &boot_params::page(machine));
    write(Table::SnpBlob, &boot_params::snp_blob(machine));
    write(Table::Efi, &efi::page(machine));
    write(Table::Acpi, &acpi::page(machine));
}
