//! Parameter areas: unmeasured pages in which the loader describes the machine.

use crate::plan::{Parameter, ParameterArea};
use crate::{Error, Plan};
use igvm_defs::{
    IGVM_VHS_MEMORY_MAP_ENTRY, IgvmEnvironmentInfo, IgvmVariableHeaderType as HeaderType, MemoryMapEntryType,
};
use linux_loader::madt;
use snp_abi::digest::PageType;
use snp_abi::{Frame, Gpa, PAGE_SIZE};
use std::collections::HashMap;
use std::ops::Range;
use zerocopy::{FromZeros, IntoBytes};

impl Plan {
    /// Appends a page that holds one parameter. QEMU ignores a memory map's offset, so none has one.
    pub(crate) fn push_parameter(&mut self, start: Frame, kind: HeaderType) {
        let parameters = vec![Parameter { kind, offset: 0 }];
        self.parameter_areas.push(ParameterArea { start, pages: 1, parameters });
        self.push_blank(start.start(), PageType::UNMEASURED);
    }

    /// Where [`Self::fill_parameters`] puts the MADT, if the image asks for one.
    pub fn madt_address(&self) -> Option<Gpa> {
        self.parameter_areas.iter().find_map(|area| {
            let madt =
                area.parameters.iter().find(|parameter| parameter.kind == HeaderType::IGVM_VHT_MADT)?;
            Some(Gpa(area.start.start().0 + u64::from(madt.offset)))
        })
    }

    /// Writes the vCPU count, a MADT and the memory map where the image asks for them, and tells it that RAM
    /// starts out shared, as it does under KVM. Other parameters stay blank, as does a MADT for over 255 vCPUs.
    ///
    /// The digest does not change.
    pub fn fill_parameters(&mut self, vcpus: u32, ram: &[Range<Gpa>]) -> Result<(), Error> {
        let memory_map = memory_map(ram);
        let madt = u8::try_from(vcpus).map(madt).unwrap_or_default();
        let environment = IgvmEnvironmentInfo::new().with_memory_is_shared(true);
        let mut pages: HashMap<_, _> = self.pages.iter_mut().map(|page| (page.frame, page)).collect();
        for area in &self.parameter_areas {
            for parameter in &area.parameters {
                let value = match parameter.kind {
                    HeaderType::IGVM_VHT_VP_COUNT_PARAMETER => vcpus.as_bytes(),
                    HeaderType::IGVM_VHT_MADT => &madt,
                    HeaderType::IGVM_VHT_MEMORY_MAP => memory_map.as_bytes(),
                    HeaderType::IGVM_VHT_ENVIRONMENT_INFO_PARAMETER => environment.as_bytes(),
                    _ => continue,
                };
                let mut offset = parameter.offset as usize;
                let mut rest = value;
                while !rest.is_empty() {
                    let page = Some((offset / PAGE_SIZE) as u64)
                        .filter(|index| *index < area.pages)
                        .and_then(|index| area.start.checked_add(index))
                        .and_then(|frame| pages.get_mut(&frame))
                        .ok_or(Error::ParameterOverflow(area.start))?;
                    let mut contents = *page.contents();
                    let space = &mut contents[offset % PAGE_SIZE..];
                    let length = space.len().min(rest.len());
                    space[..length].copy_from_slice(&rest[..length]);
                    page.set_contents(&contents);
                    offset += length;
                    rest = &rest[length..];
                }
            }
        }
        Ok(())
    }
}

/// The whole pages of `ram` in ascending order, then the empty entry that ends the list.
pub(crate) fn memory_map(ram: &[Range<Gpa>]) -> Vec<IGVM_VHS_MEMORY_MAP_ENTRY> {
    let entry = |range: &Range<Gpa>| {
        let first = range.start.0.div_ceil(PAGE_SIZE as u64);
        IGVM_VHS_MEMORY_MAP_ENTRY {
            starting_gpa_page_number: first,
            number_of_pages: range.end.frame().number().saturating_sub(first),
            entry_type: MemoryMapEntryType::MEMORY,
            flags: 0,
            reserved: 0,
        }
    };
    let mut entries: Vec<_> = ram.iter().map(entry).filter(|entry| entry.number_of_pages > 0).collect();
    entries.sort_by_key(|entry| entry.starting_gpa_page_number);
    entries.push(FromZeros::new_zeroed());
    entries
}
