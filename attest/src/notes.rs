//! What a verdict left unchecked, and what evidence of its kind cannot prove.

use crate::policy::hides_ciphertext;
use crate::{Link, LinkKind, Product, Verified};
use container_abi::Statement;
use snp_abi::report::GuestPolicy;

impl Verified {
    /// What was not checked, and what evidence of this kind cannot prove, for people to read.
    pub fn notes(&self) -> Vec<String> {
        self.applicable_notes().map(|(_, text)| text.into()).collect()
    }

    /// The stable name of each of [`Verified::notes`], in the same order. `docs/reference/attestation.md` lists them.
    pub fn note_codes(&self) -> Vec<&'static str> {
        self.applicable_notes().map(|(code, _)| code).collect()
    }

    /// The code and the text of each note.
    pub(crate) fn applicable_notes(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let is_nested = matches!(self.links().last(), Some(Link::VmplGuest { .. }));
        let vm = self.innermost_vm();
        let is_keyed = matches!(vm, Link::KeyedGuest { .. });
        [
            note(
                self.gaps.identity,
                "any-measurement",
                "No measurement was expected of the leaf, so it may be any software.",
            ),
            note(
                self.gaps.host_data,
                "unchecked-host-data",
                "The leaf's host data was not compared. If the leaf is the container guest, it may run any app.",
            ),
            note(
                self.gaps.challenge,
                "any-challenge",
                "No report data was expected of the leaf, so this may be a replay.",
            ),
            note(
                self.gaps.bulletins,
                "any-tcb",
                "The firmware is not shown to have the fixes of AMD's bulletins, so the host may break in.",
            ),
            note(
                !self.is_amd_rooted() && !self.gaps.has_own_floor,
                "no-tcb-floor",
                "AMD's TCB floors do not apply under this root, and the policy sets none.",
            ),
            note(
                self.gaps.unlisted_processor,
                "own-tcb-floor",
                "AMD's bulletins give no full floor for this processor, so the policy's own stands in.",
            ),
            note(
                Product::is_unknown(self.links()[0].report()),
                "unknown-processor",
                "The report's processor is unknown. The product is that of its certificates.",
            ),
            note(!self.authentic.revocation_checked, "no-revocation-list", "No revocation list was given."),
            note(
                self.leaf().vmpl > 3,
                "host-requested",
                "The host asked for this report, so the guest did not choose its data.",
            ),
            note(
                !is_nested && (1..=3).contains(&self.leaf().vmpl),
                "not-vmpl0",
                "The report is not for VMPL0. Under an SVSM, its measurement names that SVSM and not who asked.",
            ),
            note(
                LinkKind::of(&self.links()[0]) == LinkKind::AzureReport,
                "paravisor",
                "The challenge is in Azure's claims, which mean nothing unless the measurement is its paravisor's.",
            ),
            note(
                is_nested && !hides_ciphertext(vm.report()),
                "visible-ciphertext",
                "The guest shares L1's memory key and ciphertext is visible: L1 and the host together can \
                 test guesses at its memory.",
            ),
            note(
                is_nested,
                "memory-map",
                "The guest must stay inside its measured memory map: L1 can plant pages outside it.",
            ),
            note(
                is_nested,
                "guest-reaches-host",
                "Only private memory is protected from the guest: it can speak to the host itself.",
            ),
            note(
                vm.nonce().is_some() && !is_nested && self.boot().is_none(),
                "l1-kernel",
                "L1's kernel is not measured unless the image carries kernel hashes that OVMF enforces. \
                 Its ACPI tables never are.",
            ),
            note(
                self.boot().is_some() && !self.gaps.pins_kernel,
                "unpinned-boot",
                "The policy does not pin the boot, so L1 may run anything. Its first program could have made up all that \
                 was measured after it.",
            ),
            note(
                self.boot().is_some() && !self.gaps.pins_acpi,
                "unpinned-acpi",
                "L1's kernel runs the host's ACPI code, which is measured in PCR 1. The policy does not pin that.",
            ),
            note(
                is_keyed,
                "keyed-not-contained",
                "A keyed link proves mutual endorsement on one chip, not containment.",
            ),
            note(
                is_keyed && vm.nonce().is_none(),
                "keyed-kernel",
                "A keyed guest's kernel and ACPI tables are measured only if its image holds them.",
            ),
        ]
        .into_iter()
        .chain(self.container_notes())
        .flatten()
    }

    fn container_notes(&self) -> Vec<Option<(&'static str, &'static str)>> {
        let Some((initdata, statement)) = self.container() else { return Vec::new() };
        let description = initdata.description();
        let is_connected = description.network || !description.ports.is_empty();
        vec![
            note(
                self.gaps.app,
                "any-host-data",
                "No app was expected, so it may be anybody's, and the image's digest is only its builder's word.",
            ),
            note(
                self.leaf().policy.contains(GuestPolicy::DEBUG),
                "container-debug",
                "The guest allows debugging, so L1 can feed it and see anything, and can forge its statement.",
            ),
            note(self.gaps.input, "input-not-compared", "Standard input was not compared with yours."),
            note(self.gaps.output, "output-not-compared", "Standard output was not compared with yours."),
            note(self.gaps.errors, "errors-not-compared", "Standard error was not compared with yours."),
            note(
                !description.shows_output() && matches!(statement, Statement::Receipt(_)),
                "output-hidden",
                "The app has secrets and shows no output, so its receipt has both outputs as empty.",
            ),
            note(
                description.secrets.is_some() && matches!(statement, Statement::Receipt(_)),
                "secrets-not-in-receipt",
                "What the app's broker gave it is not in the receipt, and may have changed the output.",
            ),
            note(
                is_connected && matches!(statement, Statement::Receipt(_)),
                "network-not-in-receipt",
                "What L1 fed the app through its ports or its network is not in the receipt, and may have \
                 changed the output.",
            ),
        ]
    }
}

fn note(applies: bool, code: &'static str, text: &'static str) -> Option<(&'static str, &'static str)> {
    applies.then_some((code, text))
}
