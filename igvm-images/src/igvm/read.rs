//! From the headers of an IGVM file to the plan of its SEV-SNP launch.

use super::container::{self, Header, corrupt};
use crate::plan::{Parameter, ParameterArea};
use crate::{DEFAULT_POLICY, Error, MAX_PAGES, MAX_PARAMETERS, Plan, PlannedPage};
use igvm_defs::{
    IGVM_VHS_GUEST_POLICY, IGVM_VHS_PAGE_DATA, IGVM_VHS_PARAMETER, IGVM_VHS_PARAMETER_AREA,
    IGVM_VHS_PARAMETER_INSERT, IGVM_VHS_REQUIRED_MEMORY, IGVM_VHS_SUPPORTED_PLATFORM, IGVM_VHS_VP_CONTEXT,
    IGVM_VHT_RANGE_INIT, IgvmPageDataType, IgvmPlatformType, IgvmVariableHeaderType as HeaderType,
};
use snp_abi::digest::PageType;
use snp_abi::report::GuestPolicy;
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

/// x86 physical addresses have at most 52 bits.
const ADDRESS_LIMIT: u64 = 1 << 52;

/// How a host launches a normal page for which the file has no data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum ZeroPages {
    /// As a measured page of zeros.
    #[default]
    Normal,
    /// With the page type ZERO.
    Native,
}

impl Plan {
    /// Reads the SEV-SNP launch of an IGVM file in the file's order, skipping what is meant for other
    /// platforms. That is how L1 launches a guest. For QEMU's order, see [`Launches`](crate::Launches).
    ///
    /// A page with no data in the file is a measured page of zeros. A file with no policy gets
    /// [`DEFAULT_POLICY`].
    pub fn from_igvm(file: &[u8]) -> Result<Self, Error> {
        Self::from_igvm_with(file, ZeroPages::Normal)
    }

    /// The same without a copy of the file, which the pages keep.
    pub fn from_igvm_buffer(file: Vec<u8>) -> Result<Self, Error> {
        let file = Arc::new(file);
        Ok(read_with(&file, || Ok(file.clone()), ZeroPages::Normal)?.plan)
    }

    /// Like [`Self::from_igvm`], for either kind of host.
    pub fn from_igvm_with(file: &[u8], zero_pages: ZeroPages) -> Result<Self, Error> {
        Ok(read(file, zero_pages)?.plan)
    }
}

/// A file's launch in its own order, and how the file spells it.
pub(crate) struct Reading<'a> {
    pub plan: Plan,
    pub(super) headers: Vec<Header<'a>>,
    /// The bit by which the headers select SEV-SNP.
    pub(super) mask: u32,
    /// The pages that each of the headers adds to the plan.
    pub(super) pages: Vec<Range<usize>>,
}

pub(crate) fn read(file: &[u8], zero_pages: ZeroPages) -> Result<Reading<'_>, Error> {
    read_with(file, || Ok(container::join(&[file])?.into()), zero_pages)
}

/// `keep` gives the same bytes, for the pages to refer to.
fn read_with(
    file: &[u8],
    keep: impl FnOnce() -> Result<Arc<Vec<u8>>, Error>,
    zero_pages: ZeroPages,
) -> Result<Reading<'_>, Error> {
    let headers = container::headers(file)?;
    let mask = snp_mask(&headers)?;
    let mut reader = Reader {
        file: keep()?,
        zero_pages,
        plan: Plan::new(DEFAULT_POLICY),
        areas: HashMap::new(),
        parameter_count: 0,
        vcpus: HashSet::new(),
    };
    let mut pages = Vec::new();
    for header in &headers {
        let start = reader.plan.pages.len();
        if header.is_for(mask)? {
            reader.read(header)?;
        }
        pages.push(start..reader.plan.pages.len());
    }
    Ok(Reading { plan: reader.plan.checked()?, headers, mask, pages })
}

/// The type with which a directive's pages are launched, unless they are shared.
pub(super) fn private_type(header: &IGVM_VHS_PAGE_DATA, zero_pages: ZeroPages) -> Result<PageType, Error> {
    let native_zero = header.file_offset == 0 && zero_pages == ZeroPages::Native;
    Ok(match header.data_type {
        IgvmPageDataType::NORMAL if header.flags.unmeasured() => PageType::UNMEASURED,
        IgvmPageDataType::NORMAL if native_zero => PageType::ZERO,
        IgvmPageDataType::NORMAL => PageType::NORMAL,
        IgvmPageDataType::SECRETS => PageType::SECRETS,
        IgvmPageDataType::CPUID_DATA | IgvmPageDataType::CPUID_XF => PageType::CPUID,
        other => return Err(corrupt(format!("a page has the unknown data type {}", other.0))),
    })
}

/// The bit by which the file's headers select SEV-SNP.
pub(super) fn snp_mask(headers: &[Header]) -> Result<u32, Error> {
    let snp = platforms(headers)?.into_iter().find(|it| it.platform_type == IgvmPlatformType::SEV_SNP);
    let mask = Some(snp.ok_or(Error::NotSnp)?.compatibility_mask).filter(|mask| mask.is_power_of_two());
    mask.ok_or_else(|| corrupt("the platform's mask is not a single bit"))
}

pub(super) fn platforms(headers: &[Header]) -> Result<Vec<IGVM_VHS_SUPPORTED_PLATFORM>, Error> {
    let platforms = headers.iter().filter(|header| header.kind == HeaderType::IGVM_VHT_SUPPORTED_PLATFORM);
    platforms.map(Header::parse).collect()
}

struct Reader {
    file: Arc<Vec<u8>>,
    zero_pages: ZeroPages,
    plan: Plan,
    /// Parameter areas that are declared and not yet inserted, by index.
    areas: HashMap<u32, (IGVM_VHS_PARAMETER_AREA, Vec<Parameter>)>,
    parameter_count: usize,
    vcpus: HashSet<u16>,
}

impl Reader {
    fn read(&mut self, header: &Header) -> Result<(), Error> {
        match header.kind {
            HeaderType::IGVM_VHT_GUEST_POLICY => {
                self.plan.policy = GuestPolicy(header.parse::<IGVM_VHS_GUEST_POLICY>()?.policy)
            }
            HeaderType::IGVM_VHT_SNP_ID_BLOCK => self.plan.id_block = Some(header.parse()?),
            HeaderType::IGVM_VHT_PAGE_DATA => self.page_data(header.parse()?)?,
            HeaderType::IGVM_VHT_VP_CONTEXT => self.vp_context(header.parse()?)?,
            HeaderType::IGVM_VHT_REQUIRED_MEMORY => self.required_memory(header.parse()?)?,
            HeaderType::IGVM_VHT_PARAMETER_AREA => self.declare_area(header.parse()?)?,
            HeaderType::IGVM_VHT_PARAMETER_INSERT => self.insert_area(header.parse()?)?,
            HeaderType::IGVM_VHT_VP_COUNT_PARAMETER
            | HeaderType::IGVM_VHT_MEMORY_MAP
            | HeaderType::IGVM_VHT_ENVIRONMENT_INFO_PARAMETER
            | HeaderType::IGVM_VHT_SRAT
            | HeaderType::IGVM_VHT_MADT
            | HeaderType::IGVM_VHT_SLIT
            | HeaderType::IGVM_VHT_PPTT
            | HeaderType::IGVM_VHT_MMIO_RANGES
            | HeaderType::IGVM_VHT_COMMAND_LINE
            | HeaderType::IGVM_VHT_DEVICE_TREE => self.parameter(header.kind, header.parse()?)?,
            HeaderType::IGVM_VHT_SUPPORTED_PLATFORM
            | HeaderType::IGVM_VHT_ERROR_RANGE
            | HeaderType::IGVM_VHT_VBS_MEASUREMENT => {}
            // The other initialization headers offer relocation or describe the file. They add no pages.
            kind if header.optional || IGVM_VHT_RANGE_INIT.contains(&kind.0) => {}
            kind => return Err(Error::UnsupportedHeader(kind.0)),
        }
        Ok(())
    }

    fn page_data(&mut self, header: IGVM_VHS_PAGE_DATA) -> Result<(), Error> {
        let flags = header.flags;
        let page_type = match header.data_type {
            IgvmPageDataType::NORMAL if flags.shared() => PageType::UNMEASURED,
            _ => private_type(&header, self.zero_pages)?,
        };
        let size = PageSize::from_bit(flags.is_2mb_page().into());
        let mut first = PlannedPage::blank(first_frame(header.gpa, size.bytes(), size)?, page_type);
        first.shared = flags.shared();
        self.push(first, size.pages(), header.file_offset)
    }

    fn vp_context(&mut self, header: IGVM_VHS_VP_CONTEXT) -> Result<(), Error> {
        if header.file_offset == 0 || !self.vcpus.insert(header.vp_index) {
            return Err(corrupt(format!("vCPU {} needs exactly one VMSA", header.vp_index)));
        }
        let frame = first_frame(header.gpa.get(), PAGE_SIZE as u64, PageSize::Size4K)?;
        let mut page = PlannedPage::blank(frame, PageType::VMSA);
        page.vcpu = Some(header.vp_index);
        self.push(page, 1, header.file_offset)
    }

    fn required_memory(&mut self, header: IGVM_VHS_REQUIRED_MEMORY) -> Result<(), Error> {
        let bytes = header.number_of_bytes.into();
        let start = first_frame(header.gpa, bytes, PageSize::Size4K)?.start();
        self.plan.required_memory.push(start..Gpa(start.0 + bytes));
        Ok(())
    }

    fn declare_area(&mut self, area: IGVM_VHS_PARAMETER_AREA) -> Result<(), Error> {
        match self.areas.insert(area.parameter_area_index, (area, Vec::new())) {
            Some(_) => Err(corrupt("a parameter area is declared twice")),
            None => Ok(()),
        }
    }

    fn parameter(&mut self, kind: HeaderType, header: IGVM_VHS_PARAMETER) -> Result<(), Error> {
        let (area, parameters) = self.areas.get_mut(&header.parameter_area_index).ok_or_else(no_area)?;
        if u64::from(header.byte_offset) >= area.number_of_bytes {
            return Err(corrupt("a parameter lies outside its area"));
        }
        self.parameter_count += 1;
        if self.parameter_count > MAX_PARAMETERS {
            return Err(Error::TooManyParameters);
        }
        parameters.push(Parameter { kind, offset: header.byte_offset });
        Ok(())
    }

    fn insert_area(&mut self, header: IGVM_VHS_PARAMETER_INSERT) -> Result<(), Error> {
        let (area, parameters) = self.areas.remove(&header.parameter_area_index).ok_or_else(no_area)?;
        let start = first_frame(header.gpa, area.number_of_bytes, PageSize::Size4K)?;
        let pages = area.number_of_bytes / PAGE_SIZE as u64;
        self.plan.parameter_areas.push(ParameterArea { start, pages, parameters });
        self.push(PlannedPage::blank(start, PageType::UNMEASURED), pages, area.file_offset)
    }

    /// Appends `count` pages like `first`. Their data is at `file_offset`, unless that is zero.
    fn push(&mut self, first: PlannedPage, count: u64, file_offset: u32) -> Result<(), Error> {
        if count > (MAX_PAGES - self.plan.pages.len()) as u64 {
            return Err(Error::TooLarge);
        }
        if file_offset != 0 && u64::from(file_offset) + count * PAGE_SIZE as u64 > self.file.len() as u64 {
            return Err(corrupt(format!("the data for {} lies outside the file", first.frame)));
        }
        for (index, frame) in first.frame.span(count).enumerate() {
            let mut page = first.clone();
            page.frame = frame;
            if file_offset != 0 {
                page = page.backed_by(self.file.clone(), file_offset as usize + index * PAGE_SIZE);
            }
            self.plan.pages.push(page);
        }
        Ok(())
    }
}

fn no_area() -> Error {
    corrupt("a header names a parameter area that is not open")
}

/// The first page of a range that must consist of whole pages of `size`.
fn first_frame(gpa: u64, bytes: u64, size: PageSize) -> Result<Frame, Error> {
    if bytes == 0 || !(gpa | bytes).is_multiple_of(size.bytes()) {
        return Err(corrupt(format!("the range at {gpa:#x} is not made of whole pages")));
    }
    if gpa.saturating_add(bytes) > ADDRESS_LIMIT {
        return Err(corrupt(format!("the range at {gpa:#x} is beyond the physical address space")));
    }
    Ok(Gpa(gpa).frame())
}
