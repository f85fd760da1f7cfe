//! The launch: loads the image's pages, and measures them where they lie.

use crate::amd_sp::{AmdSp, Context};
use crate::clock;
use crate::hw::{launcher::boot_info, physical};
use crate::memory::Memory;
use crate::place::{Place, address_of, page_at};
use alloc::{vec, vec::Vec};
use emulator::abi::{LaunchPage, MAX_CPUS};
use hypervisor::clock::TimeInfo;
use snp_abi::digest::PageType;
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, SevFeatures};
use snp_abi::{PAGE_SIZE, Page, PageSize, Vmpl};
use spin::{Mutex, Once, RwLock};
use zerocopy::IntoBytes;

/// What all vCPUs share.
pub struct Guest {
    pub memory: RwLock<Memory>,
    pub amd_sp: Mutex<AmdSp>,
    pub clock: TimeInfo,
    /// In whole pages.
    pub certificates: Vec<u8>,
    pub launch_vmsas: [Option<Place>; MAX_CPUS],
    /// All VMSAs of a VMPL have the features of its first.
    pub features: [Once<SevFeatures>; 4],
    /// The VMPL that gets device interrupts: the first to run without Restricted Injection.
    pub device_plane: Once<Vmpl>,
}

impl Guest {
    pub fn launch() -> Self {
        let info = boot_info();
        let start = clock::start();
        let mut memory = Memory::new();
        let mut context = Context::new(info.report);
        context.workarounds = info.workarounds;
        context.vcek_disabled = info.vcek_disabled != 0;
        let mut launch_vmsas = [None; MAX_CPUS];

        for address in (info.pages.start..info.pages.end()).step_by(size_of::<LaunchPage>()) {
            let launched: LaunchPage = physical::read_value(address);
            let frame = launched.address.frame();
            let is_vmsa = launched.page_type == PageType::VMSA;
            // KVM keeps such a VMSA in a page of its own. Any other lies in guest memory.
            let place = if is_vmsa && launched.address == LAUNCH_VMSA_GPA {
                Place { page: page_at(launched.contents), outer: frame, bound: frame }
            } else {
                let place = memory.place(frame).expect("the launcher backs every page of the image");
                load(&launched, address_of(place.page));
                place
            };
            if is_vmsa {
                launch_vmsas[usize::from(launched.vcpu)] = Some(place);
            }
            if launched.shared == 0 {
                memory.launch(place, PageSize::Size4K, is_vmsa);
                context
                    .add_page(launched.page_type, frame, address_of(place.page))
                    .expect("L0 made the CPUID page");
            }
        }
        let expected = info.report.measurement;
        let found = context.report.measurement;
        if expected != [0; 48] && expected != found {
            let [expected, found] = [expected, found].map(hex::encode);
            end!("the launch failed: the ID block expects the digest {expected}, and it is {found}");
        }

        let mut certificates = vec![0; (info.certificates.bytes as usize).next_multiple_of(PAGE_SIZE)];
        physical::read(info.certificates.start, &mut certificates);
        Self {
            certificates,
            memory: RwLock::new(memory),
            amd_sp: Mutex::new(AmdSp::new(context)),
            clock: clock::calibrate(start),
            launch_vmsas,
            features: Default::default(),
            device_plane: Once::new(),
        }
    }
}

fn load(launched: &LaunchPage, address: u64) {
    match launched.page_type {
        PageType::CPUID => physical::write(address, crate::cpuid::page().as_bytes()),
        _ => physical::write(address, &physical::read_value::<Page>(launched.contents)),
    }
}
