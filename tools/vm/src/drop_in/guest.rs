//! `-object sev-snp-guest`: what the host tells the AMD-SP about a launch.

use super::syntax::Properties;
use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use igvm_images::{DEFAULT_POLICY, Identity, Plan};
use snp_abi::id_block::{IdAuth, IdBlock};
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::SevFeatures;
use std::path::PathBuf;
use zerocopy::FromBytes;

/// The properties of `sev-snp-guest`. Those that are not given are zero.
#[derive(Debug, PartialEq)]
pub struct SnpGuest {
    /// The value of `policy=`.
    pub policy: Option<u64>,
    /// SEV_FEATURES of a plain OVMF's vCPUs.
    pub features: SevFeatures,
    /// Whether the hashes of the kernel, its initramfs and its command line are measured.
    pub kernel_hashes: bool,
    /// The file of `certs-path=`.
    pub certificates: Option<PathBuf>,
    host_data: [u8; 32],
    workarounds: [u8; 16],
    vcek_disabled: bool,
    id_block: Option<IdBlock>,
    id_auth: Option<Box<IdAuth>>,
    author_key_enabled: bool,
}

fn base64<T: FromBytes>(object: &mut Properties, key: &str) -> Result<Option<T>> {
    let decode = |text| T::read_from_bytes(&STANDARD.decode(text).ok()?).ok();
    let value = object.text(key).map(decode);
    value
        .map(|value| value.with_context(|| format!("{key} must be {} bytes in base64", size_of::<T>())))
        .transpose()
}

impl SnpGuest {
    pub(super) fn parse(mut object: Properties, has_igvm: bool) -> Result<Self> {
        // These describe the real host. The guest learns the emulated C-bit from CPUID.
        object.discard(&["qom-type", "id", "sev-device", "cbitpos", "reduced-phys-bits", "discard"]);
        ensure!(!object.is_on("secure-tsc")?, "secure-tsc cannot be emulated");
        // They ask KVM for the features that an IGVM file's VMSA has already.
        let init_flags = object.number("init-flags")?.unwrap_or(0);
        ensure!(has_igvm || init_flags == 0, "init-flags can be emulated only with an IGVM file");
        let debug_swap = object.is_on("debug-swap")?;
        ensure!(
            !has_igvm || !debug_swap,
            "debug-swap is for a plain OVMF: an IGVM file's VMSA has its own features"
        );
        let guest = Self {
            policy: object.number("policy")?,
            features: if debug_swap {
                SevFeatures::SNP_ACTIVE | SevFeatures::DEBUG_SWAP
            } else {
                SevFeatures::SNP_ACTIVE
            },
            kernel_hashes: object.is_on("kernel-hashes")?,
            certificates: object.path("certs-path"),
            host_data: base64(&mut object, "host-data")?.unwrap_or_default(),
            workarounds: base64(&mut object, "guest-visible-workarounds")?.unwrap_or_default(),
            vcek_disabled: object.is_on("vcek-disabled")?,
            id_block: base64(&mut object, "id-block")?,
            id_auth: base64(&mut object, "id-auth")?.map(Box::new),
            author_key_enabled: object.is_on("author-key-enabled")? | object.is_on("auth-key-enabled")?,
        };
        ensure!(guest.id_block.is_some() == guest.id_auth.is_some(), "id-block and id-auth go together");
        ensure!(
            !has_igvm || !guest.kernel_hashes,
            "kernel-hashes is for a plain OVMF: QEMU adds nothing to an IGVM file, so build the hashes into that"
        );
        object.finish().map(|()| guest)
    }

    /// The policy of the launch. An IGVM file's never counts: QEMU has started the launch when it reads the file.
    pub(super) fn launched_policy(&self) -> GuestPolicy {
        self.policy.map_or(DEFAULT_POLICY, GuestPolicy)
    }

    /// Gives the launch the command line's policy, and its ID block if it has one.
    pub fn apply(&self, plan: &mut Plan) -> Result<()> {
        let launched = self.launched_policy();
        if let Some((block, auth)) = self.id_block.zip(self.id_auth.clone()) {
            plan.policy = block.policy;
            plan.id_block = Some(Identity::new(block, auth, self.author_key_enabled).to_igvm());
        }
        let signed = plan.policy.0;
        ensure!(
            plan.id_block.is_none() || signed == launched.0,
            "the ID block is for the policy {signed:#x}, not {:#x}; give sev-snp-guest policy={signed:#x}",
            launched.0
        );
        plan.policy = launched;
        Ok(())
    }

    /// Sets what the host adds to the launch, but for the certificates.
    pub fn configure(&self, host: &mut emulator::Options) {
        host.host_data = self.host_data;
        host.workarounds = self.workarounds;
        host.vcek_disabled = self.vcek_disabled;
    }
}
