//! A straight line of machine code, whose steps record their results for the test to check.

use crate::guest::{FLAGS, GHCBS, IMAGE, STACKS, Shared, shared, vmsa_of};
use snp_abi::ghcb::{
    ExitCode, Field, Ghcb, MSR_GHCB, MsrCode, PROTOCOL_VERSION, PageOperation, msr_page_state,
};
use snp_abi::rmp::Adjustment;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, PAGE_SIZE, PageSize, Permissions, Vmpl};
use std::mem::offset_of;
use std::panic::Location;
use zerocopy::{FromBytes, IntoBytes};

/// What a step leaves at the address in R14.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct Outcome {
    rax: u64,
    rdx: u64,
    /// Zero only if the step never ran.
    flags: u64,
    error: u64,
    vector: u64,
}

/// An exception handler: notes the vector and error code, and goes on at the address in R15.
pub fn handler(vector: u8) -> Vec<u8> {
    let pop_error: &[u8] = if matches!(vector, 13 | 14 | 29) { &[0x41, 0x8f, 0x46, 24] } else { &[] };
    [pop_error, &[0x41, 0xc6, 0x46, 32, vector], &[0x4c, 0x89, 0x3c, 0x24], &[0x48, 0xcf]].concat()
}

pub struct Step {
    place: &'static Location<'static>,
    exception: (u64, u64),
    rax: Option<u64>,
    msr: Option<u64>,
    carry: Option<bool>,
    runs: bool,
}

impl Step {
    pub fn gives(&mut self, rax: impl Into<u64>) -> &mut Self {
        self.rax = Some(rax.into());
        self
    }

    /// The value in EDX:EAX.
    pub fn answers(&mut self, msr: u64) {
        self.msr = Some(msr);
    }

    pub fn carry(&mut self, set: bool) {
        self.carry = Some(set);
    }

    pub fn raises(&mut self, vector: u64, error: u64) {
        self.exception = (vector, error);
    }

    pub fn never_completes(&mut self) {
        self.runs = false;
    }

    /// Returns whether later steps should have run.
    pub fn check(&self, found: Outcome, ending: &str) -> bool {
        let context = format!("the step at {} left {found:x?}; the VM ended with: {ending}", self.place);
        assert_eq!(found.flags != 0, self.runs, "{context}");
        assert_eq!((found.vector, found.error), self.exception, "{context}");
        assert!(self.rax.is_none_or(|rax| rax == found.rax), "not {:x?}: {context}", self.rax);
        assert!(
            self.msr.is_none_or(|msr| msr == found.rdx << 32 | found.rax),
            "not {:x?}: {context}",
            self.msr
        );
        assert!(self.carry.is_none_or(|carry| carry == (found.flags & 1 == 1)), "{context}");
        self.runs
    }
}

/// How programs show one another how far they have come.
#[derive(Clone, Copy)]
pub struct Flag(pub u64);

impl Flag {
    fn address(self) -> u64 {
        FLAGS + 8 * self.0
    }
}

pub struct Program {
    pub vmpl: Vmpl,
    pub vmsa: u64,
    /// Its top.
    pub stack: u64,
    pub start: u64,
    pub results: u64,
    pub code: Vec<u8>,
    pub steps: Vec<Step>,
    /// The GHCBs, each filled in before the launch and used once.
    pub ghcbs: Vec<Shared>,
    next_ghcb: u64,
}

const WRMSR: [u8; 2] = [0x0f, 0x30];
pub const RDMSR: [u8; 2] = [0x0f, 0x32];
const CLI: [u8; 1] = [0xfa];
pub const STI_HLT: [u8; 2] = [0xfb, 0xf4];
const VMGEXIT: [u8; 4] = [0xf3, 0x0f, 0x01, 0xd9];

impl Program {
    /// The program that each VMPL has in the image.
    pub fn new(vmpl: Vmpl) -> Self {
        let index = vmpl as u64;
        Self {
            vmpl,
            vmsa: vmsa_of(vmpl),
            stack: STACKS + index * 0x1000,
            start: IMAGE.start + 0x1_0000 + index * 0x8000,
            results: IMAGE.start + 0x3_0000 + index * 0x4000,
            code: Vec::new(),
            steps: Vec::new(),
            ghcbs: Vec::new(),
            next_ghcb: GHCBS + index * 0x4_0000,
        }
    }

    /// A further one, in pages of its own after those VMSAs: its VMSA, code, results and stack.
    pub fn further(vmpl: Vmpl, index: u64) -> Self {
        let vmsa = vmsa_of(Vmpl::Vmpl3) + 0x1000 + index * 0x7000;
        Self {
            vmsa,
            start: vmsa + 0x1000,
            results: vmsa + 0x4000,
            stack: vmsa + 0x7000,
            next_ghcb: GHCBS + (4 + index) * 0x4_0000,
            ..Self::new(vmpl)
        }
    }

    /// Runs `instructions` with these values in RAX, RCX and RDX. They must raise nothing, unless told.
    #[track_caller]
    pub fn step(&mut self, instructions: &[u8], [rax, rcx, rdx]: [u64; 3]) -> &mut Step {
        let outcome = self.results + (self.steps.len() * size_of::<Outcome>()) as u64;
        let end = self.start + (self.code.len() + 5 * 10 + instructions.len()) as u64;
        let moves = [(0xb848u16, rax), (0xb948, rcx), (0xba48, rdx), (0xbe49, outcome), (0xbf49, end)];
        for (opcode, value) in moves {
            self.code.extend([opcode.as_bytes(), value.as_bytes()].concat());
        }
        self.code.extend(instructions);
        // mov [r14], rax; mov [r14 + 8], rdx; pushfq; pop [r14 + 16]
        self.code.extend([0x49, 0x89, 0x06, 0x49, 0x89, 0x56, 8, 0x9c, 0x41, 0x8f, 0x46, 16]);
        let place = Location::caller();
        self.steps.push_mut(Step { place, exception: (0, 0), rax: None, msr: None, carry: None, runs: true })
    }

    #[track_caller]
    pub fn load(&mut self, address: u64) -> &mut Step {
        self.step(&[0x48, 0x8b, 0x00], [address, 0, 0])
    }

    #[track_caller]
    pub fn store(&mut self, address: u64, value: u64) -> &mut Step {
        self.step(&[0x48, 0x89, 0x10], [address, 0, value])
    }

    #[track_caller]
    pub fn pvalidate(&mut self, address: u64, size: PageSize, validate: bool) -> &mut Step {
        self.step(&[0xf2, 0x0f, 0x01, 0xff], [address, size as u64, validate.into()])
    }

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
    fn await_value(&mut self, address: u64, value: u64) -> &mut Step {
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

    #[track_caller]
    pub fn await_flag(&mut self, flag: Flag) -> &mut Step {
        self.await_value(flag.address(), 1)
    }

    #[track_caller]
    pub fn finds(&mut self, flag: Flag, is_raised: bool) {
        self.load(flag.address()).gives(is_raised);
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

    #[track_caller]
    pub fn msr_request(&mut self, value: u64) -> &mut Step {
        self.step(
            &[&WRMSR[..], &VMGEXIT, &RDMSR].concat(),
            [value & 0xffff_ffff, MSR_GHCB.into(), value >> 32],
        )
    }

    #[track_caller]
    pub fn convert(&mut self, address: u64, operation: PageOperation) {
        let request = msr_page_state(Gpa(address).frame(), operation);
        self.msr_request(request).answers(MsrCode::PAGE_STATE_RESPONSE.with(0));
    }

    /// Makes a request in a fresh GHCB, in which exactly `fields` are valid.
    #[track_caller]
    pub fn raw_request(&mut self, fields: &[(Field, u64)], buffer: &[u8]) -> &mut Step {
        let mut ghcb = Ghcb { protocol_version: PROTOCOL_VERSION, ..Ghcb::default() };
        let address = self.next_ghcb;
        self.next_ghcb += PAGE_SIZE as u64;
        if !buffer.is_empty() {
            ghcb.shared_buffer[..buffer.len()].copy_from_slice(buffer);
            ghcb.save.set(Field::Scratch, address + 0x800);
        }
        fields.iter().for_each(|(field, value)| ghcb.save.set(*field, *value));
        self.ghcbs.push((address, ghcb.as_bytes().to_vec()));
        self.msr_request(MsrCode::REGISTER_GHCB_REQUEST.with(address >> 12));
        self.msr_request(address)
    }

    #[track_caller]
    pub fn request(&mut self, code: ExitCode, info: [u64; 2], fields: &[(Field, u64)]) -> &mut Step {
        self.raw_request(&[&header(code, info), fields].concat(), &[])
    }

    /// Reads a field of the last request's GHCB.
    #[track_caller]
    pub fn reply(&mut self, field: Field) -> &mut Step {
        self.load(shared(self.next_ghcb - PAGE_SIZE as u64 + field as u64))
    }

    /// Reads the start of that GHCB's buffer.
    #[track_caller]
    pub fn scratch(&mut self) -> &mut Step {
        self.load(shared(self.next_ghcb - PAGE_SIZE as u64 + 0x800))
    }
}

pub fn header(code: ExitCode, [info1, info2]: [u64; 2]) -> [(Field, u64); 3] {
    [(Field::ExitCode, code.0), (Field::ExitInfo1, info1), (Field::ExitInfo2, info2)]
}
