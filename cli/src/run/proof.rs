//! The folder that `nsvsm run` fills, and the check of its receipt.

use crate::boot::quote;
use crate::container::build::{self, POLICY_FILE, Recipe};
use crate::container::options::AppOptions;
use crate::failure::{Failure, OrBadInput, bad_input};
use crate::files::{self, Output};
use anyhow::{Context, Result, anyhow};
use container_abi::{GUEST_FILE, Secrets};
use container_root::Source;
use container_run::records::RECEIPT_FILE;
use container_run::{App, Publish};
use igvm_images::Plan;
use nsvsm_attest::{Evidence, Policy, Verified, Verifier, container_policy};
use std::ffi::OsStr;
use std::fs::File;
use std::path::Path;
use std::time::SystemTime;
use std::{env, io};

const SVSM_FILE: &str = "svsm.igvm";
const ROOT_FILE: &str = "emulator-root.pem";
pub const LOG_FILE: &str = "console.log";

/// What is to run.
pub enum Subject {
    Source(Source),
    Built(Box<App>),
}

impl Subject {
    pub fn source(&self) -> Option<&Source> {
        if let Self::Source(source) = self { Some(source) } else { None }
    }

    pub fn find(text: &OsStr, options: &AppOptions, out: Option<&Path>) -> Result<Self, Failure> {
        let path = Path::new(text);
        if !App::is_in(path) {
            let source = Source::parse(text).or_bad_input()?;
            out.map(|out| build::check_apart(&source, out)).transpose()?;
            return Ok(Self::Source(source));
        }
        if *options != AppOptions::default() {
            return bad_input(
                "this app is built already, and its arguments and options are part of its identity",
            );
        }
        // The folder may have come with a stranger's app, and writing there would replace what a link leads to.
        let names = [POLICY_FILE, SVSM_FILE, ROOT_FILE, RECEIPT_FILE, LOG_FILE].into_iter().chain(App::FILES);
        let mut outputs = names.filter_map(|name| Some(out?.join(name)));
        if let Some(link) = outputs.find(|path| path.symlink_metadata().is_ok_and(|facts| !facts.is_file())) {
            return Err(anyhow!("it is a link, or otherwise not a regular file")).or_cannot("write", &link);
        }
        App::open(path).or_cannot("run", path).map(|app| Self::Built(app.into()))
    }
}

/// All that a third party needs but the receipt. The policy comes from the files alone, before anything has run.
pub struct Proof<'a> {
    folder: &'a Path,
    pub app: App,
    policy: String,
    /// The emulator's, if that is the host.
    root: Option<Vec<u8>>,
    receipt: Output,
}

impl<'a> Proof<'a> {
    pub fn write(
        folder: &'a Path,
        subject: Subject,
        (options, ports, secrets): (&AppOptions, &[Publish], Option<Secrets>),
        svsm_image: &[u8],
        root: Option<Vec<u8>>,
        quiet: bool,
    ) -> Result<Self, Failure> {
        let output = |name| Output::new(&folder.join(name));
        let receipt = output(RECEIPT_FILE)?;
        let svsm_file = output(SVSM_FILE)?;
        let root_file = output(ROOT_FILE)?;
        let svsm = Plan::from_igvm(svsm_image)?;
        let (app, policy) = match subject {
            Subject::Source(source) => {
                Recipe { source: &source, options, ports, secrets }.build(&svsm, folder, quiet)?
            }
            Subject::Built(app) => {
                let path = app.folder.join(GUEST_FILE);
                let guest = files::read_to_replace(&path, |_| true)?;
                let guest = Plan::from_igvm_buffer(guest).or_cannot("run", &path)?;
                let policy = container_policy(&svsm, &guest, &app.initdata).or_cannot("run", &path)?;
                output(POLICY_FILE)?.write(policy.as_bytes())?;
                (*app, policy)
            }
        };
        receipt.clear()?;
        svsm_file.write(svsm_image)?;
        root.as_ref().map_or_else(|| root_file.clear(), |root| root_file.write(root))?;
        Ok(Self { folder, app, policy, root, receipt })
    }

    /// Copies in an app that was built elsewhere.
    pub fn take_in_app(&self) -> Result<(), Failure> {
        if self.app.folder.canonicalize()? == self.folder.canonicalize()? {
            return Ok(());
        }
        for name in App::FILES.iter().rev() {
            let mut copy = Output::new(&self.folder.join(name))?.draft()?;
            let copied =
                File::open(self.app.folder.join(name)).and_then(|mut file| io::copy(&mut file, &mut copy));
            copied.and_then(|_| copy.commit()).with_context(|| format!("cannot copy the app's {name}"))?;
        }
        Ok(())
    }

    /// `expect` adds what this run must have been. The receipt is kept whatever the verdict, since it may be checked
    /// with certificates that are not at hand.
    pub fn verify(&self, receipt: &str, expect: impl FnOnce(Policy) -> Policy) -> Result<Verified> {
        self.receipt.write(receipt.as_bytes())?;
        let evidence = Evidence::parse(receipt.as_bytes()).context("cannot read the receipt")?;
        self.verifier()?
            .verify(&evidence, &expect(self.policy()?))
            .map_err(|refusal| anyhow!("do not trust this run's output. {refusal}"))
    }

    pub fn verifier(&self) -> Result<Verifier> {
        Ok(self
            .root
            .iter()
            .try_fold(Verifier::new(SystemTime::now()), |verifier, root| verifier.trust_root(root))?)
    }

    pub fn policy(&self) -> Result<Policy> {
        Ok(Policy::parse(self.policy.as_bytes())?)
    }

    pub fn is_emulated(&self) -> bool {
        self.root.is_some()
    }

    /// The start of the command that verifies the receipt again.
    pub fn command(&self) -> String {
        let nsvsm = quote(&env::args_os().next().unwrap_or_else(|| "nsvsm".into()));
        let [receipt, policy, root] =
            [RECEIPT_FILE, POLICY_FILE, ROOT_FILE].map(|name| quote(self.folder.join(name).as_os_str()));
        let trust = if self.is_emulated() { format!(" --trust-root {root}") } else { String::new() };
        format!("{nsvsm} attest verify {receipt} --policy {policy}{trust}")
    }
}
