//! `nsvsm container` and `nsvsm run`, as far as they get without a VM.

use crate::harness::{Finished, Folder, NSVSM};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::symlink;

fn folder_with_program() -> Folder {
    let folder = Folder::new();
    folder.compile("int main(void) { return 0; }", "program", &["-static"]);
    folder
}

fn nsvsm(folder: &Folder, line: &str) -> Finished {
    folder.nsvsm(&Vec::from_iter(line.split(' ')))
}

#[test]
fn an_apps_identity_has_all_that_l1_can_feed_it_and_nothing_of_a_run() {
    let folder = folder_with_program();
    let identity = |options: &str| {
        nsvsm(&folder, &format!("container build ./program --out app {options}")).exits(0);
        folder.text("app/initdata.toml")
    };
    let plain = identity("-e A=1 -e B=2");
    assert_eq!(identity("-e B=2 --env A=0 --env=A=1"), plain);
    for more in ["--stdin", "--network", "--publish 80", "--scratch 1G", "--user 7", "--workdir /x", "-- x"] {
        assert_ne!(identity(&format!("-e A=1 -e B=2 {more}")), plain, "{more}");
    }

    let built =
        nsvsm(&folder, "container build ./program --out app --json -i -p 8080:80 --keyed -- a").exits(0);
    assert_eq!(nsvsm(&folder, "container inspect app --json").exits(0).stdout, built.stdout);
    assert_eq!(serde_json::from_str::<Value>(&built.stdout).unwrap()["kind"], json!("keyed"));
    nsvsm(&folder, "container inspect app")
        .exits(0)
        .prints("\"/bin/program\" \"a\"")
        .prints("standard input");
    nsvsm(&folder, "image build -o svsm").exits(0);
    let policy = nsvsm(&folder, "attest policy svsm app --allow-keyed").exits(0).stdout;
    assert_eq!(policy, folder.text("app/policy.toml"));
}

#[test]
fn mistakes_are_named_before_anything_boots_or_is_lost() {
    let folder = folder_with_program();
    nsvsm(&folder, "container build ./program --out app --scratch 16M").exits(0);
    let before = folder.text("app/initdata.toml");
    fs::create_dir(folder.path("tree")).unwrap();
    let program = folder.read("program");
    for (line, message) in [
        ("run ./program --keyed --host standard", "needs --host nested"),
        ("run ./program --publish 53/udp", "only TCP"),
        ("run ./program --cpus 0", "1 to 32 vCPUs"),
        ("run ./program --env NSVSM_NOT_SET", "not found"),
        ("run ./program --scratch 16M --scratch-disk program --out kept", "would overwrite an input"),
        ("run tree --out tree/proof -- x", "lies inside the source"),
        ("run app -- x", "built already"),
        ("run app --publish 1:80", "does not open port 80"),
        ("run app --memory 128M", "needs --memory 130M"),
        ("container build tree --out app", "there is no program to run"),
        ("container build ./program --out app --user stranger", "stranger"),
        ("container build ./program --out app --stop-signal BYE", "the stop signal \"BYE\" is unknown"),
        ("container build ./program --out app --security-opt seccomp=unconfined", "no-new-privileges"),
        ("container run tree", "not a folder that `nsvsm container build` wrote"),
        ("container run app --name ../x", "a name has up to 64"),
    ] {
        nsvsm(&folder, line).exits(2).complains(message);
    }
    nsvsm(&folder, "container run app").exits(125).complains("outside L1, `nsvsm run` boots one");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("run ./program --publish {}:80", taken.local_addr().unwrap().port());
    nsvsm(&folder, &line).exits(125).complains("cannot listen at");

    folder.write("input", "precious");
    let mut command = folder.command(NSVSM);
    command.args(["run", "app", "--scratch-disk", "input"]).stdin(File::open(folder.path("input")).unwrap());
    Finished::from(command.output().unwrap()).exits(2).complains("would overwrite an input");
    assert_eq!([folder.text("input"), folder.text("app/initdata.toml")], ["precious", &before]);
    assert!(folder.read("program") == program && folder.folders_in("tmp") == 0);

    for saved in [before.replace('\n', "\r\n"), format!("\u{feff}{before}"), before.trim_end().into()] {
        folder.write("app/initdata.toml", saved);
        for line in ["run app", "attest policy app"] {
            nsvsm(&folder, line).exits(2).complains("an editor or git has changed");
        }
    }
    folder.write("app/initdata.toml", before);
    symlink("../input", folder.path("app/receipt.json")).unwrap();
    nsvsm(&folder, "run app --out app").exits(2).complains("app/receipt.json: it is a link");
    assert_eq!(folder.text("input"), "precious");
    fs::remove_file(folder.path("app/root.img")).unwrap();
    symlink("../input", folder.path("app/root.img")).unwrap();
    nsvsm(&folder, "run app").exits(2).complains("its root.img is a link");
}

#[test]
fn building_a_program_runs_none_of_its_code() {
    const AUDITOR: &str = r#"
        #include <fcntl.h>
        unsigned la_version(unsigned version) { creat("ran", 0600); return version; }"#;
    let folder = Folder::new();
    folder.compile(AUDITOR, "auditor.so", &["-shared", "-fPIC"]);
    folder.compile("int main(void) { return 0; }", "program", &["-Wl,--audit,./auditor.so"]);
    nsvsm(&folder, "container build ./program --out app").exits(0);
    assert!(!folder.path("ran").exists());
    folder.run("ldd", &["./program"]).exits(0);
    assert!(folder.path("ran").exists());
}
