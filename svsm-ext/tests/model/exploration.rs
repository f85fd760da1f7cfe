//! The quick share of the model's searches. The example `long_run` of `svsm-model` is the long form.

use rand_chacha::ChaCha8Rng;
use rand_core::{RngCore, SeedableRng};
use svsm_model::{explore, search};

#[test]
fn seeded_sequences_keep_every_invariant() {
    let mut tally = explore::Tally::default();
    (0..150).for_each(|seed| explore::seeded(seed, &mut tally));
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
    ];
    assert!(
        tally.steps > 20_000 && tally.relocated_launches > 5 && reached.iter().all(|&count| count > 20),
        "{tally:?}"
    );
}

#[test]
fn the_fuzz_target_takes_inputs_of_any_length() {
    let mut generator = ChaCha8Rng::seed_from_u64(1);
    for length in [0, 1, 2, 7, 64, 500, 4096] {
        let mut input = vec![0; length];
        generator.fill_bytes(&mut input);
        assert!(explore::scripted(&input).steps <= length as u64);
    }
    // Zeros are an honest L1 under an honest host.
    assert_eq!(explore::scripted(&[0; 200]).launches, 1);
}

#[test]
fn every_sequence_of_three_moves_keeps_every_invariant() {
    assert_eq!(search::every_sequence(3), 2197);
}

#[test]
fn every_interruption_of_a_guests_life_keeps_every_invariant() {
    assert!(search::every_interruption() > 1000);
}

#[test]
fn every_interruption_of_a_relocated_launch_keeps_every_invariant() {
    assert!(search::every_interrupted_relocation() > 200);
}
