//! `-cpu` and `-smp`: the vCPUs' model and number, which both enter a plain OVMF's digest.

use super::syntax::Properties;
use anyhow::{Context, Result, ensure};
use igvm_images::CpuSignature;
use std::ffi::OsStr;

/// The model of a line without `-cpu`.
const QEMU64: CpuSignature = CpuSignature::new(15, 107, 1);

/// The units that `-smp` can name on a PC, from the largest.
const UNITS: [&str; 5] = ["sockets", "dies", "modules", "cores", "threads"];

/// The signature that the value of `-cpu` gives. Its features reach only the CPUID page, which is not measured.
pub fn signature(cpu: Option<&OsStr>) -> Result<CpuSignature> {
    let mut cpu = Properties::parse(cpu.unwrap_or("qemu64".as_ref()), "name")?;
    let base = match cpu.get("name").unwrap_or_default() {
        "host" | "max" => CpuSignature::MILAN,
        "qemu64" | "qemu64-v1" => QEMU64,
        name => CpuSignature::of_model(name).with_context(|| {
            format!("{name} cannot be emulated, only the EPYC models, qemu64, host and max")
        })?,
    };
    let mut part = |key, default: u16, most: u16| {
        let value = cpu.number(key)?.unwrap_or(default.into());
        ensure!(value <= most.into(), "{key} is at most {most}");
        Ok(value as u16)
    };
    let signature = CpuSignature::new(
        part("family", base.family(), CpuSignature::MAX_FAMILY)?,
        part("model", base.model().into(), 0xff)? as u8,
        part("stepping", base.stepping().into(), 0xf)? as u8,
    );
    emulator::chip_model(signature)?;
    Ok(signature)
}

/// Takes the machine's `smp.` properties. Returns the number of vCPUs, and the value of `-smp` for the real QEMU.
///
/// That gives each vCPU the same APIC id, but leaves out the room for more. None can be added to an SEV-SNP guest,
/// and the usual `maxcpus=255` would leave no id for the emulator's stand-in CPU.
pub fn topology(machine: &mut Properties) -> Result<(u16, String)> {
    let mut given = |key: &str| {
        let count = machine.number(&format!("smp.{key}"))?;
        ensure!(count.is_none_or(|count| (1..=4096).contains(&count)), "{key} must be 1 to 4096 vCPUs");
        Ok(count)
    };
    let cpus = given("cpus")?;
    let slots = given("maxcpus")?.or(cpus);
    let mut counts = UNITS.iter().map(|unit| given(unit)).collect::<Result<Vec<_>>>()?;
    for unit in ["drawers", "books", "clusters"] {
        ensure!(given(unit)?.is_none_or(|count| count == 1), "a PC has no {unit}");
    }
    // QEMU works out one missing count: the cores, else the sockets, else the threads.
    if let Some((slots, missing)) = slots.zip([3, 0, 4].into_iter().find(|unit| counts[*unit].is_none())) {
        counts[missing] = Some(slots / counts.iter().flatten().product::<u64>());
    }
    let counts: Vec<_> = counts.iter().map(|count| count.unwrap_or(1)).collect();
    let mut within: u64 = counts.iter().product();
    let cpus = cpus.unwrap_or(within);
    ensure!(
        slots.is_none_or(|slots| slots == within),
        "the topology does not multiply to the number of vCPUs"
    );
    ensure!(cpus <= within, "maxcpus is less than the number of vCPUs");
    let most = emulator::MAX_VCPUS;
    ensure!(cpus <= most.into(), "the emulator runs 1 to {most} vCPUs");

    let mut smp = cpus.to_string();
    let mut kept = 1;
    for (unit, count) in UNITS.iter().zip(counts) {
        within /= count;
        let used = count.min(cpus.div_ceil(within));
        smp += &format!(",{unit}={used}");
        kept *= used;
    }
    Ok((cpus as u16, format!("{smp},maxcpus={kept}")))
}
