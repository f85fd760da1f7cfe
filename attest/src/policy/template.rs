//! Writing a policy file from a description of each level.

use super::file::VERSION;
use super::platform::{MITIGATIONS_SINCE, has_alias_check};
use super::required::{author_key, is_signed};
use super::{BootPins, Policy};
use crate::product::Tcb;
use crate::{Evidence, Link, LinkKind, Measurement, Product};
use snp_abi::report::AttestationReport;

/// What one level of a written policy expects. Start from [`Expected::new`] or [`Expected::like`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expected {
    /// The launch digest.
    pub measurement: Measurement,
    /// Who signed the image. `None` demands that nobody did.
    pub signer: Option<ImageSigner>,
    /// HOST_DATA, if only one value will do.
    pub host_data: Option<[u8; 32]>,
    /// Writes `container`: the image is the container guest, and `host_data` names its app.
    pub container: bool,
    /// The least strict guest policy that will do. No digest covers it, and the launcher chooses it.
    pub guest_policy: Option<u64>,
    /// Writes `allow_debug`.
    pub allow_debug: bool,
    /// Writes `allow_stdin`.
    pub allow_stdin: bool,
    /// Writes `allow_visible_ciphertext`.
    pub allow_visible_ciphertext: bool,
    /// Writes the waiver `any_tcb`.
    pub any_tcb: bool,
    /// What L1 must have booted, if the level is an SVSM with a TPM.
    pub boot: Option<BootPins>,
    kinds: Vec<LinkKind>,
    vmpls: Vec<u32>,
    /// The processors that a known report may be from, and its firmware.
    platform: Option<(Vec<Product>, Tcb)>,
    /// The launch and the current mitigation vector of a known report.
    mitigations: Option<(u64, u64)>,
    alias_check: bool,
}

/// What an image's ID block puts into its reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSigner {
    /// ID_KEY_DIGEST.
    pub id_key: [u8; 48],
    /// AUTHOR_KEY_DIGEST, if an author key certifies the ID key.
    pub author_key: Option<[u8; 48]>,
    /// FAMILY_ID.
    pub family_id: [u8; 16],
    /// IMAGE_ID.
    pub image_id: [u8; 16],
    /// GUEST_SVN, which becomes the least security version.
    pub guest_svn: u32,
}

impl ImageSigner {
    fn of(report: &AttestationReport) -> Option<Self> {
        is_signed(report).then(|| Self {
            id_key: report.id_key_digest,
            author_key: author_key(report),
            family_id: report.family_id,
            image_id: report.image_id,
            guest_svn: report.guest_svn,
        })
    }
}

impl Expected {
    /// A link of this kind, at the VMPL that the measured code itself runs at.
    ///
    /// Naming [`LinkKind::KeyedGuest`] writes `allow_keyed`, so it must be the relying party's choice.
    pub fn new(kind: LinkKind, measurement: Measurement) -> Self {
        Self {
            measurement,
            signer: None,
            host_data: None,
            container: false,
            guest_policy: None,
            allow_debug: false,
            allow_stdin: false,
            allow_visible_ciphertext: false,
            any_tcb: false,
            boot: None,
            kinds: vec![kind],
            // The SVSM gives a guest whichever VMPL below L1's is free.
            vmpls: if kind == LinkKind::VmplGuest { vec![2, 3] } else { vec![0] },
            platform: None,
            mitigations: None,
            alias_check: false,
        }
    }

    /// One level for each link of evidence that the caller knows to be good: the same software, on the same
    /// product, with no older firmware. Nothing in the evidence is checked, and it sets no waiver.
    pub fn like(evidence: &Evidence) -> Vec<Self> {
        let level = |link: &Link| {
            let report = link.report();
            let mut level = Self::new(LinkKind::of(link), report.measurement);
            level.signer = ImageSigner::of(report);
            level.host_data = Some(report.host_data);
            level.guest_policy = Some(report.policy.0);
            if LinkKind::of(link) != LinkKind::VmplGuest && report.vmpl <= 3 {
                level.vmpls = vec![report.vmpl];
            }
            level
        };
        let mut levels: Vec<_> = evidence.links().iter().map(level).collect();
        levels[evidence.links().len() - 1].container = evidence.container().is_some();
        let hardware = evidence.links()[0].report();
        let products = Product::candidates(hardware);
        levels[0].platform =
            products.first().map(|product| product.lowest_tcb(hardware)).map(|tcb| (products, tcb));
        levels[0].mitigations = (hardware.version >= MITIGATIONS_SINCE)
            .then_some((hardware.launch_mit_vector, hardware.current_mit_vector));
        levels[0].alias_check = has_alias_check(hardware);
        levels
    }

    /// Whether the level accepts a `keyed` guest.
    pub fn is_keyed(&self) -> bool {
        self.kinds.contains(&LinkKind::KeyedGuest)
    }

    /// Whether the signer's ids tell this image from the signer's others, as far as `levels` show.
    fn has_own_id(&self, levels: &[Self]) -> bool {
        let id = |level: &Self| level.signer.map_or([0; 16], |signer| signer.image_id);
        id(self) != [0; 16]
            && levels.iter().all(|other| other.measurement == self.measurement || id(other) != id(self))
    }

    fn lines(&self, levels: &[Self]) -> Vec<String> {
        let mut lines = vec![
            "[[level]]".into(),
            format!("kinds = {:?}", self.kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>()),
            format!("vmpl = {:?}", self.vmpls),
            hex_list("measurements", &self.measurement),
        ];
        lines.extend(self.host_data.map(|data| hex_list("host_data", &data)));
        lines.extend(self.guest_policy.map(|policy| format!("guest_policy = {policy:#x}")));
        if let Some(signer) = &self.signer {
            lines.push(match self.has_own_id(levels) {
                true => "# To accept the signer's later versions too, delete `measurements`.".into(),
                false => {
                    "# Keep `measurements`: the image was signed without an --image-id of its own.".into()
                }
            });
            lines.push(hex_list("id_keys", &signer.id_key));
            lines.push(hex_list("author_keys", &signer.author_key.unwrap_or([0; 48])));
            lines.push(hex_list("family_ids", &signer.family_id));
            lines.push(hex_list("image_ids", &signer.image_id));
            lines.push(format!("min_guest_svn = {}", signer.guest_svn));
        } else {
            lines.push("# Unsigned. Whoever signs an image has a hold on the keys that it derives.".into());
            lines.push(hex_list("id_keys", &[0; 48]));
        }
        if let Some((products, tcb)) = &self.platform {
            let floors: Vec<_> = tcb.0.iter().map(|(part, svn)| format!("{part} = {svn}")).collect();
            lines.push(format!(
                "products = {:?}",
                products.iter().map(Product::to_string).collect::<Vec<_>>()
            ));
            lines.push(format!("min_tcb = {{ {} }}", floors.join(", ")));
        }
        if let Some((launch, current)) = self.mitigations {
            lines.push(format!("min_launch_mit_vector = {launch:#x}"));
            lines.push(format!("min_current_mit_vector = {current:#x}"));
        }
        let switches = [
            ("require_alias_check", self.alias_check),
            ("container", self.container),
            ("allow_keyed", self.is_keyed()),
            ("allow_debug", self.allow_debug),
            ("allow_stdin", self.allow_stdin),
            ("allow_visible_ciphertext", self.allow_visible_ciphertext),
            ("any_tcb", self.any_tcb),
        ];
        lines.extend(switches.iter().filter(|(_, is_on)| *is_on).map(|(key, _)| format!("{key} = true")));
        lines.extend(self.boot.iter().flat_map(BootPins::lines));
        lines
    }
}

fn hex_list(key: &str, bytes: &[u8]) -> String {
    format!("{key} = [\"{}\"]", hex::encode(bytes))
}

impl Policy {
    /// The text of a policy with these levels, from the hardware down.
    ///
    /// `challenge` is pinned in the last level only: the links above it may date from the guest's launch.
    pub fn write(levels: &[Expected], challenge: Option<&[u8; 64]>) -> String {
        let mut text = format!(
            "# What `nsvsm attest verify` accepts: one [[level]] for each link, from the hardware down.\n\
             version = {VERSION}\n"
        );
        for level in levels {
            text += &format!("\n{}\n", level.lines(levels).join("\n"));
        }
        text + &match challenge {
            Some(challenge) => format!("report_data = \"{}\"\n", hex::encode(challenge)),
            None => "# Give each fresh challenge with --report-data.\n".into(),
        }
    }

    /// [`Policy::write`] for unsigned images: one VM, or SVSMs and then a `vmpl` guest.
    pub fn template(measurements: &[Measurement], challenge: Option<&[u8; 64]>) -> String {
        Self::write(&chain(measurements), challenge)
    }
}

fn chain(measurements: &[Measurement]) -> Vec<Expected> {
    if let &[only] = measurements {
        let kinds = vec![LinkKind::Report, LinkKind::Anchor];
        return vec![Expected { kinds, ..Expected::new(LinkKind::Report, only) }];
    }
    // Only an SVSM has a level below it, and a nested one can only be keyed.
    let kind = |index| match index {
        0 => LinkKind::Anchor,
        _ if index + 1 == measurements.len() => LinkKind::VmplGuest,
        _ => LinkKind::KeyedGuest,
    };
    measurements.iter().enumerate().map(|(index, &digest)| Expected::new(kind(index), digest)).collect()
}
