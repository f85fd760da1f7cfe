//! An SEV-SNP image, and the memory that it gets as a `keyed` guest.

use super::{Image, UNIT, check_cpus, check_memory};
use crate::Error;
use crate::kind::OwnKey;
use igvm_images::{OvmfLaunch, Plan, Role};
use nested_guest_abi::board::{DEFAULT_MEMORY, DEVICE_BASE, MAX_LOW_RAM, keyed_ram};
use snp_abi::Gpa;
use snp_abi::digest::PageType;
use snp_abi::nested::MAX_WINDOW_RANGES;
use std::ops::{Deref, Range};

/// Where firmware may start. The board's devices lie below it.
const FLASH: u64 = 0xff00_0000;

/// No guest's address reaches the C-bit, which is bit 47 or higher.
const ADDRESS_LIMIT: u64 = 1 << 47;

/// An image with the size of its machine. Any image for a hardware launch will do.
#[derive(Clone, Debug)]
pub struct KeyedImage {
    /// Its window is RAM from 0, then what else the image needs.
    image: Image,
    memory: u64,
    cpus: u8,
}

impl Deref for KeyedImage {
    type Target = Image;

    fn deref(&self) -> &Image {
        &self.image
    }
}

impl KeyedImage {
    /// From an IGVM file, or from a plain OVMF, which gets a VMSA for each vCPU as under QEMU. The
    /// machine is by default the one that a Linux image was built for, or else has one vCPU and 256 MiB,
    /// or the least that a relocatable image needs if that is more.
    pub fn from_file(file: impl Into<Vec<u8>>, memory: Option<u64>, cpus: Option<u8>) -> Result<Self, Error> {
        let file = file.into();
        let plan = match igvm_images::is_igvm(&file) {
            true => Plan::from_igvm_buffer(file)?,
            false => Plan::from_ovmf(&file, &OvmfLaunch::new(cpus.unwrap_or(1).into()))
                .map_err(|error| Error::Image(format!("it is no IGVM file, and {error}")))?,
        };
        let Some(board) = plan.board().filter(|_| plan.role() == Role::KeyedLinux) else {
            return Self::from_plan(plan, memory.unwrap_or(DEFAULT_MEMORY), cpus.unwrap_or(1));
        };
        let built = plan.required_memory.iter().map(|range| range.end.0 - range.start.0).sum();
        if board.relocatable {
            let memory = check_memory(memory.unwrap_or(DEFAULT_MEMORY.max(built)), built)?;
            return Self::from_plan(plan, memory, cpus.unwrap_or(1));
        }
        if memory.is_some_and(|memory| memory != built) || cpus.is_some_and(|cpus| cpus > board.cpus) {
            return Err(Error::Machine(format!(
                "its image was built for {} MiB and 1 to {} vCPUs; `nsvsm image build` sets those, or with \
                 --relocatable leaves them open",
                built >> 20,
                board.cpus
            )));
        }
        Self::from_plan(plan, built, cpus.unwrap_or(board.cpus))
    }

    /// `memory` is the guest's RAM in bytes.
    pub fn from_plan(mut plan: Plan, memory: u64, cpus: u8) -> Result<Self, Error> {
        if plan.role() == Role::KeyedLinux {
            check_memory(memory, UNIT)?;
        } else if !(UNIT..=MAX_LOW_RAM).contains(&memory) || !memory.is_multiple_of(UNIT) {
            return Err(Error::Machine(
                "the memory of firmware must be a multiple of 2 MiB, up to 2 GiB".into(),
            ));
        }
        check_cpus(cpus)?;
        if plan.role().is_vmpl_guest() {
            return Err(Error::Image("it is a vmpl guest's, which runs without --keyed".into()));
        }
        let mut vcpus: Vec<_> = plan.pages.iter().filter_map(|page| page.vcpu).collect();
        vcpus.sort_unstable();
        match (vcpus.first(), vcpus.last()) {
            (Some(0), Some(&last)) if last >= cpus.into() => {
                return Err(Error::Machine(format!("its image launches {} vCPUs", u32::from(last) + 1)));
            }
            (Some(0), _) if vcpus.windows(2).all(|pair| pair[0] != pair[1]) => {}
            _ => return Err(Error::Image("it needs a VMSA for the first vCPU, and has two for none".into())),
        }
        plan.fill_parameters(cpus.into(), &Vec::from_iter(keyed_ram(memory)))?;
        let window =
            ranges(&plan, memory)?.into_iter().map(|range| Gpa(range.start)..Gpa(range.end)).collect();
        Ok(Self {
            image: Image { plan, kind: &OwnKey, window, cooperates: false, relocation: None },
            memory,
            cpus,
        })
    }

    /// The guest's RAM in bytes.
    pub fn memory(&self) -> u64 {
        self.memory
    }

    /// How many vCPUs the guest has.
    pub fn cpus(&self) -> u8 {
        self.cpus
    }

    /// The bytes that the guest takes from L1's pool.
    pub fn footprint(&self) -> u64 {
        OwnKey::footprint(self.window())
    }
}

/// Whole 2 MiB pages, in order and apart.
fn ranges(plan: &Plan, memory: u64) -> Result<Vec<Range<u64>>, Error> {
    let pages = plan.pages.iter().filter(|page| page.page_type != PageType::VMSA);
    let pages = pages.map(|page| page.frame.start().0..page.frame.start().0 + 1);
    let required = plan.required_memory.iter().map(|range| range.start.0..range.end.0);
    let mut wanted: Vec<_> = pages.chain(required).filter(|range| !range.is_empty()).collect();
    wanted.extend(keyed_ram(memory).map(|range| range.start.0..range.end.0));
    wanted.sort_by_key(|range| range.start);

    let mut ranges: Vec<Range<u64>> = Vec::new();
    for Range { start, end } in wanted {
        if end > ADDRESS_LIMIT || (start < FLASH && end > DEVICE_BASE) {
            return Err(Error::Image(format!(
                "it needs memory at {start:#x}, where the machine can have none"
            )));
        }
        let start = start - start % UNIT;
        let end = end.next_multiple_of(UNIT);
        match ranges.last_mut() {
            Some(last) if start <= last.end => last.end = last.end.max(end),
            _ => ranges.push(start..end),
        }
    }
    if ranges.len() > MAX_WINDOW_RANGES {
        return Err(Error::Image(format!("its memory lies in over {MAX_WINDOW_RANGES} separate ranges")));
    }
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    use super::*;
    use igvm_images::{DEFAULT_POLICY, PlannedPage};
    use snp_abi::vmsa::{LAUNCH_VMSA_GPA, Vmsa};

    fn plan(pages: &[u64], vcpus: &[u16]) -> Plan {
        let mut plan = Plan::new(DEFAULT_POLICY);
        plan.pages.extend(pages.iter().map(|&at| PlannedPage::blank(Gpa(at).frame(), PageType::ZERO)));
        let vmsa = |&vcpu| PlannedPage::vmsa(LAUNCH_VMSA_GPA.frame(), vcpu, &Vmsa::at_reset());
        plan.pages.extend(vcpus.iter().map(vmsa));
        plan
    }

    #[test]
    fn memory_outside_ram_comes_in_merged_2_mib_pages() {
        let mut plan = plan(&[0xffff_f000, 0x1000, 0xffdf_f000, 512 << 30], &[0]);
        plan.required_memory.push(Gpa(512 << 30)..Gpa((512 << 30) + UNIT + 1));
        let image = KeyedImage::from_plan(plan, 4 * UNIT, 2).unwrap();
        let ranges: Vec<_> = image.window().iter().map(|range| range.start.0..range.end.0).collect();
        assert_eq!(ranges, [0..4 * UNIT, 0xffc0_0000..1 << 32, 512 << 30..(512 << 30) + 2 * UNIT]);
        assert_eq!(image.footprint(), 9 * UNIT);
    }

    #[test]
    fn each_unusable_image_or_machine_is_refused_with_its_cause() {
        let scattered: Vec<_> = (1..=16).map(|index| index << 33).collect();
        for (plan, memory, cpus, cause) in [
            (plan(&[], &[0]), UNIT + 1, 1, "a multiple of 2 MiB"),
            (plan(&[], &[0]), 0, 1, "a multiple of 2 MiB"),
            (plan(&[], &[0]), UNIT, 0, "1 to 32 vCPUs"),
            (plan(&[], &[0, 1]), UNIT, 1, "launches 2 vCPUs"),
            (plan(&[], &[1]), UNIT, 2, "a VMSA for the first vCPU"),
            (plan(&[], &[0, 0]), UNIT, 2, "two for none"),
            (plan(&[0xfec0_0000], &[0]), UNIT, 1, "memory at 0xfec00000"),
            (plan(&[u64::MAX], &[0]), UNIT, 1, "can have none"),
            (plan(&scattered, &[0]), UNIT, 1, "over 16 separate ranges"),
        ] {
            let message = KeyedImage::from_plan(plan, memory, cpus).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
        let message = KeyedImage::from_file(b"text", None, None).unwrap_err().to_string();
        assert!(message.contains("no IGVM file"), "{message}");
    }
}
