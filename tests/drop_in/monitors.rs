//! Probes, monitors and `-daemonize`, as a launcher uses them.

use super::qmp::Qmp;
use super::{await_end, with_link};
use crate::harness::{Finished, Folder, assert_contains, terminating_image, tiny_image};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use snp_abi::termination::Termination;
use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpListener};
use std::os::fd::AsFd;

const VM: &str = "./nsvsm-qemu -display none -nodefaults -machine confidential-guest-support=s,igvm-cfg=i \
                  -object sev-snp-guest,id=s -object igvm-cfg,id=i,file=image";

fn shell(folder: &Folder, script: &str) -> Finished {
    folder.run("timeout", &["-s", "KILL", "300", "sh", "-c", script])
}

/// The process in the file `pid`. It is killed if the test fails first.
struct Daemon(Option<Pid>);

impl Daemon {
    fn of(folder: &Folder) -> Self {
        Self(Pid::from_raw(folder.text("pid").trim().parse().unwrap()))
    }

    fn signal(&mut self, signal: Signal) {
        let _ = self.0.take().map(|pid| kill_process(pid, signal));
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

#[test]
fn questions_are_answered_as_by_qemu_11_with_igvm() {
    let folder = with_link();
    let real = folder.run(vm::default_qemu(), &["-version"]).stdout;
    let real = real.split_whitespace().nth(3).unwrap();
    let version = shell(&folder, "./nsvsm-qemu -machine q35 --version").exits(0).stdout;
    let first = format!("QEMU emulator version 11.0.0 (nsvsm-qemu: SEV-SNP emulated on QEMU {real})");
    assert_eq!(Vec::from_iter(version.lines().filter(|line| line.contains("version"))), [first]);
    shell(&folder, "./nsvsm-qemu -object help").exits(0).prints("  sev-snp-guest\n").prints("  igvm-cfg\n");
    shell(&folder, "./nsvsm-qemu -object igvm-cfg,help").exits(0).prints("file=");
    shell(&folder, "./nsvsm-qemu -object sev-snp-guest,help")
        .exits(0)
        .prints("kernel-hashes=")
        .prints("certs-path=");
    shell(&folder, "./nsvsm-qemu -M q35 -cpu help").exits(0).prints("EPYC-Milan");
}

#[test]
fn a_link_may_have_qemus_name_or_be_followed() {
    let folder = with_link();
    folder.write("image", terminating_image(Termination::GENERAL));
    let script = "mkdir bin && ln -s ../nsvsm-qemu bin/qemu-system-x86_64 && PATH=$PWD/bin:$PATH qemu-system-x86_64 --version";
    shell(&folder, script).exits(0).prints("11.0.0 (nsvsm-qemu");
    let followed = VM.replace("./nsvsm-qemu", r#""$(readlink -e nsvsm-qemu)""#);
    shell(&folder, &format!("PATH=$PWD/bin:$PATH {followed}")).exits(1).complains("asked to be terminated");
    shell(&folder, "NSVSM_QEMU=./nsvsm-qemu ./nsvsm-qemu -version").exits(1).complains("is nsvsm itself");
}

#[test]
fn a_probe_on_the_standard_streams_finds_sev_snp() {
    let folder = with_link();
    let requests = r#"{"execute":"query-sev-capabilities"} {"execute":"qmp_capabilities"}
        {'execute': 'query-sev-capabilities', 'id': 'it is mine'} {"execute":"query-kvm","id":null}
        {"execute":"query-sev"} {"execute":"qom-list-types","arguments":{"implements":"user-creatable"}}
        {"execute":"qom-list-types","arguments":{"implements":"device"}} {"execute":"quit"}"#;
    folder.write("requests", requests);
    for (option, has_kvm) in [("-enable-kvm -qmp", true), ("-qmp-pretty", false)] {
        let run = shell(
            &folder,
            &format!("./nsvsm-qemu -M none -nodefaults -display none {option} stdio <requests"),
        );
        let run = run.exits(0).prints(&format!("\"enabled\": {has_kvm}"));
        let messages = serde_json::Deserializer::from_str(&run.stdout).into_iter().map(Result::unwrap);
        let messages: Vec<Value> = messages.collect();
        let [greeting, too_early, _, capabilities, kvm, sev, objects, devices, ..] = &messages[..] else {
            panic!()
        };
        assert_eq!(greeting["QMP"]["version"]["qemu"], json!({ "major": 11, "minor": 0, "micro": 0 }));
        assert_contains(&greeting["QMP"]["version"]["package"].to_string(), "emulated");
        assert_eq!((&too_early["error"]["class"], too_early.get("id")), (&json!("CommandNotFound"), None));
        assert_eq!(
            (&capabilities["id"], &capabilities["return"]["cbitpos"]),
            (&json!("it is mine"), &json!(51))
        );
        assert_eq!(*kvm, json!({ "id": null, "return": { "enabled": has_kvm, "present": true } }));
        assert_eq!(sev["return"]["enabled"], false);
        assert_eq!([objects, devices].map(|types| types.to_string().contains("igvm-cfg")), [true, false]);
    }
    assert_eq!(folder.folders_in("tmp"), 0);
}

#[test]
fn a_daemon_is_up_when_the_command_returns_and_ends_by_its_pid() {
    let folder = with_link();
    folder.write("image", tiny_image(b"\xeb\xfe"));
    let line = format!(
        "{VM} -S -smp 2 -daemonize -pidfile pid -monitor null -qmp unix:qmp,server,nowait -add-fd fd=5,set=1,opaque=launcher 5<image"
    );
    for signal in [Signal::TERM, Signal::KILL] {
        // This returns only when nothing holds the command's output open.
        shell(&folder, &line).exits(0);
        let mut daemon = Daemon::of(&folder);
        shell(&folder, &line).exits(1).complains("a running VM holds it");

        drop(Qmp::connect(&folder.path("qmp")));
        let mut qmp = Qmp::connect(&folder.path("qmp"));
        assert_eq!(qmp.ask("query-version"), qmp.greeting["QMP"]["version"]);
        assert_eq!(qmp.ask("query-cpus-fast").as_array().unwrap().len(), 2);
        qmp.send("}");
        assert_contains(&qmp.reply()["error"].to_string(), "JSON parse error");
        qmp.send(r#"{"execute": "query-"#);
        qmp.send(r#"sev"}"#);
        assert_eq!(qmp.reply()["return"]["sev-type"], "sev-snp");

        let file = File::open(folder.path("image")).unwrap();
        let rights = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&rights));
        let request = IoSlice::new(br#"{"execute":"add-fd","arguments":{"opaque":"client"}}"#);
        sendmsg(qmp.stream.get_ref(), &[request], &mut control, SendFlags::empty()).unwrap();
        qmp.reply();
        let sets = qmp.ask("query-fdsets").to_string();
        assert!(sets.contains("launcher") && sets.contains("client"), "{sets}");

        daemon.signal(signal);
        await_end(&folder);
        assert!(!folder.path("qmp").exists());
        assert_eq!(folder.path("pid").exists(), signal == Signal::KILL);
    }
}

#[test]
fn a_daemon_that_does_not_come_up_fails_the_command() {
    let folder = with_link();
    shell(&folder, &format!("{VM} -daemonize")).exits(2).complains("cannot read image");
    folder.write("image", terminating_image(Termination::GENERAL));
    shell(&folder, &format!("{VM} -daemonize -device none-such")).exits(1).complains("none-such");
    shell(&folder, &format!("{VM} -daemonize -qmp unix:fd=9,server=on")).exits(1).complains("descriptor 9");
    shell(&folder, &format!("{VM} -daemonize -qmp unix:image,server=on")).exits(1).complains("is no socket");
    assert_eq!(folder.folders_in("tmp"), 0);
}

#[test]
fn the_result_names_the_end_of_a_daemon_and_replaces_no_input() {
    let folder = with_link();
    folder.write("image", terminating_image(Termination::GENERAL));
    let line = format!("NSVSM_QEMU_OPTIONS='--seed 3 --result \"the end\"' {VM} -daemonize -seed 1 --seed=4");
    shell(&folder, &format!("{line} && until test -s 'the end'; do sleep 0.1; done")).exits(0);
    let result: Value = serde_json::from_slice(&folder.read("the end")).unwrap();
    assert_eq!((&result["outcome"], &result["seed"]), (&json!("termination-request"), &json!(4)));

    folder.write("disk", "data");
    shell(&folder, &format!("{VM} -drive file=disk,format=raw --result disk")).exits(2);
    assert_eq!(folder.text("disk"), "data");
    shell(&folder, &format!("NSVSM_QEMU_OPTIONS=-S {VM}")).exits(2).complains("in $NSVSM_QEMU_OPTIONS");
}

/// The human monitor shows what lies at a physical address.
#[test]
fn the_variables_lie_below_the_code() {
    let folder = with_link();
    let ovmf = vm::Parts::open().unwrap().ovmf().unwrap();
    folder.write("code", &ovmf[1 << 20..]);
    folder.write("variables", [0x5a; 0x2000]);
    let line = "./nsvsm-qemu -S -display none -nodefaults -machine confidential-guest-support=s \
         -object sev-snp-guest,id=s -pflash code -pflash variables";
    let script = format!("printf 'xp /2wx 0xffcffffc\\nquit\\n' | {line} -monitor stdio");
    shell(&folder, &script).exits(0).prints("0x5a5a5a5a 0x00000000");
}

#[test]
fn a_client_over_tcp_may_send_quit_and_leave() {
    let folder = with_link();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    shell(&folder, &format!("./nsvsm-qemu -M none -display none -daemonize -pidfile pid -qmp tcp:{address}"))
        .exits(0);
    let mut daemon = Daemon::of(&folder);
    let (mut client, _) = listener.accept().unwrap();
    assert_contains(&BufReader::new(&client).lines().next().unwrap().unwrap(), "SEV-SNP emulated");
    client.write_all(br#"{"execute":"qmp_capabilities"}{"execute":"quit"}"#).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    await_end(&folder);
    daemon.0 = None;
}
