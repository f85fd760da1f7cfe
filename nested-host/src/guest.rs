//! The life of a guest, and the running of its vCPUs.

use crate::device::Device;
use crate::{Error, Image, cpuid, hosted};
use snp_abi::cpuid::CpuidPage;
use snp_abi::digest::PageType;
use snp_abi::firmware::{GuestStatus, PlatformStatus, Status};
use snp_abi::message::Message;
use snp_abi::nested::{RunExit, RunPage};
use snp_abi::{Gpa, Page};
use std::ops::Range;
use zerocopy::IntoBytes;

/// What the virtual AMD-SP says about itself.
pub fn platform_status() -> Result<PlatformStatus, Error> {
    Device::open()?.platform_status()
}

/// The largest part of the pool that no guest has, in whole 2 MiB pages. It may be empty.
pub fn find_room() -> Result<Range<Gpa>, Error> {
    Device::open()?.find_room()
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LaunchOptions {
    /// Appears in each of the guest's reports, and is not measured.
    pub host_data: [u8; 32],
    /// The CPUID page, in place of one with the few leaves that a cooperating guest needs.
    pub cpuid: Option<Box<CpuidPage>>,
    /// The guest is for [`Hosted::start`](crate::Hosted::start), and so gets a VMPL that no other such guest has.
    pub hosted: bool,
}

/// A launched guest. Dropping it tears it down, and so does the end of the process.
#[derive(Debug)]
pub struct Guest {
    pub(crate) device: Device,
    pub(crate) boot_vmsa: Gpa,
    /// The driver hosts it already.
    pub(crate) is_hosted: bool,
}

impl Guest {
    /// Gives the image's window to the SVSM, and has it measure the image. No vCPU runs yet.
    pub fn launch(image: &Image, options: &LaunchOptions) -> Result<Self, Error> {
        let device = Device::open()?;
        image.window().iter().try_for_each(|range| device.claim_memory(range))?;
        let cpuid = options.cpuid.as_deref().copied().unwrap_or_else(cpuid::page);
        for page in &image.plan.pages {
            match page.page_type {
                PageType::CPUID => device.write_memory(page.frame.start(), cpuid.as_bytes())?,
                _ => device.write_memory(page.frame.start(), page.contents())?,
            }
        }
        device.create()?;
        if options.hosted {
            hosted::start(&device)?;
        }
        device.give_memory()?;
        device.launch_start(image.plan.policy).map_err(hosted::explain)?;
        for (page, count) in image.updates() {
            let added = match count {
                1 => device.launch_update(page.frame.start(), page.page_type),
                _ => device.launch_memory(page.frame.start(), count),
            };
            // LAUNCH_START has accepted the policy, so only the memory map can be at odds with it.
            added.map_err(|error| match error {
                Error::Firmware { status: Status::POLICY_FAILURE, .. } => Error::DebugImage,
                other => other,
            })?;
        }
        device.launch_finish(image.plan.identity().as_ref(), options.host_data)?;
        Ok(Self { device, boot_vmsa: image.boot_vmsa, is_hosted: options.hosted })
    }

    pub fn status(&self) -> Result<GuestStatus, Error> {
        self.device.guest_status()
    }

    /// The image's first vCPU.
    pub fn boot_vcpu(&self) -> Vcpu<'_> {
        self.vcpu(self.boot_vmsa)
    }

    /// The vCPU with this VMSA. If there is none, running it fails.
    pub fn vcpu(&self, vmsa: Gpa) -> Vcpu<'_> {
        Vcpu { device: &self.device, vmsa, page: Box::default() }
    }

    /// Carries an encrypted message to the virtual AMD-SP, and returns the encrypted response.
    pub fn request(&self, request: &Message) -> Result<Message, Error> {
        let mut response = Message::default();
        self.device.guest_request(request, &mut response)?;
        Ok(response)
    }

    /// Reads a page of a guest whose policy allows debugging.
    pub fn debug_read(&self, page: Gpa) -> Result<Page, Error> {
        let mut data = [0; _];
        self.device.debug_read(page, &mut data)?;
        Ok(data)
    }

    /// Replaces a page of a guest whose policy allows debugging.
    pub fn debug_write(&self, page: Gpa, data: &Page) -> Result<(), Error> {
        self.device.debug_write(page, data)
    }

    /// Tears the guest down and, unlike a drop, says whether all of its memory came back.
    pub fn destroy(self) -> Result<(), Error> {
        self.device.destroy()
    }
}

/// One of a guest's CPUs. Each can run on a thread of its own.
#[derive(Debug)]
pub struct Vcpu<'a> {
    pub(crate) device: &'a Device,
    pub(crate) vmsa: Gpa,
    page: Box<RunPage>,
}

/// Why a vCPU stopped running.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit<'a> {
    /// Answer with [`Vcpu::reply`] before the next run.
    HostCall { code: u64, data: &'a [u8] },
    /// Its time slice ended, or the SVSM served a call of its own.
    Preempted,
    /// It has not run for a moment, since a Linux guest has its VMPL. That lasts until the Linux guest ends.
    Waiting,
}

impl Vcpu<'_> {
    /// Runs the vCPU for at most one time slice.
    pub fn run(&mut self) -> Result<Exit<'_>, Error> {
        if !self.device.run(self.vmsa, &mut self.page)? {
            return Ok(Exit::Waiting);
        }
        match (self.page.exit, self.page.data.get(..self.page.length as usize)) {
            (RunExit::HOST_CALL, Some(data)) => Ok(Exit::HostCall { code: self.page.code, data }),
            (RunExit::PREEMPTED, _) => Ok(Exit::Preempted),
            (other, _) => Err(Error::UnknownExit(other.0)),
        }
    }

    /// Sets the answer to the open host call.
    pub fn reply(&mut self, code: u64, data: &[u8]) -> Result<(), Error> {
        self.page.data.get_mut(..data.len()).ok_or(Error::ReplyTooLong)?.copy_from_slice(data);
        (self.page.code, self.page.length) = (code, data.len() as u32);
        Ok(())
    }
}
