//! A guest made of one [`Program`] for each VMPL and any further ones, and its image.

use crate::layout::{
    FURTHER_RESULTS, GDT, HANDLERS, IDT, IMAGE, INNER, PDPT, PML4, REPORTER, RESULT_LIST, SECRETS,
    VMSA_IN_MEMORY, vmsa_of,
};
use crate::program::Program;
use crate::report::{ROUTINE, Report};
use crate::requests::features_of;
use crate::step::{Outcome, handler};
use igvm_images::{DEFAULT_POLICY, Plan, PlannedPage, VmsaPlacement};
use snp_abi::digest::PageType;
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::{EFER_SVME, LAUNCH_VMSA_GPA, Segment, Vmsa};
use snp_abi::{Gpa, PAGE_SIZE, Permissions, Vmpl};
use zerocopy::IntoBytes;

const C_BIT: u64 = 1 << 51;

/// A VM that runs a few programs.
#[must_use]
pub struct Guest {
    /// Indexed by VMPL. Only the first runs by itself.
    pub programs: [Program; 4],
    /// Those that [`Self::add`] has made, once they are written.
    pub further: Vec<Program>,
    /// How many it has made.
    pub added: u64,
    /// The address and contents of each page that the host fills. QEMU's loader cannot.
    pub shared: Vec<(u64, Vec<u8>)>,
    /// Whether it needs a host with the `nested` profile.
    pub nested: bool,
    /// Whether its launch has a page at [`SECRETS`].
    pub has_secrets: bool,
    /// For its launch.
    pub policy: GuestPolicy,
    /// The address of the first VMSA.
    pub launch_vmsa: Gpa,
    /// Only the first starts by itself.
    pub vcpus: u16,
    /// Its memory is put at [`INNER`] as shared pages, and its steps are checked there.
    pub inner: Option<Box<Self>>,
    /// Part of the reason for which the emulator must end the VM. `None` if a program finishes.
    pub death: Option<String>,
}

impl Default for Guest {
    fn default() -> Self {
        Self::new()
    }
}

impl Guest {
    /// One vCPU, and programs without steps.
    pub fn new() -> Self {
        Self {
            programs: Vmpl::ALL.map(Program::new),
            further: Vec::new(),
            added: 0,
            shared: Vec::new(),
            nested: false,
            has_secrets: false,
            policy: DEFAULT_POLICY,
            launch_vmsa: LAUNCH_VMSA_GPA,
            vcpus: 1,
            inner: None,
            death: None,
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
        assert!(FURTHER_RESULTS.contains(&program.results), "too many programs");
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

    /// The run must end with the program of `vmpl`.
    #[track_caller]
    pub fn finishes_at(mut self, vmpl: Vmpl) -> Self {
        self.programs[vmpl.index()].finish();
        self
    }

    /// Adds these further programs. One program must [`Program::finish`].
    pub(crate) fn finishes_with(mut self, further: impl IntoIterator<Item = Program>) -> Self {
        self.further.extend(further);
        self
    }

    /// The emulator must end the VM, and give this reason.
    pub fn ends_with(self, reason: &str) -> Self {
        Self { death: Some(reason.into()), ..self }
    }

    /// Moves the first VMSA to where a host wants it.
    pub fn with_vmsa(self, placement: VmsaPlacement) -> Self {
        let launch_vmsa = match placement {
            VmsaPlacement::Fixed => LAUNCH_VMSA_GPA,
            VmsaPlacement::Memory => Gpa(VMSA_IN_MEMORY),
        };
        Self { launch_vmsa, ..self }
    }

    /// Those of the four VMPLs, and the further ones.
    pub fn all_programs(&self) -> impl Iterator<Item = &Program> {
        self.programs.iter().chain(&self.further)
    }

    /// What `report` says of this guest, in lines that are equal for hosts that behave alike.
    pub fn results(&self, report: &Report) -> Vec<String> {
        self.all_programs().flat_map(|program| report.describe(program)).collect()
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
            let is_further = FURTHER_RESULTS.contains(&program.results);
            let code = [&program.code[..], &program.ending()].concat();
            assert!(code.len() <= if is_further { 0x5000 } else { 0x8000 }, "too much code");
            assert!(program.steps.len() < if is_further { 0x1000 } else { 0x3000 } / size_of::<Outcome>());
            put(program.start, &code);
            put(program.vmsa, first_state(program).as_bytes());
        }
        put(REPORTER, &ROUTINE.concat());
        put(RESULT_LIST, Vec::from_iter(self.all_programs().map(|program| program.results)).as_bytes());
        memory
    }

    /// Its launch.
    pub fn plan(&self) -> Plan {
        let memory = self.memory();
        let page = |address, bytes: &[u8]| {
            PlannedPage::new(Gpa(address).frame(), PageType::NORMAL, bytes[..PAGE_SIZE].try_into().unwrap())
        };
        let mut plan = Plan::new(self.policy);
        let private = (IMAGE.start..memory.len() as u64).step_by(PAGE_SIZE);
        plan.pages.extend(private.map(|address| page(address, &memory[address as usize..])));
        for (address, bytes) in &self.shared {
            plan.pages.push_mut(page(*address, bytes)).shared = true;
        }
        let inner = self.inner.as_ref().map(|inner| inner.memory()).unwrap_or_default();
        for (bytes, address) in inner.chunks(PAGE_SIZE).zip((INNER..).step_by(PAGE_SIZE)) {
            plan.pages.push_mut(page(address, bytes)).shared = true;
        }
        plan.pages
            .extend(self.has_secrets.then(|| PlannedPage::blank(Gpa(SECRETS).frame(), PageType::SECRETS)));
        plan.pages.push(PlannedPage::vmsa(self.launch_vmsa.frame(), 0, &self.vmsa(Vmpl::Vmpl0)));
        plan
    }

    /// The first state of the program of `vmpl`.
    pub fn vmsa(&self, vmpl: Vmpl) -> Vmsa {
        first_state(&self.programs[vmpl.index()])
    }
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
