//! `--state`: what lasts across boots, kills and updates, and what is refused. `svsm/tests/state.rs` has every moment of
//! a write, and every kind of damage.

use crate::harness::running::Running;
use crate::harness::{Finished, Folder, NSVSM, assert_contains, released};
use p384::SecretKey;
use p384::pkcs8::EncodePrivateKey;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use snp_abi::program::Role;
use snp_abi::state::slot_offset;
use snp_abi::termination::Termination;
use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

/// A small VM, on a chip that never changes.
fn boot(folder: &Folder, options: &str) -> Command {
    let mut command = folder.command(NSVSM);
    command.env("NSVSM_CHIP", Path::new(released::FILES).join("chip"));
    command.args(format!("boot --smp 1 --memory 512M --timeout 600 {options}").split(' '));
    command
}

fn finish(folder: &Folder, options: &str) -> Finished {
    boot(folder, options).output().unwrap().into()
}

/// The VM, and the lines of its standard output.
fn start(folder: &Folder, options: &str, last: &[&str]) -> (Running, impl Iterator<Item = String> + use<>) {
    let mut running = Running(boot(folder, options).args(last).stdout(Stdio::piped()).spawn().unwrap());
    let lines = BufReader::new(running.0.stdout.take().unwrap()).split(b'\n');
    (running, lines.map(|line| String::from_utf8_lossy(&line.unwrap()).into_owned()))
}

/// Kills QEMU, so that `nsvsm` still passes on all that L1 has said.
fn kill_qemu(folder: &Folder, mut running: Running) {
    let pid = folder.text("qemu.pid").trim().parse().ok().and_then(rustix::process::Pid::from_raw).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
    running.0.wait().unwrap();
}

/// The variable's number and the TPM's counter in a line of the writer's.
fn numbers(line: &str, word: &str) -> [u32; 2] {
    let numbers = line.strip_prefix(word).unwrap_or_else(|| panic!("{line}")).split_whitespace();
    Vec::from_iter(numbers.map(|number| number.parse().unwrap())).try_into().unwrap()
}

/// `NSVSM_KILLS` is the number of kills.
#[test]
fn what_was_acknowledged_before_a_kill_is_there_at_the_next_boot() {
    let folder = Folder::new();
    folder.compile(include_str!("writer.c"), "writer", &["-static"]);
    let options = "--tpm --state vm.state --copy writer";
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut acknowledged = [0; 2];
    let check = |line: &str, acknowledged: [u32; 2]| {
        let found = numbers(line, "found");
        println!("acknowledged {acknowledged:?}, found {found:?}");
        assert!(found[0] >= acknowledged[0] && found[1] >= acknowledged[1]);
        found
    };
    let kills = env::var("NSVSM_KILLS").map_or(1, |kills| kills.parse().unwrap());
    for kill in 0..kills {
        let (running, mut lines) =
            start(&folder, options, &["--run", "./writer forever", "--", "-pidfile", "qemu.pid"]);
        let found = check(&lines.next().expect("the boot failed"), acknowledged);
        assert!(kill > 0 || found == [0; 2]);
        acknowledged = numbers(&lines.nth(3).expect("a write failed"), "stored");
        if kill == 0 {
            finish(&folder, "--state vm.state --run true").exits(2).complains("another VM has it open");
        }
        thread::sleep(Duration::from_micros(random.next_u64() % 300_000));
        kill_qemu(&folder, running);
        // The last line may be cut short, which only lowers what it claims.
        let whole = lines.filter(|line| line.split_whitespace().count() == 3);
        acknowledged = whole.last().map_or(acknowledged, |line| numbers(&line, "stored"));
    }
    check(&finish(&folder, &format!("{options} --run ./writer")).exits(0).stdout, acknowledged);
    assert!(acknowledged[0] >= 2 * kills && acknowledged[1] >= kills);
}

/// Boots until the SVSM has stored the state, and returns what it says about it.
fn origin(folder: &Folder, image: &str) -> String {
    let (running, mut lines) =
        start(folder, &format!("{image} --state vm.state"), &["--", "-pidfile", "qemu.pid"]);
    let line = lines.find(|line| line.contains("svsm: TPM and UEFI variables")).expect("the boot failed");
    kill_qemu(folder, running);
    line
}

#[track_caller]
fn assert_refused(folder: &Folder, image: &str, reason: Termination) {
    let before = folder.read("vm.state");
    finish(folder, &format!("{image} --state vm.state --run true")).exits(1).complains(&reason.to_string());
    assert!(folder.read("vm.state") == before);
}

/// No boot gets as far as Linux.
#[test]
fn a_signed_update_opens_the_state_and_damage_or_another_image_stops_the_boot() {
    let folder = Folder::new();
    for (name, byte) in [("owner", 1), ("stranger", 2)] {
        folder.write(name, SecretKey::from_slice(&[byte; 48]).unwrap().to_pkcs8_der().unwrap().as_bytes());
    }
    folder.write("update.toml", "version = 1\nsvsm_memory_mib = 18\n[tpm]\n");
    let id = "--image-id 07000000000000000000000000000000";
    for arguments in [
        "build tpm -o first".into(),
        "build update.toml -o second".into(),
        format!("sign first --key owner --svn 1 {id} -o v1"),
        format!("sign second --key owner --svn 2 {id} -o v2"),
        format!("sign second --key stranger --svn 2 {id} -o foreign"),
    ] {
        folder.nsvsm(&Vec::from_iter(["image"].into_iter().chain(arguments.split(' ')))).exits(0);
    }
    let digest = |image| folder.nsvsm(&["image", "measure", image]).exits(0).stdout;
    assert_eq!(HashSet::from(["second", "v2", "foreign"].map(digest)).len(), 3);
    assert_contains(&origin(&folder, "first"), "new, in a blank state file");
    assert_refused(&folder, "second", Termination::SVSM_STATE_FOREIGN);

    // An image that `owner` signed as version 1 made it, on that chip. Every later release must open it.
    folder.write("vm.state.xz", include_bytes!("version-1.state.xz"));
    folder.run("xz", &["-df", "vm.state.xz"]).exits(0);
    assert_contains(&origin(&folder, "v1"), "from the state file");
    assert_refused(&folder, "foreign", Termination::SVSM_STATE_FOREIGN);
    assert_contains(&origin(&folder, "v2"), "from the state file");
    assert_refused(&folder, "v1", Termination::SVSM_STATE_NEWER);

    let mut damaged = folder.read("vm.state");
    (0..2).for_each(|slot| damaged[slot_offset(Role::Tpm, slot) + 100] ^= 1);
    folder.write("vm.state", damaged);
    assert_refused(&folder, "v2", Termination::SVSM_STATE_DAMAGED);
}
