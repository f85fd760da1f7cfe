//! OVMF's description of its own SEV-SNP launch.

use crate::Error;
use snp_abi::{Frame, Gpa, PAGE_SIZE};
use zerocopy::FromBytes;

/// Firmware ends at 4 GiB.
pub(crate) const FIRMWARE_END: u64 = 1 << 32;

/// The flash window of a PC is 16 MiB.
const MAX_FIRMWARE_SIZE: usize = 16 << 20;

/// Far more than the few hundred KiB that OVMF asks to have validated for it.
const MAX_SECTION_BYTES: u64 = 256 << 20;

/// The table of GUID-tagged entries ends this far before the end of the firmware.
const RESET_VECTOR_SIZE: usize = 32;

const TABLE_FOOTER: [u8; 16] = guid(0x96b582de, 0x1fb2, 0x45f7, 0xbaea_a366c55a082d);
const SEV_METADATA: [u8; 16] = guid(0xdc886566, 0x984a, 0x4798, 0xa75e_5585a7bf67cc);
const IGVM_METADATA: [u8; 16] = guid(0x784fa70e, 0x3176, 0x4677, 0x8a20_04b68699e374);
const HASH_TABLE: [u8; 16] = guid(0x7255371f, 0x3a3b, 0x4b04, 0x927b_1da6efa8d454);
const AP_RESET_BLOCK: [u8; 16] = guid(0x00f771de, 0x1a7e, 0x4fcb, 0x890e_68c77e2fb44e);

pub(crate) const fn guid(first: u32, second: u16, third: u16, rest: u64) -> [u8; 16] {
    let head = first as u128 | (second as u128) << 32 | (third as u128) << 48;
    (head | (rest.swap_bytes() as u128) << 64).to_le_bytes()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SectionKind {
    /// Memory that OVMF uses before it can validate any.
    Validated,
    KernelHashes,
    Secrets,
    Cpuid,
    CallingArea,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Section {
    pub kind: SectionKind,
    pub start: Frame,
    pub pages: u64,
}

pub(crate) struct Ovmf<'a> {
    pub bytes: &'a [u8],
    pub sections: Vec<Section>,
    /// Where newer builds look for parameters from an IGVM loader. Left blank, they ask QEMU instead.
    pub igvm_areas: Vec<Section>,
    /// Where a build that enforces kernel hashes looks for them.
    pub hash_table: Option<Gpa>,
    /// Where the other CPUs start.
    pub ap_entry: u32,
}

impl<'a> Ovmf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        if bytes.is_empty() || bytes.len() > MAX_FIRMWARE_SIZE || !bytes.len().is_multiple_of(PAGE_SIZE) {
            return Err(Error::Firmware("its size must be a multiple of 4 KiB, up to 16 MiB"));
        }
        let (table, _) = last_entry(&bytes[..bytes.len() - RESET_VECTOR_SIZE])
            .filter(|(entry, _)| entry.guid == TABLE_FOOTER)
            .ok_or(Error::Firmware("it does not end in OVMF's table of GUIDs"))?;
        let word = |guid| find_word(table.data, guid).ok_or(Error::Firmware("it has no SEV-SNP support"));
        let metadata = |offset: u32, signature, kind: Classify| {
            (bytes.len().checked_sub(offset as usize))
                .and_then(|start| sections(&bytes[start..], signature, kind))
                .ok_or(Error::Firmware("its launch metadata is malformed"))
        };
        let igvm_areas = find_word(table.data, IGVM_METADATA).map(|at| metadata(at, b"IGVM", igvm_kind));
        Ok(Self {
            bytes,
            sections: metadata(word(SEV_METADATA)?, b"ASEV", sev_kind)?,
            igvm_areas: igvm_areas.transpose()?.unwrap_or_default(),
            hash_table: find_word(table.data, HASH_TABLE).filter(|at| *at != 0).map(|at| Gpa(at.into())),
            ap_entry: word(AP_RESET_BLOCK)?,
        })
    }

    pub fn start(&self) -> Gpa {
        Gpa(FIRMWARE_END - self.bytes.len() as u64)
    }
}

struct Entry<'a> {
    guid: [u8; 16],
    data: &'a [u8],
}

/// Splits off the entry that ends `table`: its data, then its whole length, then its GUID.
fn last_entry(table: &[u8]) -> Option<(Entry<'_>, &[u8])> {
    let (rest, guid) = table.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let start = table.len().checked_sub(u16::from_le_bytes(*length).into())?;
    let (before, data) = rest.split_at_checked(start)?;
    Some((Entry { guid: *guid, data }, before))
}

fn find_word(mut table: &[u8], guid: [u8; 16]) -> Option<u32> {
    loop {
        let (entry, before) = last_entry(table)?;
        if entry.guid == guid {
            return entry.data.first_chunk().copied().map(u32::from_le_bytes);
        }
        table = before;
    }
}

/// What a descriptor's type means: a kind of section, one to skip, or `None` if it is not understood.
type Classify = fn(u32) -> Option<Option<SectionKind>>;

fn sev_kind(code: u32) -> Option<Option<SectionKind>> {
    Some(Some(match code {
        1 => SectionKind::Validated,
        2 => SectionKind::Secrets,
        3 => SectionKind::Cpuid,
        4 => SectionKind::CallingArea,
        0x10 => SectionKind::KernelHashes,
        _ => return None,
    }))
}

/// The parameter area and the HOB area are memory. The other descriptors are offsets into them.
fn igvm_kind(code: u32) -> Option<Option<SectionKind>> {
    Some(matches!(code, 0x100 | 0x200).then_some(SectionKind::Validated))
}

fn sections(metadata: &[u8], signature: &[u8; 4], classify: Classify) -> Option<Vec<Section>> {
    let ([found, _length, version, count], rest) = <[u32; 4]>::read_from_prefix(metadata).ok()?;
    if (&found.to_le_bytes(), version) != (signature, 1) {
        return None;
    }
    let mut sections = Vec::new();
    for descriptor in rest.get(..count as usize * size_of::<[u32; 3]>())?.chunks(size_of::<[u32; 3]>()) {
        let [base, length, code] = <[u32; 3]>::read_from_bytes(descriptor).ok()?;
        if let Some(kind) = classify(code)? {
            let pages = Frame::starting_at(Gpa(length.into()))?.number();
            sections.push(Section { kind, start: Frame::starting_at(Gpa(base.into()))?, pages });
        }
    }
    let bytes: u64 = sections.iter().map(|section| section.pages * PAGE_SIZE as u64).sum();
    (bytes <= MAX_SECTION_BYTES).then_some(sections)
}
