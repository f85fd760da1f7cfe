//! The shell steps of `action.yml`, run as GitHub's runner runs them. Its step that restores the cache is left out.

use crate::harness::{Finished, Folder, assert_contains, terminating_image};
use artifacts::source_root;
use snp_abi::termination::Termination;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

const ACTION: &str = include_str!("../../action.yml");

/// The steps of one job, each of which sees what the earlier ones have told the runner.
struct Job<'a>(&'a Folder);

impl<'a> Job<'a> {
    fn new(folder: &'a Folder) -> Self {
        folder.write("github-path", "");
        folder.write("github-env", "");
        Self(folder)
    }

    /// One use of the action, up to its first step that fails.
    fn uses(&self, with: &[(&str, &str)]) -> Finished {
        let input = |name: &str| {
            let rest = ACTION.split_once(&format!("\n  {name}:\n")).unwrap().1;
            let default = rest.split_once("default: '").unwrap().1.split_once('\'').unwrap().0;
            with.iter().find(|(given, _)| *given == name).map_or(default, |(_, value)| value)
        };
        self.0.write("github-output", "");
        let mut last = None;
        for step in ACTION.split("\n    - id: ").skip(1) {
            let lines = BTreeMap::from_iter(step.lines().filter_map(|line| line.trim().split_once(": ")));
            let mut shell = self.0.command("bash");
            shell.args(["-eo", "pipefail", "-c", lines["run"].trim_matches('\'')]);
            for (variable, value) in lines {
                let name = value.strip_prefix("${{ inputs.").and_then(|rest| rest.strip_suffix(" }}"));
                shell.envs(name.map(|name| (variable, input(name))));
            }
            for file in ["path", "env", "output"] {
                shell.env(format!("GITHUB_{}", file.to_uppercase()), self.0.path(format!("github-{file}")));
            }
            shell.env("GITHUB_ACTION_PATH", source_root().unwrap()).env("RUNNER_TEMP", self.0.path("tmp"));
            shell.env("NSVSM_CACHE", self.0.path("cache")).env("no_proxy", "127.0.0.1");
            shell.env("PATH", self.0.text("github-path").replace('\n', ":") + "/usr/local/bin:/usr/bin:/bin");
            shell.envs(self.0.text("github-env").lines().filter_map(|line| line.split_once('=')));
            let run = Finished::from(shell.output().unwrap());
            if last.insert(run).status != Some(0) {
                break;
            }
        }
        last.unwrap()
    }

    /// One that the action declares. It is empty if no step has set it.
    fn output(&self, name: &str) -> String {
        assert_contains(ACTION, &format!("value: ${{{{ steps.run.outputs.{name} }}}}"));
        let lines = self.0.text("github-output");
        lines.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default().into()
    }
}

/// A URL that gives `body` once.
fn serve(body: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/download?file=1", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        assert!(BufReader::new(&stream).lines().any(|line| line.unwrap().is_empty()));
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
        stream.write_all(&body).unwrap();
    });
    url
}

pub fn refuses_bad_packages(folder: &Folder, deb: &str) {
    let job = Job::new(folder);
    let zeros = &"0".repeat(64);
    let url = &serve(b"other".into());
    folder.write("cut.deb", &folder.read(deb)[..100_000]);
    for (package, sha256, reason) in [
        (url.as_str(), "", "needs its SHA-256"),
        (url, zeros, "the package's SHA-256 is d9298a10"),
        (deb, zeros, "the package's SHA-256 is"),
        (deb, "abc", "not 64 hex digits"),
        ("missing.deb", "", "neither a file nor"),
        ("cut.deb", "", "neither the .deb nor the tarball"),
        ("github-env", "", "neither the .deb nor the tarball"),
    ] {
        job.uses(&[("package", package), ("sha256", sha256)]).exits(2).complains(reason);
    }
    assert_eq!(folder.text("github-path"), "");
}

/// The folder `cache` has the kernel and the driver, as it has in the container.
pub fn boots_and_reports(folder: &Folder, deb: &str, tarball: &str) {
    let job = Job::new(folder);
    let sum = hex::encode_upper(artifacts::sha256(folder.read(tarball).as_slice()).unwrap());
    job.uses(&[("package", &serve(folder.read(tarball))), ("sha256", &sum), ("command", "none")]).exits(0);
    assert_contains(&folder.text("github-output"), &format!("-{}\n", sum.to_lowercase()));

    folder.write("my $test", "from a file");
    let script = ("run", "cat 'my $test'\necho \" in $(uname)\"\nprintf ::error::; exit 3");
    let run = job.uses(&[script, ("arguments", "--copy \"my $test\" \\\r\n  --memory 512M\n")]).exits(3);
    let token = run.stdout.lines().next().unwrap().strip_prefix("::stop-commands::").unwrap().to_owned();
    assert!(!run.stdout.contains("Building") && !run.stdout.contains("Fetching"), "{run:?}");
    run.prints(&format!("from a file in Linux\n::error::\n::{token}::\n::error::nsvsm boot exited with 3"));
    assert_eq!([job.output("status"), job.output("outcome")], ["3", "command-exited"]);
    assert_contains(&fs::read_to_string(job.output("log")).unwrap(), "SNP running at VMPL1");

    let job = Job::new(folder);
    folder.write("-my firmware", terminating_image(Termination::GENERAL));
    job.uses(&[("package", deb), ("image", "-my firmware"), ("run", ""), ("arguments", "--disk cut.deb:ro")])
        .exits(1);
    assert_eq!(job.output("outcome"), "termination-request");
    assert_contains(&fs::read_to_string(job.output("result")).unwrap(), "nested-svsm-boot-result");

    job.uses(&[("image", "missing")]).exits(2).prints("cannot read");
    assert_eq!([job.output("outcome"), job.output("result")], ["", ""]);
    job.uses(&[("arguments", "--append 'open")]).exits(2).prints("a quote that is not closed");
    job.uses(&[("command", "selftest"), ("image", "x")]).exits(2).prints("takes no `image`");
    job.uses(&[("command", "reboot")]).exits(2).prints("boot, selftest or none");

    // With a QEMU that fails, the self-test reports without the cost of a boot.
    folder.write("github-env", "NSVSM_QEMU=false\n");
    job.uses(&[("command", "selftest"), ("arguments", "validate-twice"), ("results", "self test")]).exits(1);
    assert_contains(&fs::read_to_string(job.output("junit")).unwrap(), "<testcase name=\"validate-twice\"");
}
