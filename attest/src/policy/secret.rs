//! What a guest must be before a secret is encrypted to its key. A wrong verdict can be taken back and a secret cannot,
//! so the waivers that let anybody's guest pass do not hold here.

use super::Policy;
use super::container::Purpose;
use super::file::Level;
use crate::refusal::{Check, Findings};
use crate::verified::Gaps;
use crate::{InputError, Link};
use evidence::Container;
use evidence::input::bail;
use snp_abi::report::GuestPolicy;

impl Policy {
    /// Demands a guest that may be given secrets, and that attests `binding` as the hash of a key of its own.
    #[must_use]
    pub fn expect_key(self, binding: [u8; 64]) -> Self {
        self.with_purpose(Purpose::Key).expect_report_data(binding)
    }

    /// Lets a secret go to an app whose standard input L1 feeds.
    #[must_use]
    pub fn allow_stdin(mut self) -> Self {
        self.leaf.allow_stdin = true;
        self
    }

    /// Says what makes the policy unfit to guard a secret, before any guest has asked.
    pub fn check_for_secrets(&self) -> Result<(), InputError> {
        let Some(last) = self.levels.last() else { bail!("it has no [[level]], so it names no guest") };
        let waivers = [
            ("allow_debug", last.allow_debug),
            ("allow_migration_agent", last.allow_migration_agent),
            ("any_measurement", last.any_measurement),
            ("any_host_data", last.any_host_data),
        ];
        if let Some((key, _)) = waivers.iter().find(|(_, is_set)| *is_set) {
            bail!("with `{key}`, it would let anybody read the secret");
        } else if last.report_data.is_some() || last.nonce.is_some() {
            bail!("it pins a challenge, and the broker makes a fresh one for each guest");
        } else if !last.container && !last.trust_guest_key {
            bail!(
                "its last level is no container, and another guest may attest a key that L1 gave it. If this one \
                 attests only keys that it made, add `trust_guest_key = true`"
            );
        }
        Ok(())
    }

    pub(super) fn check_recipient(
        &self,
        level: &Level,
        leaf: &Link,
        container: Option<&Container>,
        gaps: &Gaps,
        findings: &mut Findings,
    ) {
        let Purpose::Key = self.leaf.purpose else { return };
        let report = leaf.report();
        let stand_in = match leaf {
            _ if leaf.is_svsm() => Some("an SVSM, which attests whatever the VM under it asks".into()),
            Link::Report { claims: Some(_), .. } => Some("Azure's paravisor, which any VM has".into()),
            Link::VmplGuest { .. } => None,
            _ => (report.vmpl != 0)
                .then(|| format!("VMPL {}, which the measurement does not cover", report.vmpl)),
        };
        if let Some(found) = stand_in {
            findings.fail(Check::SecretToL1, "a guest that is measured itself", found);
        }
        if gaps.identity || gaps.app {
            findings.fail(Check::SecretWaiver, "a guest and an app that the policy names", "a waiver");
        }
        // The host chooses the agent, and can then read the guest as if it debugged it.
        for (flag, is_waived, key) in [
            (GuestPolicy::DEBUG, level.allow_debug || self.leaf.allow_debug, "allow_debug"),
            (GuestPolicy::MIGRATION_AGENT, level.allow_migration_agent, "allow_migration_agent"),
        ] {
            if report.policy.contains(flag) && is_waived {
                findings.fail(Check::SecretWaiver, "a guest that nobody else can read", key);
            }
        }
        let takes_input = container.is_some_and(|container| container.initdata.description().stdin);
        if takes_input && !level.allow_stdin && !self.leaf.allow_stdin {
            findings.fail(Check::Stdin, "an app without --stdin", "one with it");
        }
        if container.is_none() && !level.trust_guest_key {
            findings.fail(Check::GuestKey, "a container", "another guest");
        }
    }
}
