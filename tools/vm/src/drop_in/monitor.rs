//! The QMP monitors of a command line. This process takes their place, and QEMU gets a private socket for each.

use super::syntax::{Arguments, Properties};
use super::sys;
use anyhow::{Context, Result, bail};
use rustix::io::ioctl_fionbio;
use std::ffi::OsStr;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

#[derive(Debug, PartialEq)]
enum Address {
    Stdio,
    Inherited(i32),
    Unix(PathBuf),
    Tcp(String, u16),
}

#[derive(Debug, PartialEq)]
pub struct Monitor {
    /// Of its character device, which the command line no longer has.
    pub id: String,
    /// Whether QEMU waits for a client before it goes on.
    pub waits: bool,
    is_server: bool,
    address: Address,
}

/// Where a monitor's clients are.
pub enum Front {
    Stdio,
    Listener(OwnedFd),
    Connection(OwnedFd),
}

/// A socket's file, which is removed with this unless another VM has taken its name.
pub struct SocketFile(PathBuf, u64);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.0.symlink_metadata().is_ok_and(|file| file.ino() == self.1) {
            let _ = fs::remove_file(&self.0);
        }
    }
}

impl Monitor {
    /// Takes those on a plain socket or on the standard streams. Others stay the real QEMU's, and a note says so.
    pub fn take_all(arguments: &mut Arguments) -> Result<Vec<Self>> {
        let mut monitors = Vec::new();
        let mut ids = Vec::new();
        let is_qmp = |name: &str| matches!(name, "qmp" | "qmp-pretty");
        for option in arguments.0.iter_mut().filter(|option| is_qmp(&option.name) && option.value != "none") {
            let text = option.value.to_string_lossy().into_owned();
            if let Some(id) = text.strip_prefix("chardev:") {
                ids.push(id.to_owned());
            } else if let Some(monitor) = Self::of_short(&option.value, monitors.len()) {
                option.value = format!("chardev:{}", monitor.id).into();
                monitors.push(monitor);
            } else {
                eprintln!("note: the monitor {text:?} is the real QEMU's, and knows nothing of SEV-SNP");
            }
        }
        let controls =
            arguments.lists("mon", "chardev")?.into_iter().filter(|mon| mon.get("mode") == Some("control"));
        ids.extend(controls.filter_map(|mut mon| mon.text("chardev")));
        for id in ids {
            let is_it = |device: &Properties| device.get("id") == Some(&id);
            if let Some(monitor) =
                arguments.lists("chardev", "backend")?.into_iter().find(is_it).and_then(Self::of)
            {
                arguments.take_lists("chardev", "backend", is_it)?;
                monitors.push(monitor);
            } else {
                eprintln!("note: the monitor {id:?} is the real QEMU's, and knows nothing of SEV-SNP");
            }
        }
        Ok(monitors)
    }

    /// From a short form such as `unix:PATH,server=on`.
    fn of_short(value: &OsStr, index: usize) -> Option<Self> {
        let after = |prefix: &str| value.as_bytes().strip_prefix(prefix.as_bytes()).map(OsStr::from_bytes);
        let socket =
            after("unix:").map(|list| (list, "path")).or(after("tcp:").map(|list| (list, "address")));
        let (list, implied) = socket.unwrap_or((value, "backend"));
        let mut device = Properties::parse(list, implied).ok()?;
        if let Some(address) = device.text("address") {
            let (host, port) = address.rsplit_once(':')?;
            device.set("host", host.trim_matches(['[', ']']));
            device.set("port", port);
        }
        if socket.is_some() {
            device.set("backend", "socket");
        }
        device.set("id", format!("nsvsm-qmp{index}"));
        Self::of(device)
    }

    /// From the properties of a `-chardev`, if they are all understood.
    fn of(mut device: Properties) -> Option<Self> {
        let address = match device.text("backend")?.as_str() {
            "stdio" => Address::Stdio,
            "socket" => match (device.text("fd"), device.path("path")) {
                (Some(fd), None) => Address::Inherited(fd.parse().ok()?),
                (None, Some(path)) => Address::Unix(path),
                _ => Address::Tcp(device.text("host")?, device.text("port")?.parse().ok()?),
            },
            _ => return None,
        };
        let is_server = device.is_on("server").ok()?;
        let waits = device.switch("wait").ok()?.unwrap_or(!device.is_on("nowait").ok()?);
        let monitor = Self { id: device.text("id")?, waits: is_server && waits, is_server, address };
        device.discard(&["nodelay", "signal"]);
        device.finish().ok().map(|()| monitor)
    }

    pub fn open(&self) -> Result<(Front, Option<SocketFile>)> {
        let mut file = None;
        let socket: OwnedFd = match &self.address {
            Address::Stdio => return Ok((Front::Stdio, None)),
            Address::Inherited(number) => {
                let socket =
                    sys::inherited(*number).with_context(|| format!("cannot use descriptor {number}"))?;
                ioctl_fionbio(&socket, false)?;
                socket
            }
            Address::Unix(path) => {
                let mut open = || {
                    if !self.is_server {
                        return Ok(UnixStream::connect(path)?.into());
                    }
                    match path.symlink_metadata() {
                        Ok(old) if old.file_type().is_socket() => fs::remove_file(path)?,
                        Ok(_) => bail!("it exists, and is no socket"),
                        Err(_) => {}
                    }
                    let listener = UnixListener::bind(path)?;
                    file = Some(SocketFile(path.clone(), path.metadata()?.ino()));
                    Ok(listener.into())
                };
                open().with_context(|| format!("cannot open the monitor {}", path.display()))?
            }
            Address::Tcp(host, port) => {
                let address = (if host.is_empty() { "0.0.0.0" } else { host }, *port);
                let socket = match self.is_server {
                    true => TcpListener::bind(address).map(Into::into),
                    false => TcpStream::connect(address).map(Into::into),
                };
                socket.with_context(|| format!("cannot open the monitor {host}:{port}"))?
            }
        };
        Ok((if self.is_server { Front::Listener(socket) } else { Front::Connection(socket) }, file))
    }
}
