//! A small nested guest: its image, and the calls that launch, run and end it.

use crate::{
    Event, GuestCpu, L1, Party, Refusal, Registers, Signing, Vm, address, data_word, frame, secret_word,
};
use snp_abi::digest::{Measurement, PageType};
use snp_abi::firmware::{Command, FinishFlags, LaunchFinish, LaunchStart, LaunchUpdate};
use snp_abi::id_block::{ID_BLOCK_VERSION, IdBlock};
use snp_abi::nested::{MemoryMapPage, NestedCall, RunPage, WindowRange};
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, PageSize};
use std::cell::Cell;
use std::ops::Range;

/// A guest with eight pages at `base`, and perhaps a second range.
#[derive(Clone)]
pub struct Guest {
    /// The number of its context page.
    pub context: u64,
    /// The number of its first page.
    pub base: u64,
    /// Above the first range, and not adjacent to it.
    pub more: Range<u64>,
    /// Whether its file has it at [`Self::FILE_START`], wherever `base` is.
    pub relocatable: bool,
    /// For LAUNCH_START.
    pub policy: GuestPolicy,
    /// The data word of its data page.
    pub code: u64,
    /// The first state of its one launched vCPU.
    pub vmsa: Box<Vmsa>,
}

impl Guest {
    /// The launched pages, by their distance from `base`. The three after them are left invalid.
    pub const MAP: u64 = 0;
    /// Launched as zeros.
    pub const CALLING_AREA: u64 = 1;
    /// The SVSM writes it.
    pub const SECRETS: u64 = 2;
    /// Holds [`Self::code`], and so decides the digest.
    pub const DATA: u64 = 3;
    /// Holds [`Self::vmsa`].
    pub const VMSA: u64 = 4;
    /// The first of the pages that are left invalid.
    pub const UNLAUNCHED: u64 = 5;
    /// The length of the first range.
    pub const PAGES: u64 = 8;

    /// Where the file of a relocatable guest has its first page.
    pub const FILE_START: Gpa = Gpa(1 << 30);

    /// The pages of the image, in order.
    pub const LAUNCH: [(u64, PageType); 5] = [
        (Self::MAP, PageType::NORMAL),
        (Self::CALLING_AREA, PageType::ZERO),
        (Self::SECRETS, PageType::SECRETS),
        (Self::DATA, PageType::NORMAL),
        (Self::VMSA, PageType::VMSA),
    ];

    /// Guests with different numbers fit side by side. The first nine lie in pages that are valid at boot.
    pub fn new(number: u64) -> Self {
        let context = 40 + 9 * number;
        let vmsa = Box::new(Vmsa::at_reset());
        Self {
            context,
            base: context + 1,
            more: 0..0,
            relocatable: false,
            policy: GuestPolicy(0x30000),
            code: number + 1,
            vmsa,
        }
    }

    /// One and the same relocatable image, with the context of the guest `number`.
    pub fn relocatable(number: u64, base: u64) -> Self {
        Self { base, relocatable: true, code: 0, ..Self::new(number) }
    }

    /// The number of the page at this distance from `base`.
    pub fn page(&self, index: u64) -> u64 {
        self.base + index
    }

    /// Its window, by page numbers.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        [self.base..self.base + Self::PAGES, self.more.clone()].into_iter().filter(|range| !range.is_empty())
    }

    /// The page that describes that window truly.
    pub fn memory_map(&self) -> MemoryMapPage {
        let mut map = MemoryMapPage {
            tag: MemoryMapPage::TAG,
            version: MemoryMapPage::VERSION,
            range_count: self.ranges().count() as u32,
            calling_area: address(self.page(Self::CALLING_AREA)),
            ..MemoryMapPage::default()
        };
        for (slot, range) in map.ranges.iter_mut().zip(self.ranges()) {
            *slot = WindowRange { start: address(range.start), pages: range.end - range.start };
        }
        map
    }

    /// That page as the file has it.
    pub fn first_page(&self) -> MemoryMapPage {
        if !self.relocatable {
            return self.memory_map();
        }
        let in_file = Self { base: Self::FILE_START.frame().number(), more: 0..0, ..self.clone() };
        MemoryMapPage { version: MemoryMapPage::RELOCATABLE, ..in_file.memory_map() }
    }

    /// Writes the image in place, and leaves one of L1's secrets in each page that is not launched.
    pub fn load(&self, l1: L1<'_>) {
        for page in (self.base..self.base + Self::PAGES).filter(|&page| page >= Vm::VALID) {
            let _ = l1.pvalidate(page, PageSize::Size4K, true);
        }
        l1.write(address(self.page(Self::MAP)), &self.first_page());
        l1.write(data_word(self.page(Self::DATA)), &[self.code, 0]);
        l1.write(address(self.page(Self::VMSA)), &*self.vmsa);
        for index in Self::UNLAUNCHED..Self::PAGES {
            l1.write(secret_word(self.page(index)), &Party::L1.secret());
        }
    }

    /// GCTX_CREATE, as a `vmpl` guest.
    pub fn create(&self, l1: L1<'_>) -> Result<(), Refusal> {
        l1.command(Command::GCTX_CREATE, &address(self.context))
    }

    /// GIVE_MEMORY for the whole window.
    pub fn give(&self, l1: L1<'_>) -> Result<(), Refusal> {
        self.ranges().try_for_each(|range| l1.give(self.context, range))
    }

    /// LAUNCH_START, with no wish for a VMPL.
    pub fn start(&self, l1: L1<'_>) -> Result<(), Refusal> {
        let command =
            LaunchStart { context: address(self.context), policy: self.policy, ..LaunchStart::default() };
        l1.command(Command::LAUNCH_START, &command)
    }

    /// All that comes between [`Self::load`] and the first LAUNCH_UPDATE.
    pub fn open(&self, l1: L1<'_>) -> Result<(), Refusal> {
        self.create(l1).and_then(|()| self.give(l1)).and_then(|()| self.start(l1))
    }

    /// LAUNCH_UPDATE for the 4 KiB page `index`.
    pub fn update(&self, l1: L1<'_>, index: u64, kind: PageType) -> Result<(), Refusal> {
        let command =
            LaunchUpdate::new(address(self.context), address(self.page(index)), PageSize::Size4K, kind);
        l1.command(Command::LAUNCH_UPDATE, &command)
    }

    /// The same for each page of [`Self::LAUNCH`].
    pub fn update_all(&self, l1: L1<'_>) -> Result<(), Refusal> {
        Self::LAUNCH.into_iter().try_for_each(|(index, kind)| self.update(l1, index, kind))
    }

    /// All that comes before LAUNCH_FINISH.
    pub fn prepare(&self, l1: L1<'_>) -> Result<(), Refusal> {
        self.load(l1);
        self.open(l1).and_then(|()| self.update_all(l1))
    }

    /// LAUNCH_FINISH, with no ID block.
    pub fn finish(&self, l1: L1<'_>) -> Result<(), Refusal> {
        l1.command(
            Command::LAUNCH_FINISH,
            &LaunchFinish { context: address(self.context), ..Default::default() },
        )
    }

    /// From writing the image to LAUNCH_FINISH.
    pub fn launch(&self, l1: L1<'_>) -> Result<(), Refusal> {
        self.prepare(l1).and_then(|()| self.finish(l1))
    }

    /// Repeats the command while it is incomplete.
    pub fn decommission(&self, l1: L1<'_>) -> Result<(), Refusal> {
        l1.command(Command::DECOMMISSION, &address(self.context))
    }

    /// TAKE_MEMORY for the window, and then the context page.
    pub fn take(&self, l1: L1<'_>) -> Result<(), Refusal> {
        self.ranges()
            .chain(std::iter::once(self.context..self.context + 1))
            .try_for_each(|range| l1.take(range))
    }

    /// DECOMMISSION, then [`Self::take`].
    pub fn destroy(&self, l1: L1<'_>) -> Result<(), Refusal> {
        self.decommission(l1).and_then(|()| self.take(l1))
    }

    /// The digest of what memory really held as each page was launched.
    pub fn true_measurement(&self, vm: &Vm) -> Measurement {
        let referee = &vm.hardware().referee;
        referee.guests[referee.contexts[&frame(self.context)]].digest.0
    }

    /// Runs the vCPU whose VMSA is the page `index`, which does `program`. The run page is scratch page 0.
    pub fn run_vcpu<R>(
        &self,
        l1: L1<'_>,
        index: u64,
        program: impl Fn(GuestCpu<'_>) -> R,
    ) -> Result<R, Refusal> {
        let result = Cell::new(None);
        let hook = |event: Event<'_>| match event {
            Event::Run(cpu) => result.set(Some(program(cpu))),
            event => (l1.hook)(event),
        };
        self.vcpu_call(L1 { hook: &hook, ..l1 }, NestedCall::RUN_VCPU, index)?;
        result.take().ok_or(Refusal::Unanswered)
    }

    /// [`Self::run_vcpu`] for the launched vCPU.
    pub fn run<R>(&self, l1: L1<'_>, program: impl Fn(GuestCpu<'_>) -> R) -> Result<R, Refusal> {
        self.run_vcpu(l1, Self::VMSA, program)
    }

    /// A call about the vCPU whose VMSA is the page `index`. Its run page, if it takes one, is scratch page 0.
    pub fn vcpu_call(&self, l1: L1<'_>, call: NestedCall, index: u64) -> Result<(), Refusal> {
        let arguments = [self.context, self.page(index), l1.scratch(0)].map(|page| address(page).0);
        l1.call(Registers::nested(call, arguments)).map(drop)
    }

    /// SHARE_MEMORY, UNSHARE_MEMORY or LAUNCH_MEMORY.
    pub fn page_call(&self, l1: L1<'_>, call: NestedCall, pages: Range<u64>) -> Result<(), Refusal> {
        l1.page_call(call, self.context, pages)
    }

    /// The host's nested run, without the SVSM. `None` if VMRUN refuses the page `index`.
    pub fn enter<'a>(&self, vm: &'a Vm, index: u64) -> Option<GuestCpu<'a>> {
        vm.enter(frame(self.page(index))).filter(|cpu| cpu.party != Party::L1)
    }

    /// What the last run on this CPU left there.
    pub fn run_page(l1: L1<'_>) -> RunPage {
        l1.read(address(l1.scratch(0))).unwrap()
    }

    /// Has the guest make a call, and runs it again to see the result.
    pub fn call(&self, l1: L1<'_>, registers: Registers) -> Result<Registers, Refusal> {
        let area = self.page(Self::CALLING_AREA);
        self.run(l1, |cpu| cpu.call(area, registers))?;
        self.run(l1, |cpu| cpu.result(area))?.ok_or(Refusal::Unanswered)?.result()
    }

    /// Like [`Self::call`], for PVALIDATE of one page.
    pub fn pvalidate(&self, l1: L1<'_>, page: u64, size: PageSize, validate: bool) -> Result<(), Refusal> {
        let area = self.page(Self::CALLING_AREA);
        self.run(l1, |cpu| cpu.pvalidate(area, page, size, validate))?;
        self.run(l1, |cpu| cpu.result(area))?.ok_or(Refusal::Unanswered)?.result().map(drop)
    }

    /// Has the guest check every page of its first range, then write a secret and a new word to each.
    pub fn work(&self, l1: L1<'_>) -> Result<(), Refusal> {
        self.run(l1, |cpu| (self.base..self.base + Self::PAGES).for_each(|page| cpu.work_on(page)))
    }
}

impl Signing {
    /// LAUNCH_FINISH with an ID block, for a guest that is prepared.
    pub fn finish(&self, vm: &Vm, guest: &Guest, host_data: [u8; 32]) -> Result<(), Refusal> {
        let block = IdBlock {
            measurement: guest.true_measurement(vm),
            family_id: [self.family; 16],
            image_id: [self.image; 16],
            version: ID_BLOCK_VERSION,
            guest_svn: self.svn,
            policy: guest.policy,
        };
        let l1 = vm.cpu(0);
        let [context, id_block, id_auth] = [guest.context, Vm::FREE, Vm::FREE + 1].map(address);
        assert!(l1.write(id_block, &block) && l1.write(id_auth, &self.authenticate(&block)));
        let mut flags = FinishFlags::ID_BLOCK;
        flags.set(FinishFlags::AUTHOR_KEY, self.author_key.is_some());
        l1.command(Command::LAUNCH_FINISH, &LaunchFinish { context, id_block, id_auth, flags, host_data })
    }
}
