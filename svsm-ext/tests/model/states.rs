//! The state check. The example `states` of `svsm-model` prints its figures.

use svsm_model::states::{self, Scenario};

fn check(share: usize) {
    for scenario in Scenario::all().into_iter().skip(share).step_by(2) {
        let name = scenario.name;
        let verdict = states::check(scenario);
        if let Some(steps) = verdict.counter_example {
            panic!("{name} has a counter-example:\n{steps}");
        }
        assert!(verdict.idle_calls.is_empty() && verdict.states > 1000, "{name}: {verdict:?}");
    }
}

#[test]
fn every_state_of_every_second_scenario_keeps_every_rule() {
    check(0);
}

#[test]
fn every_state_of_the_other_scenarios_keeps_every_rule() {
    check(1);
}
