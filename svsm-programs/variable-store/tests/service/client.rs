//! What the SVSM's kernel and edk2's driver send, written from edk2's headers and not from the store's structures.

use snp_abi::program::{Mailbox, Operation};
use uefi::{Guid, Status, guid};
use variable_store::{Failure, Service};
use zerocopy::FromZeros;

pub const VARIABLES: Guid = guid!("ed32d533-99e6-4209-9cc0-2d72cdd998a7");
pub const POLICIES: Guid = guid!("da1b0d11-d1a7-46c4-9dc9-f3714875c6eb");
pub const END_OF_DXE: Guid = guid!("02ce967a-dd7e-4ffc-9ee7-810cf0470880");
pub const GLOBAL: Guid = guid!("8be4df61-93ca-11d2-aa0d-00e098032b8c");
pub const DATABASES: Guid = guid!("d719b2cb-3d3a-4596-a3bc-dad00e67656f");
pub const SHIM: Guid = guid!("605dab50-e046-4300-abb6-3dd810dd8b23");
pub const X509: Guid = guid!("a5c059a1-94e4-4aa7-87b5-ab155c2bf072");
pub const SHA384: Guid = guid!("ff3e5307-9fd0-48c9-85f1-8ad56c701e01");

pub const NV: u32 = 1;
pub const BS: u32 = 2;
pub const RT: u32 = 4;
pub const LASTING: u32 = NV | BS | RT;
pub const KEY: u32 = LASTING | 0x20;
pub const APPEND: u32 = 0x40;

pub type Id<'a> = (Guid, &'a str);

pub fn utf16(name: &str) -> Vec<u8> {
    name.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

pub fn number(bytes: &[u8], offset: usize) -> usize {
    usize::from_le_bytes(bytes[offset..][..8].try_into().unwrap())
}

pub fn message(handler: Guid, body: &[u8]) -> Vec<u8> {
    [&handler.to_bytes()[..], &body.len().to_le_bytes(), body].concat()
}

pub fn call(function: u64, payload: &[u8]) -> Vec<u8> {
    message(VARIABLES, &[&function.to_le_bytes(), &[0xee; 8], payload].concat())
}

pub fn access((guid, name): Id, attributes: u32, data: &[u8]) -> Vec<u8> {
    let name = utf16(name);
    let sizes = [data.len().to_le_bytes(), name.len().to_le_bytes()].concat();
    [&guid.to_bytes()[..], &sizes, &attributes.to_le_bytes(), &name, data].concat()
}

pub fn named((guid, name): Id, room: usize) -> Vec<u8> {
    let mut name = utf16(name);
    name.resize(room.max(name.len()), 0);
    [&guid.to_bytes()[..], &room.to_le_bytes(), &name].concat()
}

pub fn policy_call(command: u32, parameters: &[u8]) -> Vec<u8> {
    message(POLICIES, &[&b"VCPC\x01\0\0\0"[..], &command.to_le_bytes(), &[0xee; 8], parameters].concat())
}

/// A policy with a least size, and with a lock while the variable `switch` is 1.
pub fn policy((guid, name): Id, least: u32, switch: Id) -> Vec<u8> {
    let lock = [&switch.0.to_bytes()[..], &[1, 0], &utf16(switch.1)].concat();
    let name = utf16(name);
    let offset = 44 + lock.len() as u16;
    let sizes = [offset + name.len() as u16, offset].map(u16::to_le_bytes).concat();
    let rules = [least, u32::MAX, 0, 0, 3].map(u32::to_le_bytes).concat();
    [&[0, 0, 1, 0][..], &sizes, &guid.to_bytes(), &rules, &lock, &name].concat()
}

/// A signature list.
pub fn list(kind: Guid, entries: &[&[u8]]) -> Vec<u8> {
    let size = 16 + entries[0].len() as u32;
    let sizes = [28 + size * entries.len() as u32, 0, size].map(u32::to_le_bytes).concat();
    let entries = entries.iter().flat_map(|entry| [&[7; 16], *entry].concat());
    kind.to_bytes().into_iter().chain(sizes).chain(entries).collect()
}

/// A key's value behind EFI_VARIABLE_AUTHENTICATION_2.
pub fn update(lists: &[u8]) -> Vec<u8> {
    let pkcs7 = guid!("4aafd29d-68df-49ee-8aa9-347d375665a7").to_bytes();
    [&[0; 16][..], &[27, 0, 0, 0, 0, 2, 0xf1, 0x0e], &pkcs7, b"sig", lists].concat()
}

/// The argument of an image with Secure Boot.
pub fn secure_boot(certificates: &[&[u8]]) -> Vec<u8> {
    let header = [1, certificates.len() as u32].map(u32::to_le_bytes).concat();
    let sized = certificates.iter().flat_map(|der| [&(der.len() as u32).to_le_bytes(), *der].concat());
    header.into_iter().chain(sized).collect()
}

pub struct Vm {
    service: Service,
    mailbox: Box<Mailbox>,
    /// What the kernel last stored.
    pub state: Vec<u8>,
    /// How often it did so since the start.
    pub stores: usize,
}

impl Vm {
    pub fn start(argument: &[u8], state: &[u8]) -> Result<Self, Failure> {
        let mailbox = Box::new(Mailbox::new_zeroed());
        let mut vm = Self { service: Service::new(), mailbox, state: Vec::new(), stores: 0 };
        vm.mailbox.state[..state.len()].copy_from_slice(state);
        vm.mailbox.state_size = state.len() as u32;
        vm.enter(Operation::START, argument)?;
        assert_eq!(std::mem::take(&mut vm.stores), 1);
        Ok(vm)
    }

    pub fn new() -> Self {
        Self::start(&[], &[]).unwrap()
    }

    pub fn reboot(&self) -> Self {
        Self::start(&[], &self.state).unwrap()
    }

    pub fn enter(&mut self, operation: Operation, message: &[u8]) -> Result<(), Failure> {
        self.mailbox.operation = operation;
        self.mailbox.message[..message.len()].copy_from_slice(message);
        self.mailbox.message_size = message.len() as u32;
        self.service.serve(&mut self.mailbox)?;
        let size = std::mem::take(&mut self.mailbox.state_size) as usize;
        if size != 0 {
            self.mailbox.state[..size].clone_into(&mut self.state);
            self.stores += 1;
        }
        Ok(())
    }

    pub fn send(&mut self, message: &[u8]) -> &[u8] {
        self.enter(Operation::REQUEST, message).unwrap();
        assert_eq!(self.mailbox.message_size as usize, message.len());
        &self.mailbox.message[..message.len()]
    }

    pub fn call(&mut self, function: u64, payload: &[u8]) -> (Status, &[u8]) {
        let reply = self.send(&call(function, payload));
        (Status(number(reply, 32)), &reply[40..])
    }

    pub fn register(&mut self, policy: &[u8]) -> Status {
        Status(number(self.send(&policy_call(3, policy)), 36))
    }

    pub fn exit_boot_services(&mut self) {
        assert_eq!(self.call(6, &[]).0, Status::SUCCESS);
    }

    pub fn set(&mut self, id: Id, attributes: u32, data: &[u8]) -> Status {
        self.call(3, &access(id, attributes, data)).0
    }

    #[track_caller]
    pub fn put(&mut self, id: Id, attributes: u32, data: &[u8]) {
        assert_eq!(self.set(id, attributes, data), Status::SUCCESS);
    }

    /// Asks for the size first, as every caller does.
    pub fn get(&mut self, id: Id) -> Option<Vec<u8>> {
        let size = match self.call(1, &access(id, 0, &[])) {
            (Status::NOT_FOUND, _) => return None,
            (Status::BUFFER_TOO_SMALL, reply) => number(reply, 16),
            (other, _) => panic!("{other}"),
        };
        let (status, reply) = self.call(1, &access(id, 0, &vec![0; size]));
        assert_eq!(status, Status::SUCCESS);
        Some(reply[reply.len() - size..].to_vec())
    }

    pub fn names(&mut self) -> Vec<String> {
        let mut names = Vec::new();
        let mut payload = named((Guid::ZERO, ""), 512);
        while let (Status::SUCCESS, reply) = self.call(2, &payload) {
            let units = reply[24..][..number(reply, 16) - 2]
                .as_chunks()
                .0
                .iter()
                .map(|unit| u16::from_le_bytes(*unit));
            names.push(char::decode_utf16(units).map(Result::unwrap).collect());
            payload = [&reply[..16], &512u64.to_le_bytes(), &reply[24..]].concat();
        }
        assert_eq!(self.call(2, &payload).0, Status::NOT_FOUND);
        names
    }

    /// In all, free, and for one variable.
    pub fn space(&mut self, attributes: u32) -> [usize; 3] {
        let (status, reply) = self.call(4, &[&[0; 24][..], &attributes.to_le_bytes(), &[0; 4]].concat());
        assert_eq!(status, Status::SUCCESS);
        [0, 8, 16].map(|offset| number(reply, offset))
    }
}
