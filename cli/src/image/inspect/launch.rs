//! What an image launches under SEV-SNP.

use super::layout::Layout;
use crate::document::Hex;
use crate::image::command_line::CommandLines;
use igvm_images::{Identity, Plan, Role, SecureBootKeys};
use log::LevelFilter;
use serde::Serialize;
use snp_abi::image::BootParameters;
use snp_abi::report::GuestPolicy;
use std::fmt;

#[derive(Serialize)]
pub struct Launch {
    measurement: String,
    policy: Hex,
    minimum_abi: String,
    policy_flags: Vec<&'static str>,
    role: Named,
    relocatable: bool,
    #[serde(flatten)]
    lines: CommandLines,
    svsm: Option<Svsm>,
    tpm: Option<Tpm>,
    host: Option<Host>,
    id_block: Option<IdBlock>,
    #[serde(flatten)]
    layout: Layout,
}

/// One of several choices: its id for programs, and its words for people.
#[derive(Serialize)]
#[serde(transparent)]
struct Named(&'static str, #[serde(skip)] &'static str);

#[derive(Serialize)]
struct Svsm {
    l1_vmpl: u8,
    log_level: String,
    memory_mib: u64,
}

#[derive(Serialize)]
struct Tpm {
    secure_boot: Named,
}

#[derive(Serialize)]
struct Host {
    vmsa: String,
    message: String,
}

#[derive(Serialize)]
struct IdBlock {
    family_id: String,
    image_id: String,
    guest_svn: u32,
    id_key_digest: String,
    author_key_digest: Option<String>,
}

impl Launch {
    pub fn of(plan: &Plan) -> Self {
        let flags = plan.policy - GuestPolicy::MUST_BE_ONE - GuestPolicy::ABI_MAJOR - GuestPolicy::ABI_MINOR;
        let (major, minor) = plan.policy.minimum_abi();
        let host = plan.vmsa_placement().zip(vm::image::needed_host(plan));
        Self {
            measurement: hex::encode(plan.measure()),
            policy: Hex(plan.policy.0),
            minimum_abi: format!("{major}.{minor}"),
            policy_flags: flags.iter_names().map(|(name, _)| name).collect(),
            role: role(plan.role()),
            relocatable: plan.board().is_some_and(|board| board.relocatable),
            lines: CommandLines::of(plan),
            svsm: plan.boot_parameters().map(svsm),
            tpm: plan.has_tpm().then(|| Tpm { secure_boot: secure_boot(plan.secure_boot()) }),
            host: host.map(|(place, message)| Host { vmsa: place.to_string(), message }),
            id_block: plan.identity().map(id_block),
            layout: Layout::of(plan),
        }
    }
}

fn role(role: Role) -> Named {
    match role {
        Role::Svsm { kernel_hashes: true, .. } => {
            Named("measured-svsm", "the SVSM, with hashes of L1's kernel")
        }
        Role::Svsm { kernel_hashes: false, .. } => Named("svsm", "the SVSM, with firmware that boots any L1"),
        Role::CooperatingGuest => Named("cooperating-guest", "a cooperating vmpl guest"),
        Role::VmplLinux => Named("vmpl-linux", "a vmpl Linux guest"),
        Role::KeyedLinux => Named("keyed-linux", "a measured keyed Linux guest"),
        Role::Firmware => Named("firmware", "other firmware"),
    }
}

fn svsm(parameters: BootParameters) -> Svsm {
    let level =
        LevelFilter::iter().nth(parameters.log_level.into()).map_or("unknown", |level| level.as_str());
    Svsm {
        l1_vmpl: parameters.l1_vmpl,
        log_level: level.to_lowercase(),
        memory_mib: parameters.memory_size >> 20,
    }
}

fn secure_boot(keys: Option<SecureBootKeys>) -> Named {
    match keys {
        None => Named("none", "no keys for Secure Boot"),
        Some(SecureBootKeys::Microsoft) => Named("microsoft", "Secure Boot by Microsoft's keys"),
        Some(SecureBootKeys::Own) => Named("own", "Secure Boot by the recipe's keys"),
    }
}

fn id_block(identity: Identity) -> IdBlock {
    IdBlock {
        family_id: hex::encode(identity.block.family_id),
        image_id: hex::encode(identity.block.image_id),
        guest_svn: identity.block.guest_svn,
        id_key_digest: hex::encode(identity.id_key_digest()),
        author_key_digest: identity.author_key_digest().map(hex::encode),
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags: String = self.policy_flags.iter().map(|name| format!(", {name}")).collect();
        writeln!(f, "Policy       {} (ABI {} or later{flags})", self.policy, self.minimum_abi)?;
        writeln!(f, "Measurement  {}", self.measurement)?;
        writeln!(f, "Role         {}", self.role.1)?;
        if self.relocatable {
            writeln!(f, "Machine      relocatable: each launch chooses the memory and the vCPUs")?;
        }
        if let Some(line) = &self.lines.command_line {
            writeln!(f, "Command line {line}")?;
        }
        if let Some(line) = &self.lines.dedicated_command_line {
            writeln!(f, "If dedicated {line}")?;
        }
        if let Some(Svsm { l1_vmpl, log_level, memory_mib }) = &self.svsm {
            writeln!(f, "SVSM         L1 at VMPL{l1_vmpl}, log level {log_level}, {memory_mib} MiB")?;
        }
        if let Some(tpm) = &self.tpm {
            writeln!(f, "TPM          yes, with UEFI variables and {}", tpm.secure_boot.1)?;
        }
        if let Some(host) = &self.host {
            writeln!(f, "Host         {}", host.message)?;
        }
        match &self.id_block {
            None => writeln!(f, "ID block     none")?,
            Some(IdBlock { family_id, image_id, guest_svn, id_key_digest, author_key_digest }) => {
                writeln!(f, "ID block     family {family_id}, image {image_id}, SVN {guest_svn}")?;
                writeln!(f, "ID key       {id_key_digest}")?;
                author_key_digest.iter().try_for_each(|digest| writeln!(f, "Author key   {digest}"))?;
            }
        }
        self.layout.fmt(f)
    }
}
