//! The parts of `nsvsm run` that are processes of their own when it has booted the VM.

use super::options::RunOptions;
use super::supervise;
use crate::failure::{Outcome, exit_with};
use clap::Args;
use container_abi::protocol;
use container_run::relay::{Frames, Report, Request};
use container_run::{Address, App, Streams};
use std::fs::File;
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

#[derive(Args)]
pub struct Arguments {
    app: PathBuf,
    /// The disk that stands for the app's root.
    #[arg(long)]
    root: PathBuf,
    #[command(flatten)]
    options: RunOptions,
}

/// L1's half.
pub fn run(arguments: &Arguments) -> Outcome {
    let app = App { root: arguments.root.clone(), ..App::open(&arguments.app)? };
    let settings = arguments.options.settings()?;
    let channel = File::options().read(true).write(true).open("/dev/channel")?;
    let mut requests = BufReader::new(channel.try_clone()?);
    let (sender, signals) = mpsc::channel();
    let listener = thread::spawn(move || {
        while let Ok(Request::Signal(number)) = protocol::receive(&mut requests) {
            // It fails only if the run is over.
            let _ = sender.send(number);
        }
    });
    let [input, output, errors] = supervise::standard_files()?;
    let streams =
        Streams { input: Box::new(Frames::new(input)), outputs: [Box::new(output), Box::new(errors)] };
    let mut record = supervise::record(&app, &settings, None, false)?;
    let ending = supervise::supervise(&app, &settings, &mut record, streams, signals, |progress, _| {
        // If the port is broken, the last report fails too.
        let _ = protocol::send(&channel, &Report::Progress(progress));
    });
    protocol::send(&channel, &Report::Ended(ending))?;
    let _ = listener.join();
    Ok(())
}

/// Standard error is the connection too, so it says nothing.
pub fn dial(broker: &Address) -> Outcome {
    let carry = || -> anyhow::Result<u64> {
        let [mut input, mut output, _] = supervise::standard_files()?;
        let mut answers = broker.connect()?;
        let mut requests = answers.try_clone()?;
        thread::spawn(move || io::copy(&mut input, &mut requests).and(requests.shutdown(Shutdown::Write)));
        Ok(io::copy(&mut answers, &mut output)?)
    };
    exit_with(carry().is_err())
}
