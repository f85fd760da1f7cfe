//! Lets libFuzzer make every decision of an exploration: calls, guest messages and the host's moves.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    svsm_model::explore::scripted(input);
});
