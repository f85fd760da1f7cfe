//! The vTPM, as a program of [`snp_abi::program`]. See docs/internals/tpm-engine.md.

#![no_std]
#![deny(missing_docs)]

#[allow(unsafe_code)]
mod sys;

use program_runtime::{Mailbox, fail};
use snp_abi::program::Operation;
use snp_abi::tpm::{EndorsementManifest, MAX_COMMAND, QUOTING_KEY};
use sys::Tpm;
use zerocopy::IntoBytes;

const NULL_HIERARCHY: u32 = 0x4000_0007;
const ENDORSEMENT_HIERARCHY: u32 = 0x4000_000b;

const STARTUP_CLEAR: [u8; 12] = [0x80, 0x01, 0, 0, 0, 12, 0, 0, 0x01, 0x44, 0, 0];
const SUCCESS: [u8; 10] = [0x80, 0x01, 0, 0, 0, 10, 0, 0, 0, 0];

/// Does one operation.
pub fn serve(mailbox: &mut Mailbox) {
    let mut tpm = Tpm::enter(mailbox.milliseconds);
    let mut buffer = [0; MAX_COMMAND];
    let reply: &[u8] = match mailbox.operation {
        Operation::START => {
            tpm.power_on(&mut mailbox.state[..mailbox.state_size as usize]);
            if tpm.execute(&mut { STARTUP_CLEAR }, &mut buffer) != SUCCESS {
                fail();
            }
            &[]
        }
        Operation::REQUEST => tpm.execute(&mut mailbox.message[..mailbox.message_size as usize], &mut buffer),
        Operation::ENDORSEMENT_KEY => {
            let mut template = EndorsementManifest::new([0; 256]);
            tpm.public_key(ENDORSEMENT_HIERARCHY, template.as_mut_bytes(), &mut buffer)
        }
        Operation::QUOTING_KEY => tpm.public_key(NULL_HIERARCHY, &mut { QUOTING_KEY }, &mut buffer),
        _ => fail(),
    };
    mailbox.message[..reply.len()].copy_from_slice(reply);
    mailbox.message_size = reply.len() as u32;
    mailbox.state_size = tpm.save(&mut mailbox.state);
}
