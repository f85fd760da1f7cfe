//! Reading a self-test's results, with Python's parser for the XML.

use super::Folder;
use serde_json::{Value, json};

/// Prints the suite's attributes, and each case's name and status.
const READER: &str = r#"
import json, sys, xml.etree.ElementTree as tree
[suite] = tree.parse(sys.argv[1]).getroot()
status = lambda case: {"failure": "failed", "error": "error"}[case[0].tag] if len(case) else "passed"
print(json.dumps([suite.attrib, [[case.get("name"), status(case)] for case in suite.iter("testcase")]]))
"#;

fn tests(results: &Value) -> impl Iterator<Item = &Value> {
    results["tests"].as_array().unwrap().iter()
}

/// Those in the JSON of `nsvsm selftest`.
pub fn statuses(results: &Value) -> Vec<&str> {
    tests(results).map(|test| test["status"].as_str().unwrap()).collect()
}

impl Folder {
    /// Checks that a JUnit file says what the JSON does, and returns its suite's name.
    #[track_caller]
    pub fn junit(&self, file: &str, results: &Value) -> String {
        let read: Value = self.run("python3", &["-c", READER, file]).exits(0).stdout.parse().unwrap();
        assert_eq!(read[1], Value::from_iter(tests(results).map(|test| json!([test["id"], test["status"]]))));
        let count = |wanted| statuses(results).into_iter().filter(|status| *status == wanted).count();
        let counts =
            [("tests", tests(results).count()), ("failures", count("failed")), ("errors", count("error"))];
        counts.iter().for_each(|(name, count)| assert_eq!(read[0][name], count.to_string(), "{name}"));
        read[0]["name"].as_str().unwrap().into()
    }
}
