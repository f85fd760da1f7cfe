//! A guest that L1 launches without the driver, one step at a time, so that any step can be dishonest.

use crate::rig::{Actor, PAGE, Rig};
use anyhow::{Context, Result};
use igvm_images::{Plan, PlannedPage};
use snp_abi::digest::PageType;
use snp_abi::firmware::{Command, GuestStatus, LaunchFinish, LaunchStart, LaunchUpdate};
use snp_abi::nested::{NestedCall, RunPage};
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, PageSize};
use std::ops::Range;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Dropping it tears down as much as there is.
pub struct Subject<'a> {
    pub rig: &'a Rig,
    pub plan: Plan,
    pub window: Range<Gpa>,
    pub context: Gpa,
    pub host_data: [u8; 32],
    run_page: Gpa,
}

impl<'a> Subject<'a> {
    /// The probe in a window of its own. The SVSM has heard nothing of it yet.
    pub fn new(rig: &'a Rig) -> Result<Self> {
        Self::of(rig, rig.plan()?)
    }

    pub fn of(rig: &'a Rig, plan: Plan) -> Result<Self> {
        let window = plan.required_memory[0].clone();
        Ok(Self { rig, plan, window, context: rig.page()?, host_data: [0; _], run_page: rig.page()? })
    }

    pub fn pages(&self) -> impl Iterator<Item = Gpa> + use<> {
        (self.window.start.0..self.window.end.0).step_by(PAGE as usize).map(Gpa)
    }

    /// A page of the window that the launch does not use, counted from its end.
    pub fn spare_page(&self, index: u64) -> Gpa {
        Gpa(self.window.end.0 - (index + 1) * PAGE)
    }

    /// The first launch page of a type. The first normal page is the memory map.
    pub fn launch_page(&self, page_type: PageType) -> Result<Gpa> {
        Ok(self.plan.pages[self.position(page_type)?].frame.start())
    }

    /// The boot vCPU's first state.
    pub fn launch_vmsa(&self) -> Result<Vmsa> {
        Ok(zerocopy::transmute!(*self.plan.pages[self.position(PageType::VMSA)?].contents()))
    }

    fn position(&self, page_type: PageType) -> Result<usize> {
        let position = self.plan.pages.iter().position(|page| page.page_type == page_type);
        position.with_context(|| format!("the image has no {page_type} page"))
    }

    /// Changes the first launch page of a type.
    pub fn edit<T>(&mut self, page_type: PageType, change: impl FnOnce(&mut T)) -> Result<()>
    where
        T: FromBytes + IntoBytes + Immutable,
    {
        let position = self.position(page_type)?;
        let page = &mut self.plan.pages[position];
        let mut value = T::read_from_bytes(page.contents()).ok().context("the type is not a page")?;
        change(&mut value);
        page.set_contents(value.as_bytes().try_into()?);
        Ok(())
    }

    pub fn write_image(&self) -> Result<()> {
        self.plan.pages.iter().try_for_each(|page| self.rig.write_bytes(page.frame.start(), page.contents()))
    }

    pub fn create(&self) -> Result<()> {
        self.rig.command(Command::GCTX_CREATE, self.context)
    }

    pub fn give(&self, range: &Range<Gpa>) -> Result<()> {
        self.rig.nested(NestedCall::GIVE_MEMORY, [self.context.0, range.start.0, page_count(range)])
    }

    pub fn start(&self) -> Result<()> {
        let start = LaunchStart { context: self.context, policy: self.plan.policy, ..Default::default() };
        self.rig.command(Command::LAUNCH_START, start)
    }

    /// Every step before the first LAUNCH_UPDATE.
    pub fn begin(&self) -> Result<()> {
        self.write_image()?;
        self.create()?;
        self.give(&self.window)?;
        self.start()
    }

    pub fn update_command(&self, page: &PlannedPage) -> LaunchUpdate {
        LaunchUpdate::new(self.context, page.frame.start(), PageSize::Size4K, page.page_type)
    }

    pub fn update(&self, pages: &[PlannedPage]) -> Result<()> {
        pages.iter().try_for_each(|page| self.rig.command(Command::LAUNCH_UPDATE, self.update_command(page)))
    }

    pub fn finish(&self) -> Result<()> {
        let finish = LaunchFinish { context: self.context, host_data: self.host_data, ..Default::default() };
        self.rig.command(Command::LAUNCH_FINISH, finish)
    }

    pub fn launch(&self) -> Result<()> {
        self.begin()?;
        self.update(&self.plan.pages)?;
        self.finish()
    }

    /// One time slice of the boot vCPU.
    pub fn run(&self, reply: &RunPage) -> Result<RunPage> {
        self.rig.write(self.run_page, *reply)?;
        self.run_with_page(self.run_page)?;
        self.rig.read(self.run_page)
    }

    /// The same for a guest that is resident at `vmpl`, and may never yield.
    pub fn run_watched(&self, vmpl: u32, reply: &RunPage) -> Result<RunPage> {
        self.rig.write(self.run_page, *reply)?;
        self.rig
            .l1
            .watched_run(vmpl, [self.context.0, self.launch_page(PageType::VMSA)?.0, self.run_page.0])?;
        self.rig.read(self.run_page)
    }

    pub fn status(&self) -> Result<GuestStatus> {
        let page = self.rig.page()?;
        self.rig.command(Command::GUEST_STATUS, [self.context, page])?;
        self.rig.read(page)
    }

    pub fn run_with_page(&self, run_page: Gpa) -> Result<()> {
        let vmsa = self.launch_page(PageType::VMSA)?;
        self.rig.nested(NestedCall::RUN_VCPU, [self.context.0, vmsa.0, run_page.0])
    }

    pub fn decommission(&self) -> Result<()> {
        self.rig.command(Command::DECOMMISSION, self.context)
    }

    pub fn take(&self, range: &Range<Gpa>) -> Result<()> {
        self.rig.nested(NestedCall::TAKE_MEMORY, [0, range.start.0, page_count(range)])
    }

    pub fn take_all(&self) -> Result<()> {
        self.take(&self.window)?;
        self.take(&one_page(self.context))
    }

    pub fn destroy(&self) -> Result<()> {
        self.decommission()?;
        self.take_all()
    }
}

impl Drop for Subject<'_> {
    fn drop(&mut self) {
        let _ = self.decommission();
        let _ = self.take(&self.window);
        let _ = self.take(&one_page(self.context));
    }
}

pub fn one_page(page: Gpa) -> Range<Gpa> {
    page..Gpa(page.0 + PAGE)
}

fn page_count(range: &Range<Gpa>) -> u64 {
    (range.end.0 - range.start.0) / PAGE
}
