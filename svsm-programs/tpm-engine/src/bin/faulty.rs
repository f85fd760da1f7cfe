//! An engine with a deliberate wild read, so that tests can show what a flaw in libtpms would reach. Never shipped.

#![no_std]
#![no_main]

use program_runtime::Mailbox;
use snp_abi::program::Operation;

program_runtime::program!(serve, heap = 0);

/// The header of the vendor command 0x20000001. A big-endian address follows it.
const READ: [u8; 10] = [0x80, 0x01, 0, 0, 0, 18, 0x20, 0, 0, 0x01];
/// The 32 bytes at that address follow it.
const SUCCESS: [u8; 10] = [0x80, 0x01, 0, 0, 0, 42, 0, 0, 0, 0];

fn serve(mailbox: &mut Mailbox) {
    let message = &mailbox.message[..mailbox.message_size as usize];
    match message.strip_prefix(&READ).and_then(|address| address.try_into().ok()) {
        Some(address) if mailbox.operation == Operation::REQUEST => {
            let bytes = sys::read(u64::from_be_bytes(address));
            mailbox.message[..10].copy_from_slice(&SUCCESS);
            mailbox.message[10..42].copy_from_slice(&bytes);
            mailbox.message_size = 42;
        }
        _ => tpm_engine::serve(mailbox),
    }
}

#[allow(unsafe_code)]
mod sys {
    pub fn read(address: u64) -> [u8; 32] {
        let mut bytes = [0; 32];
        // SAFETY: it writes only `bytes`. An address that the program may not read ends the program.
        unsafe {
            core::arch::asm!(
                "rep movsb",
                inout("rsi") address => _,
                inout("rdi") bytes.as_mut_ptr() => _,
                inout("rcx") bytes.len() => _,
                options(nostack, preserves_flags),
            );
        }
        bytes
    }
}
