//! `nsvsm-oci` as an engine calls it, on bundles written here. `oci_runtime.rs` has real engines and guests.

use crate::harness::{Finished, Folder, NSVSM, NSVSM_OCI, assert_contains};
use container_abi::{Description, INITDATA_FILE, Initdata};
use serde_json::{Value, json};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

const OPTIONS: [&str; 8] =
    ["--root", "state", "--receipts", "receipts", "--log", "log", "--log-format", "json"];
const CAPABILITIES: &str =
    "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID";

/// A folder that is a bundle too. Its containers end with it.
struct Engine(Folder);

impl Drop for Engine {
    fn drop(&mut self) {
        self.names("state").iter().for_each(|id| drop(self.oci(&["delete", "--force", id])));
    }
}

/// `changes` maps JSON pointers to values.
fn config(changes: Value) -> Value {
    let mut config = json!({
        "ociVersion": "1.0.2",
        "root": { "path": "rootfs" },
        "process": {
            "args": ["/program", "--flag", "-- a b"],
            "cwd": "/",
            "capabilities": { "bounding": Vec::from_iter(CAPABILITIES.split(' ').map(|it| format!("CAP_{it}"))) },
        },
        "linux": { "namespaces": [{ "type": "pid" }] },
    });
    for (pointer, value) in changes.as_object().unwrap() {
        *pointer.split('/').skip(1).fold(&mut config, |parent, key| &mut parent[key]) = value.clone();
    }
    config
}

impl Engine {
    fn new() -> Self {
        let folder = Folder::new();
        fs::create_dir_all(folder.path("rootfs/etc")).unwrap();
        folder.write("rootfs/program", "anything");
        Self(folder)
    }

    fn names(&self, folder: &str) -> Vec<String> {
        let entries = self.0.path(folder).read_dir().into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    fn oci(&self, arguments: &[&str]) -> Finished {
        self.0.run(NSVSM_OCI, &[&OPTIONS, arguments].concat())
    }

    fn create(&self, id: &str, changes: Value) -> Finished {
        self.create_with(&mut self.0.command(NSVSM_OCI), id, changes)
    }

    /// The container keeps the streams open, so they are files.
    fn create_with(&self, runtime: &mut Command, id: &str, changes: Value) -> Finished {
        self.0.write("config.json", config(changes).to_string());
        runtime.args(OPTIONS).args(["--systemd-cgroup", "create", "--bundle", ".", "--pid-file", "pid", id]);
        let file = |name| File::create(self.0.path(name)).unwrap();
        let status = runtime.stdout(file("stdout")).stderr(file("stderr")).status().unwrap().code();
        Finished { status, stdout: self.0.text("stdout"), stderr: self.0.text("stderr") }
    }

    fn state(&self, id: &str) -> Value {
        serde_json::from_str(&self.oci(&["state", id]).exits(0).stdout).unwrap()
    }

    fn identity(&self, id: &str) -> String {
        self.state(id)["annotations"]["nested-svsm.host-data"].as_str().unwrap().into()
    }

    fn wait_until_stopped(&self, id: &str) {
        let start = Instant::now();
        while self.state(id)["status"] != "stopped" {
            assert!(start.elapsed() < Duration::from_secs(120), "{id} does not stop");
            sleep(Duration::from_millis(20));
        }
    }

    /// What the last container that was created will run, and the description of the app that it names.
    fn pending(&self) -> (String, Description) {
        let words = loop {
            // Linux fills this in only after the parent has gone on.
            match fs::read_to_string(format!("/proc/{}/cmdline", self.0.text("pid"))).unwrap() {
                words if words.contains("\0hold\0") => break words,
                _ => sleep(Duration::from_millis(20)),
            }
        };
        let app = Path::new(words.split_terminator('\0').next_back().unwrap());
        let initdata = Initdata::parse(fs::read_to_string(app.join(INITDATA_FILE)).unwrap()).unwrap();
        (words.replace('\0', " "), initdata.description().clone())
    }
}

#[test]
fn a_pods_sandbox_goes_through_a_containers_life_with_no_guest() {
    let engine = Engine::new();
    let sandbox = || json!({ "/annotations": { "io.kubernetes.cri.container-type": "sandbox" }, "/root/readonly": true });
    engine.create("pod", sandbox()).exits(0);
    let pid = engine.0.text("pid");
    assert_eq!(engine.state("pod")["status"], "created");
    assert_eq!(engine.state("pod")["pid"].to_string(), pid);
    engine.create("pod", sandbox()).exits(1).complains("already exists");
    engine.oci(&["start", "pod"]).exits(0);
    assert_eq!(engine.state("pod")["status"], "running");
    engine.oci(&["ps", "--format", "json", "pod"]).exits(0).prints(&pid);
    assert_eq!(engine.names("tmp"), [""; 0]);
    for (command, cause) in [
        ("start pod", "only a created container"),
        ("delete pod", "has not stopped"),
        ("kill pod STOP", "signal STOP cannot reach a guest"),
        ("exec --process process.json pod", "exec is not possible"),
        ("pause pod", "cannot be paused"),
        ("checkpoint pod", "a checkpoint is not possible"),
        ("update --resources - pod", "size is fixed"),
        ("create --console-socket socket other", "a terminal"),
        ("create --preserve-fds 1 other", "further open files"),
        ("state other", "does not exist"),
    ] {
        engine.oci(&Vec::from_iter(command.split(' '))).exits(1).complains(cause);
        let logged: Value = serde_json::from_str(engine.0.text("log").lines().last().unwrap()).unwrap();
        assert_eq!(logged["level"], "error");
        assert_contains(logged["msg"].as_str().unwrap(), cause);
    }
    engine.oci(&["delete", "--force", "../rootfs"]).exits(2).complains("a name has");
    assert_eq!(engine.state("pod")["status"], "running");

    engine.oci(&["kill", "--all", "pod", "15"]).exits(0);
    engine.wait_until_stopped("pod");
    engine.oci(&["kill", "pod", "SIGKILL"]).exits(1).complains("container not running");
    engine.oci(&["delete", "pod"]).exits(0);
    engine.oci(&["delete", "--force", "pod"]).exits(0);
    assert_eq!(engine.names("state"), [""; 0]);
    engine.oci(&["features"]).exits(0).prints("ociVersionMax");
}

#[test]
fn what_a_guest_cannot_honour_is_refused_and_leaves_nothing() {
    let engine = Engine::new();
    engine.0.write("rootfs/etc/su", "");
    fs::set_permissions(engine.0.path("rootfs/etc/su"), Permissions::from_mode(0o4755)).unwrap();
    let bind = |source: &str, at: &str| json!({ "/mounts": [{ "destination": at, "type": "bind", "source": source }] });
    let annotation = |name: &str, value: &str| json!({ format!("/annotations/nested-svsm.{name}"): value });
    for (changes, cause) in [
        (bind("/srv", "/data"), "cannot mount /srv at /data"),
        (bind("/home/hosts", "/etc/hosts"), "cannot mount /home/hosts"),
        (bind("/srv", "/run"), "cannot mount /srv"),
        (bind("/kubelet/pods/1/volumes/map/hosts", "/etc/hosts"), "cannot mount"),
        (bind("/a\x1b[2J", "/b"), "cannot mount /a [2J"),
        (json!({ "/mounts": [{ "destination": "/cache", "type": "tmpfs" }] }), "at /cache"),
        (json!({ "/process/terminal": true }), "a terminal"),
        (json!({ "/root/readonly": true }), "--read-only"),
        (json!({ "/hooks/prestart": [{ "path": "/hook" }] }), "hooks"),
        (json!({ "/hostname": "db" }), "--hostname"),
        (json!({ "/linux/devices": [{ "path": "/dev/kvm" }] }), "--device"),
        (json!({ "/linux/uidMappings": [{ "size": 1 }] }), "a user namespace"),
        (json!({ "/linux/namespaces": [] }), "--pid"),
        (json!({ "/linux/sysctl": { "kernel.shmmax": "1" } }), "kernel.shmmax"),
        (json!({ "/linux/resources/cpu/cpus": "1" }), "--cpuset-cpus"),
        (json!({ "/linux/resources/blockIO/weight": 10 }), "limits on its disks"),
        (json!({ "/linux/maskedPaths": ["/proc/kcore", "/secrets"] }), "/secrets hidden"),
        (json!({ "/linux/seccomp/defaultAction": "SCMP_ACT_ALLOW" }), "a seccomp profile"),
        (json!({ "/annotations/io.podman.annotations.seccomp": "own.json" }), "a seccomp profile"),
        (json!({ "/process/apparmorProfile": "strict" }), "an AppArmor profile"),
        (json!({ "/process/user/umask": 0o77 }), "umask"),
        (json!({ "/process/rlimits": [{ "type": "RLIMIT_CPU" }] }), "RLIMIT_CPU"),
        (json!({ "/process/capabilities/ambient": ["CAP_NET_ADMIN"] }), "cannot have CAP_NET_ADMIN"),
        (json!({ "/process/capabilities": {} }), "cannot do without CAP_CHOWN"),
        (json!({ "/process/capabilities": {}, "/process/user/uid": 5 }), "/etc/su from raising"),
        (json!({ "/process/env": ["TMPDIR"] }), "TMPDIR has no value"),
        (json!({ "/process/args": [] }), "has no command"),
        (json!({ "/process/user/uid": "root" }), "/process/user/uid in config.json is wrong"),
        (json!({ "/ociVersion": "2.0.0" }), "not 1.x"),
        (json!({ "/root/path": "" }), "names no root"),
        (annotation("receipt", "../state/receipt"), "a name, not a path"),
        (annotation("netwrok", "true"), "there are kind, stdin"),
        (annotation("kind", "plain"), "vmpl or keyed"),
        (annotation("ports", "0"), "write ports"),
        (annotation("nonce", "xy"), "not a hex digit"),
        (json!({ "/annotations": { "nested-svsm.scratch": "1K", "nested-svsm.nonce": "01" } }), "from 16M"),
    ] {
        assert_eq!(engine.create("job", changes).exits(1).complains(cause).stdout, "");
        assert_eq!(["state", "tmp", "receipts"].map(|folder| engine.names(folder).len()), [0; 3], "{cause}");
    }
}

#[test]
fn what_differs_between_two_runs_is_no_part_of_the_identity() {
    let engine = Engine::new();
    let create = |digit: &str, variables: &[&str]| {
        let id = digit.repeat(64);
        engine.0.write("rootfs/etc/passwd", "5:*:5:5::/:/bin/sh\n");
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(digit.parse().unwrap());
        File::open(engine.0.path("rootfs/etc/passwd")).unwrap().set_modified(time).unwrap();
        let mount = |path| json!({ "destination": path, "type": "bind", "source": format!("/run/{id}/userdata/file") });
        let host_name = format!("HOSTNAME={}", &id[..12]);
        let changes = json!({
            "/hostname": &id[..12],
            "/process/env": ([&[host_name.as_str()], variables].concat()),
            "/mounts": (["/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/run/.containerenv"].map(mount)),
        });
        engine.create(&id, changes).exits(0);
        engine.identity(&id)
    };
    let first = create("1", &["A=1", "B=2"]);
    let app = engine.pending().1;
    assert!(!app.stdin && !app.process.no_new_privileges);
    assert_eq!(create("2", &["B=2", "A=1"]), first);
    assert_ne!(create("3", &["A=1", "B=2", "HOSTNAME=0.0.0.0"]), first);
}

#[test]
fn settings_reach_the_app_and_its_run() {
    let engine = Engine::new();
    let servers = engine.0.path("a".repeat(64));
    fs::write(&servers, "nameserver 127.0.0.9\n").unwrap();
    let changes = json!({
        "/process/user": { "uid": 5, "gid": 6, "additionalGids": [7] },
        "/process/noNewPrivileges": true,
        "/process/env": ["A=b=c"],
        "/process/cwd": "/work",
        "/mounts": [{ "destination": "/etc/resolv.conf", "type": "bind", "source": servers }],
        "/linux/namespaces": [{ "type": "pid" }, { "type": "network" }],
        "/linux/resources": { "memory": { "limit": 300_000_000 }, "cpu": { "quota": 150_000, "period": 100_000 } },
        "/annotations": {
            "nested-svsm.kind": "keyed",
            "nested-svsm.ports": "80 443",
            "nested-svsm.network": "true",
            "nested-svsm.scratch": "64M",
            "nested-svsm.nonce": "4c31",
            "nested-svsm.receipt": "proof",
        },
    });
    let mut runtime = engine.0.command("unshare");
    engine.create_with(runtime.args(["-r", NSVSM_OCI]).stdin(Stdio::piped()), "job", changes).exits(0);
    let (command, app) = engine.pending();
    assert_contains(&command, &format!("{NSVSM} container run --name job --receipt /"));
    assert_contains(
        &command,
        "/receipts/proof/receipt.json --memory=286M --cpus=2 --publish=0.0.0.0:80:80 --publish=0.0.0.0:443:443 --nonce=4c31",
    );
    assert_eq!(app.process.args, ["/program", "--flag", "-- a b"]);
    assert_eq!(app.process.env["A"], "b=c");
    assert_eq!(json!(app.process.user), json!({ "uid": 5, "gid": 6, "groups": [6, 7] }));
    assert_eq!(app.process.workdir, "/work");
    assert!(app.process.no_new_privileges);
    assert!(app.stdin && app.network && app.scratch == Some(64 << 20));
    assert_contains(&engine.0.text(&format!("tmp/{}/app/nsvsm-app.toml", engine.names("tmp")[0])), "keyed");

    let process = Path::new("/proc").join(engine.0.text("pid"));
    assert_ne!(process.join("ns/net").read_link().unwrap(), fs::read_link("/proc/self/ns/net").unwrap());
    assert_contains(&fs::read_to_string(process.join("mountinfo")).unwrap(), &"a".repeat(64));
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&"a".repeat(64)));

    let same_name = || json!({ "/annotations/nested-svsm.receipt": "proof" });
    engine.create("other", same_name()).exits(1).complains("proof is taken");
    engine.0.write("receipts/proof/receipt.json", "{}");
    engine.oci(&["delete", "job"]).exits(0);
    engine.create("other", same_name()).exits(1).complains("proof is taken");
    assert_eq!(engine.names("receipts/proof"), ["receipt.json"]);
    assert_eq!(engine.names("tmp"), [""; 0]);
}

#[test]
fn an_image_can_hold_an_app_that_was_built_elsewhere() {
    let engine = Engine::new();
    engine.0.compile("int main(void) { return 0; }", "tenant", &[]);
    engine
        .0
        .nsvsm(&["container", "build", "./tenant", "--publish", "80", "--out", "rootfs/app.nsvsm"])
        .exits(0);
    let create = |mut changes: Value| {
        changes.as_object_mut().unwrap().entry("/process/args").or_insert(json!(["/app.nsvsm"]));
        engine.create("job", changes)
    };
    for (changes, cause) in [
        (json!({ "/process/args": ["/app.nsvsm", "more"] }), "cannot be given arguments"),
        (json!({ "/process/env": ["A=1"] }), "cannot be given variables"),
        (json!({ "/process/user/uid": 5 }), "cannot be given a user"),
        (json!({ "/annotations/nested-svsm.network": "false" }), "cannot be given annotations"),
        (json!({ "/annotations/nested-svsm.stdin": "true" }), "cannot be given input"),
    ] {
        create(changes).exits(1).complains(cause);
    }
    let [root, aside] = ["rootfs/app.nsvsm/root.img", "aside"].map(|name| engine.0.path(name));
    fs::rename(&root, &aside).unwrap();
    symlink(&aside, &root).unwrap();
    create(json!({})).exits(1).complains("its root.img is a link");
    fs::rename(aside, root).unwrap();

    let annotations = json!({ "nested-svsm.nonce": "01", "nested-svsm.broker": "kbs.test:8080" });
    create(json!({ "/process/env": ["PATH=/bin"], "/annotations": annotations })).exits(0);
    assert_contains(&engine.0.text("rootfs/app.nsvsm/policy.toml"), &engine.identity("job"));
    assert_contains(
        &engine.pending().0,
        "/receipts/job/receipt.json --publish=0.0.0.0:80:80 --nonce=01 --broker=kbs.test:8080",
    );
    // What `nsvsm container run` says goes to the container's standard error.
    engine.oci(&["start", "job"]).exits(0);
    engine.wait_until_stopped("job");
    assert_contains(&engine.0.text("stderr"), "the app has no broker");
    engine.oci(&["delete", "job"]).exits(0);
    assert_eq!(engine.names("receipts"), [""; 0]);
    assert!(engine.0.path("rootfs/app.nsvsm").join(INITDATA_FILE).exists());
}
