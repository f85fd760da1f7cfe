//! The engine's operations, and TPM commands as Part 3 of the TPM 2.0 Library specifies them.

use crate::sys::Process;
use artifacts::{Cache, bare_metal_elf};
use snp_abi::program::Operation;
use snp_abi::tpm::MAX_COMMAND;
use std::sync::LazyLock;

pub const OWNER: u32 = 0x4000_0001;
pub const NULL: u32 = 0x4000_0007;
pub const ENDORSEMENT: u32 = 0x4000_000b;
pub const PLATFORM: u32 = 0x4000_000c;
const PASSWORD_SESSION: u32 = 0x4000_0009;

pub const EVICT_CONTROL: u32 = 0x120;
pub const CHANGE_EPS: u32 = 0x124;
pub const HIERARCHY_CHANGE_AUTH: u32 = 0x129;
pub const NV_DEFINE_SPACE: u32 = 0x12a;
pub const CREATE_PRIMARY: u32 = 0x131;
pub const NV_INCREMENT: u32 = 0x134;
pub const NV_WRITE: u32 = 0x137;
pub const SELF_TEST: u32 = 0x143;
pub const SHUTDOWN: u32 = 0x145;
pub const NV_READ: u32 = 0x14e;
pub const QUOTE: u32 = 0x158;
pub const FLUSH_CONTEXT: u32 = 0x165;
pub const VERIFY_SIGNATURE: u32 = 0x177;
pub const GET_CAPABILITY: u32 = 0x17a;
pub const GET_TEST_RESULT: u32 = 0x17c;
pub const PCR_READ: u32 = 0x17e;
pub const READ_CLOCK: u32 = 0x181;
pub const PCR_EXTEND: u32 = 0x182;

pub fn elf(binary: &str) -> Vec<u8> {
    bare_metal_elf(&Cache::open().unwrap(), "tpm-engine", binary).unwrap()
}

pub static ENGINE: LazyLock<Vec<u8>> = LazyLock::new(|| elf("tpm-engine"));

pub fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(bytes[..4].try_into().unwrap())
}

/// A TPM2B.
pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// With a password, it has one session.
pub fn command(code: u32, handles: &[u32], password: Option<&[u8]>, parameters: &[u8]) -> Vec<u8> {
    let mut body = Vec::from_iter(handles.iter().flat_map(|handle| handle.to_be_bytes()));
    if let Some(password) = password {
        let session = [&PASSWORD_SESSION.to_be_bytes()[..], &[0; 3], &sized(password)].concat();
        body.extend((session.len() as u32).to_be_bytes());
        body.extend(session);
    }
    body.extend(parameters);
    let tag = [0x80, if password.is_some() { 2 } else { 1 }];
    [&tag[..], &(body.len() as u32 + 10).to_be_bytes(), &code.to_be_bytes(), &body].concat()
}

pub fn create_primary(hierarchy: u32, template: &[u8]) -> Vec<u8> {
    command(CREATE_PRIMARY, &[hierarchy], Some(b""), &[sized(&[0; 4]), sized(template), vec![0; 6]].concat())
}

/// An index that its own password and the owner can read and write.
pub fn define_index(index: u32, size: u16, password: &[u8], policy: &[u8]) -> Vec<u8> {
    let hash = [0, if policy.len() == 64 { 0x0d } else { 0x0b }];
    let public =
        [&index.to_be_bytes()[..], &hash, &[0, 6, 0, 6], &sized(policy), &size.to_be_bytes()].concat();
    command(NV_DEFINE_SPACE, &[OWNER], Some(b""), &[sized(password), sized(&public)].concat())
}

pub struct Tpm {
    process: Process,
    /// What the kernel would have stored.
    pub state: Vec<u8>,
    pub milliseconds: u64,
}

impl Tpm {
    pub fn boot(state: &[u8]) -> Self {
        Self::start(&ENGINE, state).unwrap()
    }

    /// The error is the signal that ended the program.
    pub fn start(elf: &[u8], state: &[u8]) -> Result<Self, i32> {
        let mut tpm = Self { process: Process::new(elf), state: Vec::new(), milliseconds: 0 };
        let mailbox = tpm.process.mailbox();
        mailbox.state[..state.len()].copy_from_slice(state);
        mailbox.state_size = state.len() as u32;
        tpm.operate(Operation::START, &[])?;
        assert!(!tpm.state.is_empty());
        Ok(tpm)
    }

    pub fn operate(&mut self, operation: Operation, message: &[u8]) -> Result<Vec<u8>, i32> {
        let mailbox = self.process.mailbox();
        mailbox.milliseconds = self.milliseconds;
        mailbox.operation = operation;
        mailbox.message[..message.len()].copy_from_slice(message);
        mailbox.message_size = message.len() as u32;
        self.process.enter()?;
        let mailbox = self.process.mailbox();
        let state = &mut mailbox.state[..std::mem::take(&mut mailbox.state_size) as usize];
        if !state.is_empty() {
            self.state = state.to_vec();
            state.fill(0xee);
        }
        Ok(mailbox.message[..mailbox.message_size as usize].to_vec())
    }

    pub fn key(&mut self, operation: Operation) -> Vec<u8> {
        self.operate(operation, &[]).unwrap()
    }

    /// What follows the header, or the response code.
    pub fn send(&mut self, command: &[u8]) -> Result<Vec<u8>, u32> {
        let response = self.operate(Operation::REQUEST, command);
        let response = response.unwrap_or_else(|signal| panic!("signal {signal} for {command:02x?}"));
        assert!(response.len() <= MAX_COMMAND && number(&response[2..]) as usize == response.len());
        match number(&response[6..]) {
            0 => Ok(response[10..].to_vec()),
            // TPM_RC_RETRY follows the first use of a password in each boot.
            0x922 => self.send(command),
            code => Err(code),
        }
    }

    /// A command with no session, which must succeed.
    pub fn ask(&mut self, code: u32, parameters: &[u8]) -> Vec<u8> {
        self.send(&command(code, &[], None, parameters)).unwrap()
    }

    /// A command with an empty password, which must succeed.
    pub fn order(&mut self, code: u32, handles: &[u32], parameters: &[u8]) -> Vec<u8> {
        self.send(&command(code, handles, Some(b""), parameters)).unwrap()
    }

    /// Returns the handle and the TPMT_PUBLIC.
    pub fn create_primary(&mut self, hierarchy: u32, template: &[u8]) -> (u32, Vec<u8>) {
        let response = self.send(&create_primary(hierarchy, template)).unwrap();
        let size = usize::from(u16::from_be_bytes([response[8], response[9]]));
        (number(&response), response[10..][..size].to_vec())
    }

    /// The items of a capability, after their count.
    pub fn capability(&mut self, capability: u32, first: u32, count: u32) -> Vec<u8> {
        self.ask(GET_CAPABILITY, [capability, first, count].map(u32::to_be_bytes).as_flattened())[9..]
            .to_vec()
    }

    pub fn property(&mut self, property: u32) -> u32 {
        number(&self.capability(6, property, 1)[4..])
    }

    /// PCR 0 of the SHA-256 bank.
    pub fn pcr(&mut self) -> [u8; 32] {
        *self.ask(PCR_READ, &[0, 0, 0, 1, 0, 0x0b, 3, 1, 0, 0]).last_chunk().unwrap()
    }
}
