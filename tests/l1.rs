//! Debian's Linux on the emulator: under the SVSM at VMPL1, and with no SVSM at VMPL0.

use crate::harness::kernel_log::assert_no_trouble;
use crate::harness::{Finished, Folder, TSM_REPORT, assert_contains, debian_ovmf, outside_tool, report};
use vm::{Parts, StockGuest, VIRTIO};

const SNP_ACTIVE: &str = "Memory Encryption Features active: AMD SEV SEV-ES SEV-SNP";

/// Boots the SVSM's image, and checks what every such boot must show.
fn under_svsm(folder: &Folder, vcpus: &str, mib: u64, options: &[&str], script: &str) -> Finished {
    let script = format!(
        "set -e; echo cpus=$(nproc); awk '/^MemTotal/ {{ print \"kib=\" $2 }}' /proc/meminfo\n{script}"
    );
    let memory = format!("{mib}M");
    let run =
        folder.in_l1(&[&["--smp", vcpus, "--memory", &memory], options].concat(), &[], &script).exits(0);
    assert_eq!(run.value("cpus"), vcpus);
    // The guests' pool, the bounce buffers and the kernel take the rest.
    let usable = run.value("kib").parse::<u64>().unwrap() >> 10;
    let pool = if mib < 1536 { 128 } else { 512 };
    assert!((mib * 9 / 10 - 128 - pool..mib - pool).contains(&usable), "{usable} of {mib} MiB");
    let log = folder.text("console.log");
    for line in ["svsm: ", "Linux version 6.12", SNP_ACTIVE, "SEV: SNP running at VMPL1"] {
        assert_contains(&log, line);
    }
    assert_no_trouble(&log);
    run
}

#[test]
fn one_vcpu_in_512_mib_keeps_floating_point_state_and_is_traced() {
    let folder = Folder::new();
    folder.compile(include_str!("fp_state.c"), "fp_state", &["-mgeneral-regs-only"]);
    let options = ["--copy", "fp_state", "--exit-counts", "counts.json"];
    let script = "./fp_state
        echo tpm=$(cat /sys/class/misc/nested-svsm/has_vtpm; insmod /lib/modules/nested_svsm_tpm.ko 2>&1; ls /sys/class/tpm)";
    let run = under_svsm(&folder, "1", 512, &options, script);
    assert_eq!(run.value("tpm"), "0 insmod: can't insert '/lib/modules/nested_svsm_tpm.ko': No such device");
    assert!(run.value("switches").parse::<u32>().unwrap() >= 200, "{run:?}");
    assert_eq!(run.value("corrupted"), "0");
    let counts: serde_json::Value = serde_json::from_slice(&folder.read("counts.json")).unwrap();
    assert!(counts["exits"]["VMGEXIT"].as_u64() > Some(100), "{counts}");
}

#[test]
fn two_vcpus_survive_x87_code_and_see_no_third() {
    let folder = Folder::new();
    folder.compile(include_str!("fp_state.c"), "fp_state", &["-mgeneral-regs-only"]);
    folder.compile(include_str!("fp_loop.c"), "fp_loop", &["-lm"]);
    let script = "./fp_loop 15; taskset 1 ./fp_state
        echo possible=$(cat /sys/devices/system/cpu/possible)
        echo ids=$(awk '/^(initial )?apicid/ { print $NF }' /proc/cpuinfo)";
    let run = under_svsm(&folder, "2", 512, &["--copy", "fp_state", "--copy", "fp_loop"], script);
    assert_eq!(["survivors", "corrupted"].map(|name| run.value(name)), ["2", "0"]);
    assert_eq!(["possible", "ids"].map(|name| run.value(name)), ["0-1", "0 0 1 1"]);
}

/// Our VMM offers no split ring, so the guests' module meets QEMU's here: the first disk has one, and the second a packed ring.
#[test]
fn two_vcpus_in_6_gib_use_high_memory_and_a_disk_until_the_guests_module_refuses_its_split_ring() {
    let folder = Folder::new();
    folder.write("disk", vec![b'd'; 1 << 20]);
    let guest = StockGuest::prepare(&Parts::open().unwrap()).unwrap();
    let script = "
        seq 500000 >numbers; echo lines=$(taskset 2 sort -u numbers | wc -l)
        echo disk=$(tr -cd d </dev/vda | wc -c); printf written >/dev/vda
        awk '/zone +Normal/ { normal = 1 } normal && /nr_zone_.*active_anon/ { used += $2 } END { print \"high=\" used }' /proc/zoneinfo
        awk '/zone +DMA32/ { low = 1 } low && /nr_unaccepted/ { print \"unaccepted_low=\" $2; exit }' /proc/zoneinfo

        sync; insmod nested_guest.ko; cd /sys/bus/virtio/drivers/virtio_blk
        for device in virtio*; do
            echo $device >unbind
            if echo $device >bind; then verdicts=$verdicts,taken; else verdicts=$verdicts,refused; fi
        done
        echo rings=${verdicts#,}";
    let packed = format!("virtio-blk-pci,drive=packed,packed=on,addr=0x10,{VIRTIO}");
    let options = ["--disk", "disk", "--copy", guest.module().to_str().unwrap()];
    let qemu = ["--", "-blockdev", "null-co,node-name=packed,read-zeroes=on", "-device", &packed];
    let run = under_svsm(&folder, "2", 6 << 10, &[&options[..], &qemu].concat(), script);
    assert_eq!(run.value("rings"), "refused,taken");
    assert_eq!([run.value("lines"), run.value("disk")], ["500000", "1048576"]);
    assert_ne!(run.value("high").parse::<u64>().unwrap(), 0);
    assert_ne!(run.value("unaccepted_low"), "0");
    assert!(folder.read("disk").starts_with(b"writtend"));
}

#[test]
fn four_vcpus_serve_snpguest_a_report_and_derived_keys() {
    let folder = Folder::new();
    let snpguest = outside_tool("snpguest");
    let script = "
        head -c 64 /dev/zero | tr '\\0' n >nonce
        taskset 8 ./snpguest report report.bin nonce >&2
        mkdir certs; ./snpguest certificates pem certs >&2
        ./snpguest verify certs certs >&2; ./snpguest verify attestation certs report.bin >&2
        ./snpguest key key vcek >&2; ./snpguest key again vcek >&2; ./snpguest key bound vcek -g 8 >&2
        for file in report.bin key again bound; do echo $file=$(xxd -p $file | tr -d '\\n'); done
        ./snpguest report vmpl0.bin nonce --vmpl 0 >&2 || echo vmpl0=refused";
    let Some(snpguest) = snpguest else {
        under_svsm(&folder, "4", 1024, &[], "");
        return;
    };
    let run = under_svsm(&folder, "4", 1024, &["--copy", snpguest.to_str().unwrap()], script);
    let report = report(run.value("report.bin"));
    assert_eq!((report.vmpl, report.report_data), (1, [b'n'; 64]));
    assert_eq!(run.value("vmpl0"), "refused");
    assert_eq!((run.value("key").len(), run.value("key")), (64, run.value("again")));
    assert_ne!(run.value("key"), run.value("bound"));
}

#[test]
fn debians_own_ovmf_boots_linux_at_vmpl0_with_the_predicted_measurement() {
    let folder = Folder::new();
    folder.write("OVMF.fd", debian_ovmf("trixie", "ovmf"));
    let run = folder.in_l1(&["OVMF.fd", "--smp", "2"], &[("nonce", &[7; 64])], TSM_REPORT).exits(0);
    let log = folder.text("console.log");
    assert_contains(&log, SNP_ACTIVE);
    assert_contains(&log, "SEV: SNP running at VMPL0");
    let report = report(run.value("report"));
    assert_eq!((report.vmpl, report.report_data), (0, [7; 64]));

    let Some(tool) = outside_tool("sev-snp-measure") else { return };
    let arguments = ["--mode", "snp", "--vcpus", "2", "--vcpu-type", "EPYC-Milan", "--ovmf", "OVMF.fd"];
    assert_eq!(folder.run(tool, &arguments).exits(0).stdout.trim(), hex::encode(report.measurement));
}
