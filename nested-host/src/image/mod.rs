//! The description of a guest, read from its image: its kind, its memory, its vCPUs and its board.

mod keyed;

pub use keyed::KeyedImage;

use crate::device::Device;
use crate::kind::{Kind, Relocation, Window};
use crate::{Entry, Error};
use igvm_images::{Plan, PlannedPage, Role};
use nested_guest_abi::board::{DEFAULT_MEMORY, Description, MAX_CPUS, MAX_MEMORY};
use snp_abi::digest::{Measurement, PageType};
use snp_abi::nested::{MemoryMapPage, RELOCATION_LIMIT};
use snp_abi::{Gpa, HUGE_PAGE_SIZE, PAGE_SIZE};
use std::ops::Range;
use zerocopy::FromBytes;

/// The image of a nested guest. The firmware checks it again: the checks here are for the error messages.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) plan: Plan,
    pub(crate) kind: &'static dyn Kind,
    window: Vec<Range<Gpa>>,
    cooperates: bool,
    pub(crate) relocation: Option<Relocation>,
}

const UNIT: u64 = HUGE_PAGE_SIZE as u64;

impl Image {
    /// Reads the file of a `vmpl` guest. [`KeyedImage`] reads those of the other kind.
    pub fn from_igvm(file: &[u8]) -> Result<Self, Error> {
        Self::from_plan(Plan::from_igvm(file)?)
    }

    /// The same from the pages of such a file.
    pub fn from_plan(plan: Plan) -> Result<Self, Error> {
        if plan.role() == Role::KeyedLinux {
            return Err(Error::Image("it is a keyed guest's, which runs with --keyed".into()));
        }
        let (window, is_relocatable) = window(&plan).ok_or_else(|| {
            Error::Image("it can run only with --keyed, since its first page is not a memory map".into())
        })?;
        let Range { start, end } = window[0];
        let can_move = start == plan.pages[0].frame.start() && start.0.is_multiple_of(UNIT);
        if is_relocatable && !(can_move && end <= RELOCATION_LIMIT) {
            return Err(Error::Image("it is relocatable, but not from a 2 MiB boundary below 4 GiB".into()));
        }
        for page in &plan.pages {
            if page.shared {
                return Err(Error::Image(format!("the page at {} is shared", page.frame)));
            }
            if !window.iter().any(|range| range.contains(&page.frame.start())) {
                return Err(Error::Image(format!("the page at {} is outside its window", page.frame)));
            }
        }
        for Range { start, end } in &plan.required_memory {
            if !window.iter().any(|range| range.start <= *start && *end <= range.end) {
                return Err(Error::Image(format!("the memory it requires at {start} is outside its window")));
            }
        }
        let boot = plan.pages.iter().find(|page| page.page_type == PageType::VMSA);
        let boot = boot.ok_or_else(|| Error::Image("it has no vCPU".into()))?;
        if boot.vcpu.is_some_and(|index| index != 0) {
            return Err(Error::Image("its first VMSA is not that of vCPU 0".into()));
        }
        let cooperates = plan.role() == Role::CooperatingGuest;
        let relocation = is_relocatable.then(|| Relocation {
            memory: DEFAULT_MEMORY.max((end.0 - start.0).next_multiple_of(UNIT)),
            slice: !cooperates,
        });
        let image = Self { cooperates, plan, kind: &Window, window, relocation };
        if is_relocatable { image.with_cpus(1) } else { Ok(image) }
    }

    /// Whether each launch finds this `vmpl` guest a window. It has 256 MiB, or the least that it needs if that is
    /// more, and one vCPU, unless [`Self::with_memory`] and [`Self::with_cpus`] say otherwise.
    pub fn is_relocatable(&self) -> bool {
        self.relocation.is_some()
    }

    /// The same image with `memory` bytes of RAM. One that is not relocatable must have been built for as much.
    pub fn with_memory(mut self, memory: u64) -> Result<Self, Error> {
        let built = self.window.last().map_or(0, |range| range.end.0 - range.start.0);
        match &mut self.relocation {
            Some(relocation) => relocation.memory = check_memory(memory, built)?,
            None if memory == built => {}
            None => {
                return Err(Error::Machine(format!(
                    "its image was built for {} MiB; `nsvsm image build --relocatable` makes one for any size",
                    built >> 20
                )));
            }
        }
        Ok(self)
    }

    /// The same image, told that it has `cpus` vCPUs if it is relocatable. Any other has its number measured.
    pub fn with_cpus(mut self, cpus: u8) -> Result<Self, Error> {
        if self.is_relocatable() {
            self.plan.fill_parameters(check_cpus(cpus)?.into(), &[])?;
        }
        Ok(self)
    }

    /// The guest's addresses that have memory, in ascending order. A `vmpl` guest's are also L1's, unless it is
    /// relocatable: then this is the least that it needs, at the file's addresses.
    pub fn window(&self) -> &[Range<Gpa>] {
        &self.window
    }

    /// The measurement that the guest's reports will carry.
    pub fn measure(&self) -> Measurement {
        self.plan.measure()
    }

    /// What the image says that it is.
    pub fn role(&self) -> Role {
        self.plan.role()
    }

    /// Whether the guest makes host calls, for [`serve`](crate::serve). Any other needs a VMM that serves its exits.
    pub fn cooperates(&self) -> bool {
        self.cooperates
    }

    /// Fails outside L1, and on a host that has no way to run this guest.
    pub fn require_host(&self) -> Result<(), Error> {
        self.entry().map(drop)
    }

    /// How this host would enter the guest. `None` if it cooperates, and so has time slices.
    pub fn entry(&self) -> Result<Option<Entry>, Error> {
        if self.cooperates {
            return Device::open().map(|_| None);
        }
        match Entry::of_host()? {
            Entry::Dedicated if self.kind.starts_shared() => Err(Error::NoNestedRun),
            Entry::Dedicated if !self.board().is_some_and(|board| board.dedicable) => {
                Err(Error::NotDedicable)
            }
            entry => Ok(Some(entry)),
        }
    }

    /// What a Linux image says of its machine, if this version understands it.
    pub fn board(&self) -> Option<Description> {
        self.plan.board()
    }

    /// The guest's addresses of the pages that are private after the launch, or `None` if they all are.
    pub fn private_pages(&self) -> Option<Vec<Gpa>> {
        let private = self.plan.pages.iter().filter(|page| page.vcpu.is_none() && !page.shared);
        self.kind.starts_shared().then(|| private.map(|page| page.frame.start()).collect())
    }

    /// With the boot vCPU's first.
    pub(crate) fn vmsas(&self) -> Vec<&PlannedPage> {
        let mut vmsas: Vec<_> =
            self.plan.pages.iter().filter(|page| page.page_type == PageType::VMSA).collect();
        vmsas.sort_by_key(|page| page.vcpu);
        vmsas
    }
}

/// The ranges of the first page, and whether it declares the image relocatable.
fn window(plan: &Plan) -> Option<(Vec<Range<Gpa>>, bool)> {
    let first = plan.pages.first().filter(|page| page.page_type == PageType::NORMAL)?;
    let map = MemoryMapPage::read_from_bytes(first.contents()).ok()?;
    let extent = map.relocatable_extent();
    let ranges = extent.as_ref().map(std::slice::from_ref).or(map.window())?.iter().map(|range| {
        let end = range.start.checked_add(range.pages.checked_mul(PAGE_SIZE as u64)?)?;
        (range.start.page_offset() == 0 && range.pages > 0).then_some(range.start..end)
    });
    Some((ranges.collect::<Option<_>>()?, extent.is_some()))
}

fn check_memory(memory: u64, least: u64) -> Result<u64, Error> {
    if memory < least {
        return Err(Error::Machine(format!("its image needs {} MiB of memory or more", least >> 20)));
    }
    if memory > MAX_MEMORY || !memory.is_multiple_of(UNIT) {
        let most = MAX_MEMORY >> 30;
        return Err(Error::Machine(format!("its memory must be a multiple of 2 MiB, up to {most} GiB")));
    }
    Ok(memory)
}

fn check_cpus(cpus: u8) -> Result<u8, Error> {
    let allowed = Some(cpus).filter(|cpus| (1..=MAX_CPUS).contains(cpus));
    allowed.ok_or_else(|| Error::Machine(format!("it may have 1 to {MAX_CPUS} vCPUs")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use igvm_images::DEFAULT_POLICY;
    use snp_abi::nested::WindowRange;
    use snp_abi::vmsa::Vmsa;

    const START: Gpa = Gpa(0x800_0000);

    fn plan(pages: u64) -> Plan {
        let mut map = MemoryMapPage {
            tag: MemoryMapPage::TAG,
            version: MemoryMapPage::VERSION,
            range_count: 1,
            ..MemoryMapPage::default()
        };
        map.ranges[0] = WindowRange { start: START, pages };
        let mut plan = Plan::new(DEFAULT_POLICY);
        plan.pages.push(PlannedPage::new(START.frame(), PageType::NORMAL, &zerocopy::transmute!(map)));
        plan.pages.push(PlannedPage::vmsa(Gpa(0x800_5000).frame(), 0, &Vmsa::at_reset()));
        plan
    }

    fn refusal(plan: Plan) -> String {
        Image::from_plan(plan).unwrap_err().to_string()
    }

    #[test]
    fn the_window_comes_from_the_measured_map() {
        let image = Image::from_plan(plan(16)).unwrap();
        assert_eq!(image.window(), [START..Gpa(0x801_0000)]);
        assert_eq!(image.vmsas()[0].frame.start(), Gpa(0x800_5000));
    }

    #[test]
    fn a_relocatable_image_takes_any_memory_that_holds_it() {
        let relocatable = |pages| {
            let mut plan = plan(pages);
            let map = MemoryMapPage::read_from_bytes(plan.pages[0].contents()).unwrap();
            let map = MemoryMapPage { version: MemoryMapPage::RELOCATABLE, ..map };
            plan.pages[0].set_contents(&zerocopy::transmute!(map));
            plan
        };
        let memory = |image: Image| image.relocation.unwrap().memory >> 20;
        assert_eq!(memory(Image::from_plan(relocatable(16)).unwrap()), 256);
        let large = Image::from_plan(relocatable(300 << 8)).unwrap();
        assert_eq!(memory(large.clone()), 300);
        assert_eq!(memory(large.clone().with_memory(8 << 30).unwrap()), 8192);
        assert!(large.with_memory(256 << 20).unwrap_err().to_string().contains("needs 300 MiB"));
        assert!(refusal(relocatable(1 << 20)).ends_with("below 4 GiB"));
    }

    #[test]
    fn each_unusable_plan_is_refused_with_its_cause() {
        assert!(refusal(Plan::new(DEFAULT_POLICY)).ends_with("not a memory map"));
        assert!(refusal(plan(0)).ends_with("not a memory map"));
        assert!(refusal(plan(u64::MAX)).ends_with("not a memory map"));
        assert!(refusal(plan(5)).ends_with("the page at 0x8005000 is outside its window"));
        let mut changed = plan(16);
        changed.required_memory.push(START..Gpa(0x801_1000));
        assert!(refusal(changed).ends_with("the memory it requires at 0x8000000 is outside its window"));
        let mut changed = plan(16);
        changed.pages[1].vcpu = Some(1);
        assert!(refusal(changed.clone()).ends_with("not that of vCPU 0"));
        changed.pages[1].shared = true;
        assert!(refusal(changed.clone()).ends_with("the page at 0x8005000 is shared"));
        changed.pages.pop();
        assert!(refusal(changed).ends_with("it has no vCPU"));
    }
}
