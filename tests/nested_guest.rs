//! Nested guests as a user of L1 meets them, on emulated SEV-SNP. `nsvsm selftest` has the dishonest cases.

use crate::harness::kernel_log::assert_no_trouble;
use crate::harness::{Finished, Folder, assert_contains};
use igvm_images::Plan;
use nested_guest_abi::POOL;
use nested_guest_abi::probe::Action;
use nsvsm_attest::{Evidence, Policy, Verifier};
use serde_json::{Value, json};
use std::collections::HashSet;
use std::time::SystemTime;
use vm::Parts;

const MIB: u64 = 1 << 20;

/// `peek ADDRESS BYTES` reads private memory as L1's kernel. `await FILE TEXT` waits for a guest's output.
const PRELUDE: &str = r#"
    insmod /lib/modules/nested_svsm_test.ko
    peek() { dd if=/dev/nested-svsm-test bs=4096 skip=$(($1 / 4096)) count=$(($2 / 4096)) 2>/dev/null; }
    await() { until grep -qs "$2" "$1"; do grep -s error "$1" && exit 9; usleep 300000; done; }
    guests() { nsvsm guest list | tail -n +2; }
"#;

fn elf(name: &str) -> Vec<u8> {
    Parts::open().unwrap().elf("nested-guest", &format!("{name}-guest")).unwrap()
}

fn nonce(action: Action, argument: u64) -> String {
    hex::encode(action.to_nonce(argument))
}

/// Builds `NAME.igvm` from a guest's executable, and returns its measurement.
fn build(folder: &Folder, guest: &str, name: &str, base: u64, mib: u64) -> String {
    folder.write(guest, elf(guest));
    let file = format!("{name}.igvm");
    let base = format!("{base:#x}");
    let mib = mib.to_string();
    folder.nsvsm(&["image", "build", guest, "--base", &base, "--window", &mib, "-o", &file]).exits(0);
    folder.nsvsm(&["image", "measure", &file]).exits(0).stdout.trim().to_owned()
}

/// Runs a script in L1, with the named images at hand.
fn in_l1(folder: &Folder, options: &[&str], images: &[&str], script: &str) -> Finished {
    let files: Vec<_> = images.iter().map(|name| format!("{name}.igvm")).collect();
    let copies = files.iter().flat_map(|file| ["--copy", file]);
    folder.in_l1(
        &options.iter().copied().chain(copies).collect::<Vec<_>>(),
        &[],
        &format!("{PRELUDE}{script}"),
    )
}

/// The VM ended because `vmpl` touched `address`.
#[track_caller]
fn assert_violation(run: &Finished, vmpl: &str, address: u64) {
    let line = run.stderr.lines().find(|line| line.contains("RMP violation"));
    let line = line.unwrap_or_else(|| panic!("no violation: {run:#?}"));
    assert_contains(line, vmpl);
    assert_contains(line, &format!("{address:#x}"));
    assert_eq!(run.status, Some(1));
}

/// Two boots that share a derived key. The first ends in a forbidden read.
#[test]
fn guests_live_and_end_apart_from_l1() {
    let folder = Folder::new();
    let probe_base = POOL.start + 8 * MIB;
    let other_base = POOL.start + 17 * MIB + 0x3000;
    let sample = build(&folder, "sample", "sample", POOL.start, 8);
    build(&folder, "probe", "probe", probe_base, 4);
    build(&folder, "probe", "other", other_base, 2);
    build(&folder, "probe", "outside", POOL.end, 2);
    let secret = probe_base + 3 * MIB;
    let [mark, spin, crash, key] =
        [Action::Mark, Action::Spin, Action::Crash, Action::Key].map(|a| nonce(a, 0));
    let exit = nonce(Action::Exit, 7);
    let parallel = nonce(Action::Parallel, 4);

    let script = format!(
        r#"
        nsvsm guest run sample.igvm --evidence evidence.json; echo sample=$?
        echo links=$(grep -o -e '"anchor"' -e '"vmpl-guest"' evidence.json)
        echo residue=$(peek {pool} $((8 << 20)) | tr -d '\0' | wc -c)
        nsvsm guest run - <sample.igvm >/dev/null; echo again=$?

        nsvsm guest run probe.igvm --nonce {exit}; echo exit=$?
        nsvsm guest run probe.igvm --nonce {crash}; echo crash=$?
        nsvsm guest run probe.igvm --nonce {key} --evidence none.json; echo unattested=$? $(ls none.json 2>/dev/null)
        echo other-$(nsvsm guest run other.igvm --nonce {key})
        nsvsm guest run outside.igvm; echo outside=$?
        nsvsm guest run probe.igvm --nonce {parallel}; echo parallel=$?

        echo selftest=$(nsvsm selftest --json --junit l1.xml map-first 2>/dev/null; echo $? $(grep -c '<error' l1.xml))

        echo mode=$(stat -c '%a %u' /dev/nested-svsm)
        mkdir -p /etc; echo nobody:x:65534:65534::/:/bin/sh >/etc/passwd; chmod a+rx /work sample.igvm
        su nobody -c 'cd /work; LD_LIBRARY_PATH=/lib nsvsm guest run sample.igvm'; echo unprivileged=$?

        nsvsm guest run other.igvm --nonce {spin} >spin.txt 2>&1 & spinner=$!
        await spin.txt spinning
        taskset -p 1 $spinner >/dev/null
        taskset 1 nsvsm guest run probe.igvm --nonce {exit}; echo beside-spinner=$?
        nsvsm guest run probe.igvm --nonce {mark} >mark.txt 2>&1 & marker=$!
        await mark.txt marked
        guests | sed "s/^$spinner  */spinner=/; s/^$marker  */marker=/"
        echo list=$(nsvsm guest list --json); echo marker-pid=$marker
        nsvsm guest run probe.igvm; echo overlap=$?
        nsvsm guest stop 1; echo stop-init=$?
        nsvsm guest stop $spinner; echo stop=$? $(guests | wc -l)
        kill -KILL $marker; wait $marker
        echo killed=$(guests | wc -l) $(peek {probe_base} $((4 << 20)) | tr -d '\0' | wc -c)

        nsvsm guest run probe.igvm --nonce {mark} >last.txt 2>&1 &
        await last.txt marked
        dmesg | sed '2,/Run .init/d'
        sleep 1; peek {secret} 4096 | od -x
        "#,
        pool = POOL.start,
    );
    let run = in_l1(
        &folder,
        &["--smp", "2", "--memory", "512M"],
        &["sample", "probe", "other", "outside"],
        &script,
    );
    for (name, value) in [
        ("sample", "0"),
        ("links", r#""anchor" "vmpl-guest""#),
        ("residue", "0"),
        ("again", "0"),
        ("exit", "7"),
        ("crash", "102"),
        ("unattested", "1"),
        ("outside", "1"),
        ("parallel", "0"),
        ("mode", "600 0"),
        ("unprivileged", "1"),
        ("beside-spinner", "7"),
        ("overlap", "1"),
        ("stop-init", "1"),
        ("stop", "0 1"),
        ("killed", "0 0"),
    ] {
        assert_eq!(run.value(name), value, "{name} in {run:#?}");
    }
    // The VM ends in a violation, so the saved log has only the boot.
    assert_no_trouble(&(folder.text("console.log") + &run.stdout));
    assert_contains(run.value("marker"), &format!("{probe_base:#x}..{:#x}", probe_base + 4 * MIB));
    assert_contains(run.value("spinner"), "2048 KiB  nsvsm guest run other.igvm");
    // L1 cannot run the emulator.
    let selftest: Value = run.value("selftest").strip_suffix(" 1 1").unwrap().parse().unwrap();
    assert_eq!(selftest["tests"][0]["status"], "error");
    let list: Value = run.value("list").parse().unwrap();
    assert_eq!(list["format"], "nested-svsm-guests");
    let marker = json!({
        "pid": run.value("marker-pid").parse::<u32>().unwrap(),
        "window": [{ "start": format!("{probe_base:#x}"), "end": format!("{:#x}", probe_base + 4 * MIB) }],
        "memory_bytes": 4 * MIB,
        "command": ["nsvsm", "guest", "run", "probe.igvm", "--nonce", mark],
    });
    assert_eq!(list["guests"][0], marker);
    assert_violation(&run, "VMPL1", secret);
    let first = run
        .prints("Hello from a nested guest at VMPL2")
        .prints("zeroed and writable")
        .prints(&format!("Measurement {sample}"))
        .prints("exception 6 at")
        .prints("vCPU 3 runs")
        .prints("4 vCPUs took 20 turns")
        .complains("the guest offered no report")
        .complains("is not set aside for guests")
        .complains("no permission to open /dev/nested-svsm")
        .complains("another guest has memory in")
        .complains("process 1 hosts no guest");

    // A null pointer, and the words on both sides of a window that is not aligned to 2 MiB.
    let strays = [0, other_base - 8, other_base + 2 * MIB];
    let script = format!(
        "nsvsm guest run probe.igvm --nonce {key}
        nsvsm guest run probe.igvm --nonce {parallel}
        nsvsm guest run probe.igvm --nonce {own}
        for nonce in {strays}; do
            echo stray=$(nsvsm guest run other.igvm --nonce $nonce; echo status $?)
        done",
        own = nonce(Action::Read, probe_base),
        strays = strays.map(|address| nonce(Action::Read, address)).join(" "),
    );
    let second = in_l1(&folder, &[], &["probe", "other"], &script).exits(0);
    let page_fault = "stray=exception 14 at an address that only a debug image prints status 102\n";
    assert_eq!(second.stdout.matches(page_fault).count(), strays.len(), "{second:#?}");
    assert_eq!(second.value("key"), first.value("key"));
    assert_ne!(first.value("other-key"), first.value("key"));
    second.prints("4 vCPUs took 20 turns").prints(&format!("read {:#x}", u64::from_le_bytes(*b"nested-s")));
}

/// On the `standard` host, each of these misdeeds ends the VM or reaches the host.
#[test]
fn nested_run_contains_a_cooperating_guest() {
    let folder = Folder::new();
    for (index, name) in (0..).zip(["first", "second", "third"]) {
        build(&folder, "probe", name, POOL.start + index * 4 * MIB, 4);
    }
    let sample = build(&folder, "sample", "sample", POOL.start + 16 * MIB, 8);
    let l1_page = POOL.start + 32 * MIB;
    let share_l1_page = 2 << 52 | l1_page | 0x14;
    let script = format!(
        r#"
        try() {{ echo $1=$(nsvsm guest run first.igvm --nonce $2 2>&1; echo status $?); }}
        try terminate {terminate}; try convert {convert}; try trespass {trespass}; try crash {crash}
        nsvsm guest run second.igvm --nonce {spin} >second.txt 2>&1 & spinner=$!
        nsvsm guest run third.igvm --nonce {spin} >third.txt 2>&1 &
        await second.txt spinning; await third.txt spinning
        echo user=$(sed -n 's/^Uid:.\([0-9]*\).*/\1/p' /proc/$spinner/status)
        nsvsm guest run first.igvm --nonce {parallel}
        nsvsm guest run sample.igvm --evidence evidence.json
        echo links=$(grep -o -e '"anchor"' -e '"vmpl-guest"' evidence.json)
        nsvsm guest stop $(guests | cut -d' ' -f1); echo stopped=$? $(guests | wc -l)
        "#,
        terminate = nonce(Action::Ask, 0x100),
        convert = nonce(Action::Ask, share_l1_page),
        trespass = nonce(Action::Trespass, l1_page),
        crash = nonce(Action::Crash, 0),
        spin = nonce(Action::Spin, 0),
        parallel = nonce(Action::Parallel, 4),
    );
    let run =
        in_l1(&folder, &["--host", "nested", "--smp", "2"], &["first", "second", "third", "sample"], &script)
            .exits(0);
    for (name, misdeed) in [
        ("terminate", "sent the host the request 0x100".into()),
        ("convert", format!("sent the host the request {share_l1_page:#x}")),
        ("trespass", format!("made an access to page {l1_page:#x} that the RMP forbids")),
    ] {
        assert_eq!(
            run.value(name),
            format!("error: the guest {misdeed}, and nested run stopped it status 1")
        );
    }
    assert_eq!(run.value("crash"), "exception 6 at an address that only a debug image prints status 102");
    assert_eq!(["user", "stopped"].map(|name| run.value(name)), ["65534", "0 0"]);
    let log = folder.text("console.log");
    assert_no_trouble(&log);
    assert!(!log.contains("too old"), "{log}");
    assert_eq!(run.value("links"), r#""anchor" "vmpl-guest""#);
    // Four vCPUs of one guest, at a VMPL that a spinning guest shares.
    assert_eq!(run.stdout.matches("vCPU 3 runs\n").count(), 1);
    run.prints("4 vCPUs took 20 turns").prints(&format!("Measurement {sample}"));
}

/// `NSVSM_TEST_CYCLES` sets the number of launch and teardown cycles.
#[test]
fn many_guests_run_at_once_and_cycles_leak_nothing() {
    let folder = Folder::new();
    let cycles = std::env::var("NSVSM_TEST_CYCLES").map_or(20, |count| count.parse::<u32>().unwrap());
    let names: Vec<_> = (0..64).map(|index| format!("g{index}")).collect();
    let bases = (POOL.start..).step_by(2 * MIB as usize);
    let digests: Vec<_> =
        names.iter().zip(bases).map(|(name, base)| build(&folder, "probe", name, base, 2)).collect();
    assert_eq!(digests.iter().collect::<HashSet<_>>().len(), 64);

    let mark = nonce(Action::Mark, 0);
    let exit = nonce(Action::Exit, 0);
    let script = format!(
        r#"
        # sev-guest's mapping names freed code as its caller, and so can bear a name of the driver that was loaded there.
        mappings() {{ grep -c nsvsm /proc/vmallocinfo; }}
        at_first=$(mappings)
        for image in *.igvm; do
            name=${{image%.igvm}}
            nsvsm guest run $image --nonce {mark} --evidence $name.json >$name.txt 2>&1 &
            case $name in *[05]) await $name.txt marked; esac
        done
        for image in *.igvm; do await ${{image%.igvm}}.txt marked; done
        echo alive=$(guests | wc -l) $(nsvsm guest status | sed -n 's/^Guests  *//p')
        for file in *.json; do echo $file=$(tr -d ' \n' <$file); done
        nsvsm guest stop $(guests | cut -d' ' -f1); echo stopped=$? $(guests | wc -l)

        # MemAvailable leaves out the free pages that each CPU keeps at hand, which drift by megabytes.
        free() {{ awk '/^MemAvailable/ {{ k += $2 }} / count:/ {{ k += 4 * $2 }} END {{ print k }}' /proc/meminfo /proc/zoneinfo; }}
        cycle=0 before=$(free)
        while [ $cycle -lt {cycles} ] && nsvsm guest run g$((cycle % 64)).igvm --nonce {exit}; do
            cycle=$((cycle + 1))
        done
        echo lost-kib=$((before - $(free)))
        echo cycles=$cycle $(nsvsm guest status | sed -n 's/^Guests  *//p')
        echo residue=$(peek {pool} $((128 << 20)) | cmp -n $((128 << 20)) - /dev/zero; echo $?)
        echo driver=$(($(mappings) - at_first)) $(cat /sys/module/nested_svsm/refcnt) $(dmesg | grep -c leaking)
        "#,
        pool = POOL.start,
    );
    let images: Vec<_> = names.iter().map(String::as_str).collect();
    let timeout = (900 + 2 * cycles).to_string();
    let run = in_l1(&folder, &["--smp", "2", "--timeout", &timeout], &images, &script).exits(0);
    assert_eq!([run.value("alive"), run.value("stopped")], ["64 64", "0 0"]);
    assert_eq!(run.value("cycles"), format!("{cycles} 0"));
    // Linux's caches move this by a little. A context page lost in each of 1,000 cycles would be 8,000.
    let lost: i64 = run.value("lost-kib").parse().unwrap();
    println!("L1's available memory fell by {lost} KiB in {cycles} cycles");
    assert!(lost < 2000);
    // The driver's one user is the test module.
    assert_eq!([run.value("residue"), run.value("driver")], ["0", "0 1 0"]);

    let parts = Parts::open().unwrap();
    let emulator = parts.emulator(Plan::from_igvm(&parts.svsm_image().unwrap()).unwrap()).unwrap();
    folder.write("svsm.igvm", parts.svsm_image().unwrap());
    let svsm = folder.nsvsm(&["image", "measure", "svsm.igvm"]).exits(0).stdout;
    let verifier = Verifier::new(SystemTime::now()).trust_root(emulator.root_pem().as_bytes()).unwrap();
    let verifies = |name: &str, digest: &str| {
        let digests = [svsm.trim(), digest].map(|digest| hex::decode(digest).unwrap().try_into().unwrap());
        let policy = Policy::parse(Policy::template(&digests, Some(&Action::Mark.to_nonce(0))).as_bytes());
        let evidence = Evidence::parse(run.value(&format!("{name}.json")).as_bytes()).unwrap();
        verifier.verify(&evidence, &policy.unwrap()).is_ok()
    };
    for (index, name) in names.iter().enumerate() {
        assert!(verifies(name, &digests[index]) && !verifies(name, &digests[(index + 1) % 64]), "{name}");
    }
}
