//! The kernel, as its own decompressor would leave it in memory.
//!
//! That decompressor validates its output through the host and the SVSM one 4 KiB page at a time, and reads
//! memory below 1 MiB, so the builder does its work.

use crate::Error;
use elf::ElfBytes;
use elf::abi::{EM_X86_64, ET_EXEC, PT_LOAD};
use elf::endian::LittleEndian;
use std::io::{self, Read};
use zerocopy::FromBytes;

/// x86-64 Linux maps itself in 1 GiB at most, and half of that is usual.
const MAX_SIZE: u64 = 512 << 20;

pub(super) struct Kernel {
    /// From the kernel's first byte to the end of its bss. It runs at any 2 MiB boundary.
    pub memory: Vec<u8>,
    /// The offset of `startup_64`.
    pub entry: u64,
}

fn unusable(reason: impl ToString) -> Error {
    Error::Kernel(reason.to_string())
}

pub(super) fn load(file: &[u8]) -> Result<Kernel, Error> {
    if file.starts_with(b"\x7fELF") { flatten(file) } else { flatten(&decompress(payload(file)?)?) }
}

/// The compressed `vmlinux` of a bzImage (Linux's boot protocol, version 2.08 and later).
fn payload(file: &[u8]) -> Result<&[u8], Error> {
    if file.get(0x202..0x206) != Some(b"HdrS") {
        return Err(unusable("it is neither a bzImage nor a vmlinux"));
    }
    let locate = || {
        let [offset, length] = <[u32; 2]>::read_from_prefix(file.get(0x248..)?).ok()?.0;
        let setup = (usize::from(file[0x1f1]) + 1) * 512;
        file.get(setup + offset as usize..)?.get(..length as usize)
    };
    locate().ok_or_else(|| unusable("the bzImage is cut short"))
}

fn decompress(payload: &[u8]) -> Result<Vec<u8>, Error> {
    let read = || -> io::Result<Vec<u8>> {
        let reader: Box<dyn Read> = match payload {
            [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                Box::new(ruzstd::decoding::StreamingDecoder::new(payload).map_err(io::Error::other)?)
            }
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(payload, false)),
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(payload)),
            _ => return Err(io::Error::other("it is not zstd, xz or gzip; give the vmlinux instead")),
        };
        let mut executable = Vec::new();
        match reader.take(MAX_SIZE).read_to_end(&mut executable)? as u64 {
            MAX_SIZE => Err(io::Error::other("it is larger than 512 MiB")),
            _ => Ok(executable),
        }
    };
    read().map_err(|error| unusable(format!("cannot decompress it: {error}")))
}

fn flatten(file: &[u8]) -> Result<Kernel, Error> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(file).map_err(unusable)?;
    if (elf.ehdr.e_machine, elf.ehdr.e_type) != (EM_X86_64, ET_EXEC) {
        return Err(unusable("it is not for x86-64"));
    }
    let segments = || elf.segments().into_iter().flatten().filter(|segment| segment.p_type == PT_LOAD);
    let start = segments().map(|segment| segment.p_paddr).min().unwrap_or_default();
    let mut memory = Vec::new();
    for segment in segments() {
        let (offset, data) = (segment.p_paddr - start, elf.segment_data(&segment).map_err(unusable)?);
        let end = offset.saturating_add(segment.p_memsz.max(segment.p_filesz));
        if end > MAX_SIZE {
            return Err(unusable("it is larger than 512 MiB"));
        }
        memory.resize(memory.len().max(end as usize), 0);
        memory[offset as usize..][..data.len()].copy_from_slice(data);
    }
    let entry = elf.ehdr.e_entry.checked_sub(start).filter(|entry| *entry < memory.len() as u64);
    Ok(Kernel { entry: entry.ok_or_else(|| unusable("its entry point is outside it"))?, memory })
}
