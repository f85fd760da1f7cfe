//! What a PC's firmware, GRUB and Linux measure into which PCR.

pub const ACPI: usize = 1;
/// Option ROMs and other drivers.
pub const DRIVERS: usize = 2;
/// Boot loaders and the kernel.
pub const PROGRAMS: usize = 4;
/// Whether it is on, and its keys.
pub const SECURE_BOOT: usize = 7;
/// GRUB's.
pub const COMMANDS: usize = 8;
/// Those that GRUB reads, and Linux's command line and initrd.
pub const FILES: usize = 9;
