//! `nsvsm boot` as a tool: output, exit statuses, and the ways in which a VM can end.

use crate::harness::{Folder, NSVSM, assert_contains};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{fs, thread};

const PLAIN: &[&str] = &["--host", "plain"];

/// The processes whose command line names something in `folder`.
fn processes_in(folder: &Folder) -> Vec<String> {
    let name = folder.path("").file_name().unwrap().to_str().unwrap().to_owned();
    let command_lines =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    command_lines
        .map(|line| String::from_utf8_lossy(&line).into_owned())
        .filter(|line| line.contains(&name))
        .collect()
}

#[track_caller]
fn assert_nothing_is_left(folder: &Folder) {
    assert_eq!(processes_in(folder), [""; 0]);
    assert_eq!(fs::read_dir(folder.path("tmp")).unwrap().count(), 0);
}

/// Polls for as long as a first run could need to build its firmware.
#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let holds = (0..36_000).any(|_| {
        thread::sleep(Duration::from_millis(50));
        condition()
    });
    assert!(holds, "gave up waiting");
}

fn start(folder: &Folder, arguments: &[&str]) -> Child {
    let mut command = folder.command(NSVSM);
    command
        .arg("boot")
        .args(PLAIN)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

#[test]
fn a_command_gets_its_files_and_disk_and_gives_its_output_and_status() {
    let folder = Folder::new();
    folder.write("a:disk,1", [b'd'; 4096]);
    let script = r#"
        cat "it's, a file"; echo '$HOME'
        head -c 3 /dev/vda; echo; printf written >/dev/vda
        nsvsm --version; ls /dev/nested-svsm; uname -r | cut -d. -f1,2
        echo complaint >/dev/stderr; echo "last words" >/dev/kmsg
        sleep 1000 &
        setsid sleep 1000 &
        seq 100000; printf unfinished; exit 42"#;
    let options = [PLAIN, &["--disk", "a:disk,1"]].concat();
    let run =
        folder.in_l1(&options, &[("it's, a file", b"copied\n")], script).exits(42).complains("complaint\n");

    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    let head = format!("copied\n$HOME\nddd\nnsvsm {}\n/dev/nested-svsm\n6.12\n", env!("CARGO_PKG_VERSION"));
    assert!(run.stdout == format!("{head}{numbers}unfinished"), "{:.300}", run.stdout);
    assert!(folder.read("a:disk,1").starts_with(b"writtend"));
    let log = folder.text("console.log");
    assert_contains(&log, "Linux version 6.12");
    assert_contains(&log, "last words");
    assert!(!log.contains("Memory Encryption Features active"));
    assert_nothing_is_left(&folder);
}

#[test]
fn output_is_whole_although_the_temporary_folder_is_full_for_a_while() {
    let folder = Folder::new();
    let script = r#"
        mount -t tmpfs -o size=200m tmp tmp || exit
        "$0" boot --host plain --run 'echo first; sleep 3; seq 300000; echo last' |
            { read -r line; echo "$line"; cat /dev/zero >tmp/filler; head -c 1000000; rm tmp/filler; cat; }"#;
    let run =
        folder.run("unshare", &["--map-root-user", "--mount", "bash", "-o", "pipefail", "-c", script, NSVSM]);
    let numbers: String = (1..=300_000).map(|number| format!("{number}\n")).collect();
    let run = run.complains("No space left");
    assert!(run.status == Some(0) && run.stdout == format!("first\n{numbers}last\n"), "{}", run.stderr);
}

#[test]
fn the_machine_has_the_size_that_was_asked_for() {
    let script = "echo cpus=$(nproc); dmesg | grep last_pfn";
    let run = Folder::new().in_l1(&[PLAIN, &["--smp", "3", "--memory", "512M"]].concat(), &[], script);
    assert_eq!(run.exits(0).prints("last_pfn = 0x1f").value("cpus"), "3");
}

#[test]
fn the_console_is_a_shell_that_powers_off_on_exit() {
    let folder = Folder::new();
    let mut nsvsm = start(&folder, &["--timeout", "600", "--append", "quiet", "--result", "result.json"]);
    let mut lines = BufReader::new(nsvsm.stdout.take().unwrap()).split(b'\n').map(Result::unwrap);
    let mut shows = |text: &str| lines.any(|line| String::from_utf8_lossy(&line).contains(text));
    assert!(shows("built-in shell"));
    writeln!(nsvsm.stdin.as_ref().unwrap(), "echo $((6 * 7))x; exit").unwrap();
    assert!(shows("42x"));
    assert!(nsvsm.wait().unwrap().success());
    assert_eq!(folder.result()["outcome"], "powered-off");
    assert_nothing_is_left(&folder);
}

#[test]
fn the_stock_l1_hands_over_to_a_root_disk() {
    let folder = Folder::new();
    let make_disk = "
        set -e; mke2fs /dev/vda >&2; mkdir /disk; mount /dev/vda /disk; mkdir /disk/dev /disk/sbin
        cp /bin/busybox /disk; cp init /disk/sbin; umount /disk";
    let init = b"#!/busybox sh\necho init on the disk is $$; /busybox poweroff -f";
    folder.write("disk", vec![0; 8 << 20]);
    let options = [PLAIN, &["--disk", "disk"]].concat();
    folder.in_l1(&options, &[("init", init)], make_disk).exits(0);
    let arguments = [&["boot", "--append", "quiet root=/dev/vda", "--timeout", "600"], &options[..]].concat();
    folder.nsvsm(&arguments).exits(0).prints("init on the disk is 1");
}

#[test]
fn a_kernel_panic_is_reported_with_its_reason() {
    let folder = Folder::new();
    let run = folder.in_l1(
        &[PLAIN, &["--append", "rdinit=/none", "--result", "result.json"]].concat(),
        &[],
        "true",
    );
    run.exits(1)
        .complains("Linux panicked: VFS: Unable to mount root fs")
        .complains("The console ends with:");
    let result = folder.result();
    assert_eq!([&result["outcome"], &result["component"], &result["host"]], ["panic", "linux", "plain"]);
}

#[test]
fn a_time_out_ends_the_vm() {
    let folder = Folder::new();
    folder
        .in_l1(&[PLAIN, &["--timeout", "1"]].concat(), &[], "sleep 1000")
        .exits(1)
        .complains("timed out after 1 s");
    assert_nothing_is_left(&folder);
}

#[test]
fn no_signal_leaves_qemu_behind() {
    for signal in [1, 2, 15, 9] {
        let folder = Folder::new();
        folder.write("result.json", "of an earlier run");
        let mut nsvsm = start(&folder, &["--run", "sleep 1000", "--result", "result.json"]);
        wait_until(|| {
            assert_eq!(nsvsm.try_wait().unwrap(), None);
            processes_in(&folder).iter().any(|line| line.starts_with("qemu-system"))
        });
        folder.run("sh", &["-c", &format!("kill -{signal} {}", nsvsm.id())]).exits(0);
        assert_eq!(nsvsm.wait().unwrap().signal(), Some(signal));
        if signal == 9 {
            wait_until(|| processes_in(&folder).is_empty());
            assert!(!folder.path("result.json").exists());
        } else {
            assert_eq!(folder.result()["outcome"], "interrupted");
            assert_nothing_is_left(&folder);
        }
    }
}

#[test]
fn a_failure_of_qemu_is_quoted() {
    let folder = Folder::new();
    folder.write("vmlinuz", "no kernel");
    folder
        .nsvsm(&["boot", "--host", "plain", "--kernel", "vmlinuz"])
        .exits(1)
        .complains("QEMU failed")
        .complains("kernel");
}
