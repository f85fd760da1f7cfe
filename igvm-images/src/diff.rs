//! Why two launch digests differ.

use crate::fields::{self, BOOT_PARAMETERS};
use crate::{Plan, PlannedPage};
use snp_abi::PAGE_SIZE;
use snp_abi::digest::PageType;
use snp_abi::image::BootParameters;
use std::fmt;

/// The first step at which two launches part. Its `Display` explains it in one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Difference {
    /// The index in [`Plan::trace`].
    pub step: usize,
    /// The page of each launch at that step. `None` if that launch has ended.
    pub pages: [Option<PlannedPage>; 2],
}

/// The first field, or else byte, in which two pages of the same place and type differ.
#[derive(Clone, Debug)]
pub struct Change {
    /// What the first launch's page holds.
    pub structure: Structure,
    /// Its name, such as `cs.base`. `None` for a byte of no known field.
    pub field: Option<String>,
    /// Where it starts in the page.
    pub offset: usize,
    /// Its value in each launch.
    pub values: [u64; 2],
    /// How many of the bytes after it differ too.
    pub other_bytes: usize,
}

/// What a page holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Structure {
    /// A vCPU's registers.
    #[display("the VMSA")]
    Vmsa,
    /// [`BootParameters`].
    #[display("the SVSM's boot parameters")]
    BootParameters,
    /// Anything else.
    #[display("the page")]
    Page,
}

impl Plan {
    /// `None` exactly if the two digests are equal.
    pub fn first_difference(&self, other: &Self) -> Option<Difference> {
        let mut first = self.measured();
        let mut second = other.measured();
        let steps =
            std::iter::from_fn(|| Some([first.next(), second.next()]).filter(|pages| *pages != [None; 2]));
        let (step, pages) = steps.enumerate().find(|(_, pages)| match pages {
            [Some(a), Some(b)] => {
                !same_place(a, b) || (a.page_type.measures_contents() && a.contents() != b.contents())
            }
            _ => true,
        })?;
        Some(Difference { step, pages: pages.map(Option::<&_>::cloned) })
    }
}

fn same_place(a: &PlannedPage, b: &PlannedPage) -> bool {
    (a.frame, a.page_type) == (b.frame, b.page_type)
}

fn describe(page: &Option<PlannedPage>) -> String {
    page.as_ref().map_or("no further page".into(), |page| {
        let name = page.page_type.name().unwrap_or("unknown");
        let article = if name.starts_with(['U', 'u']) { "an" } else { "a" };
        format!("{article} {name} page at {}", page.frame)
    })
}

impl Difference {
    /// `None` if the launches part in a page's place or type, or in their length.
    pub fn change(&self) -> Option<Change> {
        let [Some(a), Some(b)] = &self.pages else { return None };
        let pages @ [first, second] = [a.contents(), b.contents()];
        let differing = |from| (from..PAGE_SIZE).filter(|&at| first[at] != second[at]);
        let offset = differing(0).next().filter(|_| same_place(a, b))?;
        let (structure, field) = if a.page_type == PageType::VMSA {
            (Structure::Vmsa, fields::in_vmsa(offset))
        } else if first.starts_with(&BootParameters::TAG) {
            (Structure::BootParameters, fields::find(BOOT_PARAMETERS, offset))
        } else {
            (Structure::Page, None)
        };
        let bytes = field.map_or(offset..offset + 1, |field| field.bytes.clone());
        Some(Change {
            structure,
            field: field.map(|field| field.name.replace(' ', "")),
            offset: bytes.start,
            values: pages.map(|page| field.map_or(page[offset].into(), |field| field.value(page))),
            other_bytes: differing(bytes.end).count(),
        })
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: ", self.step)?;
        let [a, b] = &self.pages;
        let Some((page, change)) = a.as_ref().zip(self.change()) else {
            return write!(f, "the first has {}, the second {}", describe(a), describe(b));
        };
        let Change { structure, field, offset, values: [first, second], other_bytes } = change;
        let name = field.unwrap_or_else(|| format!("byte {offset:#x}"));
        write!(f, "in {structure} at {}, ", page.frame)?;
        write!(f, "{name} is {first:#x} in the first and {second:#x} in the second")?;
        if other_bytes > 0 {
            write!(f, "; other bytes that differ in this page: {other_bytes}")
        } else {
            Ok(())
        }
    }
}
