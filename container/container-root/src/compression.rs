//! Tells compression by a stream's first bytes, as Docker does: media types are often wrong.

use crate::store::CHUNK;
use anyhow::{Result, bail};
use flate2::bufread::MultiGzDecoder;
use std::io::{BufReader, Cursor, Read};

/// 128 MiB, which is what `zstd --long` and `--ultra -22` use.
const MAX_WINDOW_LOG: u32 = 27;
const MAGIC_SIZE: u64 = 10;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
    Unsupported(&'static str),
}

impl Compression {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // The second is a frame to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Unsupported("xz")),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => Some(Self::Unsupported("bzip2")),
            _ => None,
        }
    }
}

/// The plain bytes of a stream that may be compressed.
pub fn expand<'a>(mut stream: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    stream.by_ref().take(MAGIC_SIZE).read_to_end(&mut start)?;
    let compression = Compression::of(&start);
    let stream = BufReader::with_capacity(CHUNK, Cursor::new(start).chain(stream));
    Ok(match compression {
        None => Box::new(stream),
        Some(Compression::Gzip) => Box::new(MultiGzDecoder::new(stream)),
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::with_buffer(stream)?;
            decoder.window_log_max(MAX_WINDOW_LOG)?;
            Box::new(decoder)
        }
        Some(Compression::Unsupported(name)) => bail!("it is compressed with {name}; use gzip or zstd"),
    })
}
