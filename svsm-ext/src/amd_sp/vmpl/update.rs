//! LAUNCH_UPDATE: measures pages that L1 can no longer reach, and checks or writes the special ones.

use super::{Outcome, cpuid, map};
use crate::error::{CommandError, PageError, require};
use crate::gate::Gate;
use crate::guest::{Guest, Phase};
use crate::pages::{Memory, Span};
use crate::state::Cpu;
use crate::vcpu::{self, SaveArea, Vcpu};
use snp_abi::digest::{LaunchDigest, PageType};
use snp_abi::firmware::{LaunchUpdate, Status};
use snp_abi::secrets::SecretsPage;
use snp_abi::svsm::SvsmStatus;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Frame, PAGE_SIZE, Page, PageSize};
use zerocopy::{FromBytes, FromZeros, IntoBytes, KnownLayout, transmute_mut, transmute_ref};

const SECRETS_VERSION: u32 = 3;
const SVSM_VERSION: u32 = 1;

/// A page that is aligned for any of the structures that it may hold.
type Buffer = [u64; PAGE_SIZE / 8];

pub fn update(gate: Gate<'_>, command: &LaunchUpdate) -> Outcome {
    let size = command.page_size();
    let kind = command.page_type();
    gate.enter(|memory, _, guest| {
        // This leaves no room for permissions, reserved bits or an incoming image.
        let plain = *command == LaunchUpdate::new(command.context, command.page, size, kind);
        require(plain && kind.name().is_some(), Status::INVALID_PARAM)?;
        let bulk = matches!(kind, PageType::NORMAL | PageType::ZERO | PageType::UNMEASURED);
        require(bulk || size == PageSize::Size4K, Status::INVALID_PAGE_SIZE)?;
        let is_map = (kind, size) == (PageType::NORMAL, PageSize::Size4K);
        require(is_map || guest.phase == Phase::LAUNCH, Status::INVALID_PARAM)?;
        add(gate.cpu, memory, guest, Span::new(command.page, size)?, kind)
    })
}

/// For a guest whose memory map is in. Returns `span`, or just its first page if the host has no 2 MiB page there.
pub fn add_pages(
    cpu: Cpu<'_>,
    memory: &mut Memory<'_>,
    guest: &mut Guest,
    span: Span,
) -> Result<Span, SvsmStatus> {
    let mut attempt = |span| add(cpu, memory, guest, span, PageType::NORMAL).map(|()| span);
    let added = match attempt(span) {
        Err(CommandError::Firmware(Status::INVALID_PAGE_SIZE)) => attempt(Span::small(span.frame())),
        added => added,
    };
    added.map_err(|error| match error {
        CommandError::Svsm(status) => status,
        CommandError::Firmware(_) => SvsmStatus::INVALID_ADDRESS,
    })
}

fn add(cpu: Cpu<'_>, memory: &mut Memory<'_>, guest: &mut Guest, span: Span, kind: PageType) -> Outcome {
    let pages = memory.prepare_launch(guest.owner(), span)?;
    let mut digest = LaunchDigest(guest.identity.measurement);
    let mut buffer = Buffer::new_zeroed();
    let is_map = guest.phase == Phase::STARTED;
    let mut placement = guest.placement;
    for frame in span.frames() {
        let page: &mut Page = transmute_mut!(&mut buffer);
        match kind {
            PageType::ZERO => cpu.platform.zero(frame, PageSize::Size4K),
            _ => cpu.platform.read(frame.start(), page),
        }
        .map_err(PageError::from)?;
        if is_map {
            placement = map::place(view(&mut buffer)?, frame, guest)?;
        }
        let address = placement.measured(frame).ok_or(Status::INVALID_ADDRESS)?;
        digest.extend(kind, address, transmute_ref!(&buffer));
    }

    let frame = span.frame();
    let mut calling_area = guest.calling_area;
    match kind {
        PageType::NORMAL if is_map => calling_area = map::accept(view(&mut buffer)?, placement, guest)?,
        PageType::SECRETS => write_secrets(cpu, view(&mut buffer)?, guest),
        PageType::CPUID => cpuid::check_page(view(&mut buffer)?, &cpu.svsm.chip.cpuid)?,
        _ => {}
    }
    if is_map || matches!(kind, PageType::SECRETS | PageType::CPUID) {
        cpu.platform.write(frame.start(), buffer.as_bytes()).map_err(PageError::from)?;
    }
    if kind == PageType::VMSA {
        let vmsa: &Vmsa = view(&mut buffer)?;
        let vcpu = check_vmsa(vmsa, frame, guest)?;
        let area = SaveArea::new(cpu.platform, frame);
        area.start_at(placement.moved(vmsa.rip), placement.moved(vmsa.rsp)).map_err(PageError::from)?;
        area.prepare(guest.owner()).map_err(PageError::from)?;
        memory.launch_vmsa(pages);
        *guest.vcpus.get_mut(guest.launched_vcpus as usize).ok_or(Status::RESOURCE_LIMIT)? = vcpu;
        guest.launched_vcpus = guest.launched_vcpus.saturating_add(1);
    } else {
        memory.launch(pages);
    }
    guest.phase = Phase::LAUNCH;
    guest.calling_area = calling_area;
    guest.placement = placement;
    guest.identity.measurement = digest.0;
    Ok(())
}

fn view<T: FromBytes + IntoBytes + KnownLayout>(buffer: &mut Buffer) -> Result<&mut T, Status> {
    T::mut_from_bytes(buffer.as_mut_bytes()).map_err(|_| Status::INVALID_LENGTH)
}

/// Returns the vCPU that the page will be. Launched vCPUs have consecutive calling areas.
fn check_vmsa(vmsa: &Vmsa, frame: Frame, guest: &Guest) -> Result<Vcpu, Status> {
    let index = guest.launched_vcpus;
    require(vcpu::can_hold_vmsa(frame), Status::INVALID_ADDRESS)?;
    require((index as usize) < guest.vcpus.len(), Status::RESOURCE_LIMIT)?;
    require(vmsa.sev_features == Guest::FEATURES, Status::INVALID_PARAM)?;
    let calling_area = guest.calling_area.frame().checked_add(index.into()).ok_or(Status::INVALID_ADDRESS)?;
    Ok(Vcpu::new(frame, calling_area, index))
}

fn write_secrets(cpu: Cpu<'_>, secrets: &mut SecretsPage, guest: &Guest) {
    let svsm = &cpu.svsm.settings.memory;
    secrets.zero();
    secrets.version = SECRETS_VERSION;
    secrets.fms = cpu.svsm.chip.cpuid.find(1, 0).map_or(0, |leaf| leaf.eax);
    secrets.gosvw = guest.gosvw;
    if let Some(key) = secrets.vmpck.get_mut(guest.identity.vmpl as usize) {
        *key = guest.vmpck;
    }
    secrets.svsm_base = svsm.start;
    secrets.svsm_size = svsm.end.0.saturating_sub(svsm.start.0);
    secrets.svsm_caa = guest.calling_area;
    secrets.svsm_max_version = SVSM_VERSION;
    secrets.svsm_guest_vmpl = guest.identity.vmpl as u8;
}
