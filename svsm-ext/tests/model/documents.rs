//! Keeps the documents' references to these tests true.

use std::fs;
use std::path::Path;

fn rust_in(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| rust_in(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|it| it == "rs") => fs::read_to_string(path).unwrap(),
        Err(_) => String::new(),
    }
}

#[test]
fn every_threat_names_tests_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folders = [
        "svsm-ext/tests",
        "svsm/tests",
        "tests",
        "attest",
        "igvm-images/tests",
        "container",
        "guests",
        "nested-host",
    ];
    let source = folders.map(|folder| rust_in(&root.join("..").join(folder))).concat();
    let source = source.replace("\n    fn ", "\nfn ");
    let page = fs::read_to_string(root.join("../docs/internals/threat-model.md")).unwrap();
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
