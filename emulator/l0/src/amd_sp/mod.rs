//! The emulated AMD-SP: the outer guest's context, and the hypervisor's commands with which that guest
//! launches guests of its own (56860 chapter 8).

mod context;
mod id_block;

pub use context::Context;

use crate::hw::launcher::boot_info;
use crate::memory::{Asid, Binding, Memory};
use crate::place::{Place, address_of};
use alloc::vec::Vec;
use emulator::abi::policy;
use snp_abi::digest::PageType;
use snp_abi::firmware::{
    Activate, FinishFlags, GuestState, GuestStatus, LaunchFinish, LaunchStart, LaunchUpdate, Status,
};
use snp_abi::id_block::{IdAuth, IdBlock};
use snp_abi::nested_snp::MAX_ASID;
use snp_abi::report::{AttestationReport, KeyInfo};
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize, Permissions};

struct NestedGuest {
    page: Gpa,
    state: GuestState,
    /// The virtual ASID and the real one.
    asid: Option<(u32, Asid)>,
    context: Context,
}

pub struct AmdSp {
    pub outer: Context,
    nested: Vec<NestedGuest>,
    last_asid: Asid,
}

fn require(condition: bool, status: Status) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(status) }
}

fn aligned(address: Gpa) -> Result<Frame, Status> {
    Frame::starting_at(address).ok_or(Status::INVALID_ADDRESS)
}

impl AmdSp {
    pub fn new(outer: Context) -> Self {
        Self { outer, nested: Vec::with_capacity(MAX_ASID as usize), last_asid: Asid::OUTER }
    }

    fn find(&mut self, page: Gpa) -> Result<&mut NestedGuest, Status> {
        self.nested.iter_mut().find(|guest| guest.page == page).ok_or(Status::INVALID_GUEST)
    }

    fn find_in(&mut self, page: Gpa, state: GuestState) -> Result<&mut NestedGuest, Status> {
        Some(self.find(page)?).filter(|guest| guest.state == state).ok_or(Status::INVALID_GUEST_STATE)
    }

    /// The real ASID behind a virtual one, and the state of its guest.
    pub fn translate(&self, asid: u32) -> Option<(Asid, GuestState)> {
        self.nested.iter().find_map(|guest| Some((guest.asid.filter(|pair| pair.0 == asid)?.1, guest.state)))
    }

    pub fn running(&mut self, page: Gpa) -> Result<&mut Context, Status> {
        Ok(&mut self.find_in(page, GuestState::RUNNING)?.context)
    }

    pub fn create(&mut self, memory: &Memory, page: Gpa) -> Result<(), Status> {
        let (_, binding) = memory.immutable(aligned(page)?, PageSize::Size4K)?;
        require(binding.asid == Asid::OUTER && self.find(page).is_err(), Status::INVALID_PAGE_STATE)?;
        require(self.nested.len() < MAX_ASID as usize, Status::RESOURCE_LIMIT)?;
        // The platform's fields stay, and those of the outer guest's owner go.
        let owner = AttestationReport::default();
        let report = AttestationReport {
            guest_svn: 0,
            key_info: KeyInfo::empty(),
            family_id: owner.family_id,
            image_id: owner.image_id,
            id_key_digest: owner.id_key_digest,
            author_key_digest: owner.author_key_digest,
            ..boot_info().report
        };
        self.nested.push(NestedGuest {
            page,
            state: GuestState::INIT,
            asid: None,
            context: Context::new(report),
        });
        Ok(())
    }

    pub fn start(&mut self, command: &LaunchStart) -> Result<(), Status> {
        let guest = self.find_in(command.context, GuestState::INIT)?;
        require(command.flags == 0, Status::INVALID_PARAM)?;
        policy::check(command.policy, &guest.context.report).map_err(|_| Status::POLICY_FAILURE)?;
        guest.context.report.policy = command.policy;
        guest.context.workarounds = command.gosvw;
        guest.state = GuestState::LAUNCH;
        Ok(())
    }

    pub fn activate(&mut self, command: &Activate) -> Result<(), Status> {
        require((1..=MAX_ASID).contains(&command.asid), Status::INVALID_ASID)?;
        require(self.translate(command.asid).is_none(), Status::ASID_OWNED)?;
        let real = self.last_asid.next().ok_or(Status::RESOURCE_LIMIT)?;
        let guest = self.find_in(command.context, GuestState::LAUNCH)?;
        require(guest.asid.is_none(), Status::ACTIVE)?;
        guest.asid = Some((command.asid, real));
        self.last_asid = real;
        Ok(())
    }

    pub fn update(&mut self, memory: &mut Memory, command: &LaunchUpdate) -> Result<(), Status> {
        let guest = self.find_in(command.context, GuestState::LAUNCH)?;
        let frame = aligned(command.page)?;
        let size = command.page_size();
        let page_type = command.page_type();
        let plain = command.flags >> 4 == 0 && command.permissions == [Permissions::empty(); 3];
        require(plain && page_type.name().is_some(), Status::INVALID_PARAM)?;
        let may_be_large = matches!(page_type, PageType::NORMAL | PageType::ZERO | PageType::UNMEASURED);
        require(size == PageSize::Size4K || may_be_large, Status::INVALID_PAGE_SIZE)?;
        let (page, binding) = memory.immutable(frame, size)?;
        require(guest.asid.ok_or(Status::INACTIVE)?.1 == binding.asid, Status::INVALID_PAGE_OWNER)?;
        for (part, address) in binding.frame.span(size.pages()).zip((address_of(page)..).step_by(PAGE_SIZE)) {
            guest.context.add_page(page_type, part, address)?;
        }
        let bound = Binding { immutable: false, ..binding }.encode().ok_or(Status::INVALID_ADDRESS)?;
        memory.launch(Place { page, outer: frame, bound }, size, page_type == PageType::VMSA);
        Ok(())
    }

    pub fn finish(
        &mut self,
        command: &LaunchFinish,
        identity: Option<&(IdBlock, IdAuth)>,
    ) -> Result<(), Status> {
        let guest = self.find_in(command.context, GuestState::LAUNCH)?;
        require(guest.asid.is_some(), Status::INACTIVE)?;
        require(
            (FinishFlags::ID_BLOCK | FinishFlags::AUTHOR_KEY).contains(command.flags),
            Status::INVALID_PARAM,
        )?;
        if let Some((block, auth)) = identity {
            id_block::apply(
                &mut guest.context.report,
                block,
                auth,
                command.flags.contains(FinishFlags::AUTHOR_KEY),
            )?;
        }
        guest.context.report.host_data = command.host_data;
        guest.state = GuestState::RUNNING;
        Ok(())
    }

    pub fn status(&mut self, page: Gpa) -> Result<GuestStatus, Status> {
        let guest = self.find(page)?;
        let policy = guest.context.report.policy;
        let asid = guest.asid.map_or(0, |pair| pair.0);
        Ok(GuestStatus { policy, asid, state: guest.state, ..GuestStatus::default() })
    }

    pub fn decommission(&mut self, page: Gpa) -> Result<(), Status> {
        self.find(page)?;
        self.nested.retain(|guest| guest.page != page);
        Ok(())
    }

    /// The buffer holds the page's address, with its size in bit 0.
    pub fn reclaim(&mut self, memory: &mut Memory, buffer: u64) -> Result<(), Status> {
        let page = Gpa(buffer & !1);
        require(self.find(page).is_err(), Status::INVALID_PAGE_STATE)?;
        memory.reclaim(aligned(page)?, PageSize::from_bit(buffer))
    }
}
