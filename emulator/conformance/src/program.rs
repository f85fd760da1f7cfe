//! A straight line of machine code, whose steps record their results as they run.

use crate::layout::{FLAGS, FURTHER_RESULTS, GHCBS, IMAGE, STACKS, shared, vmsa_of};
use crate::step::{Outcome, Step};
use snp_abi::ghcb::{
    ExitCode, Field, Ghcb, MSR_GHCB, MsrCode, PROTOCOL_VERSION, PageOperation, msr_page_state,
};
use snp_abi::rmp::Adjustment;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, PAGE_SIZE, PageSize, Permissions, Vmpl};
use std::mem::offset_of;
use zerocopy::IntoBytes;

/// How programs show one another how far they have come.
#[derive(Clone, Copy)]
pub struct Flag(pub u64);

impl Flag {
    fn address(self) -> u64 {
        FLAGS + 8 * self.0
    }
}

/// What one VMSA runs.
pub struct Program {
    /// What a report's reader calls it.
    pub(crate) name: String,
    pub(crate) vmpl: Vmpl,
    /// The address of its VMSA.
    pub vmsa: u64,
    /// Its top.
    pub(crate) stack: u64,
    pub(crate) start: u64,
    /// The address of its first step's [`Outcome`]. The others follow.
    pub results: u64,
    pub(crate) code: Vec<u8>,
    /// In the order in which they run.
    pub steps: Vec<Step>,
    /// Its first GHCB, which is for reports. Each request gets one of those that follow.
    pub(crate) ghcbs: u64,
    requests: u64,
}

pub const WRMSR: [u8; 2] = [0x0f, 0x30];
pub const RDMSR: [u8; 2] = [0x0f, 0x32];
pub const CLI: [u8; 1] = [0xfa];
pub const STI_HLT: [u8; 2] = [0xfb, 0xf4];
pub const VMGEXIT: [u8; 4] = [0xf3, 0x0f, 0x01, 0xd9];

impl Program {
    /// The program that each VMPL has in the image.
    pub(crate) fn new(vmpl: Vmpl) -> Self {
        let index = vmpl as u64;
        Self {
            name: vmpl.to_string(),
            vmpl,
            vmsa: vmsa_of(vmpl),
            stack: STACKS + index * 0x1000,
            start: IMAGE.start + 0x1_0000 + index * 0x8000,
            results: IMAGE.start + 0x3_0000 + index * 0x4000,
            code: Vec::new(),
            steps: Vec::new(),
            ghcbs: GHCBS + index * 0x4_0000,
            requests: 0,
        }
    }

    /// A further one, in pages of its own after those VMSAs: its VMSA, code and stack.
    pub(crate) fn further(vmpl: Vmpl, index: u64) -> Self {
        let vmsa = vmsa_of(Vmpl::Vmpl3) + 0x1000 + index * 0x7000;
        Self {
            name: format!("further program {index} at {vmpl}"),
            vmsa,
            start: vmsa + 0x1000,
            results: FURTHER_RESULTS.start + index * 0x1000,
            stack: vmsa + 0x7000,
            ghcbs: GHCBS + (4 + index) * 0x4_0000,
            ..Self::new(vmpl)
        }
    }

    /// The address of the [`Outcome`] of the step `index`.
    pub fn outcome_of(&self, index: usize) -> u64 {
        self.results + (index * size_of::<Outcome>()) as u64
    }

    /// Runs `instructions` with these values in RAX, RCX and RDX. They must raise nothing, unless told.
    #[track_caller]
    pub fn step(&mut self, instructions: &[u8], [rax, rcx, rdx]: [u64; 3]) -> &mut Step {
        let outcome = self.outcome_of(self.steps.len());
        let end = self.start + (self.code.len() + 5 * 10 + instructions.len()) as u64;
        let moves = [(0xb848u16, rax), (0xb948, rcx), (0xba48, rdx), (0xbe49, outcome), (0xbf49, end)];
        for (opcode, value) in moves {
            self.code.extend([opcode.as_bytes(), value.as_bytes()].concat());
        }
        self.code.extend(instructions);
        // mov [r14], rax; mov [r14 + 8], rdx; pushfq; pop [r14 + 16]
        self.code.extend([0x49, 0x89, 0x06, 0x49, 0x89, 0x56, 8, 0x9c, 0x41, 0x8f, 0x46, 16]);
        self.steps.push_mut(Step::new())
    }

    /// Gives the word at `address`.
    #[track_caller]
    pub fn load(&mut self, address: u64) -> &mut Step {
        self.step(&[0x48, 0x8b, 0x00], [address, 0, 0])
    }

    /// Writes a word.
    #[track_caller]
    pub fn store(&mut self, address: u64, value: u64) -> &mut Step {
        self.step(&[0x48, 0x89, 0x10], [address, 0, value])
    }

    /// Gives its status, and carries if nothing changed.
    #[track_caller]
    pub fn pvalidate(&mut self, address: u64, size: PageSize, validate: bool) -> &mut Step {
        self.step(&[0xf2, 0x0f, 0x01, 0xff], [address, size as u64, validate.into()])
    }

    /// Gives its status.
    #[track_caller]
    pub fn rmpadjust(
        &mut self,
        address: u64,
        target: Vmpl,
        permissions: Permissions,
        vmsa: bool,
    ) -> &mut Step {
        self.step(&[0xf3, 0x0f, 0x01, 0xfe], [address, 0, Adjustment { target, permissions, vmsa }.encode()])
    }

    /// Spins until an exception comes.
    #[track_caller]
    pub fn spin(&mut self) -> &mut Step {
        self.step(&[0xeb, 0xfe], [0; 3])
    }

    /// HLT, with interrupts as they are.
    #[track_caller]
    pub fn halt(&mut self) -> &mut Step {
        self.step(&[0xf4], [0; 3])
    }

    /// Halts with interrupts off for good. It is no step, so the run may end before or after it.
    pub fn rest(&mut self) {
        // cli; again: hlt; jmp again
        self.code.extend([0xfa, 0xf4, 0xeb, 0xfd]);
    }

    /// Turns interrupts on, and spins until one comes.
    #[track_caller]
    pub fn spin_for(&mut self, vector: u64) {
        self.step(&[0xfb, 0xeb, 0xfe], [0; 3]).raises(vector, 0);
        self.step(&CLI, [0; 3]);
    }

    /// The same with HLT.
    #[track_caller]
    pub fn halt_for(&mut self, vector: u64) {
        self.step(&STI_HLT, [0; 3]).raises(vector, 0);
        self.step(&CLI, [0; 3]);
    }

    /// Spins until `address` holds `value`.
    #[track_caller]
    pub fn await_value(&mut self, address: u64, value: u64) -> &mut Step {
        // again: pause; cmp [rax], rdx; jne again
        self.step(&[0xf3, 0x90, 0x48, 0x39, 0x10, 0x75, 0xf9], [address, 0, value])
    }

    /// Spins until the VMSA at `vmsa` shows this exit. Only VMPL0 can look.
    #[track_caller]
    pub fn await_exit(&mut self, vmsa: u64, code: u64) {
        self.await_value(vmsa + offset_of!(Vmsa, guest_exit_code) as u64, code);
    }

    /// Lets [`Self::await_exit`] tell a stopped VMSA's next exit from its last.
    #[track_caller]
    pub fn clear_exit(&mut self, vmsa: u64) {
        self.store(vmsa + offset_of!(Vmsa, guest_exit_code) as u64, 0);
    }

    /// Sets a flag that all programs can see. It is no step, so the flag may let another end the run.
    pub fn raise(&mut self, flag: Flag) {
        // mov byte [flag], 1
        self.code.extend([&[0xc6, 0x04, 0x25], (flag.address() as u32).as_bytes(), &[1]].concat());
    }

    /// Spins until another program has raised `flag`.
    #[track_caller]
    pub fn await_flag(&mut self, flag: Flag) -> &mut Step {
        self.await_value(flag.address(), 1)
    }

    #[track_caller]
    pub(crate) fn finds(&mut self, flag: Flag, is_raised: bool) {
        self.load(flag.address()).gives(is_raised);
    }

    /// Runs what `body` adds `times` times. Its steps keep their last results.
    pub fn repeat(&mut self, times: u32, body: impl FnOnce(&mut Self)) {
        // mov r13d, times
        self.code.extend([&[0x41, 0xbd], times.as_bytes()].concat());
        let start = self.code.len() as i32;
        body(self);
        // dec r13d; jnz start
        self.code.extend([0x41, 0xff, 0xcd, 0x0f, 0x85]);
        self.code.extend((start - self.code.len() as i32 - 4).as_bytes());
    }

    /// Gives a wrong host some tens of milliseconds to do what it must not. A right one needs none.
    #[track_caller]
    pub fn linger(&mut self) {
        // again: rdtsc; shr eax, 27; and eax, 1; cmp eax, ecx; jne again
        let until_phase = [0x0f, 0x31, 0xc1, 0xe8, 27, 0x83, 0xe0, 1, 0x39, 0xc8, 0x75, 0xf4];
        for phase in [0, 1, 0] {
            self.step(&until_phase, [0, phase, 0]);
        }
    }

    /// A request in the GHCB MSR. The step answers with the response.
    #[track_caller]
    pub fn msr_request(&mut self, value: u64) -> &mut Step {
        self.step(
            &[&WRMSR[..], &VMGEXIT, &RDMSR].concat(),
            [value & 0xffff_ffff, MSR_GHCB.into(), value >> 32],
        )
    }

    #[track_caller]
    pub(crate) fn convert(&mut self, address: u64, operation: PageOperation) {
        let request = msr_page_state(Gpa(address).frame(), operation);
        self.msr_request(request).answers(MsrCode::PAGE_STATE_RESPONSE.with(0));
    }

    /// Writes `bytes` over zeros. The image cannot bring them, since QEMU launches a shared page as a private one.
    fn fill(&mut self, address: u64, bytes: &[u8]) {
        let words = bytes.chunks(8).zip((address as u32..).step_by(8));
        for (word, place) in words.filter(|(word, _)| *word != [0; 8]) {
            // mov rax, word; mov [place], rax
            self.code.extend([&[0x48, 0xb8], word, &[0x48, 0x89, 0x04, 0x25], place.as_bytes()].concat());
        }
    }

    pub(crate) fn last_ghcb(&self) -> u64 {
        self.ghcbs + self.requests * PAGE_SIZE as u64
    }

    /// Makes a request in a fresh GHCB, in which exactly `fields` are valid.
    #[track_caller]
    pub fn raw_request(&mut self, fields: &[(Field, u64)], buffer: &[u8]) -> &mut Step {
        let mut ghcb = Ghcb { protocol_version: PROTOCOL_VERSION, ..Ghcb::default() };
        self.requests += 1;
        let address = self.last_ghcb();
        if !buffer.is_empty() {
            ghcb.shared_buffer[..buffer.len()].copy_from_slice(buffer);
            ghcb.save.set(Field::Scratch, address + 0x800);
        }
        fields.iter().for_each(|(field, value)| ghcb.save.set(*field, *value));
        self.fill(shared(address), ghcb.as_bytes());
        self.msr_request(MsrCode::REGISTER_GHCB_REQUEST.with(address >> 12));
        self.msr_request(address)
    }

    /// A request with its header and `fields`, in a fresh GHCB.
    #[track_caller]
    pub fn request(&mut self, code: ExitCode, info: [u64; 2], fields: &[(Field, u64)]) -> &mut Step {
        self.raw_request(&[&header(code, info), fields].concat(), &[])
    }

    /// Reads a field of the last request's GHCB.
    #[track_caller]
    pub fn reply(&mut self, field: Field) -> &mut Step {
        self.load(shared(self.last_ghcb() + field as u64))
    }

    /// Reads the start of that GHCB's buffer.
    #[track_caller]
    pub fn scratch(&mut self) -> &mut Step {
        self.load(shared(self.last_ghcb() + 0x800))
    }
}

/// The fields that every request in a GHCB page has.
pub fn header(code: ExitCode, [info1, info2]: [u64; 2]) -> [(Field, u64); 3] {
    [(Field::ExitCode, code.0), (Field::ExitInfo1, info1), (Field::ExitInfo2, info2)]
}
