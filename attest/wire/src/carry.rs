//! Passing bytes between a channel and its plain end, so that a cut by L1 never looks like the end of the data.

use crate::tls::Stream;
use std::io;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const BUFFER_SIZE: usize = 64 << 10;

/// Copies all of `from`, and then closes `to` if `is_whole` agrees that this was its true end. The outer error is the
/// reader's, and the inner the writer's.
pub async fn pass(
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    is_whole: impl Fn() -> bool,
) -> io::Result<io::Result<()>> {
    let mut from = BufReader::with_capacity(BUFFER_SIZE, from);
    loop {
        let bytes = from.fill_buf().await?;
        let length = bytes.len();
        if length == 0 && !is_whole() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let written = async {
            to.write_all(bytes).await?;
            to.flush().await?;
            if length == 0 { to.shutdown().await } else { Ok(()) }
        };
        match written.await {
            Ok(()) if length > 0 => from.consume(length),
            result => return Ok(result),
        }
    }
}

/// Carries both directions to their ends. If either side is cut, so is the other. When `plain` has ended, `is_whole` says
/// whether it meant to, and `until_sent` is dropped.
pub async fn both_ways<T>(
    channel: impl Stream,
    mut plain: TcpStream,
    is_whole: impl Fn() -> bool,
    until_sent: T,
) -> io::Result<()> {
    plain.set_nodelay(true)?;
    let (from_channel, to_channel) = tokio::io::split(channel);
    let (from_plain, to_plain) = plain.split();
    // A side that takes no more may still have an answer to give, so a failed write ends only its own direction.
    let outward = async { pass(from_plain, to_channel, is_whole).await.inspect(|_| drop(until_sent)) };
    let carried = tokio::try_join!(pass(from_channel, to_plain, || true), outward);
    let carried = carried.and_then(|(inward, outward)| inward.and(outward));
    if carried.is_err() {
        plain.set_zero_linger()?;
    }
    carried
}
