//! The messages of edk2's `SmmVariableCommon.h` and `VarCheckPolicyMmi.h`. Each reply overwrites its request.

use crate::store::{Phase, Store};
use crate::{name, quota};
use snp_abi::program::MAX_MESSAGE;
use snp_abi::uefi::MmHeader;
use uefi::{Guid, Status};
use virtfw_libefi::efivar::types::EfiVarId;
use virtfw_libefi::guids;
use virtfw_varstore::mm::policy::policy_request;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const GET_VARIABLE: u64 = 1;
const GET_NEXT_VARIABLE_NAME: u64 = 2;
const SET_VARIABLE: u64 = 3;
const QUERY_VARIABLE_INFO: u64 = 4;
const READY_TO_BOOT: u64 = 5;
const EXIT_BOOT_SERVICE: u64 = 6;
const LOCK_VARIABLE: u64 = 8;
const GET_PAYLOAD_SIZE: u64 = 11;

const POLICY_IS_ENABLED: u32 = 2;
const POLICY_REGISTER: u32 = 3;
const POLICY_LOCK: u32 = 5;

/// SMM_VARIABLE_COMMUNICATE_HEADER.
#[derive(FromBytes, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
struct Call {
    function: U64,
    status: U64,
}

/// SMM_VARIABLE_COMMUNICATE_ACCESS_VARIABLE. The name and the data follow.
#[derive(FromBytes, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
struct Access {
    guid: [u8; 16],
    data_size: U64,
    name_size: U64,
    attributes: U32,
}

/// SMM_VARIABLE_COMMUNICATE_GET_NEXT_VARIABLE_NAME, which a lock uses too. The room for a name follows.
#[derive(FromBytes, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
struct Named {
    guid: [u8; 16],
    name_size: U64,
}

/// SMM_VARIABLE_COMMUNICATE_QUERY_VARIABLE_INFO.
#[derive(FromBytes, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
struct Query {
    total: U64,
    free: U64,
    largest_variable: U64,
    attributes: U32,
}

/// VAR_CHECK_POLICY_COMM_HEADER.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PolicyCall {
    signature: [u8; 4],
    revision: U32,
    command: U32,
    status: U64,
}

const MAX_PAYLOAD: usize = MAX_MESSAGE - size_of::<MmHeader>() - size_of::<Call>();
const _: () = assert!(quota::MAX_VARIABLE == MAX_PAYLOAD - size_of::<Access>());

/// Answers a message. One for another handler, or too short to hold a status, stays as it is.
pub fn serve(store: &mut Store, message: &mut [u8]) {
    let Ok((header, _)) = MmHeader::read_from_prefix(message) else { return };
    let body = message.get_mut(size_of::<MmHeader>()..).and_then(|rest| rest.get_mut(..header.size as usize));
    let Some(body) = body else { return };
    match Guid::from_bytes(header.guid) {
        guids::EfiSmmVariableProtocol => {
            if let Ok((call, payload)) = split::<Call>(body) {
                call.status = code(variable_call(store, call.function.get(), payload));
            }
        }
        guids::VarCheckPolicyLibMmiHandler => {
            let result = policy_call(store, body);
            if let Ok((call, _)) = split::<PolicyCall>(body) {
                call.status = code(result);
            }
        }
        guids::EfiEndOfDxeEventGroup | guids::EfiEventReadyToBoot => store.reach(Phase::Boot),
        guids::EfiEventExitBootServices => store.reach(Phase::Runtime),
        _ => {}
    }
}

fn code(result: Result<(), Status>) -> U64 {
    wide(result.err().unwrap_or(Status::SUCCESS).0)
}

fn wide(value: usize) -> U64 {
    U64::new(value as u64)
}

fn split<T: FromBytes + IntoBytes + KnownLayout + Unaligned>(
    bytes: &mut [u8],
) -> Result<(&mut T, &mut [u8]), Status> {
    T::mut_from_prefix(bytes).map_err(|_| Status::INVALID_PARAMETER)
}

/// Takes `size` bytes off the front.
fn take<'a>(bytes: &mut &'a mut [u8], size: U64) -> Result<&'a mut [u8], Status> {
    bytes.split_off_mut(..size.get() as usize).ok_or(Status::INVALID_PARAMETER)
}

fn id(guid: [u8; 16], name: &[u8]) -> Result<EfiVarId, Status> {
    name::parse(guid, name).ok_or(Status::INVALID_PARAMETER)
}

fn variable_call(store: &mut Store, function: u64, payload: &mut [u8]) -> Result<(), Status> {
    match function {
        GET_VARIABLE | SET_VARIABLE => {
            let (access, mut rest) = split::<Access>(payload)?;
            let id = id(access.guid, take(&mut rest, access.name_size)?)?;
            let data = take(&mut rest, access.data_size)?;
            if function == SET_VARIABLE {
                return store.set(id, access.attributes.get().into(), data);
            }
            let variable = store.get(&id)?;
            access.attributes = variable.attr().into_bits().into();
            access.data_size = wide(variable.data().len());
            data.get_mut(..variable.data().len())
                .ok_or(Status::BUFFER_TOO_SMALL)?
                .copy_from_slice(variable.data());
        }
        GET_NEXT_VARIABLE_NAME => {
            let (named, mut rest) = split::<Named>(payload)?;
            let room = take(&mut rest, named.name_size)?;
            let next = store.next(&id(named.guid, room)?)?;
            let size = name::size(next);
            named.name_size = wide(size);
            let room = room.get_mut(..size).ok_or(Status::BUFFER_TOO_SMALL)?;
            room.iter_mut().zip(name::bytes(next)).for_each(|(place, byte)| *place = byte);
            named.guid = next.guid().to_bytes();
        }
        QUERY_VARIABLE_INFO => {
            let (query, _) = split::<Query>(payload)?;
            let space = store.space(query.attributes.get().into())?;
            query.total = wide(space.total);
            query.free = wide(space.free);
            query.largest_variable = wide(space.largest_variable);
        }
        LOCK_VARIABLE => {
            let (named, mut rest) = split::<Named>(payload)?;
            store.lock(id(named.guid, take(&mut rest, named.name_size)?)?)?;
        }
        READY_TO_BOOT => store.reach(Phase::Boot),
        EXIT_BOOT_SERVICE => store.reach(Phase::Runtime),
        GET_PAYLOAD_SIZE => *split::<U64>(payload)?.0 = wide(MAX_PAYLOAD),
        _ => return Err(Status::UNSUPPORTED),
    }
    Ok(())
}

fn policy_call(store: &mut Store, body: &mut [u8]) -> Result<(), Status> {
    let (call, parameters) = split::<PolicyCall>(body)?;
    if call.signature != *b"VCPC" || call.revision != 1 {
        return Err(Status::INVALID_PARAMETER);
    }
    match call.command.get() {
        POLICY_IS_ENABLED => *split::<u8>(parameters)?.0 = 1,
        POLICY_REGISTER => store.add_policy(parameters.len(), |inner| {
            let mut reply = policy_request(inner, body);
            match Status(split::<PolicyCall>(&mut reply)?.0.status.get() as usize) {
                Status::SUCCESS => Ok(()),
                refusal => Err(refusal),
            }
        })?,
        POLICY_LOCK => store.close_policies(),
        _ => return Err(Status::UNSUPPORTED),
    }
    Ok(())
}
