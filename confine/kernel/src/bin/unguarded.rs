//! A proxy kernel with a deliberate hole, for the test of the RMP masks beneath its page tables.

#![no_std]
#![no_main]

use confine_kernel::{PageTables, hw};
use nested_guest::{Error, Guest};

nested_guest::entry!(main);

fn main(guest: Guest) -> Result<u8, Error> {
    hw::boot(guest, PageTables::WritableCode)
}
