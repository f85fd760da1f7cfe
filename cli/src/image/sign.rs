//! `nsvsm image sign`.

mod keys;

use super::{LaunchOptions, build};
use crate::failure::{Failure, OrBadInput, Outcome, bad_input};
use crate::files::{self, Output};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::{ArgGroup, Args};
use igvm_images::{DEFAULT_POLICY, Identity, OwnerKey, Plan, Signer, is_igvm};
use keys::Keys;
use snp_abi::report::GuestPolicy;
use snp_abi::sealing::SecurityVersions;
use std::path::PathBuf;
use zerocopy::IntoBytes;

#[derive(Args)]
#[command(group = ArgGroup::new("export").multiple(true).conflicts_with("output"))]
pub struct Arguments {
    /// An IGVM file or a plain OVMF, or - for standard input.
    file: PathBuf,
    #[command(flatten)]
    keys: Keys,
    /// FAMILY_ID of the guest's reports, 32 hex digits [default: zero].
    #[arg(long, value_name = "HEX", value_parser = text::hex::<16>)]
    family_id: Option<[u8; 16]>,
    /// IMAGE_ID of the guest's reports, 32 hex digits [default: zero].
    #[arg(long, value_name = "HEX", value_parser = text::hex::<16>)]
    image_id: Option<[u8; 16]>,
    /// GUEST_SVN of the guest's reports.
    #[arg(long, value_name = "N", default_value_t = 0)]
    svn: u32,
    /// For a plain OVMF: the guest policy in hex [default: 0x30000].
    #[arg(long, value_name = "POLICY", value_parser = build::policy)]
    policy: Option<GuestPolicy>,
    /// Where to write the signed IGVM file, which may be the input, or for a plain OVMF the properties of QEMU's sev-snp-guest. - is standard output.
    #[arg(short, long, value_name = "FILE", required_unless_present = "export")]
    output: Option<PathBuf>,
    /// Signs nothing, and writes the bytes that the ID key is to sign elsewhere.
    #[arg(long, value_name = "FILE", group = "export", conflicts_with = "signature")]
    export_block: Option<PathBuf>,
    /// Signs nothing, and writes the bytes that the author key is to sign elsewhere.
    #[arg(
        long,
        value_name = "FILE",
        group = "export",
        requires = "author_key",
        conflicts_with = "author_signature"
    )]
    export_id_key: Option<PathBuf>,
    #[command(flatten)]
    launch: LaunchOptions,
}

enum Image {
    Igvm(Vec<u8>),
    Ovmf(Box<Plan>),
}

pub fn run(arguments: &Arguments) -> Outcome {
    let open = |path: &Option<PathBuf>| path.as_deref().map(Output::new).transpose();
    let output = open(&arguments.output)?;
    let exports = [open(&arguments.export_block)?, open(&arguments.export_id_key)?];
    let image = arguments.image()?;
    let signer = arguments.signer()?;
    match output {
        Some(output) => output.write(&arguments.sign(&signer, image)?)?,
        None => {
            let Identity { block, auth, .. } = arguments.unsigned(&signer, image)?;
            let wanted = exports.iter().zip([block.as_bytes(), auth.id_key.as_bytes()]);
            let wanted = wanted.filter_map(|(output, bytes)| Some((output.as_ref()?, bytes)));
            files::write_all(&Vec::from_iter(wanted))?;
        }
    }
    if arguments.svn > SecurityVersions::MAX.into() {
        eprintln!(
            "note: with a security version above {}, derived keys stay bound to the digest, so \
             sealed data will not survive an update",
            SecurityVersions::MAX
        );
    }
    Ok(())
}

impl Arguments {
    fn image(&self) -> Result<Image, Failure> {
        // Only a signed IGVM file can take its input's place.
        let file = files::read_to_replace(&self.file, |file| self.output.is_some() && is_igvm(file))?;
        if !is_igvm(&file) {
            let mut plan = self.launch.predict(&self.file, &file)?;
            plan.policy = self.policy.unwrap_or(DEFAULT_POLICY);
            return Ok(Image::Ovmf(Box::new(plan)));
        }
        if self.policy.is_some() {
            return bad_input("--policy is for a plain OVMF: an IGVM file gets its policy when it is built");
        }
        self.launch.check(&[(&self.file, &file)])?;
        Ok(Image::Igvm(file))
    }

    fn signer(&self) -> Result<Signer<Box<dyn OwnerKey>>, Failure> {
        let mut signer = self.keys.open(self.output.is_none())?;
        signer.family_id = self.family_id.unwrap_or_default();
        signer.image_id = self.image_id.unwrap_or_default();
        signer.guest_svn = self.svn;
        signer.zero_pages = self.launch.loader.zero_pages;
        signer.loader = self.launch.loader.loader;
        Ok(signer)
    }

    fn sign(&self, signer: &Signer<impl OwnerKey>, image: Image) -> Result<Vec<u8>, Failure> {
        match image {
            Image::Ovmf(plan) => {
                Ok(properties(&signer.sign_launch(&plan).or_cannot("sign", &self.file)?).into())
            }
            Image::Igvm(file) => {
                let signed = signer.sign(&file).or_cannot("sign", &self.file)?;
                drop(file);
                // An ID block holds one digest, so the user must learn if the file has two.
                self.launch.predict(&self.file, &signed)?;
                Ok(signed)
            }
        }
    }

    fn unsigned(&self, signer: &Signer<impl OwnerKey>, image: Image) -> Result<Identity, Failure> {
        Ok(signer.unsigned(&match image {
            Image::Ovmf(plan) => *plan,
            Image::Igvm(file) => {
                self.launch.predict(&self.file, &signer.blank(&file).or_cannot("use", &self.file)?)?
            }
        }))
    }
}

/// For QEMU's `-object sev-snp-guest`. The launch fails with any other policy, so that is among them.
fn properties(identity: &Identity) -> String {
    let [block, auth] =
        [identity.block.as_bytes(), identity.auth.as_bytes()].map(|bytes| STANDARD.encode(bytes));
    let author = if identity.has_author_key { ",author-key-enabled=on" } else { "" };
    format!("policy={:#x},id-block={block},id-auth={auth}{author}\n", identity.block.policy.0)
}
