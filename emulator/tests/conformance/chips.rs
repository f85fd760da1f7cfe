//! The three chips, and the options of a launch that reach the AMD-SP.

use crate::messages::{Answers, ask};
use crate::run::Host;
use conformance::Guest;
use emulator::{MAX_CERTIFICATE_BYTES, chip_model};
use igvm_images::CpuSignature;
use snp_abi::PAGE_SIZE;
use snp_abi::firmware::Status;
use snp_abi::ghcb::{ExitCode, Field};
use snp_abi::message::{KeyRequest, ReportRequest};
use snp_abi::report::{AttestationReport, GuestPolicy};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use test_ca::{Chip, Model};
use zerocopy::{FromBytes, IntoBytes};

fn sibling(milan: &Chip, model: &'static Model) -> Chip {
    if model == Model::MILAN {
        milan.clone()
    } else {
        milan.sibling(model, |make| Ok::<_, ()>(make())).unwrap()
    }
}

fn host_for(cpu: CpuSignature, milan: &Chip) -> Host {
    let mut host = Host { chip: Some(sibling(milan, chip_model(cpu).unwrap())), ..Host::default() };
    host.options.cpu = Some(cpu);
    host
}

/// A report and a key for a guest that must find `signature` in its CPUID.
fn answers_on(host: &Host, signature: u64) -> Answers {
    let mut guest = Guest::new();
    guest.programs[0].request(ExitCode::CPUID, [0; 2], &[(Field::Rax, 1), (Field::Rcx, 0)]);
    guest.programs[0].reply(Field::Rax).gives(signature);
    ask(host, guest, 1, &[ReportRequest::default()], &[KeyRequest::default()])
}

/// Whether the program succeeds, and all that it says. Its standard input is the file `evidence`.
fn judge(folder: &Path, line: &str) -> Option<(bool, String)> {
    let (program, arguments) = line.split_once(' ').unwrap();
    let input = File::open(folder.join("evidence")).unwrap();
    match Command::new(program).args(arguments.split(' ')).current_dir(folder).stdin(input).output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            println!("SKIPPED: {program} is not on the path; scripts/test provides it");
            None
        }
        result => result
            .map(|it| (it.status.success(), String::from_utf8([it.stdout, it.stderr].concat()).unwrap()))
            .ok(),
    }
}

fn assert_outside_verifiers_accept(product: &str, chip: &Chip, answers: &Answers) {
    let folder = tempfile::tempdir().unwrap();
    let report = answers.reports[0].report.as_bytes();
    let table = chip.certificate_table();
    assert!(answers.certificates.starts_with(&table));
    let files = [
        ("report", report),
        ("evidence", &[report, &table].concat()),
        ("vcek.der", chip.vcek_der()),
        ("ask.der", chip.ask_der()),
        ("ark.der", chip.ark_der()),
    ];
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    // go-sev-guest checks the chain and the signature, and then stops at the FMC's level, as for a real Turin.
    let by_go = if product == "turin" {
        (false, "not an AMD KDS OID: 1.3.6.1.4.1.3704.1.3.9")
    } else {
        (true, "verified")
    };
    for (line, (succeeds, words)) in [
        ("snpguest verify certs .", (true, "VCEK was signed")),
        (
            &format!("snpguest verify attestation -p {product} . report"),
            (true, "signed the Attestation Report"),
        ),
        ("nsvsm-judge verify ark.der", by_go),
    ] {
        let Some((succeeded, said)) = judge(folder.path(), line) else { continue };
        assert!(succeeded == succeeds && said.contains(words), "{line}: {said}");
    }
}

/// All that a report says of the chip's model and firmware.
fn platform(report: &AttestationReport) -> impl PartialEq + std::fmt::Debug + use<> {
    let cpuid = [report.cpuid_family, report.cpuid_model, report.cpuid_stepping];
    let tcbs = [report.current_tcb, report.reported_tcb, report.committed_tcb, report.launch_tcb];
    let firmware = [report.current_version, report.committed_version];
    let mitigations = [report.launch_mit_vector, report.current_mit_vector];
    (report.version, cpuid, tcbs, firmware, mitigations, report.chip_id[8..] == [0; 56])
}

#[test]
fn the_cpu_model_chooses_a_chip_whose_reports_outside_verifiers_accept() {
    let milan = Chip::from_seed(b"chips", 2048);
    let mut keys = HashSet::new();
    // The signatures of the guest's CPU and of the chip, the report's version, and a real report of that chip.
    for (name, product, [signature, chip], version, real) in [
        ("EPYC-v4", "milan", [0x80_0f12, 0xa0_0f11], 3, "milan-v3-certtable"),
        ("EPYC-Genoa", "genoa", [0xa1_0f10, 0xa1_0f11], 5, "genoa-v5-oak"),
        ("EPYC-Turin", "turin", [0xb0_0f00, 0xb0_0f21], 5, "turin-v5-idblock"),
    ] {
        let host = host_for(CpuSignature::of_model(name).unwrap(), &milan);
        let answers = answers_on(&host, signature.into());
        let report = &answers.reports[0].report;
        assert_eq!([answers.secrets.fms, report.version], [chip, version], "{name}");
        assert!(answers.keys[0].status == Status::SUCCESS && keys.insert(answers.keys[0].key), "{name}");
        assert_outside_verifiers_accept(product, host.chip.as_ref().unwrap(), &answers);
        match fs::read(format!("{}/../../shared/data/reports/{real}/report.bin", env!("CARGO_MANIFEST_DIR")))
        {
            Ok(real) => assert_eq!(platform(report), platform(&FromBytes::read_from_bytes(&real).unwrap())),
            Err(_) => println!("SKIPPED: needs ../shared for evidence from real hardware"),
        }
    }
}

#[test]
fn a_later_model_of_a_product_is_the_chips_too_and_an_unknown_one_is_refused() {
    let milan = Chip::from_seed(b"chips", 1024);
    let bergamo = answers_on(&host_for(CpuSignature::new(0x19, 0xa0, 2), &milan), 0xaa_0f02);
    assert_eq!((bergamo.secrets.fms, bergamo.reports[0].report.cpuid_model), (0xaa_0f02, 0xa0));

    let folder = tempfile::tempdir().unwrap();
    for (cpu, reason) in
        [(CpuSignature::new(26, 80, 0), "family 26, model 80"), (CpuSignature::GENOA, "another chip")]
    {
        let mut host = Host::default();
        host.options.cpu = Some(cpu);
        let error = host.prepare(&Guest::new(), folder.path()).err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn only_turin_launches_policies_about_cxl_and_aes_256() {
    let folder = tempfile::tempdir().unwrap();
    let milan = Chip::from_seed(b"chips", 1024);
    for (cpu, expected) in [(CpuSignature::GENOA, &[][..]), (CpuSignature::TURIN, &[21, 22])] {
        let host = host_for(cpu, &milan);
        let with = |bit: &u32| Guest { policy: GuestPolicy(0x3_0000 | 1 << bit), ..Guest::new() };
        assert_eq!(
            Vec::from_iter((21..27).filter(|bit| host.prepare(&with(bit), folder.path()).is_ok())),
            expected
        );
    }
}

/// The statuses are those of SNP_GUEST_REQUEST in AMD's published firmware, with no VLEK loaded.
#[test]
fn without_its_vcek_a_guest_gets_only_keys_from_the_vmrk() {
    let reports = [0, 1, 2, 3].map(|key_select| ReportRequest { key_select, ..Default::default() });
    let keys = [0, 2, 4, 6, 1, 5].map(|root_key_select| KeyRequest { root_key_select, ..Default::default() });
    for (vcek_disabled, by_vcek) in [(false, Status::SUCCESS), (true, Status::INVALID_KEY)] {
        let mut host = Host::default();
        host.options.vcek_disabled = vcek_disabled;
        let answers = ask(&host, Guest::new(), 1, &reports, &keys);
        let by_chip = [by_vcek, by_vcek, Status::INVALID_KEY, Status::INVALID_KEY];
        assert_eq!(Vec::from_iter(answers.reports.iter().map(|it| it.status)), by_chip);
        assert_eq!(
            Vec::from_iter(answers.keys.iter().map(|it| it.status)),
            [&by_chip[..], &[Status::SUCCESS; 2]].concat()
        );
        assert_eq!(answers.reports[0].report == AttestationReport::default(), vcek_disabled);
        assert_eq!(answers.keys[0].key == [0; 32], vcek_disabled);
    }
}

#[test]
fn the_hosts_certificates_and_workarounds_reach_the_guest_as_they_are() {
    let mut host = Host::default();
    host.options.workarounds = *b"sixteen bytes...";
    for (length, pages) in [(0, 0), (2 * PAGE_SIZE + 1, 3)] {
        let mut file = Vec::from_iter((1..=251).cycle().take(length));
        host.options.certificates = Some(file.clone());
        let answers = ask(&host, Guest::new(), pages, &[ReportRequest::default()], &[]);
        file.resize(answers.certificates.len(), 0);
        assert!(answers.certificates == file && answers.reports[0].status == Status::SUCCESS);
        assert_eq!(answers.secrets.gosvw, host.options.workarounds);
    }
    host.options.certificates = Some(vec![0; MAX_CERTIFICATE_BYTES as usize + 1]);
    let error = host.prepare(&Guest::new(), tempfile::tempdir().unwrap().path()).err().unwrap();
    assert!(error.to_string().contains("at most 1 MiB"), "{error}");
}
