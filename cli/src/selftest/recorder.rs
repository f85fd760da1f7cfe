//! Takes a self-test's results to wherever the user wants them, however the run ends.

use super::results::{List, Results};
use super::{Arguments, junit};
use crate::document::Document;
use crate::failure::{Failure, Outcome, exit_with};
use crate::files::{self, Log, Output};
use selftest::Verdict;
use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

pub struct Recorder {
    pub results: Results,
    /// For the text: standard output, unless a document goes there.
    pub table: Box<dyn Write>,
    /// How many tests have ended, and when the last did.
    ended: usize,
    since: Instant,
    json: Option<Output>,
    junit: Option<Output>,
    log: Option<Output>,
}

impl Recorder {
    /// `other` is a further output of the command.
    pub fn new(list: List, arguments: &Arguments, other: Option<&Path>) -> Result<Self, Failure> {
        let json = arguments.format.json.then_some(Path::new("-"));
        let junit = arguments.junit.as_deref();
        let is_taken = [json, junit, other].into_iter().flatten().any(files::is_standard);
        let output = |path: Option<&Path>| path.map(Output::new).transpose();
        Ok(Self {
            results: Results::before_running(list),
            table: if is_taken { Box::new(io::stderr()) } else { Box::new(io::stdout()) },
            ended: 0,
            since: Instant::now(),
            json: output(json)?,
            junit: output(junit)?,
            log: output(arguments.log.as_deref())?,
        })
    }

    /// Calls `tests` with the log, and writes the documents even if that fails.
    pub fn run(mut self, tests: impl FnOnce(&mut Self, &mut dyn Write) -> Outcome) -> Outcome {
        let start = || {
            // If there is no room for this run's file, an earlier one must not pass for it.
            self.junit.iter().try_for_each(Output::clear)?;
            self.save_progress()?;
            match self.log.take().map(Log::start).transpose()? {
                Some(log) => tests(&mut self, &mut &log),
                None => tests(&mut self, &mut io::sink()),
            }
        };
        let outcome: Outcome = start();
        let results = &mut self.results;
        results.passed = outcome.is_ok() && results.counts().passed == results.tests.len();
        if let Err(Failure::Failed(error) | Failure::BadInput(error)) = &outcome {
            results.error = Some(format!("{error:#}"));
        }
        let json = self.json.iter().try_for_each(|output| output.write(results.to_json()?.as_bytes()));
        let junit = self.junit.iter().try_for_each(|output| output.write(&junit::file(results)?));
        outcome?;
        json.and(junit)?;
        exit_with(!results.passed)
    }

    /// Ends the next test.
    pub fn record(&mut self, verdict: Verdict) -> io::Result<()> {
        let test = &mut self.results.tests[self.ended];
        test.verdict = verdict;
        test.seconds = self.since.elapsed().as_millis() as f64 / 1000.0;
        self.ended += 1;
        self.since = Instant::now();
        writeln!(self.table, "{}", self.results.suite.lines(test))?;
        self.save_progress().map_err(|error| io::Error::other(format!("{error:#}")))
    }

    /// So that even a run that is killed leaves a complete file.
    fn save_progress(&self) -> anyhow::Result<()> {
        let mut file = self.junit.iter().filter(|output| output.is_file());
        file.try_for_each(|output| output.write(&junit::file(&self.results)?))
    }
}
