//! `--cpu`, which chooses the emulated chip.

use clap::Args;
use igvm_images::CpuSignature;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct CpuOption {
    /// QEMU's name for the CPU, which chooses the emulated chip: a Genoa, a Turin, or else a Milan [default: EPYC-Milan].
    #[arg(long, value_name = "MODEL", value_parser = parse)]
    pub cpu: Option<CpuSignature>,
}

impl CpuOption {
    pub fn signature(&self) -> CpuSignature {
        self.cpu.unwrap_or(CpuSignature::MILAN)
    }
}

fn parse(name: &str) -> Result<CpuSignature, String> {
    let models = CpuSignature::MODELS.map(|(model, ..)| model).join(", ");
    CpuSignature::of_model(name.trim())
        .ok_or(format!("the models are {models}, and their versions such as EPYC-v4"))
}
