//! Whether an image launches, and as what.

use igvm_images::{Launches, Loader, Plan, VmsaPlacement};
use serde::Serialize;
use snp_abi::report::GuestPolicy;

/// The outcome of one check.
#[derive(Serialize)]
pub struct Finding {
    /// Which check it is. Programs rely on these names, which docs/reference/json.md lists.
    pub id: &'static str,
    /// How it ended.
    pub status: Status,
    /// The same in words.
    pub message: String,
}

/// How a check ended.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// It holds.
    Passed,
    /// The file asks something of a host, which the file alone cannot settle.
    Needs,
    /// It was left out.
    Skipped,
    /// It does not hold.
    Failed,
}

impl Status {
    fn of(self, id: &'static str, message: impl Into<String>) -> Finding {
        Finding { id, status: self, message: message.into() }
    }
}

/// Holds an image against QEMU's and KVM's constraints, its own ID block, and what is expected of it.
pub fn check(
    launches: &Launches,
    loader: Loader,
    expected: Option<[u8; 48]>,
    expected_policy: Option<GuestPolicy>,
) -> Vec<Finding> {
    let plan = launches.plan(loader);
    let measurement = hex::encode(plan.measure());
    let mut findings = launch(launches, loader);
    findings.extend(id_block(plan, &measurement));
    findings.push(digest(&measurement, expected));
    findings.push(policy(plan.policy, expected_policy));
    findings
}

/// Which QEMU and KVM give the image its digest. `None` for an image that they do not launch.
pub fn needed_host(plan: &Plan) -> Option<String> {
    let vmsas = plan.pages.iter().filter(|page| page.vcpu.is_some()).count();
    Some(match plan.vmsa_placement().filter(|_| !plan.role().is_nested())? {
        VmsaPlacement::Fixed => format!(
            "any, as the VMSA is at the fixed address; upstream and svsm-v7.2 give this digest only with -smp {vmsas}"
        ),
        VmsaPlacement::Memory => {
            "one with direct VMSA, such as svsm-v7.2, as the VMSA is in memory; older hosts refuse it".into()
        }
    })
}

fn launch(launches: &Launches, loader: Loader) -> Vec<Finding> {
    let id = "launch";
    let plan = launches.plan(Loader::File);
    if plan.role().is_nested() {
        return vec![Status::Skipped.of(id, "QEMU's and KVM's constraints: L1 launches this nested guest")];
    }
    let (problems, passed) = match loader {
        Loader::Qemu => (launches.qemu_problems(), "it meets KVM's constraints, and QEMU keeps its order"),
        Loader::File => (plan.kvm_problems(), "it meets KVM's constraints"),
    };
    let mut findings: Vec<_> = problems.into_iter().map(|problem| Status::Failed.of(id, problem)).collect();
    if findings.is_empty() {
        findings.push(Status::Passed.of(id, passed));
    }
    if loader == Loader::File {
        findings.push(Status::Skipped.of("qemu-loader", "QEMU's loader: --loader file"));
    }
    findings.extend(needed_host(plan).map(|host| Status::Needs.of("host", host)));
    findings
}

fn digest(measurement: &str, expected: Option<[u8; 48]>) -> Finding {
    let id = "measurement";
    match expected.map(hex::encode) {
        None => Status::Skipped.of(id, "the launch digest: no --expect"),
        Some(expected) if expected == measurement => {
            Status::Passed.of(id, format!("the launch digest is {expected}"))
        }
        Some(expected) => {
            Status::Failed.of(id, format!("the launch digest is {measurement}, not {expected}"))
        }
    }
}

/// The digest does not cover the policy, so a debug build can have a release's digest.
fn policy(found: GuestPolicy, expected: Option<GuestPolicy>) -> Finding {
    let id = "policy";
    match expected {
        None => Status::Skipped.of(id, "the policy: no --expect or --policy"),
        Some(expected) if expected == found => Status::Passed.of(id, format!("the policy is {:#x}", found.0)),
        Some(expected) => {
            let debugs = (found - expected).contains(GuestPolicy::DEBUG);
            let message = format!(
                "the policy is {:#x}, not {:#x}{}. If that is intended, name it with --policy",
                found.0,
                expected.0,
                if debugs { ": it allows debugging" } else { "" }
            );
            Status::Failed.of(id, message)
        }
    }
}

fn id_block(plan: &Plan, measurement: &str) -> Vec<Finding> {
    let signature = "id-block-signature";
    let subject = "id-block-measurement";
    let Some(identity) = plan.identity() else {
        return vec![Status::Skipped.of(signature, "the ID block: there is none")];
    };
    let signer = hex::encode(identity.id_key_digest());
    let signed = hex::encode(identity.block.measurement);
    vec![
        match identity.verify() {
            Ok(()) => Status::Passed.of(signature, format!("the ID block is signed by {signer}")),
            Err(error) => Status::Failed.of(signature, error.to_string()),
        },
        match signed == measurement {
            true => Status::Passed.of(subject, "the ID block is for this image"),
            false => Status::Failed
                .of(subject, format!("the ID block is for {signed}, but the launch digest is {measurement}")),
        },
    ]
}
