//! What L1's TPM measured.

use super::app::row;
use crate::MeasuredBoot;
use crate::format::quoted;
use serde_json::{Value, json};

pub fn rows(boot: &MeasuredBoot) -> String {
    let each = |name: &str, digests: &[[u8; 32]], otherwise: Option<&str>| match otherwise {
        Some(otherwise) if digests.is_empty() => row(name, otherwise),
        _ => digests.iter().map(|digest| row(name, &hex::encode(digest))).collect(),
    };
    // Without the command line, nothing marks the initrd among a boot loader's files.
    let no_initrd = if boot.is_direct || boot.command_line.is_some() { "none measured" } else { "not shown" };
    [
        row("boot", if boot.is_direct { "direct" } else { "through the boot manager" }),
        row("Secure Boot", if boot.secure_boot { "on" } else { "off" }),
        each("driver", &boot.drivers, None),
        each("boot loader", &boot.boot_loaders, Some("none")),
        each(
            if boot.kernel_is_file { "kernel file" } else { "kernel" },
            boot.kernel.as_slice(),
            Some("not shown"),
        ),
        each("initrd", boot.initrd.as_slice(), Some(no_initrd)),
        row("command line", &boot.command_line.as_deref().map_or("not shown".into(), quoted)),
        row(
            "replayed",
            &format!("PCRs {}", Vec::from_iter(boot.replayed.iter().map(usize::to_string)).join(" ")),
        ),
    ]
    .concat()
}

pub fn to_json(boot: &MeasuredBoot, link: usize, is_pinned: bool) -> Value {
    let all = |digests: &[[u8; 32]]| Vec::from_iter(digests.iter().map(hex::encode));
    json!({
        "link": link,
        "pinned": is_pinned,
        "direct": boot.is_direct,
        "secure_boot": boot.secure_boot,
        "drivers": all(&boot.drivers),
        "boot_loaders": all(&boot.boot_loaders),
        "kernel": boot.kernel.map(hex::encode),
        "kernel_is_file": boot.kernel_is_file,
        "initrd": boot.initrd.map(hex::encode),
        "command_line": boot.command_line,
        "pcrs": all(&boot.pcrs),
        "replayed": boot.replayed,
    })
}
