//! The values of `--host`.

use anyhow::ensure;
use clap::ValueEnum;
use clap::builder::PossibleValue;

/// For the commands that need SEV-SNP.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Profile {
    /// The emulator: SEV-SNP as KVM with planes offers it. A Linux guest gets vCPUs of its own.
    Standard,
    /// The emulator, with the extensions that contain a guest's kernel and that keyed guests need.
    Nested,
}

impl Profile {
    /// `standard` is the default wherever it can run the guest.
    pub fn is_nested(chosen: Option<Self>, is_keyed: bool) -> anyhow::Result<bool> {
        ensure!(
            !is_keyed || chosen != Some(Self::Standard),
            "a guest with a key of its own needs --host nested"
        );
        Ok(is_keyed || chosen == Some(Self::Nested))
    }
}

/// For `nsvsm boot`, which can do without.
#[derive(Clone, Copy, PartialEq)]
pub enum HostName {
    Emulated(Profile),
    Plain,
}

impl ValueEnum for HostName {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Emulated(Profile::Standard), Self::Emulated(Profile::Nested), Self::Plain]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::Emulated(profile) => profile.to_possible_value(),
            Self::Plain => Some(PossibleValue::new("plain").help("QEMU alone, with no SEV-SNP")),
        }
    }
}
