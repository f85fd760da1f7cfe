//! Why evidence was refused.

macro_rules! checks {
    ($($name:ident $id:literal $summary:literal,)*) => {
        /// One way for evidence to fail.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Check {
            $(#[doc = concat!("`", $id, "`: ", $summary, ".")] $name,)*
        }

        impl Check {
            /// Every check.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The stable name that the output uses.
            pub fn id(self) -> &'static str {
                match self { $(Self::$name => $id,)* }
            }

            /// What went wrong, in a few words.
            pub fn summary(self) -> &'static str {
                match self { $(Self::$name => $summary,)* }
            }
        }
    };
}

checks! {
    LinkOrder "link-order" "the links are out of order",
    MissingAnchor "missing-anchor" "a nested guest's report has no anchor before it",
    ExtraLink "extra-link" "a link follows one that cannot vouch for it",
    ReportVersion "report-version" "the report's version is too old",
    SignatureAlgorithm "signature-algorithm" "the report names an unknown signature algorithm",
    SignaturePadding "signature-padding" "the report's signature has padding or reserved bytes set",
    Unsigned "unsigned" "the report says that no chip key signed it",
    ReportSignature "report-signature" "the report was changed, or the certificate is for another key",
    MissingCertificate "missing-certificate" "the certificate of the report's signing key is missing",
    CertificateFormat "certificate-format" "a certificate is malformed",
    MissingIssuer "missing-issuer" "the certificate of an issuer is missing",
    CertificateSignature "certificate-signature" "a certificate was changed, or its issuer did not sign it",
    NotAnAuthority "not-an-authority" "a certificate was issued by a key that may not issue any",
    PathLength "path-length" "the certificates do not run from a root through one intermediate",
    UntrustedRoot "untrusted-root" "the root is not AMD's and was not named as trusted",
    StrayCertificate "stray-certificate" "the evidence carries a changed or foreign certificate",
    Expired "certificate-expired" "a certificate has expired",
    NotYetValid "certificate-not-yet-valid" "a certificate is not valid yet",
    KeyKind "key-kind" "the report and its certificates disagree on VCEK or VLEK",
    ProductMismatch "product-mismatch" "the certificates are not for this processor",
    TcbMismatch "tcb-mismatch" "the certificate is for another TCB than the reported one",
    ChipIdMissing "chip-id-missing" "the VCEK certificate names no chip",
    ChipIdMismatch "chip-id-mismatch" "the certificate is for another chip",
    CrlIssuer "crl-issuer" "no revocation list is from this root",
    CrlSignature "crl-signature" "the revocation list was changed, or the root did not sign it",
    CrlStale "crl-stale" "the revocation list is stale",
    CrlNotYetValid "crl-not-yet-valid" "the revocation list was issued after the time of verification",
    Revoked "revoked" "a certificate is revoked",
    ClaimsHash "claims-hash" "the report does not vouch for the HCL claims",
    AnchorVmpl "anchor-vmpl" "the anchor was not requested at VMPL0",
    AnchorBinding "anchor-binding" "the anchor's report is not over this nonce and manifest",
    Manifest "manifest" "the anchor's manifest is malformed",
    GuestVmpl "guest-vmpl" "a nested guest's report claims a VMPL that it cannot have",
    OtherBoot "other-boot" "the nested guest's report is from another boot or another SVSM",
    GuestSignature "guest-signature" "the nested guest's report was changed after it was signed",
    EndorsementSignature "endorsement-signature" "the endorsement was changed, or is from another SVSM",
    EndorsementMismatch "endorsement-mismatch" "the endorsement is of another guest",
    OtherChip "other-chip" "the keyed guest is not shown to run on the anchor's chip",
    ParentBinding "parent-binding" "the keyed guest did not bind its parent's key and this data",
    ContainerLeaf "container-leaf" "the last link cannot be a container's",
    InitdataBinding "initdata-binding" "the app's description was changed, or is another guest's",
    StatementBinding "statement-binding" "the receipt or the workload's data was changed, or is another run's",
    TpmLink "tpm-link" "the evidence has a quote, and no SVSM to vouch for its TPM",
    TpmOtherVm "tpm-other-vm" "the TPM's key is vouched for by another VM",
    TpmReport "tpm-report" "the report on the TPM's key was changed, or another chip key signed it",
    TpmVmpl "tpm-vmpl" "the report on the TPM's key was not requested at VMPL0",
    TpmBinding "tpm-binding" "the report on the TPM's key is not over this nonce and manifest",
    TpmManifest "tpm-manifest" "the manifest of the TPM's key is malformed",
    QuoteFormat "quote-format" "the quote is malformed, or is something else that the key signed",
    OtherTpm "other-tpm" "the quote is from another TPM or another boot",
    QuoteSignature "quote-signature" "the quote was changed after it was signed",
    QuoteNonce "quote-nonce" "the quote is over another nonce",
    PcrDigest "pcr-digest" "the PCRs' values are not the quoted ones",
    LogFormat "log-format" "the event log is malformed",
    LogReplay "log-replay" "the event log was edited, or lacks events",
    LogData "log-data" "an event's data was edited",
    Depth "depth" "the evidence has too few or too many levels",
    Keyed "keyed" "the guest is a keyed one, which need not run inside its parent's VM",
    UnpinnedSvsm "unpinned-svsm" "the policy does not say which SVSM to trust",
    NoIdentity "no-identity" "nothing says which software to expect, so any would pass",
    UnpinnedContainer "unpinned-container" "the policy does not say which guest to trust for a container's statement",
    NoHostData "no-host-data" "nothing says which app to expect, so anybody's would pass",
    UnpinnedSigner "unpinned-signer" "both images are signed, so their signers can read what the guest seals",
    NoChallenge "no-challenge" "nothing says which challenge to expect, so a replay would pass",
    VulnerableTcb "vulnerable-tcb" "the firmware has flaws that AMD has published and fixed",
    UnknownTcb "unknown-tcb" "no TCB floor is known for this processor",
    VisibleCiphertext "visible-ciphertext" "L1 and the host together can test guesses at the guest's memory",
    LinkKind "link-kind" "the link is of another kind",
    Measurement "measurement" "the launch measurement is not an expected one",
    Nonce "nonce" "the anchor is over another nonce",
    ReportData "report-data" "the report is over other data",
    HostData "host-data" "the host data is not an expected one",
    Vmpl "vmpl" "the report's VMPL is not allowed",
    HostRequested "host-requested" "the host asked for this report, not the guest",
    Debug "debug" "the guest allows debugging, so its host can read and change it",
    MigrationAgent "migration-agent" "the guest allows a migration agent",
    GuestPolicy "guest-policy" "the guest was launched under a weaker guest policy",
    Smt "smt" "simultaneous multithreading is allowed or on",
    CiphertextHiding "ciphertext-hiding" "the guest does not demand ciphertext hiding",
    TcbFloor "tcb-floor" "the firmware is older than the policy allows",
    Mitigations "mitigations" "the firmware is not shown to have the mitigations that the policy demands",
    AliasCheck "alias-check" "the firmware is not shown to have checked the memory for aliases",
    Provider "provider" "the report is not signed with the VLEK of an expected provider",
    ReferenceValues "reference-values" "the report matches none of the CoRIM's reference values",
    PolicyPeriod "policy-period" "the CoRIM has expired, or is not valid yet",
    GuestSvn "guest-svn" "the guest's security version is too low",
    IdKey "id-key" "the ID key is not an expected one",
    AuthorKey "author-key" "the author key is not an expected one",
    FamilyId "family-id" "the signed image's family is not an expected one",
    ImageId "image-id" "the signed image's id is not an expected one",
    ChipId "chip-id" "the chip is not an expected one",
    ChipIdMasked "chip-id-masked" "the host has masked the chip id",
    Product "product" "the processor is not an allowed one",
    NoQuote "no-quote" "the policy says what L1 must have booted, and the evidence does not show that",
    FirmwareDriver "firmware-driver" "the firmware ran a driver or an option ROM that is not pinned",
    BootPath "boot-path" "the firmware found L1's kernel in another way",
    BootLoader "boot-loader" "other programs ran before L1's kernel",
    Kernel "kernel" "L1's kernel is not an expected one",
    CommandLine "command-line" "L1's command line is not an expected one",
    Initrd "initrd" "L1's initrd is not an expected one",
    LaterEvents "later-events" "more was measured than a direct boot measures",
    SecureBoot "secure-boot" "L1 booted without Secure Boot",
    Pcr "pcr" "a PCR does not have an expected value",
    NoContainer "no-container" "the policy is for a container, and the evidence lacks a container's part",
    UnexpectedContainer "unexpected-container" "the evidence claims to be a container's, and the policy is for another guest",
    NoReceipt "no-receipt" "a receipt was expected, and this is none",
    UnexpectedReceipt "unexpected-receipt" "this is a receipt, and none was expected",
    Input "input" "the run had another standard input",
    Output "output" "the run had another standard output",
    Errors "errors" "the run had another standard error",
    Status "status" "the run ended with another exit status",
    Purpose "purpose" "the container's init attested this for another purpose",
    ChannelKey "channel-key" "the TLS key is not the guest's, so the connection ends elsewhere",
    ChannelPort "channel-port" "the connection is not shown to lead to the expected port of the workload",
    SecretToL1 "secret-to-l1" "the evidence does not say what software holds the key",
    SecretWaiver "secret-waiver" "no waiver of the guest's identity or privacy holds for a secret",
    GuestKey "guest-key" "the guest is no container, so it may attest a key that L1 gave it",
    Stdin "stdin" "L1 feeds the app's standard input, and so can ask it anything",
}

impl Check {
    /// What to add or change, where the failure is that something was never asked or never allowed.
    pub fn remedy(self) -> Option<&'static str> {
        Some(match self {
            Self::UntrustedRoot => {
                "add --trust-root FILE only if this is your own emulator's root or test root; never name one \
                 that came with the evidence, since whoever holds its key can forge any"
            }
            Self::UnpinnedSvsm => {
                "add --policy with `measurements` in this link's level; `nsvsm attest policy` writes one"
            }
            Self::NoIdentity => {
                "add --measurement HEX, or --policy with `measurements` or with `id_keys` and \
                 `min_guest_svn`; --any-measurement waives this"
            }
            Self::UnpinnedContainer | Self::UnexpectedContainer => {
                "add --policy with the container guest's `measurements` and `container = true` in the last \
                 level; `nsvsm attest policy SVSM APP` writes one"
            }
            Self::NoHostData => {
                "add the app's `host_data` to the policy's last level, as `nsvsm attest policy SVSM APP` does; \
                 --any-host-data waives this"
            }
            Self::UnexpectedReceipt => {
                "if you asked for a receipt, add --input FILE and --output FILE, or at least --status 0"
            }
            Self::NoQuote => "have L1 run `nsvsm attest request --tpm`, under an image with a TPM",
            Self::ChannelPort => "add --port N with the workload's port that you mean",
            Self::GuestKey => {
                "add `trust_guest_key = true` to the policy's last level, only if that guest attests no bytes \
                 but the hash of a key that it made"
            }
            Self::Stdin => {
                "add `allow_stdin = true` to the policy's last level, only if no input can make the workload \
                 reveal the secret"
            }
            Self::Status => "add --status N only if you expect the run to have ended so",
            Self::UnpinnedSigner => {
                "add `author_keys` to this link's level, or `id_keys` if the image has no author key; \
                 `nsvsm attest policy` writes them"
            }
            Self::NoChallenge => {
                "add --report-data HEX with the challenge that you sent; --any-challenge waives this"
            }
            Self::VulnerableTcb => {
                "have the host update and commit its firmware, then launch again; --any-tcb waives this, \
                 and leaves any `min_tcb` in force"
            }
            Self::UnknownTcb => {
                "set those in `min_tcb` in the policy's first level, from AMD's bulletins; --any-tcb waives \
                 this"
            }
            Self::VisibleCiphertext => {
                "use a host that hides ciphertext, or a keyed guest, which has a memory key of its own; \
                 `allow_visible_ciphertext = true` in the policy waives this"
            }
            _ => return None,
        })
    }
}

/// A check that failed, with what it wanted and what it saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedCheck {
    /// Which check.
    pub check: Check,
    /// The index of the link, from 0 at the hardware.
    pub link: usize,
    /// For people. The wording may change.
    pub expected: String,
    /// For people. The wording may change.
    pub found: String,
}

/// Every check that failed in one step of verification. There is at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    authentic: bool,
    failures: Vec<FailedCheck>,
}

impl Refusal {
    /// The failures, in the order of the links.
    pub fn failures(&self) -> &[FailedCheck] {
        &self.failures
    }

    /// Whether every signature held, so that only the policy stood in the way.
    pub fn is_authentic(&self) -> bool {
        self.authentic
    }

    /// Whether `check` failed on any link.
    pub fn has(&self, check: Check) -> bool {
        self.failures.iter().any(|failure| failure.check == check)
    }
}

/// The failures so far.
#[derive(Default)]
pub(crate) struct Findings {
    /// The link that new failures belong to.
    pub link: usize,
    authentic: bool,
    failures: Vec<FailedCheck>,
}

impl Findings {
    /// For the second step, when every signature has held.
    pub fn of_authentic() -> Self {
        Self { authentic: true, ..Self::default() }
    }

    pub fn fail(&mut self, check: Check, expected: impl ToString, found: impl ToString) {
        let link = self.link;
        self.failures.push(FailedCheck {
            check,
            link,
            expected: expected.to_string(),
            found: found.to_string(),
        });
    }

    pub fn count(&self) -> usize {
        self.failures.len()
    }

    /// Tries each candidate apart, and keeps the result and the failures of the one that fails least.
    pub fn best_of<C, T>(
        &mut self,
        candidates: impl IntoIterator<Item = C>,
        mut attempt: impl FnMut(C, &mut Self) -> Option<T>,
    ) -> Option<T> {
        let attempts = candidates.into_iter().map(|candidate| {
            let mut findings = Self { link: self.link, ..Self::default() };
            (attempt(candidate, &mut findings), findings)
        });
        let (result, findings) = attempts.min_by_key(|(result, found)| (result.is_none(), found.count()))?;
        self.failures.extend(findings.failures);
        result
    }

    /// `value`, if nothing failed. Whoever has no value has recorded why.
    pub fn conclude<T>(mut self, value: Option<T>) -> Result<T, Refusal> {
        self.failures.sort_by_key(|failure| failure.link);
        value
            .filter(|_| self.failures.is_empty())
            .ok_or(Refusal { authentic: self.authentic, failures: self.failures })
    }
}
