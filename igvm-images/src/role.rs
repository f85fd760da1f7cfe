//! What an image is for, as its measured pages say.

use crate::ovmf::{FIRMWARE_END, Ovmf};
use crate::{KernelHashes, Plan, PlannedPage};
use nested_guest_abi::board::Description;
use snp_abi::digest::PageType;
use snp_abi::image::{BootParameters, PARAMETERS_PAGE};
use snp_abi::nested::MemoryMapPage;
use snp_abi::{Gpa, Page, Vmpl};
use zerocopy::FromBytes;

/// The kind of an image. It follows from measured pages alone, so equal digests have equal roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// This project's SVSM, with the firmware of L1.
    Svsm {
        /// The VMPL at which L1 runs.
        l1_vmpl: Vmpl,
        /// Whether the digest covers L1's kernel, initrd and command line.
        kernel_hashes: bool,
    },
    /// A `vmpl` guest that is written for the SVSM's protocol.
    CooperatingGuest,
    /// A Linux guest of the kind `vmpl`.
    VmplLinux,
    /// A `keyed` guest whose digest covers its Linux and its board.
    KeyedLinux,
    /// Anything else, such as plain OVMF. Nothing is known of what it goes on to run.
    Firmware,
}

impl Role {
    /// Whether only L1 launches such an image, which it does in the file's order.
    pub fn is_nested(self) -> bool {
        self.is_vmpl_guest() || self == Self::KeyedLinux
    }

    /// Whether it runs at a VMPL of the outer VM.
    pub fn is_vmpl_guest(self) -> bool {
        matches!(self, Self::CooperatingGuest | Self::VmplLinux)
    }
}

impl Plan {
    /// What kind of image this is.
    pub fn role(&self) -> Role {
        let page = |index| self.measured().nth(index).and_then(measured_contents);
        let has_board = |index| page(index).is_some_and(|page| Description::is_in(page));
        if page(0).is_some_and(|page| page.starts_with(&MemoryMapPage::TAG)) {
            if has_board(1) { Role::VmplLinux } else { Role::CooperatingGuest }
        } else if has_board(0) {
            Role::KeyedLinux
        } else {
            self.svsm_role().unwrap_or(Role::Firmware)
        }
    }

    /// What a Linux image says of itself, if this version understands it.
    pub fn board(&self) -> Option<Description> {
        Description::parse(self.board_page()?.contents())
    }

    pub(crate) fn board_page(&self) -> Option<&PlannedPage> {
        let index = match self.role() {
            Role::KeyedLinux => 0,
            Role::VmplLinux => 1,
            _ => return None,
        };
        self.measured().nth(index)
    }

    /// The builder's choices, if this is an image of the SVSM.
    pub fn boot_parameters(&self) -> Option<BootParameters> {
        let (parameters, _) = BootParameters::read_from_prefix(self.page_at(PARAMETERS_PAGE)?).ok()?;
        let known = parameters.tag == BootParameters::TAG && parameters.version == BootParameters::VERSION;
        known.then_some(parameters)
    }

    fn svsm_role(&self) -> Option<Role> {
        let parameters = self.boot_parameters()?;
        let l1_vmpl = Vmpl::new(parameters.l1_vmpl.into())?;
        Some(Role::Svsm { l1_vmpl, kernel_hashes: self.hash_table(&parameters).is_some() })
    }

    /// Where L1's firmware will find kernel hashes, if it looks for them and they are there.
    fn hash_table(&self, parameters: &BootParameters) -> Option<Gpa> {
        let mut ranges = parameters.firmware.iter().take(parameters.firmware_count.into());
        let flash = ranges.find(|range| range.end == Gpa(FIRMWARE_END))?;
        let pages = self.measured().filter(|page| (flash.start..flash.end).contains(&page.frame.start()));
        let firmware = pages.map(|page| measured_contents(page).copied()).collect::<Option<Vec<_>>>()?;
        let address = Ovmf::parse(firmware.as_flattened()).ok()?.hash_table?;
        KernelHashes::is_table(&self.page_at(address)?[address.page_offset()..]).then_some(address)
    }

    pub(crate) fn page_at(&self, address: Gpa) -> Option<&Page> {
        measured_contents(self.measured().find(|page| page.frame == address.frame())?)
    }
}

fn measured_contents(page: &PlannedPage) -> Option<&Page> {
    (page.page_type == PageType::NORMAL).then(|| page.contents())
}
