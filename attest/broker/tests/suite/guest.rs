//! A container on a test chip, which attests without a VM.

#![allow(dead_code, reason = "tests and a benchmark share it, and each uses a part")]

use container_abi::{Description, Initdata, Secrets, Statement};
use nsvsm_attest::{Evidence, Expected, LinkKind, Policy};
use snp_abi::report::GuestPolicy;
use std::sync::LazyLock;
use test_ca::{Boot, Chip};

pub static CHIP: LazyLock<Chip> = LazyLock::new(|| Chip::from_seed(b"broker", 2048));
static BOOT: LazyLock<Boot> = LazyLock::new(|| Boot::from_seed(b"broker"));

const GUEST: [u8; 48] = [2; 48];

/// What L1 gets from the SVSM with this digest.
pub fn anchor(svsm: [u8; 48], nonce: &[u8; 64]) -> Evidence {
    let mut report = BOOT.anchor_report(&CHIP, svsm, nonce);
    report.policy |= GuestPolicy::CIPHERTEXT_HIDING;
    Evidence::anchor(&CHIP.sign(&report), nonce, BOOT.manifest(), CHIP.certificates())
}

#[derive(Clone)]
pub struct Guest {
    pub parent: Evidence,
    pub app: Description,
    pub flags: GuestPolicy,
}

impl Guest {
    /// It has no input, and TLS at port 80.
    pub fn new() -> Self {
        let sample = include_str!("../../../../guests/container-abi/src/initdata-v1.toml");
        let app = Description {
            stdin: false,
            tls_ports: [80].into(),
            secrets: Some(Secrets {
                broker_key: [3; 32],
                names: ["db".parse().unwrap()].into(),
                logs: false,
            }),
            ..Initdata::parse(sample.into()).unwrap().description().clone()
        };
        Self { parent: anchor([1; 48], &[0; 64]), app, flags: GuestPolicy::empty() }
    }

    pub fn with(change: impl FnOnce(&mut Self)) -> Self {
        let mut guest = Self::new();
        change(&mut guest);
        guest
    }

    pub fn attest(&self, statement: Statement) -> Evidence {
        let app = Initdata::new(&self.app).unwrap();
        let mut report = BOOT.guest_report(&CHIP, GUEST, statement.report_data());
        report.host_data = app.host_data();
        report.policy |= self.flags;
        self.parent.clone().with_vmpl_guest(&BOOT.sign(&report)).with_container(&app, statement)
    }

    /// As `nsvsm container build` writes it.
    pub fn policy(&self) -> String {
        let mut leaf = Expected::new(LinkKind::VmplGuest, GUEST);
        leaf.container = true;
        leaf.host_data = Some(Initdata::new(&self.app).unwrap().host_data());
        Policy::write(
            &[Expected::new(LinkKind::Anchor, self.parent.links()[0].report().measurement), leaf],
            None,
        )
    }
}
