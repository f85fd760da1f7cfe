//! A guest's run on the emulator, whose memory and reasons a test can see.

use artifacts::{Cache, bare_metal_elf};
use conformance::layout::INNER;
use conformance::{Guest, Outcome};
use emulator::{Error, Fault, Faults, Launch, Machine, Options, Throttle, with_path};
use igvm::{IgvmDirectiveHeader as Directive, IgvmFile, IgvmRevision};
use igvm_defs::{IGVM_VHS_PARAMETER, IGVM_VHS_PARAMETER_INSERT};
use igvm_images::Plan;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::iter;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use test_ca::Chip;
use zerocopy::FromBytes;

static HYPERVISOR: LazyLock<Vec<u8>> =
    LazyLock::new(|| bare_metal_elf(&Cache::open().unwrap(), "l0", "snp-l0").unwrap());
static CHIP: LazyLock<Chip> = LazyLock::new(|| Chip::from_seed(b"conformance", 1024));

fn with_madt(plan: &Plan, gpa: u64) -> Plan {
    let file = IgvmFile::new_from_binary(&plan.to_igvm().unwrap(), None).unwrap();
    let parameter_area_index = 0;
    let mut directives = vec![
        Directive::ParameterArea { number_of_bytes: 0x1000, parameter_area_index, initial_data: vec![] },
        Directive::Madt(IGVM_VHS_PARAMETER { parameter_area_index, byte_offset: 0 }),
        Directive::ParameterInsert(IGVM_VHS_PARAMETER_INSERT {
            gpa,
            compatibility_mask: 1,
            parameter_area_index,
        }),
    ];
    directives.extend_from_slice(file.directives());
    let file =
        IgvmFile::new(IgvmRevision::V1, file.platforms().into(), file.initializations().into(), directives);
    let mut bytes = Vec::new();
    file.unwrap().serialize(&mut bytes).unwrap();
    Plan::from_igvm(&bytes).unwrap()
}

/// What a test may choose of the host.
#[derive(Default)]
pub struct Host {
    pub throttle: Throttle,
    pub faults: Faults,
    pub withheld_features: u64,
    pub traces: bool,
    /// Where the image asks for a MADT, if it does.
    pub madt: Option<u64>,
    /// QEMU's `-smp`, if it is to differ.
    pub topology: Option<&'static str>,
}

pub struct Run {
    /// Why the emulator ended the VM.
    pub ending: String,
    pub serial: String,
    /// Empty unless the host traces.
    pub trace: String,
    pub acts: BTreeMap<Fault, u64>,
    /// Those of each program's completed steps.
    pub outcomes: Vec<Vec<Outcome>>,
}

/// Runs `guest` on the usual host. Each step and the ending must be as it expects.
#[track_caller]
pub fn check(guest: &Guest) -> Run {
    Host::default().check(guest)
}

impl Host {
    pub fn prepare(&self, guest: &Guest, folder: &Path) -> Result<Machine, Error> {
        let mut options = Options::default();
        options.nested = guest.nested;
        options.throttle = self.throttle;
        options.faults = self.faults;
        options.withheld_features = self.withheld_features;
        options.trace = self.traces.then(|| folder.join("trace"));
        let plan = self.madt.iter().fold(guest.plan(), |plan, address| with_madt(&plan, *address));
        let vcpus = guest.vcpus.into();
        Launch { hypervisor: &HYPERVISOR, plan, chip: &CHIP, vcpus, memory: 64 << 20, options }
            .prepare(folder)
    }

    #[track_caller]
    pub fn check(&self, guest: &Guest) -> Run {
        let folder = tempfile::tempdir().unwrap();
        let machine = self.prepare(guest, folder.path()).unwrap();
        let ram = folder.path().join("ram");
        let serial = folder.path().join("serial");
        Command::new("timeout")
            .args("-s KILL 120 qemu-system-x86_64 -nodefaults -display none -nic none".split(' '))
            .args(machine.qemu_arguments(self.topology.iter().flat_map(|list| ["-smp".into(), list.into()])))
            .args(["-machine", "memory-backend=ram", "-object"])
            .arg(with_path("memory-backend-file,id=ram,share=on,size=64M,mem-path=", &ram))
            .args(["-serial", "chardev:serial", "-chardev"])
            .arg(with_path("file,id=serial,path=", &serial))
            .status()
            .unwrap();
        let status = machine.status().unwrap();
        let ending = status.ending.map_or_else(|| status.vcpus.join("; "), |ending| ending.text);
        let ram = File::open(ram).unwrap();
        let inner = guest.inner.iter().flat_map(|inner| &inner.programs).map(|program| (INNER, program));
        let mut outcomes = Vec::new();
        for (base, program) in guest.all_programs().map(|program| (0, program)).chain(inner) {
            let mut results = vec![0; program.steps.len() * size_of::<Outcome>()];
            ram.read_exact_at(&mut results, base + program.results).unwrap();
            let found = results.chunks(size_of::<Outcome>());
            let found = found.map(|bytes| Outcome::read_from_bytes(bytes).unwrap());
            let completed =
                iter::zip(&program.steps, found).take_while(|(step, found)| step.check(*found, &ending));
            outcomes.push(completed.map(|(_, found)| found).collect());
        }
        let reason = guest.death.as_deref().unwrap_or("asked to be terminated: general termination");
        assert!(ending.contains(reason), "{ending}");
        let trace = fs::read_to_string(folder.path().join("trace")).unwrap_or_default();
        Run { ending, serial: fs::read_to_string(serial).unwrap(), trace, acts: status.acts, outcomes }
    }
}
