//! Judging Linux's log.

const SIGNS: [&str; 13] = [
    "WARNING:",
    "BUG:",
    "Oops",
    "Call Trace",
    "INFO: task",
    "rcu: INFO",
    "nested_svsm: cannot",
    "nested_svsm: teardown",
    "nested_svsm: the SVSM",
    "leaking",
    "did not come back",
    "lost until",
    "retired",
];

/// The lines of `log` that tell of a fault in Linux or in our driver.
///
/// One warning is left out. Under SEV-ES, Linux 6.12 reads 15 bytes at a program's CPUID with interrupts off. If they reach
/// into a page that is not mapped yet, it warns once and goes on. Any program may meet that, by where its code happens to lie.
pub fn troubles(log: &str) -> Vec<&str> {
    let is_harmless =
        |trace: &str| trace.contains("do_user_addr_fault") && trace.contains("insn_fetch_from_user_inatomic");
    let judged = log.split("[ cut here ]").map(|part| match part.split_once("[ end trace") {
        Some((trace, rest)) if is_harmless(trace) => rest,
        _ => part,
    });
    judged.flat_map(str::lines).filter(|line| SIGNS.iter().any(|sign| line.contains(sign))).collect()
}

/// `log` must hold the kernel's log from its start, and may hold other text too.
#[track_caller]
pub fn assert_no_trouble(log: &str) {
    assert!(log.contains("Linux version"), "this is no kernel's log:\n{log}");
    assert_eq!(troubles(log), [""; 0], "{log}");
}
