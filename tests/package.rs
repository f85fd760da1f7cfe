//! `scripts/package`, and the demo and the GitHub action from what it makes.

#[path = "package/action.rs"]
mod action;

use crate::harness::{Finished, Folder, NSVSM, assert_contains};
use artifacts::{Cache, source_root};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn the_package_runs_the_demo_and_the_action_with_no_compiler_for_firmware() {
    let folder = Folder::new();
    let version = env!("CARGO_PKG_VERSION");
    folder.run(source_root().unwrap().join("scripts/package"), &["--binary", NSVSM, "dist"]).exits(0);
    folder.run("dpkg-deb", &["--extract", &format!("dist/nested-svsm_{version}_amd64.deb"), "deb"]).exits(0);
    folder.run("tar", &["-xf", &format!("dist/nested-svsm-{version}-x86_64.tar.gz")]).exits(0);
    folder.run("diff", &["-r", "deb/usr", &format!("nested-svsm-{version}")]).exits(0);

    folder.run("zcat", &["deb/usr/share/man/man1/nsvsm-boot.1.gz"]).exits(0).prints("Boots the outer VM");
    folder
        .run("bash", &["-c", "source deb/usr/share/bash-completion/completions/nsvsm; complete -p nsvsm"])
        .exits(0);
    assert_contains(&folder.text(&format!("deb/usr/src/nested-svsm-{version}/dkms.conf")), version);
    for settings in
        ["lib/dracut/dracut.conf.d/50-nested-svsm.conf", "share/initramfs-tools/modules.d/nested-svsm"]
    {
        assert_contains(&folder.text(&format!("deb/usr/{settings}")), "nested_svsm_tpm");
    }
    folder.run(folder.path("deb/usr/bin/nsvsm-oci"), &["--version"]).exits(0).prints(version);
    assert_contains(
        &folder.text("deb/etc/containers/containers.conf.d/nsvsm-oci.conf"),
        "/usr/bin/nsvsm-oci",
    );
    assert_contains(&folder.text("deb/usr/share/doc/nested-svsm/copyright.edk2"), "BSD-2-Clause-Patent");
    assert_contains(&folder.text("deb/usr/share/doc/nested-svsm/copyright.libtpms"), "IBM Corp");
    assert_contains(&folder.text("deb/usr/share/doc/nested-svsm/copyright.openssl"), "Apache License");

    // A cache with Debian's kernel, if it is at hand, and no firmware.
    let shared = Cache::open().unwrap();
    let cache = folder.path("cache");
    fs::create_dir(&cache).unwrap();
    for name in names(shared.root()).iter().filter(|name| name.starts_with("linux-")) {
        symlink(shared.root().join(name), cache.join(name)).unwrap();
    }
    let mut demo = folder.command(folder.path("deb/usr/bin/nsvsm"));
    let output = demo.arg("demo").env("NSVSM_CACHE", &cache).output().unwrap();
    Finished::from(output).exits(0).prints("its root is the emulator's").complains("Building the driver");
    let over_firmware = ["image", "build", "-o", "deb/usr/share/nested-svsm/OVMF.fd"];
    folder
        .run(folder.path("deb/usr/bin/nsvsm"), &over_firmware)
        .exits(2)
        .complains("would overwrite an input");
    let built = names(&cache);
    assert!(!built.iter().any(|name| name.starts_with("elf-") || name.starts_with("ovmf")), "{built:?}");
    assert!(folder.read("nsvsm-demo/svsm.igvm") == folder.read("deb/usr/share/nested-svsm/images/svsm.igvm"));

    let deb = format!("dist/nested-svsm_{version}_amd64.deb");
    action::refuses_bad_packages(&folder, &deb);
    action::boots_and_reports(&folder, &deb, &format!("dist/nested-svsm-{version}-x86_64.tar.gz"));
}
