//! The vTPM, as Debian's unmodified tpm2-tools, kernel and OVMF judge it.

use crate::harness::kernel_log::assert_no_trouble;
use crate::harness::tpm::{REPLAY, replayed_pcrs};
use crate::harness::{Finished, Folder, assert_contains, debian_ovmf, report};
use sha2::{Digest, Sha256, Sha512};

/// What firmware and Linux's stub measure into when there is no boot loader.
const MEASURED_PCRS: [u8; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 9];

/// The first request comes while the endorsement hierarchy has a password, which the SVSM does not know.
const ENDORSEMENT: &str = "
    attest() {
        request=/sys/kernel/config/tsm/report/$1
        mkdir $request
        echo svsm >$request/service_provider
        echo c476f1eb-0123-45a5-9641-b4e7dde5bfe3 >$request/service_guid
        cat $1 >$request/inblob
        echo $1-report=$(xxd -p $request/outblob | tr -d '\\n')
        echo $1-manifest=$(xxd -p $request/manifestblob | tr -d '\\n')
    }
    tpm2 changeauth -c endorsement secret
    attest locked
    tpm2 changeauth -c endorsement -p secret
    attest open
    tpm2 createek -G rsa -c ek.context -f tpmt -u ek.public
    echo key=$(xxd -p ek.public | tr -d '\\n')
";

const NONCES: [(&str, &[u8]); 2] = [("locked", &[1; 64]), ("open", &[2; 64])];

fn the_report_binds_the_endorsement_key(run: &Finished) {
    for (name, nonce) in NONCES {
        let manifest = run.value(&format!("{name}-manifest"));
        assert_eq!(manifest, run.value("key"), "{name}");
        let report = report(run.value(&format!("{name}-report")));
        let bound = Sha512::digest([nonce, &hex::decode(manifest).unwrap()].concat());
        assert_eq!(report.report_data, bound[..], "{name}");
        assert_eq!(report.vmpl, 0, "{name}");
    }
}

/// The quote's key is a child of the endorsement key.
const QUOTE: &str = "
    tpm2 createak -Q -C ek.context -G ecc -s ecdsa -c ak.context -f pem -u ak.pem
    quote='-g sha256 -m quote.message -s quote.signature'
    tpm2 quote -Q $quote -c ak.context -l sha256:0,4,7,9 -o quote.pcrs -q 0123456789abcdef
    tpm2 checkquote -Q $quote -u ak.pem -f quote.pcrs -q 0123456789abcdef
    echo other-nonce=$(tpm2 checkquote -Q $quote -u ak.pem -f quote.pcrs -q fedcba9876543210 2>&1 || echo refused)
";

fn a_quote_holds_only_for_its_nonce(run: &Finished) {
    assert_contains(run.value("other-nonce"), "Error validating nonce");
    assert!(run.value("other-nonce").ends_with("refused"), "{run:?}");
}

const SEALING: &str = "
    tpm2 createprimary -Q -G ecc -c parent.context
    tpm2 createpolicy -Q --policy-pcr -l sha256:4,16 -L policy
    printf treasure | tpm2 create -Q -C parent.context -L policy -i - -c sealed.context
    echo unsealed=$(tpm2 unseal -c sealed.context -p pcr:sha256:4,16)
    tpm2 pcrextend 16:sha256=$(printf %064d 1)
    echo extended=$(tpm2 unseal -c sealed.context -p pcr:sha256:4,16 2>&1 || echo refused)
";

fn a_secret_stays_sealed_once_its_pcr_has_changed(run: &Finished) {
    assert_eq!(run.value("unsealed"), "treasure");
    assert_contains(run.value("extended"), "a policy check failed");
    assert!(run.value("extended").ends_with("refused"), "{run:?}");
}

/// Each CPU extends a PCR of its own and writes variables of its own. Their order differs, so that the two programs' calls meet.
const BOTH_CPUS: &str = r#"
    cat >turns <<'END'
        variables=/sys/firmware/efi/efivars
        extend() { cat extend-$1 >/dev/tpmrm0; }
        write() { printf '\7\0\0\0%s' "$1.$2," >$variables/Cpu$1Turn$2-6e73766d-0000-4000-8000-000000000000; }
        for turn in $(seq 10 29); do $2 $1 $turn; $3 $1 $turn; done
        echo variables-$1=$(cat $variables/Cpu$1Turn* | tr -d '\7\0')
        echo pcr-$1=$(cat /sys/class/tpm/tpm0/pcr-sha256/1$(($1 + 1)))
END
    taskset 1 sh -e turns 0 extend write &
    taskset 2 sh -e turns 1 write extend
    wait $!
"#;

/// TPM2_PCR_Extend of PCR 11 or 12 with an empty password and a SHA-256 digest.
fn extend_command(cpu: u8) -> Vec<u8> {
    let start =
        format!("8002 00000041 00000182 {:08x} 00000009 40000009 0000 00 0000 00000001 000b", 11 + cpu);
    [hex::decode(start.replace(' ', "")).unwrap(), vec![cpu; 32]].concat()
}

fn neither_cpu_lost_a_command(run: &Finished) {
    for cpu in [0, 1] {
        let variables: String = (10..30).map(|turn| format!("{cpu}.{turn},")).collect();
        assert_eq!(run.value(&format!("variables-{cpu}")), variables);
        let pcr = (10..30).fold([0; 32], |pcr, _| Sha256::digest([pcr, [cpu; 32]].concat()).into());
        assert_eq!(run.value(&format!("pcr-{cpu}")), hex::encode_upper(pcr));
    }
}

/// One boot serves every check: each has a part of the script, and a function that reads what it printed.
#[test]
fn tpm2_tools_quote_seal_and_replay_the_log_while_two_cpus_share_the_tpm() {
    let folder = Folder::new();
    let commands = [0, 1].map(extend_command);
    let files = [NONCES, [("extend-0", &commands[0]), ("extend-1", &commands[1])]].concat();
    let script = ["set -e", REPLAY, ENDORSEMENT, QUOTE, SEALING, BOTH_CPUS].concat();
    let run = folder.with_tpm_tools(&["--tpm", "--smp", "2", "--memory", "512M"], &files, &script).exits(0);
    assert_eq!(replayed_pcrs(&run), MEASURED_PCRS);
    the_report_binds_the_endorsement_key(&run);
    a_quote_holds_only_for_its_nonce(&run);
    a_secret_stays_sealed_once_its_pcr_has_changed(&run);
    neither_cpu_lost_a_command(&run);
    assert_no_trouble(&folder.text("console.log"));
}

#[test]
fn debians_newer_ovmf_measures_its_boot_into_the_vtpm() {
    let folder = Folder::new();
    folder.write("newer.fd", debian_ovmf("forky", "ovmf-generic"));
    folder.write("recipe.toml", "version = 1\novmf = 'newer.fd'\n[tpm]");
    folder.nsvsm(&["image", "build", "recipe.toml", "-o", "newer.igvm"]).exits(0);
    let run = folder.with_tpm_tools(&["newer.igvm", "--smp", "1", "--memory", "512M"], &[], REPLAY).exits(0);
    assert_eq!(replayed_pcrs(&run), MEASURED_PCRS);
    assert_no_trouble(&folder.text("console.log"));
}
