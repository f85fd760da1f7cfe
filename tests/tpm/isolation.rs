//! A TPM that reads where L1 tells it to.

use crate::harness::attest::attest;
use crate::harness::{Folder, assert_contains};
use igvm_images::{Executable, Plan};
use snp_abi::image::{SECRETS_PAGE, SVSM_BASE, SVSM_VIRTUAL_BASE};
use snp_abi::program::BASE;
use snp_abi::secrets::SecretsPage;
use std::mem::offset_of;
use vm::Parts;

/// The faulty engine's own command, which an address follows.
const READ_AT: &str = "80010000001220000001";
const GET_RANDOM: &str = "80010000000c0000017b0008";
const FAILURE: &str = "80010000000a00000101";

#[test]
fn a_wild_read_fails_the_tpm_and_nothing_else() {
    let folder = Folder::new();
    let parts = Parts::open().unwrap();
    let engine = parts.elf("tpm-engine", "faulty-engine").unwrap();
    folder.write("engine", &engine);
    folder.write("faulty.toml", "version = 1\n[tpm]\nengine = 'engine'\n");
    folder.nsvsm(&["image", "build", "faulty.toml", "-o", "svsm.igvm"]).exits(0);

    let vmpck0 = SVSM_VIRTUAL_BASE + (SECRETS_PAGE.0 - SVSM_BASE.0) + offset_of!(SecretsPage, vmpck) as u64;
    let script = format!(
        r#"set -e
        exec 3<>/dev/tpm0
        send() {{ echo $2 | xxd -r -p >&3; echo $1=$(dd bs=4096 count=1 status=none <&3 | xxd -p | tr -d '\n'); }}
        send own {READ_AT}{BASE:016x}
        send key {READ_AT}{vmpck0:016x}
        send after {GET_RANDOM}
        variable=/sys/firmware/efi/efivars/After-7c1e5a52-9b0d-4e63-8f27-d4a6b3c90e11
        printf '\7\0\0\0kept' >$variable
        echo variable=$(tail -c 4 $variable)
        nsvsm guest run guest.igvm --nonce c0ffee --evidence evidence >&2
        echo evidence=$(tr -d '\n' <evidence)"#
    );
    let guest = parts.guest_image("sample").unwrap();
    let run = folder.in_l1(&["svsm.igvm", "--memory", "512M"], &[("guest.igvm", &guest)], &script).exits(0);

    let code = Executable::parse(&engine).unwrap().contents().next().unwrap().1[..32].to_vec();
    assert_eq!(run.value("own"), format!("80010000002a00000000{}", hex::encode(code)));
    assert_eq!(["key", "after", "variable"].map(|name| run.value(name)), [FAILURE, FAILURE, "kept"]);
    assert_contains(&folder.text("console.log"), "svsm: the TPM has failed: exception 14");

    folder.write("evidence", run.value("evidence"));
    let plan = Plan::from_igvm(&folder.read("svsm.igvm")).unwrap();
    folder.write("root.pem", parts.emulator(plan).unwrap().root_pem());
    attest(&folder, "policy svsm.igvm guest.igvm -o policy.toml").exits(0);
    attest(&folder, "verify evidence --policy policy.toml --trust-root root.pem --report-data c0ffee")
        .exits(0);
}
