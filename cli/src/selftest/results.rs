//! The results of a self-test, from which its text, its JSON and its JUnit file all come.

use crate::document::Document;
use selftest::Verdict;
use serde::Serialize;
use std::fmt;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    Scenarios,
    Hardware,
}

/// A scenario, or a case of the kit.
#[derive(Serialize)]
pub struct Claim {
    pub id: String,
    pub claim: &'static str,
}

/// What is to run.
#[derive(Serialize)]
pub struct List {
    suite: Suite,
    tests: Vec<Claim>,
}

impl Document for List {
    const FORMAT: &str = "nested-svsm-selftest-list";
}

#[derive(Serialize)]
pub struct Test {
    #[serde(flatten)]
    pub subject: Claim,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub seconds: f64,
}

/// It has every test from the start. One that has not ended is an error.
#[derive(Serialize)]
pub struct Results {
    pub suite: Suite,
    /// `None` while nothing shows what the host is.
    pub emulated: Option<bool>,
    pub passed: bool,
    /// What stopped the run.
    pub error: Option<String>,
    pub tests: Vec<Test>,
}

impl Document for Results {
    const FORMAT: &str = "nested-svsm-selftest";
}

#[derive(Default)]
pub struct Counts {
    pub passed: usize,
    pub failed: usize,
    pub errors: usize,
}

impl Suite {
    fn row(self, Claim { id, claim }: &Claim) -> String {
        let width = if self == Self::Scenarios { 22 } else { 20 };
        format!("{id:<width$} {claim}")
    }

    /// The text for a test that has ended.
    pub fn lines(self, test: &Test) -> String {
        let row = self.row(&test.subject);
        match (self, test.verdict.message()) {
            (Self::Scenarios, None) => format!("ok     {row}"),
            (Self::Scenarios, Some(reason)) => format!("FAILED {row}\n       {reason}"),
            (Self::Hardware, None) => format!("same    {row}"),
            (Self::Hardware, Some(answers)) => {
                format!("DIFFERS {row}\n{answers}").replace('\n', "\n        ")
            }
        }
    }
}

impl List {
    pub fn new<'a>(suite: Suite, claims: impl Iterator<Item = (&'a str, &'static str)>) -> Self {
        Self { suite, tests: claims.map(|(id, claim)| Claim { id: id.into(), claim }).collect() }
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tests.iter().try_for_each(|test| writeln!(f, "{}", self.suite.row(test)))
    }
}

impl Results {
    pub fn before_running(List { suite, tests }: List) -> Self {
        let waiting = |subject| Test {
            subject,
            verdict: Verdict::Error("the run ended before this test did".into()),
            seconds: 0.0,
        };
        let tests = tests.into_iter().map(waiting).collect();
        Self {
            suite,
            emulated: (suite == Suite::Scenarios).then_some(true),
            passed: false,
            error: None,
            tests,
        }
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for test in &self.tests {
            *match test.verdict {
                Verdict::Passed => &mut counts.passed,
                Verdict::Failed(_) => &mut counts.failed,
                Verdict::Error(_) => &mut counts.errors,
            } += 1;
        }
        counts
    }
}
