//! One process of `scripts/soak-model`: `long_run STEPS FIRST_SEED`.

use std::process::ExitCode;
use svsm_model::explore;

fn main() -> ExitCode {
    let arguments: Result<Vec<u64>, _> = std::env::args().skip(1).map(|argument| argument.parse()).collect();
    let Ok(&[steps, first]) = arguments.as_deref() else {
        eprintln!("usage: long_run STEPS FIRST_SEED");
        return ExitCode::from(2);
    };
    let mut tally = explore::Tally::default();
    let mut seed = first;
    while tally.steps < steps {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| explore::seeded(seed, &mut tally)))
            .is_err()
        {
            eprintln!("seed {seed} failed");
            return ExitCode::FAILURE;
        }
        seed = seed.wrapping_add(1);
    }
    let kinds = std::mem::take(&mut tally.successes).len();
    println!("seeds {first}..{seed} passed, with {kinds} kinds of call: {tally:?}");
    ExitCode::SUCCESS
}
