//! How a guest tells its results: on the serial port, which a real host has too.
//!
//! One program writes the results of all, at the end or just before a step that should end the VM. A report after each
//! step would disturb what the cases look at, such as a VMSA's last exit. There is a line for each completed step, with
//! the address of its [`Outcome`] and that outcome's words, in hex. A last line holds 1 if the guest has finished, or 0.

use crate::layout::{REPORTER, RESULT_LIST, shared};
use crate::program::{CLI, Program, VMGEXIT, WRMSR};
use crate::step::Outcome;
use snp_abi::ghcb::{MSR_GHCB, MsrCode};
use snp_abi::termination::Termination;
use std::collections::HashMap;
use zerocopy::{FromBytes, IntoBytes};

/// RBX is a registered GHCB, RSI a list of the programs' results that ends in 0, and R9 the last line's number. Each line
/// is one request for `rep outsb` to port 0x3f8, from the GHCB's buffer.
#[rustfmt::skip]
pub const ROUTINE: &[&[u8]] = &[
    &[0x48, 0xad],                              // program: lodsq
    &[0x48, 0x95],                              // xchg rbp, rax
    &[0x48, 0x85, 0xed],                        // test rbp, rbp
    &[0x74, 0x2b],                              // je last
    &[0x48, 0x83, 0x7d, 0x10, 0x00],            // step: cmp qword [rbp + 0x10], 0
    &[0x74, 0xf0],                              // je program
    &[0x48, 0x89, 0xea],                        // mov rdx, rbp
    &[0xe8, 0x6b, 0x00, 0x00, 0x00],            // call first
    &[0x41, 0xb0, 0x05],                        // mov r8b, 5
    &[0x48, 0x8b, 0x55, 0x00],                  // field: mov rdx, qword [rbp + 0]
    &[0x48, 0x83, 0xc5, 0x08],                  // add rbp, 8
    &[0xe8, 0x61, 0x00, 0x00, 0x00],            // call word
    &[0x41, 0xfe, 0xc8],                        // dec r8b
    &[0x75, 0xee],                              // jne field
    &[0xe8, 0x0a, 0x00, 0x00, 0x00],            // call line
    &[0xeb, 0xd5],                              // jmp step
    &[0x44, 0x89, 0xca],                        // last: mov edx, r9d
    &[0xe8, 0x47, 0x00, 0x00, 0x00],            // call first
    &[0xc6, 0x47, 0xff, 0x0a],                  // line: mov byte [rdi - 1], 0xa
    &[0x8d, 0x83, 0x00, 0x08, 0x00, 0x00],      // lea eax, [rbx + 0x800]
    &[0x29, 0xc7],                              // sub edi, eax
    &[0x0f, 0xba, 0xf0, 0x1e],                  // btr eax, 0x1e
    &[0x48, 0xc7, 0x83, 0x90, 0x03, 0x00, 0x00, 0x7b, 0x00, 0x00, 0x00], // mov qword [rbx + 0x390], 0x7b
    &[0x48, 0xc7, 0x83, 0x98, 0x03, 0x00, 0x00, 0x1c, 0x02, 0xf8, 0x03], // mov qword [rbx + 0x398], 0x3f8021c
    &[0x48, 0x89, 0xbb, 0xa0, 0x03, 0x00, 0x00], // mov qword [rbx + 0x3a0], rdi
    &[0x48, 0x89, 0x83, 0xa8, 0x03, 0x00, 0x00], // mov qword [rbx + 0x3a8], rax
    &[0xc6, 0x83, 0xfe, 0x03, 0x00, 0x00, 0x3c], // mov byte [rbx + 0x3fe], 0x3c
    &[0xc6, 0x83, 0xfa, 0x0f, 0x00, 0x00, 0x02], // mov byte [rbx + 0xffa], 2
    &[0xf3, 0x0f, 0x01, 0xd9],                  // vmgexit
    &[0xc3],                                    // ret
    &[0x8d, 0xbb, 0x00, 0x08, 0x00, 0x00],      // first: lea edi, [rbx + 0x800]
    &[0x48, 0x89, 0xd1],                        // word: mov rcx, rdx
    &[0x80, 0xc9, 0x01],                        // or cl, 1
    &[0x48, 0x0f, 0xbd, 0xc9],                  // bsr rcx, rcx
    &[0x80, 0xe1, 0x3c],                        // and cl, 0x3c
    &[0x48, 0x89, 0xd0],                        // digit: mov rax, rdx
    &[0x48, 0xd3, 0xe8],                        // shr rax, cl
    &[0x24, 0x0f],                              // and al, 0xf
    &[0x3c, 0x0a],                              // cmp al, 0xa
    &[0x72, 0x02],                              // jb decimal
    &[0x04, 0x27],                              // add al, 0x27
    &[0x04, 0x30],                              // decimal: add al, 0x30
    &[0xaa],                                    // stosb
    &[0x80, 0xe9, 0x04],                        // sub cl, 4
    &[0x79, 0xea],                              // jns digit
    &[0xb0, 0x20],                              // mov al, 0x20
    &[0xaa],                                    // stosb
    &[0xc3],                                    // ret
];

/// The code that writes the GHCB MSR.
fn set_msr(value: u64) -> Vec<u8> {
    let halves = [value as u32, (value >> 32) as u32];
    // mov ecx, the MSR; mov eax, the lower half; mov edx, the upper
    [&[0xb9], MSR_GHCB.as_bytes(), &[0xb8], halves[0].as_bytes(), &[0xba], halves[1].as_bytes(), &WRMSR]
        .concat()
}

impl Program {
    fn call_routine(&self, has_finished: bool) -> Vec<u8> {
        let register = set_msr(MsrCode::REGISTER_GHCB_REQUEST.with(self.ghcbs >> 12));
        let mut code = [&CLI[..], &register, &VMGEXIT, &set_msr(self.ghcbs)].concat();
        // To EBX, ESI, R9D and EAX.
        let opcodes: [&[u8]; 4] = [&[0xbb], &[0xbe], &[0x41, 0xb9], &[0xb8]];
        let values = [shared(self.ghcbs), RESULT_LIST, has_finished.into(), REPORTER];
        for (opcode, value) in opcodes.into_iter().zip(values) {
            code.extend([opcode, (value as u32).as_bytes()].concat());
        }
        // call rax
        code.extend([0xff, 0xd0]);
        code
    }

    /// What follows every program, so that one which a host lets run too far still ends the run with a report.
    pub(crate) fn ending(&self) -> Vec<u8> {
        // again: jmp again
        [&self.call_routine(true)[..], &set_msr(Termination::GENERAL.to_msr()), &VMGEXIT, &[0xeb, 0xfe]]
            .concat()
    }

    /// Reports the results so far, since the next step should end the VM.
    pub(crate) fn report(&mut self) {
        self.code.extend(self.call_routine(false));
    }

    /// Reports, and ends the run. Its one step shows that this program did so.
    #[track_caller]
    pub fn finish(&mut self) {
        self.step(&[], [0; 3]);
        self.code.extend(self.ending());
    }
}

/// What a guest wrote on the serial port.
pub struct Report {
    /// By address.
    outcomes: HashMap<u64, Outcome>,
    /// Otherwise the guest went on to a step that should end the VM.
    pub has_finished: bool,
}

impl Report {
    /// The last whole report in `serial`, if there is one.
    pub fn parse(serial: &str) -> Option<Self> {
        let numbers = |line: &str| -> Option<Vec<_>> {
            line.split(' ').map(|word| u64::from_str_radix(word, 16).ok()).collect()
        };
        let mut outcomes = HashMap::new();
        let mut last = None;
        for line in serial.lines().filter_map(numbers) {
            match line[..] {
                [end @ (0 | 1)] => last = Some(Self { outcomes: outcomes.clone(), has_finished: end == 1 }),
                [address, ref words @ ..] => {
                    outcomes.extend(Outcome::read_from_bytes(words.as_bytes()).map(|found| (address, found)));
                }
                [] => {}
            }
        }
        last
    }

    /// The outcomes of the steps that `program` had completed.
    pub fn outcomes(&self, program: &Program) -> Vec<Outcome> {
        let addresses = (program.results..).step_by(size_of::<Outcome>()).take(program.steps.len());
        addresses.map_while(|address| self.outcomes.get(&address).copied()).collect()
    }

    /// A line for each result of `program`, with repeats counted, and one on how far it came.
    pub(crate) fn describe(&self, program: &Program) -> Vec<String> {
        let name = &program.name;
        let outcomes = self.outcomes(program);
        let results = program.steps.iter().zip(&outcomes).filter_map(|(step, found)| step.describe(*found));
        let results = Vec::from_iter(results);
        let lines = results.chunk_by(PartialEq::eq).map(|equal| match equal.len() {
            1 => format!("{name}, {}", equal[0]),
            count => format!("{name}, {} ({count} times)", equal[0]),
        });
        let progress = format!("{name} completed {} of {} steps", outcomes.len(), program.steps.len());
        lines.chain((!program.steps.is_empty()).then_some(progress)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use snp_abi::Vmpl;

    fn results(serial: &str) -> Option<(bool, Vec<String>)> {
        let mut program = Program::new(Vmpl::Vmpl0);
        program.load(0).gives(7u64).of_which_count(0xf);
        program.load(0).gives(0xccu64).in_place_of(5);
        program.store(0, 0);
        let report = Report::parse(serial)?;
        let without_place = |line: String| line.rsplit(": ").next().unwrap().to_owned();
        Some((report.has_finished, report.describe(&program).into_iter().map(without_place).collect()))
    }

    #[test]
    fn results_are_what_the_guest_wrote_and_not_what_was_expected() {
        let (has_finished, lines) = results("130000 f8 0 2 0 0\nnoise\n130028 5 0 2 0 0\n0\n").unwrap();
        assert!(!has_finished);
        assert_eq!(lines, ["0x8", "0x5", "VMPL0 completed 2 of 3 steps"]);

        let serial = "0\n130000 17 9 2 0 0\n130028 6 0 2 0 0\n130050 0 0 2 404 1d\n1\n";
        let (has_finished, lines) = results(serial).unwrap();
        assert!(has_finished);
        assert_eq!(lines, ["0x7", "not 0x5", "vector 0x1d with error 0x404", "VMPL0 completed 3 of 3 steps"]);

        assert_eq!(results("130000 7 0 2 0 0\n"), None);
    }
}
