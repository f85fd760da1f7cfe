//! Runs the state check, and prints how many states each scenario has: `states [NAME...]`.

use std::process::ExitCode;
use std::time::Instant;
use svsm_model::states::{self, Scenario};

fn main() -> ExitCode {
    let names: Vec<_> = std::env::args().skip(1).collect();
    let known = Scenario::all();
    if let Some(name) = names.iter().find(|name| known.iter().all(|scenario| scenario.name != *name)) {
        let known: Vec<_> = known.iter().map(|scenario| scenario.name).collect();
        eprintln!("no scenario is called {name:?}: there are {known:?}");
        return ExitCode::from(2);
    }
    // A breach is a panic, and the counter-example repeats its message.
    std::panic::set_hook(Box::new(|_| ()));
    let mut status = ExitCode::SUCCESS;
    for scenario in
        known.into_iter().filter(|it| names.is_empty() || names.iter().any(|name| name == it.name))
    {
        let name = scenario.name;
        let start = Instant::now();
        let verdict = states::check(scenario);
        println!("{name}: {} states in {:.1} s", verdict.states, start.elapsed().as_secs_f32());
        if let Some(steps) = verdict.counter_example {
            println!("{steps}");
            status = ExitCode::FAILURE;
        } else if !verdict.idle_calls.is_empty() {
            println!("  never succeeded: {:?}", verdict.idle_calls);
            status = ExitCode::FAILURE;
        }
    }
    status
}
