//! A demo on both hosts, and the verdict on each one's chain.

use super::hosts::{Hosts, timed};
use super::record::{Answer, Ending, Root};
use anyhow::{Result, ensure};
use igvm_images::Plan;
use nsvsm_attest::{Check, Choices, Evidence, Policy, Refusal, Verifier, levels_of_images, request};
use std::io::Write;
use std::time::{Duration, SystemTime};
use vm::{Demo, Hardware, Job, Machine, Session, StockL1};

const TIMEOUT: Duration = Duration::from_secs(600);

struct Trial<'a> {
    hosts: &'a Hosts<'a>,
    l1: StockL1,
    job: Job,
    emulator_root: String,
    /// The digests and the challenge.
    policy: Policy,
    /// The same with the demands on a platform, which the emulator's root is spared.
    full_policy: Policy,
}

/// The emulator's and the host's answers.
pub fn ask(demo: Demo, hosts: &Hosts, log: &mut dyn Write) -> Result<[Answer; 2]> {
    let parts = hosts.parts;
    let nonce = request::random_nonce()?;
    let hardware = Hardware::with_svsm(hosts.qemu.clone(), hosts.encryption, parts)?;
    let image = demo.image(parts)?;
    let guest = Plan::from_igvm(&image)?;
    let policy = |choices| -> Result<_> {
        let levels = levels_of_images(&[hardware.plan(), &guest], choices)?;
        Ok(Policy::parse(Policy::write(&levels, Some(&nonce)).as_bytes())?)
    };
    let emulator_root = parts.emulator(hardware.plan().clone())?.root_pem();
    let l1 = StockL1::prepare(parts, &vm::this_program()?)?;
    let trial = Trial {
        hosts,
        job: demo.job(parts, &l1, image, &hex::encode(nonce))?,
        l1,
        emulator_root,
        policy: policy(Choices { any_tcb: true, allow_visible_ciphertext: true, ..Choices::default() })?,
        full_policy: policy(Choices::default())?,
    };
    let [emulator, host] = hosts.machines(hardware, demo.vcpus(false), Machine::DEFAULT_MEMORY)?;
    Ok([trial.answer(&emulator, log)?, trial.answer(&host, log)?])
}

impl Trial<'_> {
    fn answer(&self, machine: &Machine, log: &mut dyn Write) -> Result<Answer> {
        let mut evidence = Vec::new();
        let mut console = Vec::new();
        let mut session = Session::new(machine);
        session.timeout = Some(TIMEOUT);
        session.log = Box::new(&mut *log);
        let (status, otherwise) =
            timed(TIMEOUT, || session.run(&self.l1, &self.job, &mut evidence, &mut console));
        log.write_all(&console)?;
        let ending = if status.is_ok() { Ending::Failed } else { otherwise };
        let verdict = status.and_then(|status| {
            let last_words = artifacts::tool::tail(&console, 5);
            ensure!(status == 0, "launching the guest in L1 failed with status {status}:\n{last_words}");
            self.verdict(&Evidence::parse(&evidence)?)
        });
        Ok(verdict.unwrap_or_else(|error| Answer {
            detail: Some(format!("{error:#}")),
            ..Answer::new(ending, vec![])
        }))
    }

    /// A verifier that trusts only AMD's roots, with any certificates that the host has left out.
    fn verifier_for(&self, evidence: &Evidence) -> Result<Verifier> {
        let verifier = Verifier::new(SystemTime::now());
        let lacks_certificates =
            |refusal: Refusal| refusal.has(Check::MissingCertificate) || refusal.has(Check::MissingIssuer);
        if self.hosts.qemu.is_emulator() || !verifier.authenticate(evidence).is_err_and(lacks_certificates) {
            return Ok(verifier);
        }
        let fetched = self.hosts.key_service.fetch(evidence)?;
        let verifier =
            fetched.vcek.iter().try_fold(verifier, |verifier, vcek| verifier.certificates(vcek))?;
        Ok(verifier.certificates(&fetched.chain)?.revocation_list(&fetched.crl)?)
    }

    fn verdict(&self, evidence: &Evidence) -> Result<Answer> {
        let for_emulator = Verifier::new(SystemTime::now()).trust_root(self.emulator_root.as_bytes())?;
        let for_amd = Verifier::new(SystemTime::now());
        let is_emulated =
            for_emulator.authenticate(evidence).is_ok() && for_amd.authenticate(evidence).is_err();
        let (verifier, root) = if is_emulated {
            (for_emulator, Root::Emulator)
        } else {
            (self.verifier_for(evidence)?, Root::Amd)
        };
        let root = verifier.authenticate(evidence).is_ok().then_some(root);
        let answer = match verifier.verify(evidence, &self.policy) {
            Ok(verified) => {
                let digests = verified.links().iter().map(|link| hex::encode(link.report().measurement));
                let results =
                    digests.enumerate().map(|(link, digest)| format!("link {link} is verified as {digest}"));
                let lacks = verifier.verify(evidence, &self.full_policy).err();
                let detail = lacks.map(|refusal| format!("Without waivers: {refusal}"));
                Answer { detail, ..Answer::new(Ending::Finished, results.collect()) }
            }
            Err(refusal) => {
                let failures = refusal.failures().iter();
                let results =
                    failures.map(|failure| format!("link {} fails {}", failure.link, failure.check.id()));
                Answer { detail: Some(refusal.to_string()), ..Answer::new(Ending::Failed, results.collect()) }
            }
        };
        Ok(Answer { root, ..answer })
    }
}
