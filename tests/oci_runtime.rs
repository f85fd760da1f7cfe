//! Debian's podman and containerd in L1, each running a container through `nsvsm-oci`.

use crate::harness::{Folder, NSVSM_OCI, assert_contains, images};
use artifacts::{Apt, Cache, Key, local_suite, tool, unpack_deb};
use container_abi::{INITDATA_FILE, Initdata};
use serde_json::Value;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

const PACKAGES: [&str; 4] = ["conmon", "containerd", "libgcc-s1", "podman"];
const MOUNT_POINTS: &str =
    "dev etc/cni etc/containers/containers.conf.d proc run sys tmp usr/local/bin usr/local/share var work";
const SETTINGS: [(&str, &str); 3] = [
    ("etc/passwd", "root:x:0:0::/tmp:/bin/sh\n"),
    ("etc/hosts", "127.0.0.1 localhost\n"),
    ("etc/resolv.conf", ""),
];
/// The other runtimes, so that no container can run without ours.
const LEFT_OUT: [&str; 2] = ["crun_", "runc_"];

const INPUT: &[u8] = b"any\0bytes\r\n\xff\x04";

fn engines_disk() -> PathBuf {
    let cache = Cache::open().unwrap();
    let key = Key::default()
        .with(format!("{} {PACKAGES:?} {MOUNT_POINTS} {SETTINGS:?} {LEFT_OUT:?}", local_suite()));
    let build = |entry: &Path| {
        let folder = tool::build_folder("engines")?;
        let tree = folder.path().join("tree");
        let debs = Apt::binaries(&cache, local_suite())?
            .download_with_dependencies(&PACKAGES, &folder.path().join("debs"))?;
        let is_wanted = |deb: &&PathBuf| {
            !LEFT_OUT.iter().any(|name| deb.file_name().unwrap().to_string_lossy().starts_with(name))
        };
        debs.iter().filter(is_wanted).try_for_each(|deb| unpack_deb(deb, &tree))?;
        // From Debian 13 on, packages count on these links and do not bring them.
        for name in ["lib", "lib64"].into_iter().filter(|name| !tree.join(name).exists()) {
            symlink(format!("usr/{name}"), tree.join(name))?;
        }
        MOUNT_POINTS.split(' ').try_for_each(|name| fs::create_dir_all(tree.join(name)))?;
        SETTINGS.iter().try_for_each(|(name, text)| fs::write(tree.join(name), text))?;
        let size = tool::output(tool::isolated("du").arg("-sm").arg(&tree))?;
        let mib: u64 = size.split('\t').next().unwrap_or_default().parse()?;
        let mut command = tool::isolated("/sbin/mke2fs");
        command.args(["-q", "-t", "ext4", "-b", "4096", "-O", "^has_journal", "-d"]).arg(&tree);
        tool::run(command.arg(entry.join("disk")).arg(format!("{}M", mib + mib / 8 + 16)))
    };
    cache.entry("engines", &key, build).unwrap().join("disk")
}

#[test]
fn podman_and_ctr_each_run_a_container() {
    let folder = Folder::new();
    let flags = ["-nostdlib", "-static", "-fno-stack-protector"];
    folder.compile(include_str!("oci_runtime/workload.c"), "workload", &flags);
    let files: [(&str, &[u8]); 4] = [
        ("image.tar", &fs::read(images::scratch(&folder.read("workload"))).unwrap()),
        ("containers.conf", include_bytes!("../container/nsvsm-oci/containers.conf")),
        ("nsvsm-oci", &fs::read(NSVSM_OCI).unwrap()),
        ("input", INPUT),
    ];
    let disk = format!("{}:ro", engines_disk().display());
    let host = crate::harness::linux::host_or("standard");
    let options = ["--host", &host, "--containers", "--memory", "2G", "--disk", &disk];
    let run = folder.in_l1(&options, &files, include_str!("oci_runtime/l1.sh")).exits(0);

    let bytes = |name: &str| hex::decode(run.value(name)).unwrap();
    for (engine, status) in [("podman", "3"), ("ctr", "42")] {
        assert_eq!(String::from_utf8_lossy(&bytes(&format!("{engine}-errors"))), "ready\n", "{}", run.stderr);
        assert_eq!(bytes(&format!("{engine}-output")), INPUT);
        assert_eq!(run.value(&format!("{engine}-status")), status);
    }
    assert_contains(run.value("volume"), "cannot mount /work at /data");
    let list: Value = serde_json::from_str(run.value("list")).unwrap();
    assert_eq!(list["containers"][0]["name"], "second");
    assert_eq!(list["containers"][0]["memory"], 200 << 20);
    assert_eq!(run.value("left"), "");

    // The policy has this machine's measurements, and the identity of another container with the same arguments.
    folder.nsvsm(&["container", "build", "./workload", "--out", "app"]).exits(0);
    let unrelated = Initdata::parse(folder.text(&format!("app/{INITDATA_FILE}"))).unwrap().host_data();
    let twin: Value = serde_json::from_str(run.value("twin")).unwrap();
    let identity = twin["annotations"]["nested-svsm.host-data"].as_str().unwrap();
    folder.write("policy.toml", folder.text("app/policy.toml").replace(&hex::encode(unrelated), identity));
    folder.write("receipt.json", bytes("receipt"));
    let parts = vm::Parts::open().unwrap();
    let svsm = igvm_images::Plan::from_igvm(&parts.svsm_image().unwrap()).unwrap();
    folder.write("root.pem", parts.emulator(svsm).unwrap().root_pem());
    let verify = |policy: &str| {
        let fixed = "attest verify receipt.json --trust-root root.pem --report-data 4c31 --input input --output input \
                     --status 3 --policy";
        folder.nsvsm(&Vec::from_iter(fixed.split(' ').chain([policy])))
    };
    verify("policy.toml").exits(0).prints(r#""/program" "a" "b" "c""#).prints("COLOUR=blue");
    verify("app/policy.toml").exits(1);
}
