//! Whether a file is an initramfs (Linux's `Documentation/driver-api/early-userspace/buffer-format.rst`).
//!
//! Linux passes over a file that is none, and goes on to mount a root from L1's disks.

use super::compression;
use cpio::NewcReader;
use snp_abi::PAGE_SIZE;
use std::io;

const NOT_ONE: &str = "it is no cpio archive of the newc format, plain or packed with zstd, xz or gzip; \
                       `find . | cpio -o -H newc` makes one";

/// The memory that its files take once they are unpacked. An empty file stands for no initramfs. No part
/// may unpack to `memory` bytes or more.
pub(super) fn check(mut file: &[u8], memory: u64) -> Result<u64, String> {
    if file.is_empty() {
        return Ok(0);
    }
    let mut sizes = Vec::new();
    loop {
        sizes.extend(skip_archives(&mut file)?);
        let Some(unpacked) = compression::unpack(&mut file, memory) else { break };
        let unpacked = unpacked.map_err(|error| format!("cannot decompress it: {error}"))?;
        let mut inner = unpacked.as_slice();
        sizes.push(skip_archives(&mut inner)?.filter(|_| inner.is_empty()).ok_or(NOT_ONE)?);
    }
    if !sizes.is_empty() && file.is_empty() { Ok(sizes.iter().sum()) } else { Err(NOT_ONE.into()) }
}

/// Moves past the entries and the padding that start `bytes`. If there was an entry, it gives their size in
/// whole pages.
fn skip_archives(bytes: &mut &[u8]) -> Result<Option<u64>, String> {
    let mut total = None;
    loop {
        *bytes = &bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..];
        if !bytes.starts_with(b"070701") && !bytes.starts_with(b"070702") {
            return Ok(total);
        }
        let size = skip_entry(bytes)
            .map_err(|error| format!("its cpio archive is damaged or cut short: {error}"))?;
        *total.get_or_insert(0) += size.next_multiple_of(PAGE_SIZE) as u64;
    }
}

fn skip_entry(bytes: &mut &[u8]) -> io::Result<usize> {
    let size = NewcReader::new(&mut *bytes)?.entry().file_size() as usize;
    *bytes = bytes.get(size..).ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use flate2::{Compression, read::GzEncoder};
    use std::io::{Cursor, Read};

    fn archive() -> Vec<u8> {
        let files = [(cpio::NewcBuilder::new("init"), Cursor::new(vec![7; 1001]))];
        cpio::write_cpio(files.into_iter(), Vec::new()).unwrap()
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        GzEncoder::new(bytes, Compression::fast()).read_to_end(&mut packed).unwrap();
        packed
    }

    #[test]
    fn archives_may_be_packed_padded_and_joined() {
        let joined = [archive(), vec![0; 512], gzip(&archive()), gzip(&archive()), archive()].concat();
        for (file, pages) in [(Vec::new(), 0), (archive(), 1), (gzip(&archive()), 1), (joined, 4)] {
            assert_eq!(check(&file, 1 << 20), Ok(pages << 12));
        }
    }

    #[test]
    fn all_else_is_refused_with_its_cause() {
        let file_system = [vec![0; 1024], b"a superblock".to_vec()].concat();
        for (file, cause) in [
            (b"text".to_vec(), "no cpio archive"),
            (vec![0; 4096], "no cpio archive"),
            (b"070707 the old format".to_vec(), "no cpio archive"),
            (gzip(&file_system), "no cpio archive"),
            (file_system, "no cpio archive"),
            ([archive(), b"junk".to_vec()].concat(), "no cpio archive"),
            (archive()[..600].to_vec(), "cut short"),
            (gzip(&archive())[..40].to_vec(), "cannot decompress"),
            (gzip(&vec![0; 1 << 20]), "1 MiB or more"),
        ] {
            let message = check(&file, 1 << 20).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
