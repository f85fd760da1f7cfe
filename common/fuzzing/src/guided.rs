//! Hands a target over to libFuzzer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, process, thread};

/// An input that takes this long is a hang.
const PATIENCE: Duration = Duration::from_secs(20);

static INPUTS_DONE: AtomicU64 = AtomicU64::new(0);

/// libFuzzer's own alarm reaches only the main thread, and a test has another. At an abort it saves the input.
fn watch() {
    loop {
        let before = INPUTS_DONE.load(Relaxed);
        thread::sleep(PATIENCE);
        if INPUTS_DONE.load(Relaxed) == before {
            eprintln!("error: an input has taken more than {PATIENCE:?}");
            process::abort();
        }
    }
}

/// The corpus is the folder `FUZZ_CORPUS`, and `FUZZ_OPTIONS` has libFuzzer's options, a line each.
pub fn go_on(seeds: &[Vec<u8>], run: &mut dyn FnMut(&[u8])) {
    let [corpus, options] =
        ["FUZZ_CORPUS", "FUZZ_OPTIONS"].map(|name| env::var(name).expect("use scripts/fuzz"));
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(format!("{corpus}/seed-{index}"), seed).expect("cannot write a seed");
    }
    thread::spawn(watch);
    let arguments = ["fuzz", &corpus, "-timeout=0"].into_iter().chain(options.lines());
    crate::sys::run_libfuzzer(arguments, &mut |input| {
        run(input);
        INPUTS_DONE.fetch_add(1, Relaxed);
    });
}
