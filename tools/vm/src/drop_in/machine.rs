//! `-machine`, the options that are short for its properties, and its RAM.

use super::syntax::{Argument, Arguments, Properties};
use anyhow::{Context, Result, ensure};
use emulator::with_path;

/// The options that set one property of the machine. All but the first have its name.
const SHORT: [&str; 6] = ["bios", "kernel", "initrd", "append", "shim", "dtb"];

/// Takes all that QEMU merges into the machine's properties.
pub fn take(arguments: &mut Arguments) -> Result<Properties> {
    let mut machine = Properties::default();
    for Argument { name, value } in arguments.take(&[&SHORT[..], &["machine", "smp"]].concat()) {
        let (prefix, implied) = match name.as_str() {
            "machine" => ("", "type"),
            "smp" => ("smp.", "cpus"),
            short => {
                machine.set(if short == "bios" { "firmware" } else { short }, value);
                continue;
            }
        };
        for (key, value) in Properties::parse(&value, implied).with_context(|| format!("-{name}"))?.0 {
            machine.set(&format!("{prefix}{}", key.replace('_', "-")), value);
        }
    }
    Ok(machine)
}

/// Takes the accelerators that the line asks for, in the order in which QEMU would try them.
pub fn accelerators(arguments: &mut Arguments, machine: &mut Properties) -> Result<Vec<String>> {
    let mut names: Vec<_> = arguments.take(&["enable-kvm"]).iter().map(|_| "kvm".to_owned()).collect();
    names.extend(machine.text("accel").iter().flat_map(|list| list.split(':')).map(str::to_owned));
    let options = arguments.take_lists("accel", "accel", |_| true)?;
    names.extend(options.into_iter().filter_map(|mut option| option.text("accel")));
    Ok(names)
}

/// Takes the size of RAM, and its back end: the emulator lays it out itself. Other back ends belong to devices.
pub fn memory(arguments: &mut Arguments, machine: &mut Properties) -> Result<Option<String>> {
    let mut nodes = arguments.take_lists("numa", "type", |_| true)?;
    let is_flat = nodes.len() <= 1 && nodes.iter().all(|node| node.get("type") == Some("node"));
    ensure!(is_flat, "-numa: only a single node can be emulated");
    let id = machine.text("memory-backend").or_else(|| nodes.pop()?.text("memdev"));
    let mut backends = arguments
        .take_lists("object", "qom-type", |object| id.is_some() && object.get("id") == id.as_deref())?;
    // Unlike that of -m, these sizes are in bytes unless they have a unit.
    let otherwise = machine.text("memory.size").or_else(|| backends.pop()?.text("size"));
    let otherwise =
        otherwise.map(|size| text::number(&size).map_or(size, |bytes| format!("{}K", bytes >> 10)));
    machine.discard(&["memory.slots", "memory.max-size"]);
    let sizes = arguments.take_lists("m", "size", |_| true)?;
    Ok(sizes.into_iter().rev().find_map(|mut option| option.text("size")).or(otherwise))
}

/// Refuses a machine that the emulator is not.
pub fn check(machine: &mut Properties) -> Result<()> {
    let kind = machine.text("type");
    ensure!(kind.is_none_or(|kind| kind == "q35" || kind.starts_with("pc-q35-")), "only q35 can be emulated");
    if machine.get("smm") != Some("auto") {
        ensure!(!machine.is_on("smm")?, "an SEV-SNP guest has no SMM");
    }
    ensure!(!machine.is_on("x-svsm-virtio-mmio")?, "x-svsm-virtio-mmio cannot be emulated");
    ensure!(machine.get("max-ram-below-4g").is_none(), "max-ram-below-4g cannot be emulated");
    // The emulator keeps the HPET for itself, so the guest has none either way.
    machine.switch("hpet")?;
    Ok(())
}

/// Hands the real QEMU the properties that are left, but for those of KVM and SEV-SNP.
pub fn pass_on(mut machine: Properties, arguments: &mut Arguments) {
    machine.discard(&["kernel-irqchip", "device-plane", "kvm-type", "kvm-shadow-mem", "smm"]);
    for (key, value) in machine.0 {
        arguments.push("machine", with_path(&format!("{key}="), value.as_ref()));
    }
}

/// Refuses the other options that would change a launch unseen, or that need what the emulator lacks.
pub fn refuse_others(arguments: &Arguments) -> Result<()> {
    let is_cpu = |driver: &str| driver == "cpu" || driver.ends_with("-cpu");
    let starts_with = |driver: &str, kinds: &[&str]| kinds.iter().any(|kind| driver.starts_with(kind));
    for Argument { name, value } in &arguments.0 {
        let list = |implied| Properties::parse(value, implied).with_context(|| format!("-{name}"));
        let text = value.to_string_lossy();
        let before_dot = text.split('.').next().unwrap_or_default();
        let is_refused = match name.as_str() {
            "incoming" | "loadvm" | "readconfig" => true,
            "action" => list("")?.get("reboot") == Some("reset"),
            "set" => !matches!(before_dot, "device" | "chardev" | "netdev"),
            "global" => {
                let list = list("")?;
                let driver = list.get("driver").unwrap_or(before_dot);
                is_cpu(driver) || starts_with(driver, &["sev-", "igvm-", "cfi", "hpet"])
            }
            "device" => list("driver")?.get("driver").is_some_and(|driver| {
                is_cpu(driver)
                    || starts_with(driver, &["vfio", "pc-dimm", "nvdimm", "virtio-mem", "virtio-pmem"])
            }),
            _ => false,
        };
        ensure!(!is_refused, "-{name} {text}: it cannot be emulated");
    }
    Ok(())
}
