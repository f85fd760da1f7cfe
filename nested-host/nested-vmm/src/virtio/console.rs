//! `/dev/hvc0`: output at the cost of a few exits for each write, where the serial port takes one a byte.

use super::ring::Ring;
use super::{Broken, Context, Description, Device};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;

const MAX_TEXT: usize = 1 << 20;

#[derive(Default)]
pub struct Console {
    /// Only a guest that has no serial port gets input here.
    input: Option<UnixStream>,
}

impl Console {
    /// Also returns the socket on which to type. Neither end blocks.
    pub fn with_keyboard() -> io::Result<(Self, UnixStream)> {
        let (input, keyboard) = UnixStream::pair()?;
        input.set_nonblocking(true)?;
        keyboard.set_nonblocking(true)?;
        Ok((Self { input: Some(input) }, keyboard))
    }
}

impl Device for Console {
    fn describe(&self) -> Description {
        Description { id: VIRTIO_ID_CONSOLE, queues: 2, ..Description::default() }
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        self.input.as_ref().map(AsFd::as_fd)
    }

    fn serve(&mut self, rings: &mut [Ring<'_>], context: &mut Context<'_>) -> Result<(), Broken> {
        let [receive, transmit] = rings else { return Err(Broken) };
        while let Some(chain) = transmit.pop(MAX_TEXT - context.text.len())? {
            context.text.extend(chain.input.to_vec());
            transmit.finish(chain, &[])?;
        }
        let Some(input) = &mut self.input else { return Ok(()) };
        while let Some(chain) = receive.pop(MAX_TEXT)? {
            let mut typed = vec![0; chain.room().min(256)];
            let Ok(length @ 1..) = input.read(&mut typed) else {
                receive.put_back(chain);
                break;
            };
            receive.finish(chain, &typed[..length])?;
        }
        Ok(())
    }
}
