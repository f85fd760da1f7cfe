//! Keeps the documents' references to these tests true.

use std::fs;
use std::path::Path;

#[test]
fn every_threat_names_tests_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(root.join("tests/model")).unwrap();
    let source: String = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let page = fs::read_to_string(root.join("../docs/threat-model.md")).unwrap();
    let threats: Vec<_> = page.lines().filter(|line| line.starts_with("| T")).collect();
    assert!(threats.len() > 20);
    for threat in threats {
        let tests: Vec<_> = threat.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
        assert!(!tests.is_empty(), "{threat}");
        for test in tests {
            assert!(source.contains(&format!("#[test]\nfn {test}()")), "no test is called {test}");
        }
    }
}
