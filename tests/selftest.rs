//! `nsvsm selftest` and its results. `kit` has `--hardware`.

use crate::harness::junit::statuses;
use crate::harness::{Finished, Folder, NSVSM, assert_contains};
use serde_json::json;

#[test]
fn the_selftest_passes() {
    let folder = Folder::new();
    let list = folder.nsvsm(&["selftest", "--list", "--json"]).exits(0).document("selftest-list");
    let count = list["tests"].as_array().unwrap().len();
    assert!(count >= 25);
    let run = folder.nsvsm(&["selftest", "--json", "--junit", "results.xml"]).exits(0);
    assert_eq!(run.stderr.lines().last(), Some(format!("{count} passed, 0 failed").as_str()));
    let results = run.document("selftest");
    assert_eq!([&results["passed"], &results["emulated"]], [true, true]);
    assert_eq!(statuses(&results), vec!["passed"; count]);
    assert_eq!(folder.junit("results.xml", &results), "selftest (emulated)");
}

/// Stands in for QEMU and boots nothing. Its first VM reports on three scenarios and runs `$END`. Later ones never start.
const DYING: &str = r#"#!/bin/sh
case "$*" in *id=stdout*) ;; *) exec qemu-system-x86_64 "$@";; esac
echo >>boots
[ "$(wc -l <boots)" = 1 ] || { printf 'no \033[2J<VM>' >&2; exit 3; }
for word; do case $word in file,id=stdout,*) port=$(echo "${word#*path=}" | sed 's/,,/,/g');; esac; done
printf 'started\npassed\nstarted\nfailed a\001\033]]><&"\377\357\277\277z\nstarted\n' >"$port"
eval "$END"
"#;

fn with_dying_vm(end: &str, options: &str) -> (Folder, Finished) {
    let folder = Folder::new();
    // Written by another process: a fork of this one could still hold it open when it is run.
    folder.run("sh", &["-c", "printf %s \"$0\" >qemu; chmod +x qemu", DYING]).exits(0);
    folder.write("results.xml", "of an earlier run");
    let line = format!("selftest {options} validate-twice validate-zeroes window-closed map-first");
    let mut command = folder.command(NSVSM);
    command.args(line.split(' ')).env("NSVSM_QEMU", folder.path("qemu")).env("END", end);
    let run = command.output().unwrap().into();
    (folder, run)
}

#[test]
fn scenarios_whose_vm_dies_are_errors_and_what_it_said_stays_text() {
    let (folder, run) = with_dying_vm("exit 3", "--json --junit results.xml");
    let results = run.exits(1).complains("error: no scenario started").document("selftest");
    assert_eq!(statuses(&results), ["passed", "failed", "error", "error"]);
    assert_eq!(results["passed"], false);
    assert_eq!(results["tests"][1]["message"], "a\x01\x1b]]><&\"\u{fffd}\u{ffff}z");
    assert_contains(results["error"].as_str().unwrap(), "no scenario started");
    folder.junit("results.xml", &results);
    let message = "import xml.etree.ElementTree as t; print(ascii(t.parse('results.xml').find('.//failure').get('message')))";
    folder.run("python3", &["-c", message]).prints(r#"'a\\u{1}\\u{1b}]]><&"\ufffd\\u{ffff}z'"#);

    let (folder, run) = with_dying_vm("exit 3", "--junit -");
    folder.write("results.xml", run.exits(1).complains("ok     validate-twice").stdout);
    folder.junit("results.xml", &results);
}

#[test]
fn a_run_that_is_killed_leaves_a_complete_junit_file() {
    let kill = "until grep -q '<failure' results.xml; do sleep 0.1; done; kill -KILL $PPID";
    let (folder, run) = with_dying_vm(kill, "--junit results.xml");
    assert_eq!(run.status, None);
    let expected = [
        ("validate-twice", "passed"),
        ("validate-zeroes", "failed"),
        ("window-closed", "error"),
        ("map-first", "error"),
    ];
    let tests = expected.map(|(id, status)| json!({ "id": id, "status": status }));
    folder.junit("results.xml", &json!({ "tests": tests }));
}
