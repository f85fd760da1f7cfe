//! `nsvsm image inspect`.

use super::LoaderOptions;
use super::measure::type_name;
use crate::failure::{OrBadInput, Outcome};
use crate::files;
use clap::Args;
use igvm_images::{Error, FileInfo, Identity, Plan, PlannedPage, Role, SecureBootKeys};
use log::LevelFilter;
use snp_abi::PAGE_SIZE;
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::Vmsa;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// The IGVM file, or - for standard input.
    file: PathBuf,
    #[command(flatten)]
    loader: LoaderOptions,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let file = files::read_image(&arguments.file)?;
    let info = FileInfo::read(&file).or_cannot("use", &arguments.file)?;
    let plan = match arguments.loader.predict(&arguments.file, &file) {
        Err(Error::NotSnp) => None,
        result => Some(result.or_cannot("use", &arguments.file)?),
    };
    let mut out = BufWriter::new(io::stdout());
    writeln!(out, "Format       IGVM {}, {} bytes", info.format_version, file.len())?;
    writeln!(out, "Platforms    {}", info.platforms.join(", "))?;
    if let Some(plan) = plan {
        launch(&mut out, &plan)?;
        layout(&mut out, &plan)?;
    }
    Ok(out.flush()?)
}

fn launch(out: &mut impl Write, plan: &Plan) -> io::Result<()> {
    let flags = plan.policy - GuestPolicy::MUST_BE_ONE - GuestPolicy::ABI_MAJOR - GuestPolicy::ABI_MINOR;
    let names: String = flags.iter_names().map(|(name, _)| format!(", {name}")).collect();
    let (major, minor) = plan.policy.minimum_abi();
    writeln!(out, "Policy       {:#x} (ABI {major}.{minor} or later{names})", plan.policy.0)?;
    writeln!(out, "Measurement  {}", hex::encode(plan.measure()))?;
    writeln!(out, "Role         {}", role_name(plan.role()))?;
    if plan.board().is_some_and(|board| board.relocatable) {
        writeln!(out, "Machine      relocatable: each launch chooses the memory and the vCPUs")?;
    }
    if let Some(svsm) = plan.boot_parameters() {
        let level = LevelFilter::iter().nth(svsm.log_level.into()).map_or("unknown", |level| level.as_str());
        let vmpl = svsm.l1_vmpl;
        let mib = svsm.memory_size >> 20;
        writeln!(out, "SVSM         L1 at VMPL{vmpl}, log level {}, {mib} MiB", level.to_lowercase())?;
    }
    if plan.has_tpm() {
        let secure_boot = match plan.secure_boot() {
            None => "no keys for Secure Boot",
            Some(SecureBootKeys::Microsoft) => "Secure Boot by Microsoft's keys",
            Some(SecureBootKeys::Own) => "Secure Boot by the recipe's keys",
        };
        writeln!(out, "TPM          yes, with UEFI variables and {secure_boot}")?;
    }
    if let Some(host) = vm::image::needed_host(plan) {
        writeln!(out, "Host         {host}")?;
    }
    match plan.identity() {
        Some(identity) => id_block(out, &identity),
        None => writeln!(out, "ID block     none"),
    }
}

fn role_name(role: Role) -> &'static str {
    match role {
        Role::Svsm { kernel_hashes: true, .. } => "the SVSM, with hashes of L1's kernel",
        Role::Svsm { kernel_hashes: false, .. } => "the SVSM, with firmware that boots any L1",
        Role::CooperatingGuest => "a cooperating vmpl guest",
        Role::VmplLinux => "a vmpl Linux guest",
        Role::KeyedLinux => "a measured keyed Linux guest",
        Role::Firmware => "other firmware",
    }
}

fn id_block(out: &mut impl Write, identity: &Identity) -> io::Result<()> {
    let block = &identity.block;
    let family = hex::encode(block.family_id);
    let image = hex::encode(block.image_id);
    writeln!(out, "ID block     family {family}, image {image}, SVN {}", block.guest_svn)?;
    writeln!(out, "ID key       {}", hex::encode(identity.id_key_digest()))?;
    identity
        .author_key_digest()
        .map_or(Ok(()), |digest| writeln!(out, "Author key   {}", hex::encode(digest)))
}

fn layout(out: &mut impl Write, plan: &Plan) -> io::Result<()> {
    for range in &plan.required_memory {
        writeln!(out, "Requires     {}..{}", range.start, range.end)?;
    }
    writeln!(out, "\n{:>14} {:>14} {:>7}  Type", "First", "Last", "Pages")?;
    let continues = |a: &PlannedPage, b: &PlannedPage| {
        a.frame.number() + 1 == b.frame.number() && type_name(a) == type_name(b) && a.vcpu.is_none()
    };
    for run in plan.pages.chunk_by(continues) {
        let page = &run[0];
        let start = run[0].frame.start().0;
        let end = start + (run.len() * PAGE_SIZE) as u64;
        write!(out, "{start:>#14x} {:>#14x} {:>7}  {}", end - 1, run.len(), type_name(page))?;
        if let Some(vcpu) = page.vcpu {
            let vmsa: Vmsa = zerocopy::transmute!(*page.contents());
            let entry = vmsa.cs.base.wrapping_add(vmsa.rip);
            let features = vmsa.sev_features.0;
            write!(
                out,
                " of vCPU {vcpu}: entry {entry:#x}, CR0 {:#x}, SEV_FEATURES {features:#x}",
                vmsa.cr0
            )?;
        }
        writeln!(out)?;
    }
    Ok(())
}
