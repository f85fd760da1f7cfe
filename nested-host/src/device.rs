//! The ioctls of driver/nested_svsm.h.

#![allow(unsafe_code)]

use crate::Error;
use crate::pool::{Pool, Room};
use igvm_images::{Identity, PlannedPage};
use rustix::io::Errno;
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, ioctl, opcode};
use snp_abi::firmware::{FinishFlags, GuestStatus, PlatformStatus, Status};
use snp_abi::ghcb::ExitCode;
use snp_abi::keyed::Endorsement;
use snp_abi::message::Message;
use snp_abi::nested::RunPage;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, Page, PageSize};
use std::ffi::c_void;
use std::fs::File;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use zerocopy::FromBytes;

pub const PATH: &str = "/dev/nested-svsm";
pub const GROUP: u8 = 0xb9;

/// An ioctl whose fields are a `T` that holds no pointer. Those that take one are methods of [`Device`].
pub struct Plain<T>(u8, PhantomData<T>);

const fn plain<T>(number: u8) -> Plain<T> {
    Plain(number, PhantomData)
}

pub const PLATFORM_STATUS: Plain<PlatformStatus> = plain(1);
pub const CREATE: Plain<()> = plain(2);
pub const CLAIM_MEMORY: Plain<[u64; 2]> = plain(3);
pub const GIVE_MEMORY: Plain<()> = plain(5);
pub const LAUNCH_START: Plain<[u64; 3]> = plain(6);
pub const LAUNCH_UPDATE: Plain<[u64; 2]> = plain(7);
pub const GUEST_STATUS: Plain<GuestStatus> = plain(9);
pub const DESTROY: Plain<()> = plain(12);
pub const LAUNCH_MEMORY: Plain<[u64; 2]> = plain(15);
pub const FIND_ROOM: Plain<[u64; 2]> = plain(16);
pub const POOL_STATUS: Plain<Pool> = plain(17);
pub const CLAIM_ROOM: Plain<Room> = plain(18);
pub const HOST_PROBE: Plain<()> = plain(32);
pub const HOST_START: Plain<()> = plain(33);
pub const VCPU_ACQUIRE: Plain<[u64; 2]> = plain(34);
pub const VCPU_RELEASE: Plain<[u64; 2]> = plain(35);
pub const VCPU_SERVE: Plain<[u64; 2]> = plain(36);
pub const VCPU_KICK: Plain<[u64; 2]> = plain(37);
pub const VCPU_RUN: Plain<VcpuRun> = plain(38);
pub const SHARE_MEMORY: Plain<[u64; 2]> = plain(39);
pub const UNSHARE_MEMORY: Plain<[u64; 2]> = plain(40);
pub const CONTAIN_PROBE: Plain<()> = plain(42);
pub const DEDICATE: Plain<Dedicate> = plain(43);
pub const DEDICATED_START: Plain<u64> = plain(44);
pub const RING: Plain<u64> = plain(45);
pub const SET_ACCESS: Plain<[u64; 3]> = plain(48);
const OPEN_MEMORY: Plain<[u64; 3]> = plain(49);
pub const TRAP_VCPU: Plain<u64> = plain(50);
pub const KEYED_CREATE: Plain<[u64; 2]> = plain(64);
pub const KEYED_MAP: Plain<[u64; 3]> = plain(65);
pub const KEYED_SMASH: Plain<[u64; 2]> = plain(67);
pub const KEYED_ENDORSE: Plain<Endorsement> = plain(68);

const WRITE_MEMORY: u8 = 4;
const LAUNCH_FINISH: u8 = 8;
const GUEST_REQUEST: u8 = 10;
const RUN: u8 = 11;
const DEBUG_READ: u8 = 13;
const DEBUG_WRITE: u8 = 14;
const KEYED_ADD_PAGE: u8 = 66;

/// All that it takes to run a guest that is launched, and to end it.
pub const AFTER_LAUNCH: [u8; 13] = [
    GUEST_REQUEST,
    RUN,
    DESTROY.0,
    VCPU_ACQUIRE.0,
    VCPU_RELEASE.0,
    VCPU_SERVE.0,
    VCPU_KICK.0,
    VCPU_RUN.0,
    SHARE_MEMORY.0,
    UNSHARE_MEMORY.0,
    DEDICATED_START.0,
    RING.0,
    KEYED_SMASH.0,
];

/// What goes into a nested run and comes out of it. The fields are those of
/// [`RunBlock`](snp_abi::nested_run::RunBlock).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct RunState {
    /// The guest's own.
    pub ghcb_msr: u64,
    /// An EVENTINJ to deliver. After the run, one whose delivery was cut short.
    pub event: u64,
    /// A vector to deliver once the guest allows. It is 0 after the run if it was delivered.
    pub interrupt: u32,
    /// The guest's RFLAGS.IF after the run.
    pub interruptible: u32,
    exit: u64,
    /// A fault's error code.
    pub info1: u64,
    /// A fault's page.
    pub info2: u64,
}

impl RunState {
    /// One of [`snp_abi::nested_run::exit`].
    pub fn exit(&self) -> ExitCode {
        ExitCode(self.exit)
    }
}

/// A vCPU's index, and its state.
#[derive(FromBytes)]
#[repr(C)]
pub struct VcpuRun(pub u64, pub RunState);

/// `struct nsvsm_dedicate`.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Dedicate {
    pub cpus: u32,
    pub spare: u16,
    pub vmpl: u16,
    pub apic_ids: [u8; 32],
    pub arena: [u64; 4],
}

/// An address and a size, as the driver takes a range.
pub fn extent(range: &Range<Gpa>) -> [u64; 2] {
    [range.start.0, range.end.0.saturating_sub(range.start.0)]
}

/// Every ioctl's argument: `struct nsvsm_status`, then the fields of the request.
#[repr(C)]
struct Argument<T> {
    svsm: SvsmStatus,
    firmware: Status,
    fields: T,
}

/// One open file, and so one guest. Closing it ends the guest.
#[derive(Debug)]
pub struct Device(pub File);

fn address<T>(value: *const T) -> u64 {
    value.expose_provenance() as u64
}

impl Device {
    pub fn open() -> Result<Self, Error> {
        let file = File::options().read(true).write(true).open(PATH);
        file.map(Self).map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::NOENT) => Error::NoDriver,
            Some(Errno::ACCESS | Errno::PERM) => Error::NotPermitted,
            Some(Errno::NODEV) => Error::NoSvsm,
            Some(Errno::PROTONOSUPPORT) => Error::NoNestedProtocol,
            _ => Error::io("open /dev/nested-svsm")(error),
        })
    }

    /// Returns the fields as the driver left them. `action` completes "cannot …".
    pub fn call<T: FromBytes>(&self, ioctl: Plain<T>, action: &'static str, fields: T) -> Result<T, Error> {
        // SAFETY: any bytes are a `T`, and a `Plain` takes no pointer.
        unsafe { self.exchange(ioctl.0, action, fields) }.map(|argument| argument.fields)
    }

    /// # Safety
    ///
    /// Any bytes must be a valid `T`, and each pointer in it must be good for what `number` does with it.
    unsafe fn exchange<T>(&self, number: u8, action: &'static str, fields: T) -> Result<Argument<T>, Error> {
        let mut argument = Argument { svsm: SvsmStatus::SUCCESS, firmware: Status::SUCCESS, fields };
        let result = loop {
            // SAFETY: the request's number holds the argument's size, and the caller vouches for the rest.
            match unsafe { ioctl(&self.0, Request(number, &mut argument)) } {
                Err(Errno::INTR) => {}
                result => break result,
            }
        };
        match (result, argument.svsm, argument.firmware) {
            (Ok(()), ..) => Ok(argument),
            (Err(Errno::IO), SvsmStatus::SUCCESS, status) => Err(Error::Firmware { action, status }),
            (Err(Errno::IO), status, _) => Err(Error::Svsm { action, status }),
            (Err(errno), ..) => Err(Error::io(action)(errno)),
        }
    }

    pub fn write_memory(&self, target: Gpa, data: &[u8]) -> Result<(), Error> {
        let fields = [target.0, data.len() as u64, address(data.as_ptr())];
        // SAFETY: the driver only reads `data`.
        unsafe { self.exchange(WRITE_MEMORY, "write the guest's image", fields) }.map(drop)
    }

    /// `contents` is that of `page` alone, or of the 2 MiB page that it starts. `place` is L1's address.
    pub fn add_keyed_page(&self, page: &PlannedPage, place: Gpa, contents: &[Page]) -> Result<(), Error> {
        assert!(!contents.is_empty());
        let page_type = if page.shared { 0 } else { u64::from(page.page_type.0) };
        let is_huge = contents.len() as u64 == PageSize::Size2M.pages();
        let fields =
            [page.frame.start().0, place.0, address(contents.as_ptr()), u64::from(is_huge) << 32 | page_type];
        // SAFETY: the driver only reads, and no more than `contents` holds.
        unsafe { self.exchange(KEYED_ADD_PAGE, "add a page to the guest", fields) }.map(drop)
    }

    pub fn launch_finish(&self, identity: Option<&Identity>, host_data: [u8; 32]) -> Result<(), Error> {
        #[repr(C)]
        struct Fields(FinishFlags, u64, u64, [u8; 32]);

        let mut fields = Fields(FinishFlags::empty(), 0, 0, host_data);
        if let Some(identity) = identity {
            fields.0 = FinishFlags::ID_BLOCK;
            fields.0.set(FinishFlags::AUTHOR_KEY, identity.has_author_key);
            fields.1 = address(&identity.block);
            fields.2 = address(&*identity.auth);
        }
        // SAFETY: the driver only reads the block's 96 bytes and the page.
        unsafe { self.exchange(LAUNCH_FINISH, "finish the launch", fields) }.map(drop)
    }

    pub fn guest_request(&self, request: &Message, response: &mut Message) -> Result<(), Error> {
        let fields = [address(request), address(ptr::from_mut(response))];
        // SAFETY: the driver reads one page and writes the other, and any bytes are a message.
        unsafe { self.exchange(GUEST_REQUEST, "relay the guest's request", fields) }.map(drop)
    }

    /// Returns whether the vCPU has run. It does not while a Linux guest has its VMPL.
    pub fn run(&self, vmsa: Gpa, page: &mut RunPage) -> Result<bool, Error> {
        // SAFETY: the driver reads and writes the page, and any bytes are a run page.
        let argument =
            unsafe { self.exchange(RUN, "run the guest", [vmsa.0, address(ptr::from_mut(page))]) }?;
        Ok(argument.svsm != SvsmStatus::BUSY)
    }

    pub fn debug_read(&self, page: Gpa, data: &mut Page) -> Result<(), Error> {
        let fields = [page.0, address(ptr::from_mut(data))];
        // SAFETY: the driver writes `data`.
        unsafe { self.exchange(DEBUG_READ, "read the guest's memory", fields) }.map(drop)
    }

    pub fn debug_write(&self, page: Gpa, data: &Page) -> Result<(), Error> {
        // SAFETY: the driver only reads `data`.
        unsafe { self.exchange(DEBUG_WRITE, "write the guest's memory", [page.0, address(data)]) }.map(drop)
    }

    pub fn open_memory(&self, pages: &Range<Gpa>) -> Result<OwnedFd, Error> {
        let [start, size] = extent(pages);
        let [_, _, fd] = self.call(OPEN_MEMORY, "open the guest's pages", [start, size, 0])?;
        // SAFETY: the driver has just opened it for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }
}

struct Request<'a, T>(u8, &'a mut Argument<T>);

// SAFETY: the opcode is that of an ioctl that updates an `Argument<T>`, which is what the pointer is to.
unsafe impl<T> Ioctl for Request<'_, T> {
    type Output = ();

    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        opcode::read_write::<Argument<T>>(GROUP, self.0)
    }

    fn as_ptr(&mut self) -> *mut c_void {
        ptr::from_mut(self.1).cast()
    }

    unsafe fn output_from_ptr(_: IoctlOutput, _: *mut c_void) -> rustix::io::Result<()> {
        Ok(())
    }
}
