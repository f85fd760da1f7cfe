//! Secure Boot with Microsoft's keys, Debian's shim and Debian's kernel.

use crate::harness::{Folder, NSVSM};
use snp_abi::termination::Termination;
use vm::{Parts, StockL1};

const OPTIONS: [&str; 5] = ["--secure-boot", "--memory", "512M", "--timeout", "600"];

/// Linux calls the firmware from a work queue, so that is what has to move to each vCPU.
const SCRIPT: &str = r#"
    cd /sys/firmware/efi/efivars
    dmesg | grep secureboot:
    echo lockdown=$(cat /sys/kernel/security/lockdown)
    echo shim=$(tail -c +5 SbatLevelRT-* | head -c 4)
    echo tables=$(ls /sys/firmware/acpi/tables)
    for mask in 1 2; do
        echo $mask >/sys/devices/virtual/workqueue/cpumask || exit
        variable=Test$mask-6e73766d-0000-4000-8000-000000000002
        printf '\7\0\0\0written on %s' $mask >$variable
        echo variable$mask=$(tail -c +5 $variable)
    done
"#;

#[test]
fn debians_signed_kernel_boots_through_shim_and_writes_variables() {
    let folder = Folder::new();
    folder.write("table", [0; 40]);
    let tables = ["--", "-acpitable", "sig=TPM2,data=table", "-acpitable", "sig=KEPT,data=table"];
    let options = [&OPTIONS[..], &["--smp", "2"], &tables].concat();
    let run = folder.in_l1(&options, &[], SCRIPT).exits(0).prints("Secure boot enabled");
    assert_eq!(run.value("lockdown"), "none [integrity] confidentiality");
    assert_eq!(run.value("shim"), "sbat");
    assert_eq!(run.value("variable1"), "written on 1");
    assert_eq!(run.value("variable2"), "written on 2");
    let tables = run.value("tables");
    assert!(tables.contains("KEPT") && !tables.contains("TPM2"), "Linux would take the host's TPM: {tables}");
}

#[test]
fn the_same_kernel_without_its_signature_ends_the_vm() {
    let folder = Folder::new();
    let l1 = StockL1::prepare(&Parts::open().unwrap(), NSVSM.as_ref()).unwrap();
    folder.write("unsigned", without_signature(std::fs::read(l1.kernel()).unwrap()));
    let run = folder.nsvsm(&[&["boot", "--kernel", "unsigned", "--smp", "1"], &OPTIONS[..]].concat());
    run.exits(1).prints("Verification failed").complains(&Termination::OVMF_SECURE_BOOT.to_string());
}

/// Cuts the certificate table off a PE32+ image, and clears its entry in the header.
fn without_signature(mut image: Vec<u8>) -> Vec<u8> {
    const HEADER_POINTER: usize = 0x3c;
    const CERTIFICATE_ENTRY: usize = 0xa8;
    let number = |offset| u32::from_le_bytes(*image[offset..].first_chunk().unwrap()) as usize;
    let entry = number(HEADER_POINTER) + CERTIFICATE_ENTRY;
    let table = number(entry);
    assert_eq!(table + number(entry + 4), image.len(), "the kernel does not end in a signature");
    image.truncate(table);
    image[entry..entry + 8].fill(0);
    image
}
