//! A container's secrets, with a broker outside the VM and an L1 that looks for them.

use super::apps::Apps;
use super::{archive, words};
use crate::harness::linux::host_or;
use crate::harness::proxy::{Proxy, free_port, holds};
use crate::harness::running::Running;
use crate::harness::{Finished, Folder, NSVSM, assert_contains, images};
use igvm_images::Plan;
use serde_json::{Value, json};
use snp_abi::report::GuestPolicy;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// It ends in what `meddler.c` searches for, which L1 so has a copy of.
const MARKER: &str = "secret-marker-in-the-guest";

/// It prints its secret, gives one caller at 7000 a shell, and sends one at 7002 a file.
const WORKLOAD: &str = "cat /run/secrets/db; cat /run/secrets/db >&2; seq 300000 >/numbers
    nc -l -p 7000 -e sh & nc -l -p 7002 -e cat /numbers";

const QUESTIONS: &str = r#"exec 2>&1
    api() { printf 'GET %s HTTP/1.0\r\n\r\n' "$1" | nc 127.0.0.1 8006 | tr -d '\r' | sed '2,/^$/d' | tr '\n' ' '; }
    echo "file=$(cat /run/secrets/db)"
    echo "mount=$(grep secrets /proc/mounts)"
    echo "written=$(touch /run/secrets/new 2>&1)"
    for name in db image arguments svsm none; do echo "$name=$(api /cdh/resource/default/secret/$name)"; done
    echo "token=$(wget -qO- 'http://localhost:8006/aa/token?token_type=kbs')"
    echo "evidence=$(wget -qO- 'http://127.0.0.1:8006/aa/evidence?runtime_data=TDE&encoding=base64' | tr -d '\n')"
"#;

/// Tries until it gives something, or the VM has ended.
fn eventually<T>(has_ended: &AtomicBool, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    while !has_ended.load(SeqCst) {
        if let Some(result) = attempt() {
            return Some(result);
        }
        thread::sleep(Duration::from_secs(1));
    }
    None
}

/// The address of each marker and each of L1's decoys in all of the VM's RAM, as QEMU's monitor gives it.
fn search_memory(folder: &Folder, monitor: u16) -> [Vec<u64>; 2] {
    folder.run("mkfifo", &["memory"]).exits(0);
    let mut monitor = TcpStream::connect(("127.0.0.1", monitor)).unwrap();
    writeln!(monitor, "pmemsave 0 {} memory", vm::Machine::DEFAULT_MEMORY).unwrap();
    let mut memory = File::open(folder.path("memory")).unwrap();
    let mut found = [Vec::new(), Vec::new()];
    let mut block = vec![0; 1 << 20];
    for start in (0..vm::Machine::DEFAULT_MEMORY).step_by(block.len()) {
        memory.read_exact(&mut block).unwrap();
        for (addresses, text) in found.iter_mut().zip([MARKER, "A LINE THAT ONLY L1 HAS"]) {
            addresses.extend(memchr::memmem::find_iter(&block, text).map(|offset| start + offset as u64));
        }
    }
    fs::remove_file(folder.path("memory")).unwrap();
    found
}

/// Builds the apps, and gives the broker `vault` a secret for `keeper` and one for each of three near misses.
fn prepare(apps: &Apps, secret: &str) {
    let nsvsm = |line: &str| apps.0.nsvsm(&words(line)).exits(0);
    ["vault", "stranger"].iter().for_each(|folder| drop(nsvsm(&format!("broker init {folder}"))));
    let busybox = archive(images::busybox());
    let options = words("--secret db --broker-key vault/broker.pem -p 7000/tls -p 7002 -- sh -c");
    for (name, source, script) in [
        ("keeper", &*busybox, WORKLOAD),
        ("debug", &busybox, WORKLOAD),
        ("arguments", &busybox, "true"),
        ("image", "apps/workload", WORKLOAD),
    ] {
        apps.build(name, source, &[&options[..], &[script]].concat());
    }
    let mut guest = Plan::from_igvm(&apps.0.read("apps/guest.igvm")).unwrap();
    guest.policy |= GuestPolicy::DEBUG;
    fs::remove_file(apps.0.path("apps/debug/guest.igvm")).unwrap();
    apps.0.write("apps/debug/guest.igvm", guest.to_igvm().unwrap());
    let svsm = hex::encode(Plan::from_igvm(&vm::Parts::outer_image().unwrap()).unwrap().measure());
    apps.0.write("svsm.toml", apps.0.text("apps/keeper/policy.toml").replace(&svsm, &"5a".repeat(48)));
    apps.0.write("secret", secret);
    nsvsm("broker add vault db secret --policy apps/keeper/policy.toml");
    nsvsm("broker add vault image secret --policy apps/image/policy.toml");
    nsvsm("broker add vault arguments secret --policy apps/arguments/policy.toml");
    nsvsm("broker add vault svsm secret --policy svsm.toml");
    apps.0.write("apps/broker.pem", apps.0.read("vault/broker.pem"));
    apps.0.write("questions", QUESTIONS);
}

#[test]
fn a_secret_reaches_its_container_and_nothing_else() {
    let apps = Apps::new();
    let secret = MARKER.repeat(300);
    prepare(&apps, &secret);
    let (_own, own) = Running::server(&apps.0, "broker serve vault --trust-root root.pem");
    let (_stranger, stranger) = Running::server(&apps.0, "broker serve stranger --trust-root root.pem");
    let to_broker = Proxy::to(own);
    let [shell, gate, monitor] = [(); 3].map(|()| free_port());
    let to_shell = Proxy::to(shell);
    let dial =
        |host, port| format!("guestfwd=tcp:10.0.2.{host}:443-cmd:{NSVSM} container dial 127.0.0.1:{port}");
    let network = format!(
        "user,id=n,restrict=on,hostfwd=tcp:127.0.0.1:{shell}-:7000,hostfwd=tcp:127.0.0.1:{gate}-:7001,{},{}",
        dial(100, to_broker.port),
        dial(101, stranger)
    );
    let card = format!("virtio-net-pci,netdev=n,romfile=,{}", vm::VIRTIO);
    let listener = format!("tcp:127.0.0.1:{monitor},server=on,wait=off");
    let for_qemu = ["-netdev", &network, "-device", &card, "-monitor", &listener];

    // L1 opens its gate once the workload runs, and ends it when the gate has been shut again.
    let has_ended = AtomicBool::new(false);
    let ask = || {
        let mut gate = TcpStream::connect(("127.0.0.1", gate)).ok()?;
        gate.read_exact(&mut [0]).ok()?;
        let line = format!("attest connect 127.0.0.1:{} --policy apps/keeper/policy.toml", to_shell.port);
        let connect = || {
            let mut command = apps.0.command(NSVSM);
            command.args(words(&line)).args(["--trust-root", "root.pem"]);
            let run = Finished::from(
                command.stdin(File::open(apps.0.path("questions")).unwrap()).output().unwrap(),
            );
            Some(run).filter(|run| !run.stderr.contains("does not listen"))
        };
        let answers = eventually(&has_ended, connect)?;
        let found = search_memory(&apps.0, monitor);
        gate.write_all(b"\n").unwrap();
        Some((answers, found))
    };
    let (results, (answers, [secrets, decoys])) = thread::scope(|scope| {
        let asker = scope.spawn(|| eventually(&has_ended, ask));
        let script = include_str!("secrets.sh");
        let run = || apps.run_with(&host_or("standard"), 1, &for_qemu, script);
        let results = scope.spawn(run).join();
        has_ended.store(true, SeqCst);
        (results.unwrap(), asker.join().unwrap().unwrap())
    });
    let answers = answers.exits(0);

    assert!(answers.value("file") == secret && answers.value("db") == format!("HTTP/1.0 200 OK {secret}"));
    assert_contains(answers.value("mount"), "/run/secrets tmpfs ro,");
    assert_contains(answers.value("mount"), "noswap");
    assert_contains(answers.value("written"), "Read-only");
    for (name, reason) in [
        ("image", "[host-data]"),
        ("arguments", "[host-data]"),
        ("svsm", "link 0: the launch measurement"),
        ("none", "no such secret"),
    ] {
        assert_contains(answers.value(name), reason);
    }
    let token: Value = serde_json::from_str(answers.value("token")).unwrap();
    assert_contains(token["tee_keypair"].as_str().unwrap(), "BEGIN PRIVATE KEY");
    assert_eq!(token["token"].as_str().unwrap().split('.').count(), 3);
    apps.verify("keeper", answers.value("evidence"), "--report-data 4c31").exits(0);

    results.fails("nowhere", 2, "say where it listens with --broker");
    results.fails("readable", 2, "L1 can read the app's port 7002");
    results.fails("stranger", 125, "this is another broker");
    results.fails(
        "debug",
        125,
        "cannot get the secret db: the broker refuses: link 1: the guest allows debugging",
    );
    assert_contains(results.0.value("l1"), "[secret-to-l1]");
    assert_contains(results.0.value("in-l1"), "this is L1, which must not see a secret");
    assert_eq!(results.ends("keeper", 0) + &results.text("keeper-errors"), "");
    assert_eq!(results.0.value("numbers"), "300000");
    apps.0.write("empty", "");
    let receipt = results.text("keeper-receipt");
    apps.verify("keeper", &receipt, "--report-data 4c31 --output empty --errors empty").exits(0);

    // The emulator encrypts nothing, so the secret shows in the guest's window. L1 reads what it can of that itself.
    let window = Vec::from_iter(results.0.value("window").split(' ').map(|it| text::hex_number(it).unwrap()));
    let is_guests = |address: &u64| (window[0]..window[0] + window[1]).contains(address);
    assert!(!secrets.is_empty() && secrets.iter().all(is_guests), "{secrets:x?} beside {window:x?}");
    assert!(!decoys.is_empty() && !decoys.iter().any(is_guests), "the search misses what L1 has");
    let [pages, secrets, _] = results.search("in-guest");
    assert!(pages >= 256 && secrets == 0, "{secrets} of {pages} pages");
    for traffic in [to_broker.seen(), to_shell.seen()] {
        assert!(traffic.len() > 2 * secret.len() && !holds(&traffic, MARKER));
    }
    let found = apps.0.run("grep", &["-rlF", MARKER, "."]).exits(0);
    assert_eq!(found.stdout, "./secret\n");
    assert!(!results.0.stdout.contains(MARKER) && !results.0.stdout.contains(&hex::encode(MARKER)));

    let log =
        Vec::from_iter(apps.0.text("vault/audit.log").lines().map(|line| line.parse::<Value>().unwrap()));
    let released = log.iter().filter(|line| line["event"] == "release").map(|line| line["name"].clone());
    assert_eq!(Value::from_iter(released), json!(["default/secret/db", "default/secret/db"]));
    assert_eq!(apps.0.text("stranger/audit.log"), "");
}
