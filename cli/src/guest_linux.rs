//! `nsvsm guest run`, for an unmodified guest.

use crate::failure::{Failure, OrBadInput, Outcome};
use anyhow::{Context, anyhow};
use clap::Args;
use nested_host::Image;
use nested_vmm::{Config, Device, Ending, Error};
use nsvsm_attest::{Evidence, request};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With a Linux guest or a keyed one")]
pub struct Options {
    /// The number of vCPUs [default: as many as the image was built for, or 1 with --keyed].
    #[arg(long, value_name = "N")]
    pub cpus: Option<u8>,
    /// A virtio disk: a raw image or a block device. The first is /dev/vda.
    #[arg(long, value_name = "FILE")]
    disk: Vec<PathBuf>,
    /// A virtio network card on this TAP interface, which is made if there is none.
    #[arg(long, value_name = "INTERFACE")]
    net: Vec<String>,
    /// A virtio vsock device, with L1's end at this Unix socket.
    #[arg(long, value_name = "PATH")]
    vsock: Option<PathBuf>,
}

pub fn run(image: &Image, options: &Options, nonce: &[u8; 64], host_data: [u8; 32]) -> Outcome {
    nested_host::require_nested_run()?;
    let anchor = request::anchor(nonce).context("cannot get the SVSM's anchor")?;
    conclude(nested_vmm::run(image, options.config(&anchor, host_data)?, &mut io::stdout()))
}

pub fn conclude(ending: Result<Ending, Error>) -> Outcome {
    match ending {
        Ok(Ending::PoweredOff) => Ok(ExitCode::SUCCESS),
        Ok(ending) => Err(anyhow!("{ending}").into()),
        Err(error @ (Error::Cpus(_) | Error::TooManyDevices(_) | Error::UnknownBoard)) => {
            Err(error).or_bad_input()
        }
        Err(error) => Err(error.into()),
    }
}

impl Options {
    pub fn config(&self, anchor: &Evidence, host_data: [u8; 32]) -> Result<Config, Failure> {
        let mut config = Config::default();
        (config.cpus, config.host_data, config.devices) = (self.cpus, host_data, self.devices()?);
        config.input = io::stdin().as_fd().try_clone_to_owned().ok();
        config.parent_evidence = Some(anchor.to_json().into());
        Ok(config)
    }

    fn devices(&self) -> Result<Vec<Device>, Failure> {
        let disks = self.disk.iter().map(|path| {
            Device::disk(path).with_context(|| format!("cannot use the disk {}", path.display()))
        });
        let cards = self
            .net
            .iter()
            .map(|name| Device::net(name).with_context(|| format!("cannot use the interface {name}")));
        let vsock = self
            .vsock
            .iter()
            .map(|path| Device::vsock(path).with_context(|| format!("cannot listen at {}", path.display())));
        disks.chain(cards).chain(vsock).collect::<Result<_, _>>().or_bad_input()
    }
}
