//! The file that the kit writes. docs/reference/hardware-file.md has its format.

use serde::Serialize;

const FORMAT: &str = "nested-svsm-hardware";
const VERSION: u32 = 1;

/// As much of a run's end as every host shows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    /// The guest came to its end, or the demo's chain was verified.
    Finished,
    /// The demo's VM ran, but gave no chain that verifies.
    Failed,
    /// The VM ended before that, or never started.
    Died,
    /// It did neither in time.
    TimedOut,
}

impl Ending {
    fn phrase(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Failed => "failed",
            Self::Died => "the VM died",
            Self::TimedOut => "timed out",
        }
    }
}

/// What a chain's signatures lead to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Root {
    Amd,
    Emulator,
}

/// What one host made of a case.
#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    pub(super) ending: Ending,
    /// Empty if the VM said nothing.
    pub(super) results: Vec<String>,
    /// This and the root are not compared.
    pub(super) detail: Option<String>,
    pub(super) root: Option<Root>,
}

impl Answer {
    pub(super) fn new(ending: Ending, results: Vec<String>) -> Self {
        Self { ending, results, detail: None, root: None }
    }

    /// Its ending, with the result at `index` or the reason why there is none.
    fn summary(&self, index: Option<usize>) -> String {
        let result = index.and_then(|index| self.results.get(index)).map(String::as_str);
        let reason =
            self.detail.iter().flat_map(|detail| detail.lines()).take(2).collect::<Vec<_>>().join(" ");
        let more = result.or((!reason.is_empty()).then_some(&reason));
        more.iter().fold(self.ending.phrase().into(), |ending, more| format!("{ending}; {more}"))
    }
}

/// Both answers to a case.
#[derive(Serialize)]
pub struct Comparison {
    name: String,
    rule: &'static str,
    /// Whether the host answered as the emulator did, and that ended as the case expects.
    pub agree: bool,
    emulator: Answer,
    host: Answer,
}

impl Comparison {
    pub(super) fn new(
        name: String,
        rule: &'static str,
        expected: Ending,
        emulator: Answer,
        host: Answer,
    ) -> Self {
        // Two VMs that never started have not agreed on anything.
        let is_sound = emulator.ending == expected && !emulator.results.is_empty();
        let agree = is_sound && emulator.ending == host.ending && emulator.results == host.results;
        Self { name, rule, agree, emulator, host }
    }

    /// The emulator's and the host's answer in a line each, at the first result in which they part.
    pub fn summaries(&self) -> [String; 2] {
        let mut pairs = self.emulator.results.iter().zip(&self.host.results);
        let index = pairs.position(|(emulator, host)| emulator != host);
        [&self.emulator, &self.host].map(|answer| answer.summary(index))
    }
}

/// What is known of the host without running anything.
#[derive(Default, Serialize)]
pub struct Facts {
    pub qemu: String,
    pub qemu_is_emulator: bool,
    pub planes: bool,
    pub vmsa: String,
    pub kernel: Option<String>,
    pub cpu: Option<String>,
    pub microcode: Option<String>,
}

/// What the host has shown itself to be.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Platform {
    /// Its QEMU says so, or it signs with the emulator's key.
    Emulated,
    /// A chain from it leads to one of AMD's roots.
    Hardware,
    /// Neither.
    Unproven,
}

/// One run of the kit.
#[derive(Serialize)]
pub struct Record {
    format: &'static str,
    version: u32,
    nsvsm: &'static str,
    /// What the host was.
    pub platform: Platform,
    /// The evidence for that, as a clause.
    pub because: &'static str,
    host: Facts,
    /// In the order of the run.
    pub cases: Vec<Comparison>,
}

impl Record {
    pub(super) fn new(host: Facts, cases: Vec<Comparison>) -> Self {
        let leads_to = |root| cases.iter().any(|case| case.host.root == Some(root));
        let (platform, because) = if leads_to(Root::Emulator) {
            (Platform::Emulated, "the host's chain leads to the emulator's test root")
        } else if host.qemu_is_emulator {
            (Platform::Emulated, "the QEMU says that it is nsvsm-qemu")
        } else if leads_to(Root::Amd) {
            (Platform::Hardware, "the host's chain leads to AMD's root")
        } else {
            (Platform::Unproven, "no demo gave a chain that leads to a known root")
        };
        Self {
            format: FORMAT,
            version: VERSION,
            nsvsm: env!("CARGO_PKG_VERSION"),
            platform,
            because,
            host,
            cases,
        }
    }

    /// The file.
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(self).map(|text| text + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(ending: Ending, results: &[&str]) -> Answer {
        Answer::new(ending, results.iter().map(ToString::to_string).collect())
    }

    fn compare(expected: Ending, emulator: &Answer, host: &Answer) -> Comparison {
        Comparison::new("case".into(), "rule", expected, emulator.clone(), host.clone())
    }

    #[test]
    fn hosts_agree_only_on_equal_results_and_the_expected_ending() {
        let died = answer(Ending::Died, &["a", "b"]);
        let with_reason = Answer { detail: Some("KVM's words".into()), ..died.clone() };
        assert!(compare(Ending::Died, &died, &with_reason).agree);
        assert!(!compare(Ending::Finished, &died, &died).agree);
        assert!(!compare(Ending::Died, &died, &answer(Ending::TimedOut, &["a", "b"])).agree);
        let silent = answer(Ending::Died, &[]);
        assert!(!compare(Ending::Died, &silent, &silent).agree);

        let other = compare(Ending::Died, &died, &answer(Ending::Died, &["a", "c"]));
        assert!(!other.agree);
        assert_eq!(other.summaries(), ["the VM died; b", "the VM died; c"]);
    }

    #[test]
    fn only_a_chain_to_amd_shows_hardware() {
        for (qemu_is_emulator, root, platform) in [
            (false, None, Platform::Unproven),
            (false, Some(Root::Amd), Platform::Hardware),
            (false, Some(Root::Emulator), Platform::Emulated),
            (true, None, Platform::Emulated),
            (true, Some(Root::Amd), Platform::Emulated),
        ] {
            let emulator = Answer { root: Some(Root::Emulator), ..answer(Ending::Finished, &["a"]) };
            let case = compare(Ending::Finished, &emulator, &Answer { root, ..emulator.clone() });
            let record = Record::new(Facts { qemu_is_emulator, ..Facts::default() }, vec![case]);
            assert_eq!(record.platform, platform, "{qemu_is_emulator} {root:?}");
        }
    }
}
