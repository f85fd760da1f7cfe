//! The header of a vsock packet.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const L1_CID: u64 = 2;
/// Each guest is alone with its VMM, so all have the same address.
pub const GUEST_CID: u64 = 3;
pub const STREAM: u16 = 1;
pub const MAX_PAYLOAD: usize = 64 << 10;
pub const MAX_PACKET: usize = Header::SIZE + MAX_PAYLOAD;

/// The flags of a shutdown.
pub const WILL_NOT_RECEIVE: u32 = 1;
pub const WILL_NOT_SEND: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Operation(u16);

impl Operation {
    pub const REQUEST: Self = Self(1);
    pub const RESPONSE: Self = Self(2);
    pub const RESET: Self = Self(3);
    pub const SHUTDOWN: Self = Self(4);
    pub const DATA: Self = Self(5);
    pub const CREDIT_UPDATE: Self = Self(6);
    pub const CREDIT_REQUEST: Self = Self(7);
}

/// What names a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    pub l1: u32,
    pub guest: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Header {
    source_cid: u64,
    pub destination_cid: u64,
    source_port: u32,
    destination_port: u32,
    pub length: u32,
    pub kind: u16,
    pub operation: Operation,
    pub flags: u32,
    /// How much the sender can hold, and how much it has passed on so far.
    pub buffer_size: u32,
    pub forwarded: u32,
}

impl Header {
    pub const SIZE: usize = size_of::<Self>();

    pub fn to_guest(ports: Ports, operation: Operation) -> Self {
        Self {
            source_cid: L1_CID,
            destination_cid: GUEST_CID,
            source_port: ports.l1,
            destination_port: ports.guest,
            kind: STREAM,
            operation,
            ..Self::new_zeroed()
        }
    }

    /// Of a packet from the guest.
    pub fn ports(&self) -> Ports {
        Ports { l1: self.destination_port, guest: self.source_port }
    }
}
