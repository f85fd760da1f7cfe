//! What the user gives a guest besides its image.

use crate::ending::Error;
use crate::mailbox::Challenge;
use crate::sys;
use crate::virtio::{self, Block, Dialler, Net, Vsock};
use nested_guest_abi::board::VIRTIO_SLOTS;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

/// A virtio device, with its file already open.
pub struct Device(Box<dyn virtio::Device>);

impl Device {
    /// A raw disk image or a block device, which is locked.
    pub fn disk(path: &Path) -> io::Result<Self> {
        Ok(Self(Box::new(Block::open(path, false)?)))
    }

    /// The same for reading only. Guests can share it.
    pub fn read_only_disk(path: &Path) -> io::Result<Self> {
        Ok(Self(Box::new(Block::open(path, true)?)))
    }

    /// A network card on the TAP interface `name`, which is made if need be. A name with a `/` is the path of a
    /// Unix socket at which a program such as `passt` listens.
    pub fn net(name: &str) -> io::Result<Self> {
        if name.contains('/') {
            return Ok(Self(Box::new(Net::on_stream(UnixStream::connect(name)?)?)));
        }
        Ok(Self(Box::new(Net::new(sys::open_tap(name)?))))
    }

    /// Sockets between the guest and L1, through Unix sockets at `path` and beside it. It forks a helper, so call it while
    /// the process has one thread.
    pub fn vsock(path: &Path) -> io::Result<Self> {
        Ok(Self(Box::new(Vsock::bind(path, Dialler::start(path)?)?)))
    }
}

/// A cooperating guest has no board, and so takes only the challenge and the host data.
#[derive(Default)]
#[non_exhaustive]
pub struct Config {
    /// By default, as many as the image was built for, or one if it is relocatable.
    pub cpus: Option<u8>,
    /// The guest finds them in this order.
    pub devices: Vec<Device>,
    /// What the serial port receives, or on dedicated vCPUs the virtio console.
    pub input: Option<OwnedFd>,
    /// Lines that debug a guest: `sysrq KEY`, `nmi` and `exception`.
    pub control: Option<OwnedFd>,
    /// For an image that answers one.
    pub challenge: Challenge,
    /// Appears in each of the guest's reports, and is not measured.
    pub host_data: [u8; 32],
}

/// Leaves a slot for the console.
pub(crate) fn checked(devices: Vec<Device>) -> Result<Vec<Box<dyn virtio::Device>>, Error> {
    if devices.len() >= VIRTIO_SLOTS.into() {
        return Err(Error::TooManyDevices(VIRTIO_SLOTS - 1));
    }
    Ok(devices.into_iter().map(|device| device.0).collect())
}
