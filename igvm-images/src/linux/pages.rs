//! The pages of a Linux guest's image.

use super::recipe::{LinuxImage, MIN_MEMORY};
use super::{initramfs, kernel};
use crate::page_table::c_bit_mask;
use crate::parameters::memory_map;
use crate::{Error, Executable, Plan, PlannedPage};
use igvm_defs::IgvmVariableHeaderType as HeaderType;
use linux_loader::{LINK_ORIGIN, SECOND_LINE, Settings, Table, UNIT};
use nested_guest_abi::POOL;
use nested_guest_abi::board::{Description, LOW_POOL, LOW_SLICE, MAX_CPUS, keyed_ram};
use snp_abi::digest::PageType;
use snp_abi::vmsa::{EFER_SVME, LAUNCH_VMSA_GPA, Segment, Vmsa};
use snp_abi::{Gpa, HUGE_PAGE_SIZE, PAGE_SIZE, PageSize};
use zerocopy::IntoBytes;

/// PE, ET, NE and WP. The loader turns paging on.
const CR0: u64 = 0x1_0031;
/// PAE, MCE, OSFXSR and OSXMMEXCPT.
const CR4: u64 = 0x660;
/// LME and NXE.
const EFER: u64 = EFER_SVME | 0x900;
const CODE_32: Segment = Segment { attributes: 0xc9b, ..Segment::CODE_64 };

impl LinuxImage<'_> {
    /// The IGVM file.
    pub fn build(&self) -> Result<Vec<u8>, Error> {
        self.plan()?.to_igvm()
    }

    /// The launch. Its required memory is all that the guest has, or the least if it is relocatable.
    pub fn plan(&self) -> Result<Plan, Error> {
        self.check_machine()?;
        self.check_command_line()?;
        let unpacked = initramfs::check(self.initrd, self.room()).map_err(Error::Initramfs)?;
        let kernel = kernel::load(self.kernel)?;
        let loader = Executable::parse(self.loader)?;
        if loader.start() != LINK_ORIGIN + Table::Loader.offset() || loader.end() > LINK_ORIGIN + UNIT {
            return Err(Error::Executable("it is not this version's loader".into()));
        }

        // All that follows the first unit.
        let mut body = whole_units(kernel.memory);
        let initrd = UNIT + body.len() as u64;
        body.extend(self.initrd);
        let body = whole_units(body);
        let launched = UNIT + body.len() as u64;
        let below = if self.keyed { self.start() } else { 0 };
        let least = self.least_memory(below + launched, unpacked)?;
        let mut settings = Settings {
            keyed: self.keyed.into(),
            entry: UNIT + kernel.entry,
            initrd,
            initrd_size: self.initrd.len() as u64,
            launched,
            needed: least - below,
            blank: [0; _],
        };
        // A unit with any data is measured whole: the RMP would keep parts of it as 512 entries, which costs more.
        for (blank, unit) in settings.blank[1..].iter_mut().zip(body.chunks(HUGE_PAGE_SIZE)) {
            *blank = unit.chunks(PAGE_SIZE).all(|page| page == [0; PAGE_SIZE]).into();
        }

        let mut plan = Plan::new(self.policy);
        self.push_machine(&mut plan, least);
        self.push_tables(&mut plan, &settings);
        for (address, page) in loader.contents() {
            plan.push_data(Gpa(self.start() + (address - LINK_ORIGIN)), page);
        }
        for (index, unit) in (1..).zip(body.chunks(HUGE_PAGE_SIZE)) {
            let start = Gpa(self.start() + index * UNIT);
            if settings.blank[index as usize] == 1 {
                let frames = start.frame().span(PageSize::Size2M.pages());
                frames.for_each(|frame| plan.push_blank(frame.start(), PageType::UNMEASURED));
            } else {
                plan.push_data(start, unit);
            }
        }
        let address = if self.keyed { LAUNCH_VMSA_GPA } else { self.table(Table::Vmsa) };
        plan.pages.push(PlannedPage::vmsa(address.frame(), 0, &self.vmsa(loader.entry)?));
        plan.checked()
    }

    /// The file's address of the first unit.
    fn start(&self) -> u64 {
        if self.keyed || self.relocatable { UNIT } else { self.base }
    }

    fn table(&self, table: Table) -> Gpa {
        Gpa(self.start() + table.offset())
    }

    /// The pages that say what the image is, and the memory and vCPUs that it has.
    fn push_machine(&self, plan: &mut Plan, least: u64) {
        let map = self.table(Table::MemoryMap);
        let calling_area = self.table(Table::CallingArea);
        let memory = if self.relocatable { least } else { self.memory };
        let main = self.start()..self.start() + memory;
        match (self.keyed, self.relocatable) {
            (true, _) => plan.required_memory.extend(keyed_ram(memory)),
            (false, true) => plan.push_relocatable_window(main, calling_area),
            (false, false) => {
                // Windows that do not overlap have different slices, as long as they start below 1 GiB.
                let slices = (LOW_POOL.end - LOW_POOL.start) / LOW_SLICE;
                let low = LOW_POOL.start + (self.base - POOL.start) / MIN_MEMORY % slices * LOW_SLICE;
                plan.push_window(map, &[low..low + LOW_SLICE, main], calling_area);
            }
        }
        let cpus = if self.relocatable { MAX_CPUS } else { self.cpus };
        let dedicable = self.dedicated_command_line().is_some();
        let Self { answers, relocatable, .. } = *self;
        let board = Description { cpus, answers, guarded: true, relocatable, dedicable };
        plan.push_data(self.table(Table::Board), &board.to_bytes());

        if self.relocatable {
            plan.push_parameter(self.table(Table::Vcpus).frame(), HeaderType::IGVM_VHT_VP_COUNT_PARAMETER);
        } else {
            plan.push_data(self.table(Table::Vcpus), &[cpus]);
        }
        if self.keyed {
            if self.relocatable {
                plan.push_parameter(map.frame(), HeaderType::IGVM_VHT_MEMORY_MAP);
            } else {
                plan.push_data(map, memory_map(&Vec::from_iter(keyed_ram(memory))).as_bytes());
            }
            // Linux writes a warm-reset vector there.
            plan.push_data(Gpa(0), &[0]);
            plan.push_data(Gpa(LOW_POOL.start), &[0; LOW_SLICE as usize]);
        }
    }

    /// The other pages before the loader. Those that it fills start as zeros.
    fn push_tables(&self, plan: &mut Plan, settings: &Settings) {
        plan.push_blank(self.table(Table::Secrets), PageType::SECRETS);
        plan.push_blank(self.table(Table::Cpuid), PageType::CPUID);
        let zeros = |from: Table, to: Table| vec![0; (to.offset() - from.offset()) as usize];
        let mut add = |table, bytes: &[u8]| plan.push_data(self.table(table), bytes);
        add(Table::CallingArea, &[0]);
        add(Table::Settings, settings.as_bytes());
        add(Table::BootParams, &[0]);
        let dedicated = self.dedicated_command_line();
        let mut lines = self.command_line().into_bytes();
        lines.resize(SECOND_LINE, 0);
        lines.extend(dedicated.iter().flat_map(|line| line.bytes()));
        add(Table::CommandLine, &lines);
        add(Table::SnpBlob, &zeros(Table::SnpBlob, Table::Vcpus));
        add(Table::Paging, &zeros(Table::Paging, Table::Dedication));
        add(Table::Stack, &zeros(Table::Stack, Table::Loader));
        match dedicated {
            Some(_) => plan.push_blank(self.table(Table::Dedication), PageType::UNMEASURED),
            None => plan.push_data(self.table(Table::Dedication), &[0]),
        }
    }

    /// Without paging, nothing but RIP and RSP depends on where the image lies. There is no IDT.
    fn vmsa(&self, entry: u64) -> Result<Vmsa, Error> {
        Ok(Vmsa {
            rip: self.start() + (entry - LINK_ORIGIN),
            rsp: self.table(Table::Loader).0,
            rbp: c_bit_mask(self.c_bit)? >> 32,
            gdtr: Segment::default(),
            idtr: Segment::default(),
            cr0: CR0,
            cr4: CR4,
            efer: EFER,
            ..Vmsa::at_reset().with_segments(CODE_32, Segment::DATA)
        })
    }
}

fn whole_units(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(HUGE_PAGE_SIZE), 0);
    bytes
}
