//! Debian's unmodified libvirt, with `nsvsm-qemu` as a domain's emulator.

use super::{await_end, with_link};
use crate::harness::attest::CHIP;
use crate::harness::tpm::unpack_debian;
use crate::harness::{Finished, assert_contains};
use artifacts::{Cache, Key, tool};
use std::fs;
use std::path::{Path, PathBuf};
use vm::Parts;

/// What virsh needs of the packages, which also bring a QEMU.
const KEPT: [&str; 3] = ["usr/bin/virsh", "usr/lib/x86_64-linux-gnu", "usr/share/libvirt"];

fn debian(cache: &Cache) -> PathBuf {
    let make = |entry: &Path| {
        let folder = tool::build_folder("libvirt")?;
        unpack_debian(cache, &["libvirt-clients", "libvirt-daemon-driver-qemu"], folder.path())?;
        tool::run(tool::isolated("cp").args(["-a", "--parents"]).args(KEPT).arg(entry).current_dir(&folder))
    };
    cache.entry("libvirt", &Key::default().with(KEPT.concat()), make).unwrap()
}

/// The guide's domain.
fn domain() -> &'static str {
    let guide = include_str!("../../docs/guide/launch-lines.md");
    guide.split("```xml\n").nth(1).unwrap().split("```").next().unwrap()
}

#[test]
fn libvirt_defines_starts_and_destroys_an_sev_snp_domain() {
    let folder = with_link();
    let parts = Parts::open().unwrap();
    folder.write("OVMF.fd", parts.ovmf().unwrap());
    folder.write("virsh.sh", include_str!("virsh.sh"));
    // So that it need not be built under libvirt.
    parts.elf("l0", "snp-l0").unwrap();
    folder.write("chip", CHIP.save());

    for (kind, cpu) in [("qemu", "EPYC-Milan"), ("kvm", "EPYC-Genoa")] {
        let domain = domain()
            .replace("type='qemu'", &format!("type='{kind}'"))
            .replace("EPYC-Milan", cpu)
            .replace("/srv/ci/cache", parts.cache().root().to_str().unwrap())
            .replace("/usr/local/bin", "/run/work")
            .replace("/srv/ci", "/run/work");
        folder.write("snp.xml", domain);
        let commands = "define snp.xml; start snp; domstate snp; qemu-monitor-command snp query-sev; \
                        domcapabilities --emulatorbin /run/work/nsvsm-qemu --machine q35 --xpath //launchSecurity; \
                        destroy snp; domstate snp --reason; undefine snp";
        let mut virsh = folder.command("timeout");
        virsh.args(
            "-s KILL 600 unshare -r --mount --net --pid --kill-child --mount-proc bash virsh.sh".split(' '),
        );
        virsh.arg(commands).env("DEBIAN", debian(parts.cache())).env("TYPE", kind);
        let run = Finished::from(virsh.output().unwrap()).exits(0);
        let run = run.prints("Domain 'snp' started\n\nrunning").prints("shut off (destroyed)");
        run.prints(r#""sev-type":"sev-snp""#)
            .prints("<value>sev-snp</value>")
            .complains(r#""qom-type":"sev-snp-guest""#);
        assert_contains(&folder.text("result.json"), r#""outcome": "interrupted""#);
        fs::remove_file(folder.path("result.json")).unwrap();
        await_end(&folder);
    }
}
