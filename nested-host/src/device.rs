//! The ioctls of driver/nested_svsm.h.

#![allow(unsafe_code)]

use crate::Error;
use igvm_images::Identity;
use rustix::io::Errno;
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, ioctl, opcode};
use snp_abi::digest::PageType;
use snp_abi::firmware::{FinishFlags, GuestStatus, PlatformStatus, Status};
use snp_abi::message::Message;
use snp_abi::nested::RunPage;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, PAGE_SIZE, Page};
use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::ptr;

pub(crate) const PATH: &str = "/dev/nested-svsm";
const GROUP: u8 = 0xb9;

const PLATFORM_STATUS: u8 = 1;
const CREATE: u8 = 2;
const CLAIM_MEMORY: u8 = 3;
const WRITE_MEMORY: u8 = 4;
const GIVE_MEMORY: u8 = 5;
const LAUNCH_START: u8 = 6;
const LAUNCH_UPDATE: u8 = 7;
const LAUNCH_FINISH: u8 = 8;
const GUEST_STATUS: u8 = 9;
const GUEST_REQUEST: u8 = 10;
const RUN: u8 = 11;
const DESTROY: u8 = 12;
const DEBUG_READ: u8 = 13;
const DEBUG_WRITE: u8 = 14;
const LAUNCH_MEMORY: u8 = 15;
const FIND_ROOM: u8 = 16;

/// Every ioctl's argument: `struct nsvsm_status`, then the fields of the request.
#[repr(C)]
struct Argument<T> {
    svsm: SvsmStatus,
    firmware: Status,
    fields: T,
}

/// One open file, and so one guest. Closing it ends the guest.
#[derive(Debug)]
pub(crate) struct Device(pub File);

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

    /// Returns the fields as the driver left them.
    ///
    /// # Safety
    ///
    /// Any bytes must be a valid `T`, and each pointer in it must be good for what `NUMBER` does with it.
    pub unsafe fn request<const NUMBER: u8, T>(&self, action: &'static str, fields: T) -> Result<T, Error> {
        // SAFETY: the caller vouches for the fields.
        unsafe { self.exchange::<NUMBER, T>(action, fields) }.map(|argument| argument.fields)
    }

    /// # Safety
    ///
    /// As for [`Self::request`].
    unsafe fn exchange<const NUMBER: u8, T>(
        &self,
        action: &'static str,
        fields: T,
    ) -> Result<Argument<T>, Error> {
        let mut argument = Argument { svsm: SvsmStatus::SUCCESS, firmware: Status::SUCCESS, fields };
        let result = loop {
            // SAFETY: the request's number holds the argument's size, and the caller vouches for the rest.
            match unsafe { ioctl(&self.0, Request::<NUMBER, T>(&mut argument)) } {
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

    pub fn platform_status(&self) -> Result<PlatformStatus, Error> {
        // SAFETY: the fields are plain data.
        unsafe { self.request::<PLATFORM_STATUS, _>("read the platform's status", PlatformStatus::default()) }
    }

    pub fn guest_status(&self) -> Result<GuestStatus, Error> {
        // SAFETY: the fields are plain data.
        unsafe { self.request::<GUEST_STATUS, _>("read the guest's status", GuestStatus::default()) }
    }

    pub fn create(&self) -> Result<(), Error> {
        // SAFETY: there are no fields.
        unsafe { self.request::<CREATE, _>("create the guest", ()) }
    }

    pub fn claim_memory(&self, range: &Range<Gpa>) -> Result<(), Error> {
        let fields = [range.start.0, range.end.0 - range.start.0];
        // SAFETY: the fields are plain data.
        let result = unsafe { self.request::<CLAIM_MEMORY, _>("claim the guest's memory", fields) };
        result.map(drop).map_err(|error| match &error {
            Error::Io { source, .. } => match Errno::from_io_error(source) {
                Some(Errno::ADDRNOTAVAIL) => Error::OutsidePool(range.clone()),
                Some(Errno::ADDRINUSE) => Error::WindowInUse(range.clone()),
                _ => error,
            },
            _ => error,
        })
    }

    pub fn write_memory(&self, target: Gpa, data: &[u8]) -> Result<(), Error> {
        let fields = [target.0, data.len() as u64, address(data.as_ptr())];
        // SAFETY: the driver only reads `data`.
        unsafe { self.request::<WRITE_MEMORY, _>("write the guest's image", fields) }.map(drop)
    }

    pub fn give_memory(&self) -> Result<(), Error> {
        // SAFETY: there are no fields.
        unsafe { self.request::<GIVE_MEMORY, _>("give up the guest's memory", ()) }
    }

    pub fn launch_start(&self, policy: GuestPolicy) -> Result<(), Error> {
        // SAFETY: the fields are plain data.
        unsafe { self.request::<LAUNCH_START, _>("start the launch", [policy.0, 0, 0]) }.map(drop)
    }

    pub fn launch_update(&self, page: Gpa, page_type: PageType) -> Result<(), Error> {
        let action = match page_type {
            PageType::VMSA => "add a vCPU to the guest",
            PageType::CPUID => "add the CPUID page to the guest",
            _ => "add a page to the guest",
        };
        // SAFETY: the fields are plain data.
        unsafe { self.request::<LAUNCH_UPDATE, _>(action, [page.0, page_type.0.into()]) }.map(drop)
    }

    pub fn launch_memory(&self, start: Gpa, pages: usize) -> Result<(), Error> {
        let fields = [start.0, (pages * PAGE_SIZE) as u64];
        // SAFETY: the fields are plain data.
        unsafe { self.request::<LAUNCH_MEMORY, _>("add pages to the guest", fields) }.map(drop)
    }

    pub fn launch_finish(&self, identity: Option<&Identity>, host_data: [u8; 32]) -> Result<(), Error> {
        #[repr(C)]
        struct Fields(FinishFlags, u64, u64, [u8; 32]);

        let mut fields = Fields(FinishFlags::empty(), 0, 0, host_data);
        if let Some(identity) = identity {
            fields.0 = FinishFlags::ID_BLOCK;
            fields.0.set(FinishFlags::AUTHOR_KEY, identity.has_author_key);
            (fields.1, fields.2) = (address(&identity.block), address(&*identity.auth));
        }
        // SAFETY: the driver only reads the block's 96 bytes and the page.
        unsafe { self.request::<LAUNCH_FINISH, _>("finish the launch", fields) }.map(drop)
    }

    pub fn guest_request(&self, request: &Message, response: &mut Message) -> Result<(), Error> {
        let fields = [address(request), address(ptr::from_mut(response))];
        // SAFETY: the driver reads one page and writes the other, and any bytes are a message.
        unsafe { self.request::<GUEST_REQUEST, _>("relay the guest's request", fields) }.map(drop)
    }

    /// Returns whether the vCPU has run. It does not while a Linux guest has its VMPL.
    pub fn run(&self, vmsa: Gpa, page: &mut RunPage) -> Result<bool, Error> {
        // SAFETY: the driver reads and writes the page, and any bytes are a run page.
        let argument =
            unsafe { self.exchange::<RUN, _>("run the guest", [vmsa.0, address(ptr::from_mut(page))]) }?;
        Ok(argument.svsm != SvsmStatus::BUSY)
    }

    pub fn find_room(&self) -> Result<Range<Gpa>, Error> {
        // SAFETY: the fields are plain data.
        let [start, size] = unsafe { self.request::<FIND_ROOM, _>("look for room in the pool", [0u64; 2]) }?;
        Ok(Gpa(start)..Gpa(start + size))
    }

    pub fn debug_read(&self, page: Gpa, data: &mut Page) -> Result<(), Error> {
        let fields = [page.0, address(ptr::from_mut(data))];
        // SAFETY: the driver writes `data`.
        unsafe { self.request::<DEBUG_READ, _>("read the guest's memory", fields) }.map(drop)
    }

    pub fn debug_write(&self, page: Gpa, data: &Page) -> Result<(), Error> {
        // SAFETY: the driver only reads `data`.
        unsafe { self.request::<DEBUG_WRITE, _>("write the guest's memory", [page.0, address(data)]) }
            .map(drop)
    }

    pub fn destroy(&self) -> Result<(), Error> {
        // SAFETY: there are no fields.
        unsafe { self.request::<DESTROY, _>("tear the guest down", ()) }
    }
}

struct Request<'a, const NUMBER: u8, T>(&'a mut Argument<T>);

// SAFETY: the opcode is that of an ioctl that updates an `Argument<T>`, which is what the pointer is to.
unsafe impl<const NUMBER: u8, T> Ioctl for Request<'_, NUMBER, T> {
    type Output = ();

    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        opcode::read_write::<Argument<T>>(GROUP, NUMBER)
    }

    fn as_ptr(&mut self) -> *mut c_void {
        ptr::from_mut(self.0).cast()
    }

    unsafe fn output_from_ptr(_: IoctlOutput, _: *mut c_void) -> rustix::io::Result<()> {
        Ok(())
    }
}
