//! A fuzz target is a test called `fuzz_NAME` that ends in [`files`], [`verified_files`] or [`scripts`].
//!
//! Among the other tests it gets a fixed series of inputs. Under `scripts/fuzz NAME`, libFuzzer then goes on from there.

#![deny(missing_docs)]

mod choices;
#[cfg(feature = "libfuzzer")]
mod guided;
mod mutation;
#[cfg(feature = "libfuzzer")]
mod sys;

pub use choices::Choices;

#[cfg(feature = "libfuzzer")]
use guided::go_on;
use rand_chacha::ChaCha8Rng;
use rand_core::{RngCore, SeedableRng};

const MUTANTS_PER_SEED: usize = 250;
const SCRIPT_SIZE: usize = 2048;

#[cfg(not(feature = "libfuzzer"))]
fn go_on(_: &[Vec<u8>], _: &mut dyn FnMut(&[u8])) {}

/// For a parser. `read` returns whether it has accepted its input, as it must each seed and must not each mutant.
pub fn files(seeds: &[Vec<u8>], read: impl FnMut(&[u8]) -> bool) {
    files_accepting_fewer_than(MUTANTS_PER_SEED, seeds, read);
}

/// The same for a verifier, which must refuse most mutants of each seed.
pub fn verified_files(seeds: &[Vec<u8>], read: impl FnMut(&[u8]) -> bool) {
    files_accepting_fewer_than(MUTANTS_PER_SEED / 2, seeds, read);
}

fn files_accepting_fewer_than(limit: usize, seeds: &[Vec<u8>], mut read: impl FnMut(&[u8]) -> bool) {
    let mut bytes = noise(1);
    let choices = Choices::new(&mut bytes);
    for (index, seed) in seeds.iter().enumerate() {
        assert!(read(seed), "seed {index} is refused");
        let accepted = (0..MUTANTS_PER_SEED).filter(|_| read(&mutation::of(seed, &choices))).count();
        assert!(accepted < limit, "{accepted} mutants of seed {index} are accepted");
    }
    go_on(seeds, &mut |input| _ = read(input));
}

/// For one side of a conversation. `play` goes on until its choices are spent, and returns how many of its requests
/// succeeded. Over all `rounds`, at least `successes` must.
pub fn scripts(rounds: u64, successes: u64, mut play: impl FnMut(&Choices<'_>) -> u64) {
    let mut play = |script: &[u8]| play(&Choices::new(&mut script.iter().copied()));
    let seeds = Vec::from_iter((0..rounds).map(|seed| noise(seed).take(SCRIPT_SIZE).collect::<Vec<_>>()));
    let total: u64 = seeds.iter().map(|seed| play(seed)).sum();
    assert!(total >= successes, "only {total} requests succeeded");
    go_on(&seeds, &mut |script| _ = play(script));
}

/// Endless bytes that depend on `seed` alone.
pub fn noise(seed: u64) -> impl Iterator<Item = u8> {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    std::iter::repeat_with(move || generator.next_u32() as u8)
}
