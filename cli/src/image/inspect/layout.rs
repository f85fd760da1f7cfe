//! Where an image's pages lie.

use crate::document::{Addresses, Hex};
use crate::image::measure::type_name;
use igvm_images::{Plan, PlannedPage};
use serde::Serialize;
use snp_abi::PAGE_SIZE;
use snp_abi::vmsa::Vmsa;
use std::fmt;

#[derive(Serialize)]
pub struct Layout {
    required_memory: Vec<Addresses>,
    layout: Vec<Run>,
}

/// Adjacent pages of one type.
#[derive(Serialize)]
struct Run {
    first: Hex,
    last: Hex,
    pages: usize,
    r#type: &'static str,
    vmsa: Option<Registers>,
}

#[derive(Serialize)]
struct Registers {
    vcpu: u16,
    entry: Hex,
    cr0: Hex,
    sev_features: Hex,
}

impl Layout {
    pub fn of(plan: &Plan) -> Self {
        let continues = |a: &PlannedPage, b: &PlannedPage| {
            a.frame.number() + 1 == b.frame.number() && type_name(a) == type_name(b) && a.vcpu.is_none()
        };
        Self {
            required_memory: plan.required_memory.iter().map(Addresses::from).collect(),
            layout: plan.pages.chunk_by(continues).map(Run::of).collect(),
        }
    }
}

impl Run {
    fn of(pages: &[PlannedPage]) -> Self {
        let page = &pages[0];
        let first = page.frame.start().0;
        let registers = |vcpu| {
            let vmsa: Vmsa = zerocopy::transmute!(*page.contents());
            let entry = Hex(vmsa.cs.base.wrapping_add(vmsa.rip));
            Registers { vcpu, entry, cr0: Hex(vmsa.cr0), sev_features: Hex(vmsa.sev_features.0) }
        };
        Self {
            first: Hex(first),
            last: Hex(first + (pages.len() * PAGE_SIZE - 1) as u64),
            pages: pages.len(),
            r#type: type_name(page),
            vmsa: page.vcpu.map(registers),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.required_memory.iter().try_for_each(|range| writeln!(f, "Requires     {range}"))?;
        writeln!(f, "\n{:>14} {:>14} {:>7}  Type", "First", "Last", "Pages")?;
        for run in &self.layout {
            write!(f, "{:>14} {:>14} {:>7}  {}", run.first, run.last, run.pages, run.r#type)?;
            if let Some(Registers { vcpu, entry, cr0, sev_features }) = &run.vmsa {
                write!(f, " of vCPU {vcpu}: entry {entry}, CR0 {cr0}, SEV_FEATURES {sev_features}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
