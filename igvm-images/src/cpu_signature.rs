//! The number by which a processor names its model, and QEMU's names for those numbers.

/// Family, model and stepping, packed as CPUID leaf 1 has them in EAX. A CPU starts with it in RDX.
///
/// It displays as QEMU's name for the model, or else in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CpuSignature(pub u32);

impl CpuSignature {
    /// QEMU's `EPYC-Milan`.
    pub const MILAN: Self = Self::new(25, 1, 1);
    /// QEMU's `EPYC-Genoa`.
    pub const GENOA: Self = Self::new(25, 17, 0);
    /// QEMU's `EPYC-Turin`.
    pub const TURIN: Self = Self::new(26, 0, 0);

    /// The highest family that a signature can hold.
    pub const MAX_FAMILY: u16 = 0xf + 0xff;

    /// QEMU 11.1's EPYC models: the name, the signature that all its versions share, and the last version.
    pub const MODELS: [(&'static str, Self, u8); 5] = [
        ("EPYC", Self::new(23, 1, 2), 5),
        ("EPYC-Rome", Self::new(23, 49, 0), 5),
        ("EPYC-Milan", Self::MILAN, 4),
        ("EPYC-Genoa", Self::GENOA, 3),
        ("EPYC-Turin", Self::TURIN, 2),
    ];

    /// Packs a family up to [`Self::MAX_FAMILY`], a model, and a stepping up to 15.
    pub const fn new(family: u16, model: u8, stepping: u8) -> Self {
        let extended = family.saturating_sub(0xf);
        let family = (extended as u32 & 0xff) << 20 | ((family - extended) as u32) << 8;
        let model = (model as u32 >> 4) << 16 | (model as u32 & 0xf) << 4;
        Self(family | model | stepping as u32 & 0xf)
    }

    /// The signature of what QEMU's `-cpu` calls `name`, such as `EPYC-v4` or `EPYC-Genoa`.
    pub fn of_model(name: &str) -> Option<Self> {
        let name = if name == "EPYC-IBPB" { "EPYC-v2" } else { name };
        let found = Self::MODELS.iter().find(|(model, _, last)| {
            name == *model || (1..=*last).any(|version| name == format!("{model}-v{version}"))
        });
        found.map(|(_, signature, _)| *signature)
    }

    /// QEMU's name for this signature, without a version.
    pub fn model_name(self) -> Option<&'static str> {
        Self::MODELS.iter().find(|(_, signature, _)| *signature == self).map(|(name, ..)| *name)
    }

    /// The base family plus the extended one.
    pub const fn family(self) -> u16 {
        (self.0 >> 8 & 0xf) as u16 + (self.0 >> 20 & 0xff) as u16
    }

    /// The extended model above the base one.
    pub const fn model(self) -> u8 {
        (self.0 >> 12 & 0xf0 | self.0 >> 4 & 0xf) as u8
    }

    /// The revision of the model.
    pub const fn stepping(self) -> u8 {
        (self.0 & 0xf) as u8
    }
}

impl std::fmt::Display for CpuSignature {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.model_name() {
            Some(name) => out.write_str(name),
            None => write!(out, "{:#x}", self.0),
        }
    }
}
