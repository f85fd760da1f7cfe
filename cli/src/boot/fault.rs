//! The value of `--fault`.

use snp_abi::ghcb::HypervisorFeatures;
use std::fmt;
use vm::{Emulator, Fault};

const FEATURES: [(&str, HypervisorFeatures); 5] = [
    ("snp", HypervisorFeatures::SNP),
    ("ap-creation", HypervisorFeatures::AP_CREATION),
    ("restricted-injection", HypervisorFeatures::RESTRICTED_INJECTION),
    ("apic-id-list", HypervisorFeatures::APIC_ID_LIST),
    ("multi-vmpl", HypervisorFeatures::MULTI_VMPL),
];

/// A fault with its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub fault: Fault,
    value: Value,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Value {
    Always,
    OneIn(u32),
    Feature(&'static str, HypervisorFeatures),
}

/// `None` if a value is needed.
fn default_value(fault: Fault) -> Option<Value> {
    Some(match fault {
        Fault::SmallPages => Value::Always,
        Fault::Busy => Value::OneIn(2),
        Fault::PartialPageStates => Value::OneIn(4),
        Fault::RefusedPageStates => Value::OneIn(20),
        Fault::SpuriousEntries | Fault::SwappedPages | Fault::ReplacedPages => Value::OneIn(100),
        Fault::MissingFeature => return None,
    })
}

fn feature_names() -> String {
    FEATURES.map(|(name, _)| name).join(", ")
}

/// Every fault with its default.
pub fn long_help() -> String {
    let line = |fault: Fault| match default_value(fault) {
        Some(value) => format!("\n- {}", Choice { fault, value }),
        None => format!("\n- {}=FEATURE, one of {}", fault.name(), feature_names()),
    };
    format!(
        "Makes the emulator an awkward or dishonest host. Repeat it, or give a list with commas.\n\n\
         1/N is the chance that the host takes an occasion, and may be left out. The faults, with their defaults:{}",
        Fault::ALL.map(line).concat()
    )
}

impl Choice {
    /// Reads `NAME` or `NAME=VALUE`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase().replace('_', "-");
        let mut parts = text.splitn(2, '=').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let fault = Fault::ALL.into_iter().find(|fault| fault.name() == name);
        let fault =
            fault.ok_or_else(|| format!("the faults are {}", Fault::ALL.map(Fault::name).join(", ")))?;
        let value = match (default_value(fault), parts.next()) {
            (Some(default), None) => default,
            (Some(Value::Always), Some(_)) => return Err(format!("{name} takes no value")),
            (Some(_), Some(chance)) => {
                let odds =
                    chance.strip_prefix("1/").and_then(|odds| odds.parse().ok()).filter(|odds| *odds > 0);
                Value::OneIn(
                    odds.ok_or_else(|| format!("write a chance such as {name}=1/10, or 1/1 for always"))?,
                )
            }
            (None, feature) => {
                let known = FEATURES.into_iter().find(|(known, _)| Some(*known) == feature);
                let (name, bit) =
                    known.ok_or_else(|| format!("write {name}= and one of {}", feature_names()))?;
                Value::Feature(name, bit)
            }
        };
        Ok(Self { fault, value })
    }

    pub fn apply(self, emulator: &mut Emulator) {
        match self.value {
            Value::Always => emulator.options.faults.set(self.fault, 1),
            Value::OneIn(odds) => emulator.options.faults.set(self.fault, odds),
            Value::Feature(_, bit) => emulator.options.withheld_features |= bit.0,
        }
    }
}

/// With its default spelled out, so that it means the same to a later version.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.fault.name();
        match self.value {
            Value::Always => f.write_str(name),
            Value::OneIn(odds) => write!(f, "{name}=1/{odds}"),
            Value::Feature(feature, _) => write!(f, "{name}={feature}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_read_back_as_a_result_spells_it() {
        for (typed, spelled) in [
            ("small-pages", "small-pages"),
            ("busy", "busy=1/2"),
            (" Swapped_Pages = 1/7\r", "swapped-pages=1/7"),
            ("missing-feature=AP_CREATION", "missing-feature=ap-creation"),
        ] {
            let choice = Choice::parse(typed).unwrap();
            assert_eq!(choice.to_string(), spelled);
            assert_eq!(Choice::parse(spelled), Ok(choice));
        }
    }

    #[test]
    fn a_mistake_says_what_to_write() {
        for (typed, advice) in [
            ("", "the faults are small-pages, busy"),
            ("small-pages=1/2", "takes no value"),
            ("busy=2", "such as busy=1/10"),
            ("busy=1/0", "such as busy=1/10"),
            ("busy=1/4294967296", "such as busy=1/10"),
            ("missing-feature", "one of snp, ap-creation"),
            ("missing-feature=avx", "one of snp, ap-creation"),
        ] {
            assert!(Choice::parse(typed).unwrap_err().contains(advice), "{typed}");
        }
    }
}
