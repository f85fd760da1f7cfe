//! What goes into a Linux guest's image, and how much memory that takes.

use crate::page_table::DEFAULT_C_BIT;
use crate::{DEFAULT_POLICY, Error};
use linux_loader::UNIT;
use nested_guest_abi::POOL;
use nested_guest_abi::board::{DEFAULT_MEMORY, DEVICE_BASE, MAX_CPUS, MAX_LOW_RAM, MAX_MEMORY};
use snp_abi::report::GuestPolicy;

/// What Linux needs beside its own code and the initramfs to reach init.
const WORKING_MEMORY: u64 = 48 << 20;
/// How much of that it has taken when it sizes its root file system.
const EARLY_MEMORY: u64 = 16 << 20;
pub(super) const MIN_MEMORY: u64 = 128 << 20;

/// The recipe for a Linux guest. The kernel must be 6.11 or later, with `CONFIG_AMD_MEM_ENCRYPT`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinuxImage<'a> {
    /// The executable of the package `linux-loader`.
    pub loader: &'a [u8],
    /// A bzImage compressed with zstd, xz or gzip, or a `vmlinux`.
    pub kernel: &'a [u8],
    /// Cpio archives, compressed or not. It may be empty.
    pub initrd: &'a [u8],
    /// Follows the arguments that every guest needs.
    pub append: &'a str,
    /// Leaves `memory`, `base` and `cpus` to each launch, and so out of the digest.
    pub relocatable: bool,
    /// In bytes, a multiple of 2 MiB.
    pub memory: u64,
    /// Where a `vmpl` guest's memory starts in L1's, a multiple of 2 MiB.
    pub base: u64,
    /// Makes it a `keyed` guest's image, whose memory starts at 0.
    pub keyed: bool,
    /// The most vCPUs that the guest can be run with.
    pub cpus: u8,
    /// One that allows debugging makes a debug image: it has a kernel console, and may have
    /// [`openings`](crate::openings). The SVSM launches a `vmpl` one under no other policy. A `keyed` one's init
    /// must check its own report before it loads `virtio_mmio`, which brings the console.
    pub policy: GuestPolicy,
    /// Tells the VMM that the initramfs attests L1's nonce.
    pub answers: bool,
    /// The initramfs loads our module for this kernel. That starts the other vCPUs, and a `vmpl` guest can run on dedicated ones too.
    pub has_module: bool,
    /// Its position in the first page tables: 40 to 51.
    pub c_bit: u8,
}

impl<'a> LinuxImage<'a> {
    /// A `vmpl` guest with 2 vCPUs and 256 MiB at the start of the pool.
    pub fn new(loader: &'a [u8], kernel: &'a [u8]) -> Self {
        Self {
            loader,
            kernel,
            initrd: &[],
            append: "",
            relocatable: false,
            memory: DEFAULT_MEMORY,
            base: POOL.start,
            keyed: false,
            cpus: 2,
            policy: DEFAULT_POLICY,
            answers: false,
            has_module: false,
            c_bit: DEFAULT_C_BIT,
        }
    }

    pub(super) fn is_debug(&self) -> bool {
        self.policy.contains(GuestPolicy::DEBUG)
    }

    pub(super) fn check_machine(&self) -> Result<(), Error> {
        let problem = if self.relocatable {
            return Ok(());
        } else if !(self.base | self.memory).is_multiple_of(UNIT) {
            "the base and the size of the memory must be multiples of 2 MiB".into()
        } else if self.memory < MIN_MEMORY {
            format!("Linux needs at least {} MiB of memory", MIN_MEMORY >> 20)
        } else if self.keyed && self.memory > MAX_MEMORY {
            format!("a guest has at most {} GiB of memory", MAX_MEMORY >> 30)
        } else if !self.keyed
            && (self.base < POOL.start || self.base.saturating_add(self.memory) > DEVICE_BASE)
        {
            format!(
                "the memory must lie between {:#x} and {DEVICE_BASE:#x}, unless the image is relocatable",
                POOL.start
            )
        } else if !(1..=MAX_CPUS).contains(&self.cpus) {
            format!("a guest has 1 to {MAX_CPUS} vCPUs")
        } else {
            return Ok(());
        };
        Err(Error::Layout(problem))
    }

    /// The most RAM that the guest can have in one piece below 4 GiB, where Linux starts.
    pub(super) fn room(&self) -> u64 {
        match (self.relocatable, self.keyed) {
            (true, _) => MAX_LOW_RAM,
            (false, true) => self.memory.min(MAX_LOW_RAM),
            (false, false) => self.memory,
        }
    }

    /// The least RAM with which Linux reaches init, if `launched` bytes hold the image and the files of the
    /// initramfs take `unpacked`.
    pub(super) fn least_memory(&self, launched: u64, unpacked: u64) -> Result<u64, Error> {
        // Linux unpacks into a tmpfs of half the memory that is free at boot, and goes on if that fills up.
        // Its page records take a 64th of all memory, and its hash tables less.
        let twice = (launched + 2 * unpacked + EARLY_MEMORY) / 31 * 32;
        let least = twice.max(launched + unpacked + WORKING_MEMORY).max(MIN_MEMORY).next_multiple_of(UNIT);
        if least > self.room() {
            return Err(Error::Layout(format!(
                "this kernel and initramfs need {} MiB of memory or more, and the guest starts in {}",
                least >> 20,
                self.room() >> 20
            )));
        }
        Ok(least)
    }
}
