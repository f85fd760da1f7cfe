//! A list of allowed system calls, and the seccomp filters that enforce it.

use crate::device;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use std::collections::BTreeMap;
use syscalls::Sysno::{self, *};

/// An argument's index, and a test of its low 32 bits.
type Condition = (u8, SeccompCmpOp, u32);

/// What the C library and Rust's runtime need for memory, time, locks and threads, and to end.
const RUNTIME: [Sysno; 24] = [
    brk,
    clock_gettime,
    clock_nanosleep,
    // It only fails. Its arguments are out of a filter's sight, so the C library must fall back on `clone`.
    clone3,
    close,
    exit,
    exit_group,
    futex,
    getpid,
    getrandom,
    gettid,
    gettimeofday,
    madvise,
    mremap,
    munmap,
    restart_syscall,
    rseq,
    rt_sigprocmask,
    rt_sigreturn,
    sched_getaffinity,
    sched_yield,
    set_robust_list,
    sigaltstack,
    write,
];

/// For each call, the ways to make it.
pub struct Calls(BTreeMap<Sysno, Vec<Vec<Condition>>>);

impl Calls {
    /// Enough to compute on several threads, and to write to open files. No new code can be mapped.
    pub fn of_runtime() -> Self {
        let thread = libc::CLONE_THREAD as u32;
        let not_code = [(2, libc::PROT_EXEC as u32, 0)];
        Self(BTreeMap::new())
            .with(RUNTIME)
            .with_bits(clone, &[(0, thread, thread)])
            .with_bits(mmap, &not_code)
            .with_bits(mprotect, &not_code)
            // A debug build asks this of each file that it closes.
            .with_values(fcntl, 1, [libc::F_GETFD as u32])
            .with_values(prctl, 0, [libc::PR_SET_NAME as u32])
            .with_values(tgkill, 0, [std::process::id()])
            .allow(rt_sigaction, vec![(0, SeccompCmpOp::Ne, libc::SIGSYS as u32)])
    }

    fn allow(mut self, call: Sysno, conditions: Vec<Condition>) -> Self {
        self.0.entry(call).or_default().push(conditions);
        self
    }

    /// With any arguments.
    pub fn with(self, calls: impl IntoIterator<Item = Sysno>) -> Self {
        calls.into_iter().fold(self, |all, call| all.allow(call, Vec::new()))
    }

    /// If the argument with this index is one of the values.
    pub fn with_values(self, call: Sysno, index: u8, values: impl IntoIterator<Item = u32>) -> Self {
        values.into_iter().fold(self, |all, value| all.allow(call, vec![(index, SeccompCmpOp::Eq, value)]))
    }

    /// If for each index, mask and value, that argument under the mask is the value.
    pub fn with_bits(self, call: Sysno, tests: &[(u8, u32, u32)]) -> Self {
        let condition =
            |&(index, mask, value): &(u8, u32, u32)| (index, SeccompCmpOp::MaskedEq(mask.into()), value);
        self.allow(call, tests.iter().map(condition).collect())
    }

    /// The requests of `/dev/nested-svsm` that run a launched guest and end it. None claims memory or launches another.
    pub fn with_launched_guest(self) -> Self {
        let requests = device::AFTER_LAUNCH.map(|number| u16::from_be_bytes([device::GROUP, number]));
        requests.into_iter().fold(self, |all, request| all.with_bits(ioctl, &[(1, 0xffff, request.into())]))
    }

    /// In the order in which to apply them, since the second forbids adding a filter.
    pub(super) fn compile(self) -> Result<[BpfProgram; 2], BackendError> {
        let condition = |(index, test, value): Condition| {
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value.into())
        };
        let rule =
            |way: Vec<Condition>| SeccompRule::new(way.into_iter().map(condition).collect::<Result<_, _>>()?);
        let rules = self.0.into_iter().map(|(call, ways)| {
            // To the library, no rule means any arguments.
            let ways = if ways.iter().any(Vec::is_empty) { Vec::new() } else { ways };
            Ok((call.id().into(), ways.into_iter().map(rule).collect::<Result<_, _>>()?))
        });
        let filter = |rules, otherwise, action| {
            BpfProgram::try_from(SeccompFilter::new(rules, otherwise, action, TargetArch::x86_64)?)
        };
        let absent = SeccompAction::Errno(libc::ENOSYS as u32);
        Ok([
            filter([(clone3.id().into(), vec![])].into(), SeccompAction::Allow, absent)?,
            filter(rules.collect::<Result<_, BackendError>>()?, SeccompAction::Trap, SeccompAction::Allow)?,
        ])
    }
}
