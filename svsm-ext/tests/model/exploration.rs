//! The quick share of the model's searches. `scripts/soak-model` is the long form.

use svsm_model::{explore, search};

/// Seeds with lawful sequences that come once in millions of steps.
const RARE: [u64; 5] = [
    24_676,  // A guest runs as L1's call to write to it begins.
    87_470,  // Another CPU creates the guest that a call names.
    101_058, // L1 edits a report in a guest that allows debugging.
    213_744, // The host hides a VMSA with a pending call while its guest moves in.
    272_474, // The same, with a page that was once another guest's VMSA.
];

#[test]
fn seeded_sequences_make_every_call_and_keep_every_invariant() {
    let mut tally = explore::Tally::default();
    (0..500).for_each(|seed| explore::seeded(seed, &mut tally));
    let reached = [
        tally.launches,
        tally.teardowns,
        tally.reports,
        tally.plain_reports,
        tally.direct_entries,
        tally.host_moves_within_calls,
        tally.ejections,
        tally.dedicated_runs,
        tally.dedicated_vcpus_created,
        tally.decommissions_while_bound,
        tally.keyed_launches,
        tally.dishonest_answers,
    ];
    assert!(
        tally.steps > 20_000 && tally.relocated_launches > 5 && reached.iter().all(|&count| count > 20),
        "{tally:?}"
    );
    crate::coverage::assert_all_among(&tally.successes);
}

#[test]
fn rare_sequences_keep_every_invariant() {
    RARE.into_iter().for_each(|seed| explore::seeded(seed, &mut explore::Tally::default()));
}

#[test]
fn fuzz_svsm() {
    fuzzing::scripts(20, 20, |choices| {
        let mut tally = explore::Tally::default();
        explore::explore(choices, &mut tally);
        tally.launches
    });
}

#[test]
fn every_interruption_of_a_guests_life_keeps_every_invariant() {
    assert!(search::every_interruption() > 1000);
}

#[test]
fn every_interruption_of_a_relocated_launch_keeps_every_invariant() {
    assert!(search::every_interrupted_relocation() > 200);
}
