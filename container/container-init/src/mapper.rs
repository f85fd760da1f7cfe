//! Devices of Linux's device mapper, each with one target. The offsets are those of `struct dm_ioctl` and
//! `struct dm_target_spec`.

use crate::sys::{self, Request};
use anyhow::{Context, Result};
use std::fs::File;
use zerocopy::{FromBytes, IntoBytes};

const VERSION: [u32; 3] = [4, 0, 0];
const DATA_START: usize = 16;
const TARGET_COUNT: usize = 20;
const FLAGS: usize = 28;
const DEVICE: usize = 40;
const NAME: usize = 48;
const TARGET: usize = 312;
const TARGET_LENGTH: usize = TARGET + 8;
const TARGET_KIND: usize = TARGET + 24;
const PARAMETERS: usize = TARGET + 40;

const READ_ONLY: u32 = 1;
const SECTOR: u64 = 512;

/// Makes a device of `size` bytes, named after its target's `kind`, and returns its path.
pub fn create(kind: &str, size: u64, parameters: &str) -> Result<String> {
    let create = || -> Result<String> {
        let control = File::open("/dev/mapper/control")?;
        let call = |request, more: &[(usize, &[u8])]| {
            let start = TARGET as u32;
            let header = [(0, VERSION.as_bytes()), (DATA_START, start.as_bytes()), (NAME, kind.as_bytes())];
            sys::control(&control, request, &[&header, more].concat())
        };
        let created = call(Request::CreateDevice, &[])?;
        let flags = if kind == "verity" { READ_ONLY } else { 0 };
        call(
            Request::LoadTable,
            &[
                (TARGET_COUNT, 1u32.as_bytes()),
                (FLAGS, flags.as_bytes()),
                (TARGET_LENGTH, (size / SECTOR).as_bytes()),
                (TARGET_KIND, kind.as_bytes()),
                (PARAMETERS, parameters.as_bytes()),
            ],
        )?;
        call(Request::Resume, &[])?;
        let (device, _) = u64::read_from_prefix(&created[DEVICE..]).ok().context("it has no number")?;
        Ok(format!("/dev/dm-{}", rustix::fs::minor(device)))
    };
    create().with_context(|| format!("cannot set up dm-{kind}"))
}
