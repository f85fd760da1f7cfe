//! `nsvsm confine` on emulated SEV-SNP. What runs in L1 is in the folder `confine`.

use crate::harness::{Finished, Folder, assert_contains};
use artifacts::{Apt, Cache, Key, local_release, source_root, tool, unpack_deb};
use igvm_images::Plan;
use nsvsm_attest::{Evidence, Policy, Verifier};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs};
use vm::Parts;

const PROGRAMS: [&str; 4] = ["openssl", "sqlite3", "sysbench", "xz"];

/// A tar file with Debian's programs in `bin` and their libraries in `lib`.
fn debian_programs() -> Vec<u8> {
    let cache = Cache::open().unwrap();
    let suite = local_release().expect("this machine runs Debian");
    let key = Key::default().with(&suite).with(PROGRAMS.join(" "));
    let entry = cache.entry("confined-programs", &key, |entry| pack(&Apt::binaries(&cache, &suite)?, entry));
    fs::read(entry.unwrap().join("debian.tar")).unwrap()
}

fn pack(apt: &Apt, entry: &Path) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name: &str| folder.path().join(name);
    let mut packages = PROGRAMS.map(|name| name.replace("xz", "xz-utils")).to_vec();
    let mut fetched = 0;
    while let Some(package) = packages.get(fetched).cloned() {
        apt.download(&package, &at("deb"))?;
        unpack_deb(&at("deb"), &at("root"))?;
        fetched += 1;
        // The C library has to be the one whose loader L1 has, which is this machine's.
        for needed in
            apt.dependencies(&package)?.into_iter().filter(|name| name.contains("lib") && name != "libc6")
        {
            if !packages.contains(&needed) && !needed.starts_with('<') {
                packages.push(needed);
            }
        }
    }
    let search =
        std::env::join_paths(["root/lib/x86_64-linux-gnu", "root/usr/lib/x86_64-linux-gnu"].map(at))?;
    ["bin", "lib"].map(at).iter().try_for_each(fs::create_dir)?;
    for program in PROGRAMS {
        let copy = at("bin").join(program);
        fs::copy(at("root/usr/bin").join(program), &copy)?;
        for line in tool::output(Command::new("ldd").arg(&copy).env("LD_LIBRARY_PATH", &search))?.lines() {
            if let Some((name, source)) =
                line.rsplit_once(" (0x").and_then(|(line, _)| line.trim().split_once(" => "))
            {
                fs::copy(source, at("lib").join(name))?;
            }
        }
    }
    tool::run(
        Command::new("tar")
            .arg("-cf")
            .arg(entry.join("debian.tar"))
            .args(["bin", "lib"])
            .current_dir(&folder),
    )
}

fn source(name: &str) -> PathBuf {
    source_root().unwrap().join("tests/confine").join(name)
}

/// A folder with the program `subject`.
fn with_subject() -> Folder {
    let folder = Folder::new();
    let source = source("subject.c");
    folder.run("cc", &["-O1", "-pthread", "-o", "subject", source.to_str().unwrap()]).exits(0);
    folder
}

/// Runs a script of the folder `confine`, after `before`.
fn in_l1(folder: &Folder, options: &[&str], before: &str, script: &str) -> Finished {
    let files = ["prelude.sh", script].map(|name| (name, fs::read(source(name)).unwrap()));
    let files = files.each_ref().map(|(name, contents)| (*name, contents.as_slice()));
    folder
        .in_l1(
            &[&["--copy", "subject"], options].concat(),
            &files,
            &format!("{before}\n. ./prelude.sh\n. ./{script}"),
        )
        .exits(0)
}

/// The status, the output's hash and its start are the same on both sides.
#[track_caller]
fn assert_same(run: &Finished, name: &str, status: u8, output: &str) {
    let [plain, confined, errors] =
        ["plain", "confined", "errors"].map(|side| run.value(&format!("{name}.{side}")));
    assert_eq!(plain, confined, "{name}: {errors}");
    assert!(plain.starts_with(&format!("{status}|")) && plain.contains(output), "{name}: {plain}");
}

#[track_caller]
fn assert_ends(run: &Finished, name: &str, status: u8, texts: &[&str]) {
    assert!(run.value(name).starts_with(&format!("{status}|")), "{name}: {}", run.value(name));
    texts.iter().for_each(|text| assert_contains(run.value(name), text));
}

fn host_calls(run: &Finished, name: &str) -> u64 {
    assert_ends(run, name, 0, &["host_calls="]);
    run.value(name).split("host_calls=").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn programs_give_the_same_results_confined() {
    let folder = with_subject();
    folder.write("debian.tar", debian_programs());
    let run = in_l1(&folder, &["--copy", "debian.tar"], "", "programs.sh");
    for (name, status, output) in [
        ("sha256sum", 0, "  numbers"),
        ("sort", 0, "|1 "),
        ("gzip", 0, ""),
        ("false", 1, ""),
        ("xz", 0, "7zXZ"),
        ("ignored_sigpipe", 0, "|y"),
        ("pipeline", 0, "  -"),
        ("descriptors", 0, "7919 1"),
        ("arguments", 7, "a  b set 2  --trace"),
        ("openssl", 0, ""),
        ("sysbench", 0, "Number of threads: 2"),
        ("sqlite3", 0, "ok"),
        ("writers", 0, "|200000 2200000 ok 2450000 ok"),
        ("memory", 0, "memory works"),
        ("threads", 0, "sum 6000, piped 240000"),
        ("crowd", 0, "the crowd read 31375"),
        ("reused_number", 0, "nothing went astray"),
        ("open_many", 0, "the last descriptor is 1023"),
        ("signals", 141, "signals work"),
    ] {
        assert_same(&run, name, status, output);
    }
}

#[test]
fn violations_are_stopped_and_reported_and_l1_carries_on() {
    let folder = with_subject();
    let symbols = folder.run("nm", &["subject"]).exits(0).stdout;
    let watched = symbols.lines().find_map(|line| line.strip_suffix(" T watched")).unwrap();
    let run = in_l1(&folder, &[], &format!("WATCHED={watched}"), "guards.sh");
    let address = format!("{:#x}", 0x5555_5555_4000 + u64::from_str_radix(watched, 16).unwrap());

    let refusals = [
        "socket: EACCES|fork: ENOSYS|mount: ENOSYS|mprotect: EACCES|write: EFAULT|read: EFAULT|kill: EPERM|",
        "confine: denied socket (EACCES)|",
        "(fork) is not supported|",
        "confine: mount is not supported|",
        "confine: kill of other processes is not supported|",
        "both writable and executable",
    ];
    assert_ends(&run, "refusals", 0, &refusals);
    assert_ends(&run, "jump_to_data", 139, &["killed by SIGSEGV: jump to 0x5555"]);
    assert_ends(&run, "write_code", 139, &[&format!("killed by SIGSEGV: write to {address} ")]);
    assert_ends(&run, "read_kernel", 139, &["read of the proxy kernel's address 0xffffffff80100000"]);
    assert_ends(&run, "write_port", 139, &["protection fault"]);
    assert_ends(&run, "exit_to_host", 0, &["rax is still 3"]);
    assert_ends(&run, "exhaust", 137, &["needs more than its 4 MiB"]);
    let paths = [
        "denied openat of \"/secret\" (EACCES)",
        "'../secret': Permission denied",
        "'link': Permission denied",
    ];
    assert_ends(&run, "paths", 1, &paths);
    assert!(!run.stdout.contains("hidden"));
    assert_ends(&run, "other_proc", 1, &["of \"/work/processes\" (EACCES)"]);
    assert_ends(&run, "killed", 159, &["the policy forbids umask"]);
    assert_ends(&run, "killed_by_path", 159, &["the policy forbids openat of \"/work/numbers\""]);
    assert_ends(&run, "hard_link", 1, &["denied openat of \"/work/twin\" (EPERM)"]);
    assert_ends(&run, "by_sendfile", 1, &["denied sendfile (EPERM)"]);
    assert_ends(&run, "in_root", 2, &["that is every file"]);
    assert_ends(&run, "environment", 0, &["|GIVEN=given|", "|PATH="]);
    assert!(!run.value("environment").contains("TOKEN"));
    assert_ends(&run, "network", 0, &["hello"]);

    let hits = format!("confine: 25 hits on {address}|");
    let trace = [
        "libc.so.6\", 0x80000, 0) = 3|",
        "--- page fault: ",
        "write(1, \"0x5555",
        "exit_group(0) = ?",
        &hits,
    ];
    assert_ends(&run, "trace", 0, &trace);
    assert_ends(&run, "stop", 133, &[&format!(" rip={address} ")]);
    for (name, steps, calls) in [("map", 10_000, 0), ("clock", 10_000, 0), ("forwarded", 100, 100)] {
        let [warm, more] = [1, 1 + steps].map(|steps| host_calls(&run, &format!("{name}:{steps}")));
        assert_eq!(more - warm, calls, "{name}");
    }

    assert_eq!(
        run.value("worker"),
        "Uid: 65534 65534 65534 65534 CapPrm: 0000000000000000 NoNewPrivs: 1 Seccomp: 2 "
    );
    assert_ends(&run, "beside", 0, &["second guest"]);
    assert_eq!([run.value("terminated"), run.value("guests")], ["15", "Guests 0"]);
    assert_evidence_names_the_program(&folder, run.value("evidence"));
}

fn assert_evidence_names_the_program(folder: &Folder, evidence: &str) {
    let parts = Parts::open().unwrap();
    let plan = Plan::from_igvm(&parts.svsm_image().unwrap()).unwrap();
    let svsm = hex::encode(plan.measure());
    let root = parts.emulator(plan).unwrap().root_pem().to_owned();
    let verifier = Verifier::new(SystemTime::now()).trust_root(root.as_bytes()).unwrap();
    let verifies = |arguments: &[&str]| {
        let expected = folder.nsvsm(&[&["confine", "--measure"], arguments].concat()).exits(0);
        let [kernel, host_data, program, policy] =
            ["measurement", "host_data", "program", "policy"].map(|name| expected.value(name));
        assert_eq!(program, hex::encode(Sha256::digest(folder.read(arguments.last().unwrap()))));
        assert_eq!(host_data, hex::encode(Sha256::digest(hex::decode([program, policy].concat()).unwrap())));
        let policy = format!(
            "version = 1\n[[level]]\nmeasurements = '{svsm}'\n[[level]]\nmeasurements = '{kernel}'\n\
             host_data = '{host_data}'\nreport_data = 'c0ffee'\nallow_debug = true"
        );
        verifier
            .verify(
                &Evidence::parse(evidence.as_bytes()).unwrap(),
                &Policy::parse(policy.as_bytes()).unwrap(),
            )
            .is_ok()
    };
    folder.write("other.toml", "version = 1\nnetwork = true");
    folder.write("other", [folder.read("subject"), vec![0]].concat());
    assert!(verifies(&["./subject"]));
    assert!(!verifies(&["--policy", "other.toml", "./subject"]) && !verifies(&["./other"]));
}

#[test]
fn calls_on_the_ring_make_no_switch() {
    let run = in_l1(&with_subject(), &["--smp", "2"], "", "ring.sh");
    assert_contains(run.value("calls1"), "path=ring");
    assert_eq!(host_calls(&run, "calls1"), host_calls(&run, "calls201"));
    for (name, status, output) in [
        ("gzip", 0, ""),
        ("threads", 0, "piped 240000"),
        ("crowd", 0, "read 31375"),
        ("signals", 141, "signals work"),
    ] {
        assert_same(&run, name, status, output);
    }
}

/// `NSVSM_SEEDS="1 2 3"` chooses other sequences.
#[test]
fn random_calls_give_what_linux_gives_or_are_refused_by_name() {
    const STEPS: usize = 1500;
    let folder = with_subject();
    let seeds = env::var("NSVSM_SEEDS").unwrap_or("1".into());
    folder.compile(include_str!("confine/differ.c"), "differ", &[]);
    let run = in_l1(
        &folder,
        &["--smp", "2", "--copy", "differ"],
        &format!("SEEDS='{seeds}' STEPS={STEPS}"),
        "differ.sh",
    );
    let lines =
        |label: String| run.stdout.lines().filter_map(|line| line.strip_prefix(&label)).collect::<Vec<_>>();
    for (seed, path) in seeds.split(' ').flat_map(|seed| [(seed, "switch"), (seed, "ring")]) {
        let [plain, confined, errors] = [
            format!("{seed} plain: "),
            format!("{seed} {path}: "),
            format!("{seed} {path} errors: confine: "),
        ]
        .map(lines);
        let mut refused = 0;
        for (step, (plain, confined)) in plain.iter().zip(&confined).enumerate().filter(|(_, (a, b))| a != b)
        {
            let is_named = errors.iter().any(|line| line.split(' ').next() == confined.split(' ').next());
            assert!(
                confined.contains(" = E") && is_named,
                "seed {seed}, {path}, step {step}:\n{plain}\n{confined}\n{errors:?}"
            );
            refused += 1;
        }
        assert_eq!([plain.get(STEPS), confined.get(STEPS)], [Some(&"exit = 0"); 2], "{errors:?}");
        assert!(refused < STEPS / 10, "{refused} calls were refused: {errors:?}");
    }
}

#[test]
fn a_taken_over_kernel_is_contained_by_nested_run() {
    let folder = Folder::new();
    let kernel = unguarded_kernel();
    let script = "nsvsm confine --kernel unguarded sh -c 'exit 42'; echo status=$?; nsvsm confine --stats echo survived";
    let run = folder.in_l1(&["--host", "nested"], &[("unguarded", &kernel)], script).exits(0);
    assert_eq!(run.complains("entry=nested-run").prints("survived").value("status"), "137");
    // The same request reaches a standard host, which ends the VM.
    let run = folder.in_l1(&[], &[("unguarded", &kernel)], script).exits(1);
    assert!(!run.complains("terminat").stdout.contains("status="));
}

fn unguarded_kernel() -> Vec<u8> {
    Parts::open().unwrap().elf("confine-kernel", "unguarded-kernel").unwrap()
}

#[test]
fn the_rmp_stops_a_write_to_code_that_the_page_tables_allow() {
    let folder = with_subject();
    let kernel = unguarded_kernel();
    let script = "timeout -s KILL 15 nsvsm confine --kernel unguarded ./subject write_code; echo status=$?";
    let options = ["--copy", "subject", "--trace", "trace"];
    assert_eq!(folder.in_l1(&options, &[("unguarded", &kernel)], script).exits(0).value("status"), "137");
    let trace = folder.text("trace");
    let stall = trace.lines().find(|line| line.contains("VMPL2 tried to write page")).unwrap();
    // Read and user-execute, and the write comes from the program itself.
    assert_contains(stall, "only the permissions 0x5");
    assert_contains(stall, "RIP 0x5555");
}
