//! One test chip with one boot, and valid inputs of every kind about it.

use super::corim::{BY_CHIP, by_chip, corim, digest, int, list, map, measured, raw, tag};
use super::peers;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use container_abi::{Initdata, Receipt, Statement, Stream};
use nsvsm_attest::{AttestationReport, Authentic, Evidence, Policy, Tpm, Verifier, parse_time};
use snp_abi::cert_table;
use snp_abi::chain::anchor_report_data;
use std::sync::LazyLock;
use test_ca::tpm::{Event, QuotingKey, event_log, pcrs};
use test_ca::{Authority, Boot, Chip, certificate_table, pem};
use zerocopy::IntoBytes;

const SEED: &[u8] = b"fuzz";
const RSA_BITS: usize = 2048;
const MEASUREMENTS: [[u8; 48]; 2] = [[1; 48], [2; 48]];
const NONCE: [u8; 64] = [3; 64];

/// The HCL claims, and their SHA-256.
const CLAIMS: (&[u8], &str) = (b"{}", "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a");

const INITDATA: &str = include_str!("../../../../guests/container-abi/src/initdata-v1.toml");
const STREAM: Stream = Stream { sha256: [4; 32], size: 5 };

/// All that L1 ever booted.
pub const KERNEL: [u8; 32] = [6; 32];
pub const INITRD: [u8; 32] = [7; 32];
pub const COMMAND_LINE: &str = "console=ttyS0 initrd=initrd";

/// All that the container ever attested.
pub const STATEMENTS: [Statement; 2] = [
    Statement::Workload(NONCE),
    Statement::Receipt(Receipt {
        challenge: NONCE,
        input: STREAM,
        output: STREAM,
        errors: STREAM,
        status: 0,
        memory: 256 << 20,
        cpus: 1,
        unread: 1,
        ended_first: true,
    }),
];

pub struct World {
    chip: Chip,
    pub chain: Evidence,
    pub tpm: Tpm,
    containers: [Evidence; 2],
    pub app: Initdata,
    /// Every report that was ever signed: a single one, the anchor's, the nested guest's and the container's.
    pub genuine: Vec<AttestationReport>,
    /// The single report, with no certificates.
    pub report: Evidence,
    pub authentic: Authentic,
    /// For the nested guest, for any app's workload, and for any app's receipt.
    pub policies: [Policy; 3],
    pub verifier: Verifier,
    pub verifier_with_certificates: Verifier,
}

pub static WORLD: LazyLock<World> = LazyLock::new(|| {
    let chip = Chip::from_seed(SEED, RSA_BITS);
    let boot = Boot::from_seed(SEED);
    let claims_hash = nsvsm_attest::parse_report_data(CLAIMS.1).unwrap();
    let plain @ [single, anchor, guest] = [
        chip.sign(&chip.report(MEASUREMENTS[0], claims_hash)),
        chip.sign(&boot.anchor_report(&chip, MEASUREMENTS[0], &NONCE)),
        boot.sign(&boot.guest_report(&chip, MEASUREMENTS[1], NONCE)),
    ];
    let anchor = Evidence::anchor(&anchor, &NONCE, boot.manifest(), chip.certificates());
    let chain = anchor.clone().with_vmpl_guest(&guest);
    let app = Initdata::parse(INITDATA.into()).unwrap();
    let containers = STATEMENTS.map(|statement| {
        let report =
            AttestationReport { host_data: app.host_data(), report_data: statement.report_data(), ..guest };
        anchor.clone().with_vmpl_guest(&boot.sign(&report)).with_container(&app, statement)
    });
    let leaves = containers.iter().map(|evidence| *evidence.links()[1].report());
    let policy = |rules| Policy::parse((Policy::template(&MEASUREMENTS, Some(&NONCE)) + rules).as_bytes());
    let any_app = policy("container = true\nany_host_data = true").unwrap();
    let verifier = Verifier::new(parse_time("2026-01-01").unwrap()).trust_root(chip.ark_der()).unwrap();
    World {
        genuine: plain.into_iter().chain(leaves).collect(),
        report: Evidence::report(&single, Vec::new()),
        authentic: verifier.authenticate(&chain.clone().with_tpm(tpm(&chip))).unwrap(),
        policies: [policy("").unwrap(), any_app.clone(), any_app.expect_status(0)],
        verifier_with_certificates: verifier.clone().certificates(&chip.certificate_table()).unwrap(),
        verifier,
        chain,
        tpm: tpm(&chip),
        containers,
        app,
        chip,
    }
});

fn tpm(chip: &Chip) -> Tpm {
    let events = Event::direct_boot(KERNEL, COMMAND_LINE, INITRD);
    let key = QuotingKey::from_seed(SEED);
    let manifest = key.manifest();
    let quote = key.quote(&NONCE, &pcrs(&events));
    Tpm {
        report: chip.sign(&chip.report(MEASUREMENTS[0], anchor_report_data(&NONCE, &manifest))),
        manifest,
        signature: key.sign(&quote),
        quote,
        pcrs: pcrs(&events),
        log: event_log(&events),
        command_line: Some(COMMAND_LINE.into()),
    }
}

pub fn logs() -> Vec<Vec<u8>> {
    vec![WORLD.tpm.log.clone()]
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

pub fn reports() -> Vec<Vec<u8>> {
    let raw = WORLD.genuine[0].as_bytes();
    let hcl = peers::hcl(&WORLD.genuine[0], CLAIMS.0);
    let json = Evidence::parse(&hcl).unwrap().to_json();
    let text = [hex::encode(raw), STANDARD.encode(raw), STANDARD.encode(&hcl), json];
    let others = other_programs_reports(&hcl);
    [raw.to_vec(), hcl, utf16(&text[0])]
        .into_iter()
        .chain(text.map(String::into_bytes))
        .chain(others)
        .collect()
}

fn other_programs_reports(hcl: &[u8]) -> Vec<Vec<u8>> {
    let chip = &WORLD.chip;
    let report = &WORLD.genuine[0];
    let table = chip.certificate_table();
    let json = [
        peers::trustee(report, chip),
        peers::old_sev(report),
        peers::attestation_rs(report, chip),
        peers::configfs(report, &table),
        peers::azure(hcl, chip),
    ];
    let binary = [[report.as_bytes(), &table].concat(), peers::reply(0, report)];
    json.map(|json| json.to_string().into())
        .into_iter()
        .chain(binary)
        .chain(peers::protobufs(report))
        .collect()
}

pub fn certificates() -> Vec<Vec<u8>> {
    let chip = &WORLD.chip;
    let vcek = pem(chip.vcek_der());
    let ask = pem(chip.ask_der());
    let root = Authority::root("TEST-ARK-Milan", RSA_BITS, SEED);
    vec![
        chip.certificate_table(),
        certificate_table(&[(cert_table::ASK, ask.as_bytes()), (cert_table::VCEK, vcek.as_bytes())]),
        chip.certificates().concat(),
        (ask + &vcek).into_bytes(),
        peers::thim(chip).into_bytes(),
        root.revocation_list(&[7, 8], 1_700_000_000..1_800_000_000),
    ]
}

pub fn evidence() -> Vec<Vec<u8>> {
    let json = WORLD.chain.to_json();
    let plain = [utf16(&json), json.replace([' ', '\n'], "").into_bytes(), json.into_bytes()];
    let quoted = WORLD.containers[0].clone().with_tpm(WORLD.tpm.clone());
    let others = WORLD.containers.iter().chain([&quoted]);
    plain.into_iter().chain(others.map(|evidence| evidence.to_json().into_bytes())).collect()
}

pub fn policies() -> Vec<Vec<u8>> {
    let template = Policy::template(&MEASUREMENTS, Some(&NONCE));
    let zeros = hex::encode([0; 16]);
    let every_key = format!(
        "version = 1\nmin_depth = 1\nmax_depth = 2\n[[level]]\nmeasurements = '{}'\nnonce = ['{}', '00']\n\
         host_data = '{}'\nid_keys = ['{}']\nchip_ids = ['{}', '0123456789abcdef']\nvmpl = [0, 1]\n\
         products = ['Milan', 'turin']\nmin_guest_svn = 0\nallow_debug = false\nallow_smt = true\n\
         allow_migration_agent = false\nallow_host_requested = false\nallow_masked_chip_id = false\n\
         kinds = ['anchor']\nfamily_ids = '{zeros}'\nimage_ids = '{zeros}'\nany_tcb = false\n\
         allow_visible_ciphertext = false\nrequire_ciphertext_hiding = false\n# author_keys = []\n\
         require_alias_check = false\n# min_launch_mit_vector = 0x1\n# providers = []\n\
         [level.min_tcb]\nfmc = 1\nbootloader = 4\ntee = 0\nsnp = 24\nmicrocode = 0xdb\n\
         [[level]]\nany_measurement = true\nany_challenge = true\ncontainer = false\nany_host_data = false\n",
        hex::encode(MEASUREMENTS[0]),
        hex::encode(NONCE),
        hex::encode([0; 32]),
        hex::encode([0; 48]),
        hex::encode(WORLD.chip.id()),
    );
    let [kernel, initrd, files] = [KERNEL, INITRD, WORLD.tpm.pcrs[9]].map(hex::encode);
    let pins = format!(
        "kinds = ['anchor']\nkernels = '{kernel}'\ninitrds = ['{initrd}']\ncommand_lines = '{COMMAND_LINE}'\n\
         pcrs.9 = '{files}'\ndisk_boot = false\nrequire_secure_boot = false\n# boot_loaders = []"
    );
    let every_key = every_key.replace("kinds = ['anchor']", &pins);
    let ours = Policy::to_corim(template.as_bytes()).unwrap();
    vec![utf16(&template), template.into_bytes(), every_key.into_bytes(), ours, other_programs_corim()]
}

fn other_programs_corim() -> Vec<u8> {
    let anchor = by_chip([
        digest(641, &MEASUREMENTS[0]),
        measured(2, [(4, raw(&[0; 8])), (5, raw(&(1u64 << 19).to_le_bytes()))]),
        measured(5, [(15, int(0))]),
        measured(647, [(1, tag(553, int(4)))]),
    ]);
    let class = map([(0, tag(111, ::corim::cbor::value::Value::Bytes(BY_CHIP.into()))), (3, int(1))]);
    let guest = list([map([(0, class)]), list([digest(641, &MEASUREMENTS[1])])]);
    corim([anchor, guest], [(4, map([(1, tag(1, int(1u64 << 31)))]))])
}
