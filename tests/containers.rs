//! Containers: `nsvsm run` from outside the VM here, and the steps in L1 in the modules.

mod apps;
mod in_l1;
mod secrets;

use crate::harness::images::{self, Registry};
use crate::harness::linux::host_or;
use crate::harness::proxy::free_port;
use crate::harness::running::Running;
use crate::harness::{Finished, Folder, NSVSM, assert_contains};
use rustix::process::{Pid, Signal, kill_process};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

fn workload(folder: &Folder) -> Vec<u8> {
    folder.compile(include_str!("containers/workload.c"), "workload", &["-static"]);
    folder.read("workload")
}

fn archive(path: impl AsRef<Path>) -> String {
    format!("oci-archive:{}", path.as_ref().display())
}

fn words(text: &str) -> Vec<&str> {
    text.split_whitespace().collect()
}

/// Of the receipt in `proof`, under the policy in the folder `policy`.
fn verify(folder: &Folder, policy: &str, more: &str) -> Finished {
    let fixed = "attest verify proof/receipt.json --trust-root proof/emulator-root.pem";
    folder.nsvsm(&words(&format!("{fixed} --policy {policy}/policy.toml {more}")))
}

#[test]
fn a_python_jobs_receipt_holds_for_that_job_alone() {
    const JOB: &str =
        "import os, sys; print(os.environ['UNIT'], sum(map(int, sys.stdin)), os.getuid(), os.getcwd())";
    let folder = Folder::new();
    let image = archive(images::python());
    let options =
        |variable, job| ["--stdin", "--user", "1000", "-w", "/work", "--env", variable, "--", "-c", job];
    folder.write("in", "1\n2\n39\n");
    let mut command = folder.command(NSVSM);
    command
        .args([
            "run",
            &image,
            "--nonce",
            "4c31",
            "--out",
            "proof",
            "-m",
            "256m",
            "--host",
            &host_or("standard"),
        ])
        .args(options("UNIT=kg", JOB));
    let run: Finished = command.stdin(File::open(folder.path("in")).unwrap()).output().unwrap().into();
    let run = run.exits(0).complains("Verified (emulated)");
    assert_eq!(run.stdout, "kg 42 1000 /work\n");
    folder.write("out", &run.stdout);
    assert_eq!(folder.folders_in("tmp"), 0);

    let right = "--report-data 4c31 --input in --output out";
    let digest = folder.run("skopeo", &["inspect", "--format", "{{.Digest}}", &image]).exits(0).stdout;
    verify(&folder, "proof", right).exits(0).prints("with status 0").prints(digest.trim()).prints("UNIT=kg");
    folder.write("other", "kg 43 1000 /work\n");
    for (old, new, check) in [
        ("--input in", "--input other", "[input]"),
        ("--output out", "--output other", "[output]"),
        ("4c31", "4c32", "[report-data]"),
    ] {
        verify(&folder, "proof", &right.replace(old, new)).exits(1).prints(check);
    }

    // A tenant who builds apart gets the same policy, and for anything else one that refuses the receipt.
    let build = |out, image, options: [&str; 10]| {
        folder.nsvsm(&[&["container", "build", image, "--out", out], &options[..]].concat()).exits(0);
        verify(&folder, out, right)
    };
    build("same", &image, options("UNIT=kg", JOB)).exits(0);
    assert_eq!(folder.text("same/policy.toml"), folder.text("proof/policy.toml"));
    build("variable", &image, options("UNIT=lb", JOB)).exits(1).prints("[host-data]");
    build("argument", &image, options("UNIT=kg", "print(42)")).exits(1).prints("[host-data]");
    build("image", &archive(images::busybox()), options("UNIT=kg", JOB)).exits(1).prints("[host-data]");
    assert_eq!(folder.read("image/guest.igvm"), folder.read("proof/guest.igvm"));
}

#[test]
fn a_static_filter_from_a_registry_passes_100_mb_to_a_reader_that_stalls() {
    let folder = Folder::new();
    let registry = Registry::start();
    let reference = registry.push(images::scratch(&workload(&folder)), "filter:1");
    let random = "openssl enc -aes-128-ctr -K 00 -iv 00 </dev/zero 2>/dev/null | head -c 100000000 >in";
    folder.run("sh", &["-c", random]).exits(0);

    let mut command = folder.command(NSVSM);
    command
        .args(["run", &reference, "--host", &host_or("standard")])
        .args(words("--quiet --stdin --nonce 4c31 --out proof -m 256M -- filter 7"));
    command.stdin(File::open(folder.path("in")).unwrap()).stdout(Stdio::piped());
    let mut run = Running(command.stderr(File::create(folder.path("errors")).unwrap()).spawn().unwrap());
    let mut stdout = run.0.stdout.take().unwrap();
    let mut output = Vec::new();
    (&mut stdout).take(1 << 20).read_to_end(&mut output).unwrap();
    thread::sleep(Duration::from_secs(10));
    stdout.read_to_end(&mut output).unwrap();
    assert_eq!(run.0.wait().unwrap().code(), Some(7), "{}", folder.text("errors"));
    assert_eq!(output.len(), 100_000_000);
    assert_eq!(Sha256::digest(&output), Sha256::digest(folder.read("in")));
    assert!(folder.text("errors").ends_with("the filter is done\n"), "{}", folder.text("errors"));

    let right = "--report-data 4c31 --input in --output in";
    verify(&folder, "proof", right).exits(1).prints("[status]");
    verify(&folder, "proof", &format!("{right} --status 7")).exits(0).prints("with status 7");
}

#[test]
fn redis_in_a_keyed_guest_has_a_secret_password_and_answers_through_a_channel_until_a_signal() {
    const PASSWORD: &str = "open-sesame-2981";
    let folder = Folder::new();
    let port = free_port();
    folder.write("redis.conf", format!("requirepass {PASSWORD}\nsave \"\"\n"));
    let mut command = folder.command(NSVSM);
    command.args(["run", &archive(images::redis()), "--publish", &format!("{port}:6379/tls")]);
    command.args(words(
        "--keyed --out proof -m 256M --secret conf=redis.conf --logs -- redis-server /run/secrets/conf",
    ));
    command.stdout(Stdio::piped());
    let mut run = Running(command.stderr(File::create(folder.path("errors")).unwrap()).spawn().unwrap());
    let mut log = BufReader::new(run.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("Ready to accept")), "{}", folder.text("errors"));

    let trust = "--policy proof/policy.toml --trust-root proof/emulator-root.pem";
    let (_forwarder, port) = Running::server(&folder, &format!("attest connect 127.0.0.1:{port} {trust}"));
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
    let mut ask = |request: &[u8], length| {
        stream.write_all(request).unwrap();
        let mut answer = vec![0; length];
        stream.read_exact(&mut answer).unwrap();
        String::from_utf8(answer).unwrap()
    };
    assert_eq!(ask(b"PING\r\n", 34), "-NOAUTH Authentication required.\r\n");
    assert_eq!(ask(format!("AUTH {PASSWORD}\r\n").as_bytes(), 5), "+OK\r\n");
    let value = "0123456789".repeat(200_000);
    assert_eq!(
        ask(format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$2000000\r\n{value}\r\n").as_bytes(), 5),
        "+OK\r\n"
    );
    assert!(ask(b"GET k\r\n", 2_000_012) == format!("$2000000\r\n{value}\r\n"));
    assert_contains(&ask(b"CLIENT INFO\r\n", 60), " addr=192.168.126.1:");

    kill_process(Pid::from_child(&run.0), Signal::TERM).unwrap();
    assert!(log.any(|line| line.contains("bye bye")), "{}", folder.text("errors"));
    // L1 brought this end about, so it must not look like the end of an answer.
    assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(run.0.wait().unwrap().code(), Some(0), "{}", folder.text("errors"));
    assert_contains(&folder.text("errors"), "the run has no receipt: L1 sent the workload a signal");
    assert!(!folder.path("proof/receipt.json").exists());
    folder.nsvsm(&["container", "inspect", "proof"]).exits(0).prints("keyed").prints("TLS port 6379");
    assert_contains(&folder.text("proof/audit.log"), r#""event":"release""#);
    assert_eq!(folder.run("grep", &["-rlF", PASSWORD, "."]).stdout, "./redis.conf\n");
}
