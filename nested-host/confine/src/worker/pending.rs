//! A call that the policy has allowed, from there to its reply.

use super::blocking::{Claim, lingers};
use super::descriptors::{Descriptors, Entry, Open};
use super::invoke::Invocation;
use super::request::Request;
use super::staging::Outbox;
use super::waiting::Waiting;
use confine_kernel::shared::{Message, effect};
use linux_raw_sys::general::RLIMIT_FSIZE;
use linux_raw_sys::net::MSG_NOSIGNAL;
use rustix::net::sockopt::{Timeout, socket_timeout};
use std::sync::Arc;
use syscalls::{Errno, Sysno};

/// What is left to do.
pub enum Action {
    Done(u64),
    Invoke(Invocation),
    Wait(Waiting),
    /// Closing a file that lingers.
    Close {
        _file: Arc<Open>,
        result: u64,
    },
}

impl Action {
    pub fn after_closing(entry: Option<Entry>, result: u64) -> Self {
        match entry.filter(|entry| lingers(&entry.file)) {
            Some(entry) => Self::Close { _file: entry.file, result },
            None => Self::Done(result),
        }
    }

    /// Whether it needs a thread of its own.
    pub fn blocks(&self) -> bool {
        match self {
            Self::Done(_) => false,
            Self::Invoke(invocation) => invocation.blocks,
            Self::Wait(_) | Self::Close { .. } => true,
        }
    }
}

/// A call that is ready to be made, on any thread.
pub struct Pending {
    pub request: Request,
    pub action: Action,
    pub descriptors: Descriptors,
    pub outbox: Outbox,
    pub _claim: Option<Arc<Claim>>,
}

impl Pending {
    pub fn finish(self) -> (Message, Vec<u8>) {
        let Self { mut request, action, descriptors, outbox, _claim } = self;
        let (result, effects) = match &action {
            Action::Done(value) | Action::Close { result: value, .. } => (Ok(*value), 0),
            Action::Wait(waiting) => (waiting.wait(&mut request, true), 0),
            Action::Invoke(invocation) => {
                let result = invocation.make(&mut request, &descriptors);
                (result, effects(&request, invocation.file(0).map(Arc::as_ref), result))
            }
        };
        let (message, outputs) = request.reply(result);
        (Message { effects, ..message }, outbox.keep(request.thread, outputs, request.share))
    }
}

/// On files. The sandbox has no call that asks for it.
pub static HAS_SIZE_LIMIT: std::sync::LazyLock<bool> =
    std::sync::LazyLock::new(|| crate::sys::limit(RLIMIT_FSIZE)[0] != u64::MAX);

/// The signals that Linux has raised in the worker, which ignores them, and whether it would restart the call.
fn effects(request: &Request, file: Option<&Open>, result: Result<u64, Errno>) -> u32 {
    use Sysno::*;
    let number = request.call.number;
    let has_timeout = |file: &Open| {
        let direction = if matches!(number, write | writev | sendto | sendfile | connect) {
            Timeout::Send
        } else {
            Timeout::Recv
        };
        file.kind.is_socket() && socket_timeout(&file.fd, direction).is_ok_and(|limit| limit.is_some())
    };
    match result {
        Err(Errno::EINTR) if matches!(number, epoll_wait | epoll_pwait) || file.is_some_and(has_timeout) => 0,
        Err(Errno::EINTR) => effect::MAY_RESTART,
        Err(Errno::EPIPE) if number != sendto || request.arguments[3] as u32 & MSG_NOSIGNAL == 0 => {
            effect::SIGPIPE
        }
        Err(Errno::EFBIG) if *HAS_SIZE_LIMIT => effect::SIGXFSZ,
        // A pipe whose reader leaves in the middle of a write.
        Ok(count) if matches!(number, write | writev) && count < request.arguments[2] => {
            let is_broken = |file: &Open| {
                file.kind.is_fifo() && super::waiting::is_ready(file, rustix::event::PollFlags::empty())
            };
            if file.is_some_and(is_broken) { effect::SIGPIPE } else { 0 }
        }
        _ => 0,
    }
}
