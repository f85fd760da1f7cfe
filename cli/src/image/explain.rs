//! `nsvsm image measure --explain`.

use super::causes::{Finding, describe, options};
use super::launch::LaunchOptions;
use crate::document::{Document, Format};
use crate::failure::{Failure, OrBadInput, Outcome, exit_with};
use crate::files;
use igvm_images::{Cause, CpuSignature, Explanation, OvmfLaunch, Reported, is_igvm};
use nsvsm_attest::{Evidence, MAX_INPUT_SIZE};
use serde::Serialize;
use std::fmt::{self, Display};
use std::path::Path;

pub fn run(path: &Path, file: &[u8], given: &LaunchOptions, report: &Path, format: &Format) -> Outcome {
    given.check(&[(path, file)])?;
    let reported = read(report)?;
    let explanation = if is_igvm(file) {
        reported.explain_igvm(file, given.loader.loader, given.loader.zero_pages)
    } else {
        let launch = OvmfLaunch { kernel: given.boot.hashes()?, ..given.machine.or_defaults() };
        reported.explain_ovmf(file, &launch)
    };
    let answer = Answer::new(&reported, &explanation.or_cannot("use", path)?, given);
    format.print(&answer)?;
    exit_with(answer.verdict == Verdict::Unexplained)
}

/// `source` is a digest, or a file with a digest or with whatever `attest verify` reads.
fn read(source: &Path) -> Result<Reported, Failure> {
    let bare =
        |digits: &str| text::hex(digits).ok().map(|digest| Reported { digests: vec![digest], chip: None });
    if let Some(reported) = source.to_str().and_then(bare) {
        return Ok(reported);
    }
    let bytes = files::read(source, MAX_INPUT_SIZE as u64).map_err(|failure| match failure {
        Failure::BadInput(error) if !source.exists() => {
            Failure::BadInput(error.context("--explain takes a report's file, or a digest of 96 hex digits"))
        }
        other => other,
    })?;
    if let Some(reported) = text::decode(&bytes).and_then(|digits| bare(&digits)) {
        return Ok(reported);
    }
    let evidence = Evidence::parse(&bytes).or_cannot("read", source)?;
    let hardware = evidence.links()[0].report();
    let chip = CpuSignature::new(hardware.cpuid_family.into(), hardware.cpuid_model, hardware.cpuid_stepping);
    Ok(Reported {
        digests: evidence.links().iter().map(|link| link.report().measurement).collect(),
        chip: (hardware.cpuid_family != 0).then_some(chip),
    })
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Equal,
    Explained,
    Unexplained,
}

#[derive(Serialize)]
struct Answer {
    verdict: Verdict,
    /// The digest that was reached, or else that of each level.
    reported: Vec<String>,
    predicted: String,
    causes: Vec<Finding>,
    /// With which `image measure` prints the reported digest.
    options: Option<Vec<String>>,
    ruled_out: Vec<RuledOut>,
    /// What no search can rule out.
    remaining: Vec<&'static str>,
}

impl Document for Answer {
    const FORMAT: &str = "nested-svsm-explanation";
}

#[derive(Serialize)]
struct RuledOut {
    kind: &'static str,
    values: Vec<String>,
}

impl Answer {
    fn new(reported: &Reported, explanation: &Explanation, given: &LaunchOptions) -> Self {
        let mut answer = Self {
            verdict: Verdict::Unexplained,
            reported: reported.digests.iter().map(hex::encode).collect(),
            predicted: hex::encode(explanation.predicted),
            causes: Vec::new(),
            options: None,
            ruled_out: Vec::new(),
            remaining: Vec::new(),
        };
        if let Some(found) = &explanation.found {
            answer.verdict = if found.causes.is_empty() { Verdict::Equal } else { Verdict::Explained };
            answer.reported = vec![hex::encode(found.digest)];
            answer.causes = found.causes.iter().map(|cause| describe(*cause)).collect();
            answer.options = options(found, given);
            return answer;
        }
        for suspect in &explanation.suspects {
            let Finding { kind, mut value, .. } = describe(*suspect);
            if matches!(suspect, Cause::Vcpus(_) | Cause::ExtraVmsas(_)) {
                value = format!("1 to {value}");
            }
            match answer.ruled_out.iter_mut().find(|row| row.kind == kind) {
                Some(row) => row.values.push(value),
                None => answer.ruled_out.push(RuledOut { kind, values: vec![value] }),
            }
        }
        answer.remaining.push("the VM was launched from another file, such as another build of this one");
        if explanation.may_have_kernel {
            answer.remaining.push("the digest covers a kernel: give its --kernel, --initrd and --append");
        } else if given.boot.kernel.is_some() {
            answer
                .remaining
                .push("the kernel, the initramfs or the command line differs, if only by a space");
        }
        answer
    }
}

impl Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |label: &str, text: &str| writeln!(f, "{label:<10} {text}");
        self.reported.iter().try_for_each(|digest| line("reported", digest))?;
        line("predicted", &self.predicted)?;
        self.causes.iter().try_for_each(|cause| line("cause", &cause.text))?;
        for RuledOut { kind, values } in &self.ruled_out {
            line("ruled out", &format!("{kind}: {}", values.join(", ")))?;
        }
        self.remaining.iter().try_for_each(|text| line("remaining", text))?;
        match (self.verdict, &self.options) {
            (Verdict::Equal, _) => writeln!(f, "The digests are equal."),
            (Verdict::Unexplained, _) => {
                writeln!(f, "No combination of the known causes gives the reported digest.")
            }
            (_, Some(options)) => writeln!(f, "To predict it: {}", shell_words::join(options)),
            (_, None) => writeln!(f, "No option predicts it: the host did not launch the file as it is."),
        }
    }
}
