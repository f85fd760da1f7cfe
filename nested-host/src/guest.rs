//! The life of a guest of any kind: memory, launch and end.

use crate::device::{self, Device};
use crate::kind::{Launch, MemoryMap};
use crate::{Error, Image, Pool, Vcpu, cpuid, entry};
use snp_abi::cpuid::CpuidPage;
use snp_abi::firmware::{GuestStatus, PlatformStatus};
use snp_abi::message::Message;
use snp_abi::nested_run::Range as MemoryRange;
use snp_abi::vmsa::{SevFeatures, Vmsa};
use snp_abi::{Gpa, PAGE_SIZE};
use std::num::NonZeroU8;
use std::ops::Range;
use zerocopy::{IntoBytes, transmute};

/// What the virtual AMD-SP says about itself.
pub fn platform_status() -> Result<PlatformStatus, Error> {
    Device::open()?.call(device::PLATFORM_STATUS, "read the platform's status", PlatformStatus::default())
}

/// How much memory L1 has for guests.
pub fn pool_status() -> Result<Pool, Error> {
    Device::open()?.call(device::POOL_STATUS, "look at the pool", Pool::default())
}

/// The largest part of the pool below 4 GiB that no guest has, in whole 2 MiB pages. It may be empty.
pub fn find_room() -> Result<Range<Gpa>, Error> {
    let [start, size] = Device::open()?.call(device::FIND_ROOM, "look for room in the pool", [0; 2])?;
    Ok(Gpa(start)..Gpa(start + size))
}

/// What a launch takes besides the image. None of it is measured.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LaunchOptions {
    /// Appears in each of the guest's reports.
    pub host_data: [u8; 32],
    /// The CPUID page, in place of one with the few leaves that a cooperating guest needs.
    pub cpuid: Option<Box<CpuidPage>>,
    /// The VMM serves the exits of a cooperating guest too, with [`Guest::enter`]. The guest then keeps a VMPL to
    /// itself, as a Linux guest does.
    pub serves_exits: bool,
    /// How many CPUs L1 gives up for a guest whose [`Image::entry`] is [`Dedicated`](crate::Entry::Dedicated).
    pub dedicated_cpus: Option<NonZeroU8>,
}

/// A vCPU that the image starts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LaunchedVcpu {
    /// From 0.
    pub index: u8,
    /// L1's address.
    pub vmsa: Gpa,
    /// Those in its VMSA.
    pub features: SevFeatures,
}

/// A launched guest. Dropping it tears it down, and so does the end of the process.
#[derive(Debug)]
pub struct Guest {
    pub(crate) device: Device,
    pub(crate) is_dedicated: bool,
    memory: MemoryMap,
    /// By index, and never empty.
    vcpus: Vec<LaunchedVcpu>,
}

impl Guest {
    /// Gives the guest its memory, and has the image measured. No vCPU runs yet.
    pub fn launch(image: &Image, options: &LaunchOptions) -> Result<Self, Error> {
        let Image { plan, kind, .. } = image;
        let device = Device::open()?;
        let cpuid = transmute!(options.cpuid.as_deref().copied().unwrap_or_else(cpuid::page));
        let taken = options.dedicated_cpus.map(|cpus| entry::take_cpus(&device, cpus.get())).transpose()?;
        let dedication = taken.map(|dedication| {
            let mut page = [0; PAGE_SIZE];
            page[..size_of_val(&dedication)].copy_from_slice(dedication.as_bytes());
            page
        });
        let launch =
            Launch { device: &device, pages: &plan.pages, cpuid, dedication, relocation: image.relocation };

        let memory = kind.take_memory(&launch, image.window())?;
        if options.serves_exits || !image.cooperates() {
            device.call(device::HOST_START, "serve the guest's exits", ()).map_err(Error::of_vmpl)?;
        }
        device
            .call(device::LAUNCH_START, "start the launch", [plan.policy.0, 0, 0])
            .map_err(Error::of_vmpl)?;
        kind.add_pages(&launch, &memory)?;
        device.launch_finish(plan.identity().as_ref(), options.host_data)?;

        let vcpus = image.vmsas().into_iter().zip(0..).map(|(page, index)| {
            let vmsa: Vmsa = transmute!(*page.contents());
            let index = page.vcpu.map_or(index, |index| index as u8);
            LaunchedVcpu { index, vmsa: kind.vmsa_place(&memory, page), features: vmsa.sev_features }
        });
        Ok(Self { vcpus: vcpus.collect(), is_dedicated: taken.is_some(), memory, device })
    }

    /// What the AMD-SP says of the guest.
    pub fn status(&self) -> Result<GuestStatus, Error> {
        self.device.call(device::GUEST_STATUS, "read the guest's status", GuestStatus::default())
    }

    /// The guest's memory map, and L1's addresses behind it.
    pub fn ranges(&self) -> &[MemoryRange] {
        &self.memory.ranges
    }

    /// L1's address of one of the guest's.
    pub fn backing(&self, address: Gpa) -> Option<Gpa> {
        self.memory.backing(address)
    }

    /// The vCPUs that the image starts. The first is the boot vCPU.
    pub fn launched_vcpus(&self) -> &[LaunchedVcpu] {
        &self.vcpus
    }

    /// The image's first vCPU.
    pub fn boot_vcpu(&self) -> Vcpu<'_> {
        self.vcpu(self.vcpus[0].vmsa)
    }

    /// The vCPU with this VMSA. If there is none, running it fails.
    pub fn vcpu(&self, vmsa: Gpa) -> Vcpu<'_> {
        Vcpu::new(&self.device, vmsa)
    }

    /// Carries an encrypted message to the virtual AMD-SP, and returns the encrypted response.
    pub fn request(&self, request: &Message) -> Result<Message, Error> {
        let mut response = Message::default();
        self.device.guest_request(request, &mut response)?;
        Ok(response)
    }

    /// Tears the guest down and, unlike a drop, says whether all of its memory came back.
    pub fn destroy(self) -> Result<(), Error> {
        self.device.call(device::DESTROY, "tear the guest down", ())
    }
}
