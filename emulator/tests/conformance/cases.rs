//! A test of each case. Its report on the serial port must also say what its memory does.

use crate::run::check;
use conformance::{CASES, Report};

fn holds(function: &str) {
    let case = CASES.iter().find(|case| case.name() == function.replace('_', "-")).unwrap();
    let guest = (case.guest)();
    let run = check(&guest);
    let report = Report::parse(&run.serial).expect("a report");
    assert_eq!(report.has_finished, guest.death.is_none());
    for (program, completed) in guest.all_programs().zip(run.outcomes) {
        let reported = report.outcomes(program);
        // A fatal request registers its GHCB after the report.
        let unreported = completed.strip_prefix(&reported[..]).expect("the outcomes that are in memory");
        assert!(unreported.len() <= usize::from(!report.has_finished), "{}", run.serial);
    }
}

macro_rules! tests {
    ($($group:ident { $($function:ident $rule:literal)* })*) => {
        $(mod $group {
            $(#[test]
            fn $function() {
                super::holds(stringify!($function));
            })*
        })*
    };
}

conformance::with_cases!(tests);
