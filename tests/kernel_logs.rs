//! The judge of Linux's log, on which the tests that boot a VM rely.

use crate::harness::kernel_log::troubles;

const WARNING: &str = "WARNING: CPU: 0 PID: 7 at arch/x86/mm/fault.c:1276 do_user_addr_fault+0x2a2/0x670";

fn trace(caller: &str) -> String {
    format!("---[ cut here ]---\n{WARNING}\nCall Trace:\n {caller}+0x5a/0x70\n---[ end trace 0 ]---\n")
}

#[test]
fn only_the_warning_about_a_programs_cpuid_is_passed_over() {
    let harmless = trace("insn_fetch_from_user_inatomic");
    assert_eq!(troubles(&harmless), [""; 0]);
    assert_eq!(troubles(&format!("BUG: before\n{harmless}Oops: after")), ["BUG: before", "Oops: after"]);
    assert_eq!(troubles(&(trace("nsvsm_ioctl") + &harmless)), [WARNING, "Call Trace:"]);
    assert_eq!(troubles(harmless.split_once("---[ end").unwrap().0), [WARNING, "Call Trace:"]);
}
