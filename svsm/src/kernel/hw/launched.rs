//! The pages that the launch put at the start of the SVSM's memory.

use super::own_address;
use snp_abi::image::{self, BootParameters};
use snp_abi::secrets::SecretsPage;
use snp_abi::{Gpa, PAGE_SIZE, Page};
use zerocopy::{FromBytes, Immutable};

fn page<T: FromBytes + Immutable>(address: Gpa) -> &'static T {
    const { assert!(size_of::<T>() <= PAGE_SIZE) };
    // SAFETY: the callers below name launched pages, which are private, always mapped and never written.
    // Any bytes are a `T`.
    unsafe { &*(own_address(address) as *const T) }
}

pub fn parameters() -> &'static BootParameters {
    page(image::PARAMETERS_PAGE)
}

pub fn secrets() -> &'static SecretsPage {
    page(image::SECRETS_PAGE)
}

pub fn vcpu_count() -> u32 {
    *page(image::VCPU_COUNT_PAGE)
}

pub fn memory_map() -> &'static Page {
    page(image::MEMORY_MAP_PAGE)
}
