//! Blind changes to a file.

use crate::Choices;

pub fn of(seed: &[u8], choices: &Choices<'_>) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    let start = choices.index(seed.len());
    let other = choices.index(seed.len());
    let span = start..seed.len().min(start + 1 + choices.index(40));
    match choices.below(6) {
        0 => bytes.truncate(start),
        1 => drop(bytes.drain(span)),
        2 => drop(bytes.splice(other..other, seed[span].iter().copied())),
        3 => bytes[span].fill(choices.pick(&[0, 0xff, 0x1b])),
        4 => bytes[start] = seed[other],
        _ => bytes[start] ^= 1 << choices.below(8),
    }
    bytes
}
