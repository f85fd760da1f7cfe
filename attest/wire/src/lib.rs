//! What passes between a guest and a relying party, over TLS: Trustee's KBS protocol, and attested channels.
//!
//! It judges no evidence. The containers' init links it, so it holds only what a guest needs and its counterpart.

#![deny(missing_docs)]

pub mod carry;
pub mod channel;
pub mod jwe;
pub mod kbs;
pub mod tls;

use anyhow::{Context, Result};
use std::io;
use std::net::TcpStream;
use std::time::Duration;

/// How long one step may wait for the other side. An emulated guest on a busy machine is slow.
const PATIENCE: Duration = Duration::from_secs(120);

/// Runs `task` to its end on this thread.
pub fn block_on<T>(task: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(task);
    // A read of standard input may never return.
    runtime.shutdown_background();
    result
}

/// For use in [`block_on`].
pub fn asynchronous(stream: TcpStream) -> io::Result<tokio::net::TcpStream> {
    stream.set_nonblocking(true)?;
    tokio::net::TcpStream::from_std(stream)
}

async fn patiently<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(PATIENCE, step).await.ok();
    result.with_context(|| format!("no answer came in {} s", PATIENCE.as_secs()))?
}
