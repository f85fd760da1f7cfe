//! What `--explain` finds, in words and as options.

use super::launch::LaunchOptions;
use crate::document::value_name;
use igvm_images::{Cause, Found, Launch, Loader, OvmfLaunch, VmmType, ZeroPages};
use serde::Serialize;
use snp_abi::vmsa::SevFeatures;
use std::path::Path;

#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub value: String,
    pub text: String,
}

pub fn describe(cause: Cause) -> Finding {
    let (kind, value, text): (_, String, String) = match cause {
        Cause::Vcpus(count) => ("vcpus", count.to_string(), format!("the number of vCPUs is {count}")),
        Cause::Model(cpu) => {
            let parts =
                format!("family {}, model {}, stepping {}", cpu.family(), cpu.model(), cpu.stepping());
            ("vcpu-model", cpu.to_string(), format!("the vCPUs' model is {cpu} ({parts})"))
        }
        Cause::Features(features) => {
            let names: Vec<_> = features.iter_names().map(|(name, _)| name).collect();
            let value = format!("{:#x}", features.0);
            let text = format!("SEV_FEATURES is {value} ({})", names.join(", "));
            ("guest-features", value, text)
        }
        Cause::Vmm(vmm) => {
            let (kind, text) = match vmm {
                VmmType::Qemu => ("vmm-type", "QEMU launched it, on a KVM with KVM_SEV_INIT2"),
                VmmType::Ec2 => ("vmm-type", "Amazon EC2 launched it"),
                VmmType::Gce => ("vmm-type", "Google Compute Engine launched it"),
                VmmType::QemuLegacy => {
                    ("registers", "QEMU launched it on an older KVM, which left MXCSR and FCW zero")
                }
                VmmType::Ec2Legacy => ("registers", "Amazon EC2 launched it with its older RDX of zero"),
            };
            (kind, vmm.to_string(), text.into())
        }
        Cause::NoKernelHashes => (
            "kernel-hashes",
            "absent".into(),
            "the digest covers no kernel: QEMU lacks kernel-hashes=on".into(),
        ),
        Cause::NoInitrd => ("kernel-hashes", "no-initrd".into(), "the kernel was given no initramfs".into()),
        Cause::NoCommandLine => {
            ("kernel-hashes", "no-append".into(), "the kernel was given no command line".into())
        }
        Cause::Loader(loader) => {
            let whose = if loader == Loader::Qemu { "QEMU's" } else { "the file's" };
            ("load-order", value_name(loader), format!("the pages were measured in {whose} order"))
        }
        Cause::ZeroPages(kind) => {
            let how = if kind == ZeroPages::Native { "with the type ZERO" } else { "as normal pages" };
            ("zero-pages", value_name(kind), format!("the pages without data were measured {how}"))
        }
        Cause::ExtraVmsas(count) => {
            let text = format!(
                "KVM added a VMSA for each further vCPU, {count} in all. They start at VMPL0 from the reset \
                 vector, so do not accept this digest"
            );
            ("extra-vmsas", count.to_string(), text)
        }
        Cause::ZeroFpu => ("registers", "zero-fpu".into(), "an older KVM left MXCSR and FCW zero".into()),
        Cause::ResetFpu => {
            ("registers", "reset-fpu".into(), "the host set MXCSR and FCW as a reset does".into())
        }
        Cause::ControlBits => {
            ("registers", "control-bits".into(), "KVM set bits of CR0 or CR4 that the file lacks".into())
        }
    };
    Finding { kind, value, text }
}

/// All options of the launch that was found, and not only those that differ from the given ones.
pub fn options(found: &Found, given: &LaunchOptions) -> Option<Vec<String>> {
    let path = |path: &Path| path.display().to_string();
    let options = match found.launch? {
        Launch::Igvm(loader, zero_pages) => {
            vec![("--loader", Some(value_name(loader))), ("--zero-pages", Some(value_name(zero_pages)))]
        }
        Launch::Ovmf(OvmfLaunch { vcpus, signature, guest_features, vmm, kernel }) => {
            let model = if signature.model_name().is_some() { "--vcpu-type" } else { "--vcpu-sig" };
            let has = |cause| kernel.is_some() && !found.causes.contains(&cause);
            let has_features = guest_features != SevFeatures::SNP_ACTIVE;
            vec![
                ("--vcpus", Some(vcpus.to_string())),
                (model, vmm.measures_signature().then(|| signature.to_string())),
                ("--guest-features", has_features.then(|| format!("{:#x}", guest_features.0))),
                ("--vmm-type", (vmm != VmmType::Qemu).then(|| vmm.to_string())),
                ("--kernel", kernel.and(given.boot.kernel.as_deref()).map(path)),
                ("--initrd", given.boot.initrd.as_deref().filter(|_| has(Cause::NoInitrd)).map(path)),
                ("--append", given.boot.append.clone().filter(|_| has(Cause::NoCommandLine))),
            ]
        }
    };
    Some(options.into_iter().filter_map(|(name, value)| Some([name.into(), value?])).flatten().collect())
}
