//! Linux guests. `NSVSM_LINUX_BOOTS=10` boots the Debian guest ten times in a row.

use crate::harness::kernel_log::assert_no_trouble;
use crate::harness::{Finished, Folder, NSVSM, assert_contains, outside_tool, report};
use artifacts::{Apt, Cache, Key, local_suite, unpack_deb};
use igvm_images::Plan;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};
use vm::StockGuest;

/// Debian's shell and core utilities, a web server, and the libraries of those and of `snpguest`.
const PACKAGES: &str = "base-files busybox-static coreutils dash libacl1 libattr1 libc6 libgcc-s1 libgmp10 \
                        libpcre2-8-0 libselinux1 libzstd1 zlib1g";

/// Guest A forbids debugging, yet the test must steer it. So its own job trusts L1's disk and keys.
const A_JOB: &str = "mount /dev/vda /root-disk && unset LD_LIBRARY_PATH || exit
for folder in /dev /proc /sys; do mount -o rbind $folder /root-disk$folder; done
chroot /root-disk /init </dev/ttyS0
status=$?
umount -l /root-disk
exit $status";

const B_BASE: &str = "0x18000000";

fn debian_tree() -> PathBuf {
    // The programs that are built here run on this release's libraries.
    let suite = local_suite();
    let more = if suite == "bookworm" { "libssl3" } else { "libssl3t64 libcap2 libsystemd0" };
    let cache = Cache::open().unwrap();
    let packages = format!("{PACKAGES} {more}");
    let fetch = |entry: &Path| {
        let apt = Apt::binaries(&cache, suite)?;
        let deb = entry.join("package.deb");
        for package in packages.split(' ') {
            apt.download(package, &deb)?;
            unpack_deb(&deb, &entry.join("tree"))?;
        }
        Ok(fs::remove_file(deb)?)
    };
    cache.entry("debian-root", &Key::default().with(suite).with(&packages), fetch).unwrap().join("tree")
}

fn prepare_disks(folder: &Folder, snpguest: &Path) {
    fs::create_dir(folder.path("files")).unwrap();
    folder.compile(include_str!("nested_linux/vsock.c"), "files/vsock", &[]);
    folder.hostile_kernel();
    let a = format!("{} marker=alpha", StockGuest::QUICK);
    folder.write("job", A_JOB);
    folder.linux_image("files/a.igvm", &["--job", "job", "--append", &a]).exits(0);
    let b = format!("{} marker=beta", StockGuest::QUICK);
    let debug = ["--memory", "192M", "--base", B_BASE, "--cpus", "1", "--policy", "0xb0000", "--append", &b];
    folder.linux_image("files/b.igvm", &debug).exits(0);
    for (name, base) in
        [("g", B_BASE), ("p", B_BASE), ("s", B_BASE), ("second", "0x8000000"), ("third", "0x24000000")]
    {
        let options = ["--kernel", "hostile", "--memory", "128M", "--base", base, "--append", name];
        folder.linux_image(&format!("files/{name}.igvm"), &options).exits(0);
    }
    folder.file_system("files", "200M");

    folder.run("cp", &["-a", debian_tree().to_str().unwrap(), "root"]).exits(0);
    folder.run("cp", &[NSVSM, snpguest.to_str().unwrap(), "files/vsock", "root/usr/bin"]).exits(0);
    folder.write("root/init", include_str!("nested_linux/debian-init.sh"));
    fs::set_permissions(folder.path("root/init"), fs::Permissions::from_mode(0o755)).unwrap();
    folder.file_system("root", "160M");
    fs::File::create(folder.path("data.img")).unwrap().set_len(100 << 20).unwrap();
}

/// One boot of L1 serves every check.
#[test]
fn debian_runs_beside_other_guests_that_can_neither_read_nor_harm_it() {
    let Some(snpguest) = outside_tool("snpguest") else { return };
    let boots: usize = env::var("NSVSM_LINUX_BOOTS").map_or(1, |count| count.parse().unwrap());
    let folder = Folder::new();
    prepare_disks(&folder, &snpguest);
    let options = format!(
        "--host nested --smp 2 --disk files.img --disk root.img --disk data.img --timeout {}",
        1800 + 300 * boots
    );
    let script = format!("BOOTS={boots}\n{}", include_str!("nested_linux/l1.sh"));
    let run = folder.in_l1(&options.split(' ').collect::<Vec<_>>(), &[], &script).exits(0);
    println!(
        "{}",
        run.stdout
            .lines()
            .filter(|line| line.len() < 200 && !line.starts_with("kernel: "))
            .collect::<Vec<_>>()
            .join("\n")
    );

    boots_and_powers_off(&run, boots);
    has_working_devices(&run);
    attests(&folder, &run);
    keeps_its_memory_to_itself(&run);
    outlives_hostile_guests(&run);
    assert_contains(run.value("beside-one"), "ran confine: path=");
    assert_contains(run.value("beside-two"), "every spare VMPL already has a Linux guest");
    assert_no_trouble(&folder.text("console.log"));
}

fn boots_and_powers_off(run: &Finished, boots: usize) {
    assert!(["SEV: SNP running at VMPL2", "SEV: SNP running at VMPL3"].contains(&run.value("vmpl")));
    assert_eq!(["cpus", "replugged", "power-off-status"].map(|it| run.value(it)), ["2", "2", "7"]);
    let log: Vec<_> = run.stdout.lines().filter(|line| line.starts_with("kernel: ")).collect();
    assert_no_trouble(&log.join("\n"));
    assert_contains(run.value("debian"), "/dev/vda / ext4 rw");
    assert_eq!(run.value("alarms"), "");
    assert_eq!(run.value("at-once"), "2 2 2");
    assert_eq!(run.stdout.matches("booted again").count() + 1, boots);
    assert_eq!(
        run.value("identity"),
        "CapPrm: 0000000000000000 NoNewPrivs: 1 Seccomp: 2 Uid: 65534 65534 65534 65534"
    );
    assert_contains(run.value("third"), "every spare VMPL already has a Linux guest");
    assert_contains(run.value("disk-in-use"), "in use as a disk already");
    assert_contains(run.value("too-many-cpus"), "built for 1 to 2 vCPUs");
}

fn has_working_devices(run: &Finished) {
    // The hash of the guest's own data comes from its web server.
    assert_eq!(run.value("disk-in-guest"), run.value("disk-in-l1"));
    assert_eq!(run.value("vsock-sent"), run.value("vsock-echoed"));
}

fn attests(folder: &Folder, run: &Finished) {
    let own = report(run.value("report.bin"));
    assert_eq!(hex::encode(own.measurement), folder.measurement("files/a.igvm"));
    assert_eq!(hex::encode(own.report_data), run.value("request.bin"));
    assert!(
        run.value("keys").ends_with(" 1") && !run.value("keys").starts_with('0'),
        "{}",
        run.value("keys")
    );

    let parts = vm::Parts::open().unwrap();
    let svsm = Plan::from_igvm(&parts.svsm_image().unwrap()).unwrap();
    let svsm_measurement = svsm.measure();
    folder.write("root.pem", parts.emulator(svsm).unwrap().root_pem());
    let verify = |evidence: &str, image: &str, options: &[&str]| {
        folder.write("evidence", hex::decode(run.value(evidence)).unwrap());
        let chain = [svsm_measurement, Plan::from_igvm(&folder.read(image)).unwrap().measure()];
        folder.write("policy", nsvsm_attest::Policy::template(&chain, None));
        let fixed = ["attest", "verify", "evidence", "--policy", "policy", "--trust-root", "root.pem"];
        folder.nsvsm(&[&fixed, options].concat())
    };
    for evidence in ["evidence.json", "device.json"] {
        let verified = verify(evidence, "files/a.igvm", &["--report-data", "6e6f6e6365"]).exits(0);
        assert!(!verified.stdout.contains("may debug it"));
    }
    verify("evidence.json", "files/b.igvm", &["--report-data", "6e6f6e6365"])
        .exits(1)
        .prints("[measurement]");
    verify("debug-evidence", "files/b.igvm", &["--report-data", "0b"]).exits(1).prints("[debug]");
    verify("debug-evidence", "files/b.igvm", &["--report-data", "0b", "--allow-debug"])
        .exits(0)
        .prints("may debug it");
}

fn keeps_its_memory_to_itself(run: &Finished) {
    assert_eq!([run.value("running"), run.value("l1-debugs-b")], ["2", "marker=beta"]);
    assert_contains(run.value("registers"), "vCPU 0 at VMPL");
    assert_contains(run.value("l1-debugs-a"), "does not allow debugging");
    assert_eq!(["l1-reads-a", "a-reads-b", "b-reads-a"].map(|it| run.value(it)), ["none", "0", "0"]);
    assert_contains(run.value("peek-ends"), "refused access to 0x8008000");
}

fn outlives_hostile_guests(run: &Finished) {
    assert_eq!(run.value("panic-status"), "1");
    assert_contains(&run.stdout, "it panicked or rebooted");
    assert_eq!(run.value("validate-own-page"), "allowed");
    assert_eq!(run.stdout.matches("=refused\n").count(), 11, "{}", run.stdout);
    assert_contains(run.value("garbage-ends"), "not in its shared memory");
    assert_eq!([run.value("survivor"), run.value("left")], [run.value("disk-in-l1"), "0"]);
}

#[test]
fn the_demo_attests_a_linux_guest() {
    let folder = Folder::new();
    folder.nsvsm(&["demo", "--guest", "linux", "--out", "out"]).exits(0).prints("This chain is emulated");
    let log = folder.text("out/console.log");
    for line in ["SEV: SNP running at VMPL1", "SEV: SNP running at VMPL2", "EFI v2.9 by nested-svsm"] {
        assert_contains(&log, line);
    }
    let verify =
        "attest verify out/evidence.json --policy out/policy.toml --trust-root out/emulator-root.pem";
    let verified = folder.nsvsm(&verify.split(' ').collect::<Vec<_>>()).exits(0);
    verified.prints(&folder.measurement("out/guest.igvm")[..16]);
}

#[test]
fn a_standard_host_names_what_a_guest_or_l1_lacks() {
    let folder = Folder::new();
    folder.hostile_kernel();
    folder.linux_image("guest.igvm", &["--kernel", "hostile", "--memory", "128M"]).exits(0);
    let script = "nsvsm confine -- true; nsvsm run /bin/busybox; nsvsm guest run guest.igvm";
    let run = folder.in_l1(&["--smp", "1", "--memory", "512M", "--copy", "guest.igvm"], &[], script).exits(1);
    run.complains("boot L1 with --smp 2")
        .complains("boot --containers")
        .complains("this image lacks the module");
}
