//! The packings of a kernel and of an initramfs.

use std::io::{self, Read};

/// Unpacks the zstd, xz or gzip stream that starts `bytes`, and leaves there what follows it. `None` if no
/// such stream starts there.
pub(super) fn unpack(bytes: &mut &[u8], limit: u64) -> Option<io::Result<Vec<u8>>> {
    let reader: Box<dyn Read> = match bytes {
        [0x28, 0xb5, 0x2f, 0xfd, ..] => match ruzstd::decoding::StreamingDecoder::new(bytes) {
            Ok(decoder) => Box::new(decoder),
            Err(error) => return Some(Err(io::Error::other(error))),
        },
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(bytes, false)),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(bytes)),
        _ => return None,
    };
    let mut unpacked = Vec::new();
    Some(reader.take(limit).read_to_end(&mut unpacked).and_then(|size| match size as u64 {
        size if size < limit => Ok(unpacked),
        _ => Err(io::Error::other(format!("it unpacks to {} MiB or more", limit >> 20))),
    }))
}
