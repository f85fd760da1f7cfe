//! A guest made of one [`Program`] for each VMPL and any further ones, and its run on QEMU.

use crate::program::{Outcome, Program, handler};
use artifacts::{Cache, bare_metal_elf};
use emulator::{Error, Launch, Machine, Options, Throttle, with_path};
use igvm::{IgvmDirectiveHeader as Directive, IgvmFile, IgvmRevision};
use igvm_defs::{IGVM_VHS_PARAMETER, IGVM_VHS_PARAMETER_INSERT};
use igvm_images::{DEFAULT_POLICY, Plan, PlannedPage};
use snp_abi::digest::PageType;
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::{EFER_SVME, LAUNCH_VMSA_GPA, Segment, SevFeatures, Vmsa};
use snp_abi::{Gpa, PAGE_SIZE, Permissions, Vmpl};
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, iter};
use test_ca::Chip;
use zerocopy::{FromBytes, IntoBytes};

/// Page tables, descriptor tables, stacks, code and results.
pub const IMAGE: Range<u64> = 0x10_0000..0x14_0000;
const PML4: u64 = IMAGE.start;
const PDPT: u64 = PML4 + 0x1000;
const GDT: u64 = PML4 + 0x2000;
const IDT: u64 = GDT + 0x100;
const HANDLERS: u64 = PML4 + 0x3000;
pub const STACKS: u64 = PML4 + 0x5000;
pub const FLAGS: u64 = PML4 + 0xf000;
pub const GHCBS: u64 = 0x80_0000;

/// A 2 MiB page that the launch leaves alone.
pub const FREE: u64 = 0x40_0000;

/// Where the memory of a guest's own guest starts.
pub const INNER: u64 = 0x100_0000;

const C_BIT: u64 = 1 << 51;

/// The address and contents of a page that the host fills.
pub type Shared = (u64, Vec<u8>);

/// The virtual address of a page without the C-bit. With it, a page is mapped to itself.
pub const fn shared(address: u64) -> u64 {
    1 << 30 | address
}

pub const fn vmsa_of(vmpl: Vmpl) -> u64 {
    IMAGE.end + 0x1000 * vmpl as u64
}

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

pub struct Guest {
    /// Indexed by VMPL. Only the first runs by itself.
    pub programs: [Program; 4],
    /// Those that [`Self::add`] has made, once they are written.
    pub further: Vec<Program>,
    pub added: u64,
    pub shared: Vec<Shared>,
    pub nested: bool,
    pub policy: GuestPolicy,
    pub throttle: Throttle,
    /// The address of the first VMSA.
    pub launch_vmsa: Gpa,
    /// Where the image asks for a MADT, if it does.
    pub madt: Option<u64>,
    pub vcpus: u32,
    /// QEMU's `-smp`, if it is to differ.
    pub topology: Option<&'static str>,
    /// Its memory is put at [`INNER`] as shared pages, and its steps are checked there.
    pub inner: Option<Box<Self>>,
}

impl Guest {
    pub fn new() -> Self {
        Self {
            programs: Vmpl::ALL.map(Program::new),
            further: Vec::new(),
            added: 0,
            shared: Vec::new(),
            nested: false,
            policy: DEFAULT_POLICY,
            throttle: Throttle::default(),
            launch_vmsa: LAUNCH_VMSA_GPA,
            madt: None,
            vcpus: 1,
            topology: None,
            inner: None,
        }
    }

    /// Has VMPL0 open the image to `vmpl` and make its VMSA.
    pub fn enable(&mut self, vmpl: Vmpl) {
        for page in IMAGE.step_by(PAGE_SIZE) {
            self.programs[0].rmpadjust(page, vmpl, Permissions::all(), false).gives(0u64);
        }
        self.programs[0].rmpadjust(vmsa_of(vmpl), vmpl, Permissions::empty(), true).gives(0u64);
    }

    /// The same, and registers the VMSA with the host.
    pub fn attach(&mut self, vmpl: Vmpl) {
        self.enable(vmpl);
        self.programs[0].create(0, vmpl, vmsa_of(vmpl));
    }

    /// A guest with these planes on its first vCPU.
    pub fn with_planes(planes: &[Vmpl]) -> Self {
        let mut guest = Self::new();
        planes.iter().for_each(|vmpl| guest.attach(*vmpl));
        guest
    }

    /// Has VMPL0 make the VMSA of a further program, which belongs in [`Self::further`].
    pub fn add(&mut self, vmpl: Vmpl) -> Program {
        let program = Program::further(vmpl, self.added);
        self.added += 1;
        for page in (program.start..program.stack).step_by(PAGE_SIZE).filter(|_| vmpl != Vmpl::Vmpl0) {
            self.programs[0].rmpadjust(page, vmpl, Permissions::all(), false).gives(0u64);
        }
        self.programs[0].rmpadjust(program.vmsa, Vmpl::Vmpl1, Permissions::empty(), true).gives(0u64);
        program
    }

    /// The same for VMPL0 of a second vCPU, which starts at once.
    pub fn add_vcpu(&mut self) -> Program {
        self.vcpus = 2;
        let program = self.add(Vmpl::Vmpl0);
        self.programs[0].create(1, Vmpl::Vmpl0, program.vmsa);
        program
    }

    /// Runs the guest, which must end with the program of `vmpl`.
    #[track_caller]
    pub fn finishes_at(mut self, vmpl: Vmpl) {
        self.programs[vmpl.index()].finish();
        self.finishes_with([]);
    }

    /// Runs the guest with these further programs. One program must [`Program::finish`].
    #[track_caller]
    pub fn finishes_with(mut self, further: impl IntoIterator<Item = Program>) {
        self.further.extend(further);
        self.ends_with("asked to be terminated: general termination");
    }

    fn all_programs(&self) -> impl Iterator<Item = &Program> {
        self.programs.iter().chain(&self.further)
    }

    pub fn prepare(&self, folder: &Path) -> Result<Machine, Error> {
        let mut options = Options::default();
        options.nested = self.nested;
        options.throttle = self.throttle;
        Launch {
            hypervisor: &HYPERVISOR,
            plan: self.plan(),
            chip: &CHIP,
            vcpus: self.vcpus,
            memory: 64 << 20,
            options,
        }
        .prepare(folder)
    }

    #[track_caller]
    pub fn ends_with(self, reason: &str) {
        let folder = tempfile::tempdir().unwrap();
        let machine = self.prepare(folder.path()).unwrap();
        let ram = folder.path().join("ram");
        Command::new("timeout")
            .args([
                "-s",
                "KILL",
                "120",
                "qemu-system-x86_64",
                "-nodefaults",
                "-display",
                "none",
                "-nic",
                "none",
            ])
            .args(machine.qemu_arguments(self.topology.iter().flat_map(|list| ["-smp".into(), list.into()])))
            .args(["-machine", "memory-backend=ram", "-object"])
            .arg(with_path("memory-backend-file,id=ram,share=on,size=64M,mem-path=", &ram))
            .status()
            .unwrap();
        let status = machine.status().unwrap();
        let ending = status.ending.unwrap_or_else(|| status.vcpus.join("; "));
        let ram = fs::read(ram).unwrap();
        let inner = self.inner.iter().flat_map(|inner| &inner.programs).map(|program| (INNER, program));
        for (base, program) in self.all_programs().map(|program| (0, program)).chain(inner) {
            let outcomes = ram[(base + program.results) as usize..].chunks(size_of::<Outcome>());
            iter::zip(&program.steps, outcomes)
                .all(|(step, outcome)| step.check(Outcome::read_from_bytes(outcome).unwrap(), &ending));
        }
        assert!(ending.contains(reason), "{ending}");
    }

    /// From address 0 to the end of the last program.
    pub fn memory(&self) -> Vec<u8> {
        let mut memory = vec![0; Program::further(Vmpl::Vmpl0, self.added).vmsa as usize];
        let mut put =
            |address: u64, bytes: &[u8]| memory[address as usize..][..bytes.len()].copy_from_slice(bytes);
        put(PML4, (PDPT | C_BIT | 0x23).as_bytes());
        put(PDPT, [C_BIT | 0xe3, 0xe3].as_bytes());
        put(GDT, [0, 0x00af_9b00_0000_ffffu64].as_bytes());
        for vector in 0..64 {
            let address = HANDLERS + 32 * vector;
            put(
                IDT + 16 * vector,
                (address & 0xffff | 8 << 16 | 0x8e << 40 | address >> 16 << 48).as_bytes(),
            );
            put(address, &handler(vector as u8));
        }
        for program in self.all_programs() {
            put(program.start, &program.code);
            put(program.vmsa, first_state(program).as_bytes());
        }

        memory
    }

    fn plan(&self) -> Plan {
        let memory = self.memory();
        let page = |address, bytes: &[u8]| {
            PlannedPage::new(Gpa(address).frame(), PageType::NORMAL, bytes[..PAGE_SIZE].try_into().unwrap())
        };
        let mut plan = Plan::new(self.policy);
        let private = (IMAGE.start..memory.len() as u64).step_by(PAGE_SIZE);
        plan.pages.extend(private.map(|address| page(address, &memory[address as usize..])));
        for (address, bytes) in self.all_programs().flat_map(|program| &program.ghcbs).chain(&self.shared) {
            plan.pages.push_mut(page(*address, bytes)).shared = true;
        }
        let inner = self.inner.as_ref().map(|inner| inner.memory()).unwrap_or_default();
        for (bytes, address) in inner.chunks(PAGE_SIZE).zip((INNER..).step_by(PAGE_SIZE)) {
            plan.pages.push_mut(page(address, bytes)).shared = true;
        }
        plan.pages.push(PlannedPage::vmsa(self.launch_vmsa.frame(), 0, &self.vmsa(Vmpl::Vmpl0)));
        self.madt.iter().fold(plan, |plan, address| with_madt(&plan, *address))
    }

    pub fn vmsa(&self, vmpl: Vmpl) -> Vmsa {
        first_state(&self.programs[vmpl.index()])
    }
}

/// VMPL0 has Restricted Injection, as an SVSM does.
pub fn features_of(vmpl: Vmpl) -> SevFeatures {
    let mut features = SevFeatures::SNP_ACTIVE;
    features.set(SevFeatures::RESTRICTED_INJECTION, vmpl == Vmpl::Vmpl0);
    features
}

fn first_state(program: &Program) -> Vmsa {
    Vmsa {
        cs: Segment { selector: 8, attributes: 0xa9b, limit: u32::MAX, base: 0 },
        gdtr: Segment { base: GDT, limit: 15, ..Segment::default() },
        idtr: Segment { base: IDT, limit: 1023, ..Segment::default() },
        cr0: 0x8001_0031,
        cr3: PML4 | C_BIT,
        cr4: 0x660,
        efer: EFER_SVME | 0xd00,
        rip: program.start,
        rsp: program.stack,
        vmpl: program.vmpl as u8,
        sev_features: features_of(program.vmpl),
        ..Vmsa::at_reset()
    }
}
