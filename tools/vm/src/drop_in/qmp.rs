//! What a QEMU with SEV-SNP would answer over QMP, where the real one answers otherwise.
//!
//! Every request reaches the real QEMU, which keeps the order and the rules of the protocol. One whose reply needs a
//! change carries its name in its id, and QEMU sends that back.

use super::help::{VERSION, package};
use super::syntax::with_double_quotes;
use crate::Encryption;
use crate::snp_qemu::EMULATOR_NOTICE;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use igvm_images::CpuSignature;
use serde_json::{Deserializer, Value, json};
use snp_abi::report::{FirmwareVersion, GuestPolicy};

const TAG: &str = "nsvsm-amends";
const AMENDED: [&str; 7] = [
    "query-version",
    "query-kvm",
    "query-sev",
    "query-sev-capabilities",
    "qom-list-types",
    "query-cpu-definitions",
    "query-cpus-fast",
];

/// What the answers tell.
#[derive(Clone, Copy)]
pub struct Facts {
    pub has_kvm: bool,
    /// `None` under `-machine none`.
    pub launch: Option<LaunchFacts>,
}

#[derive(Clone, Copy)]
pub struct LaunchFacts {
    pub policy: GuestPolicy,
    pub firmware: FirmwareVersion,
    pub vcpus: u16,
}

/// What QEMU gets for a client's bytes.
#[derive(Default)]
pub struct Requests {
    pub first: Vec<u8>,
    /// From a `quit` on. That makes QEMU drop the replies that it could not write yet.
    pub last: Vec<u8>,
}

impl Requests {
    /// Takes the whole ones from the start of `received`.
    pub fn take(received: &mut Vec<u8>) -> Self {
        let json = with_double_quotes(received);
        let mut values = Deserializer::from_slice(&json).into_iter::<Value>();
        let mut requests = Self::default();
        let mut done = 0;
        loop {
            match values.next() {
                Some(Ok(request)) if request["execute"] == "quit" => {
                    requests.last = std::mem::take(received).split_off(done);
                    return requests;
                }
                Some(Ok(request)) => {
                    let end = values.byte_offset();
                    requests
                        .first
                        .extend(changed(request).map_or(received[done..end].into(), String::into_bytes));
                    done = end;
                }
                Some(Err(error)) if error.is_eof() => {
                    received.drain(..done);
                    return requests;
                }
                // QEMU says what is wrong with it.
                _ => {
                    requests.first.extend(received.drain(..).skip(done));
                    return requests;
                }
            }
        }
    }
}

fn changed(mut request: Value) -> Option<String> {
    let name = request.get("execute")?.as_str()?.to_owned();
    if name == "query-cpu-model-expansion" {
        let model = request.pointer_mut("/arguments/model")?;
        model.get("name").filter(|name| *name == "host" || *name == "max")?;
        // libvirt refuses a model with a feature that the host lacks, so this Milan has all of Genoa's.
        let milan = CpuSignature::MILAN;
        let numbers =
            json!({ "family": milan.family(), "model": milan.model(), "stepping": milan.stepping() });
        *model = json!({ "name": "EPYC-Genoa", "props": numbers });
    } else if AMENDED.contains(&name.as_str()) {
        let id = Vec::from_iter(request.get("id"));
        request["id"] = json!({ TAG: name, "id": id });
    } else {
        return None;
    }
    Some(request.to_string())
}

impl Facts {
    /// What the client gets in place of one of QEMU's messages, if it differs.
    pub fn amend(&self, message: &str) -> Option<String> {
        if !message.contains(TAG) && !message.contains("\"QMP\"") {
            return None;
        }
        let mut reply: Value = serde_json::from_str(message).ok()?;
        if let Some(version) = reply.pointer_mut("/QMP/version") {
            imitate(version);
        } else {
            let members = reply.as_object_mut()?;
            let tag = members.remove("id")?;
            members.extend(tag["id"].get(0).map(|id| ("id".into(), id.clone())));
            let name = tag[TAG].as_str()?;
            if let Some(answer) = members.get_mut("return") {
                self.amend_answer(name, answer);
            } else if name == "query-sev-capabilities" && members.get("error")?["class"] == "GenericError" {
                members.remove("error");
                members.insert("return".into(), capabilities());
            }
        }
        // In QEMU's own spacing, for scripts that search the text.
        let pretty = format!("{reply:#}");
        let on_one_line = || pretty.replace(",\n", ", \n").lines().map(str::trim_start).collect::<String>();
        Some(if message.starts_with("{\r") { pretty.replace('\n', "\r\n") } else { on_one_line() } + "\r\n")
    }

    fn amend_answer(&self, name: &str, answer: &mut Value) {
        match (name, self.launch, answer) {
            ("query-version", _, version) => imitate(version),
            ("query-kvm", _, answer) => *answer = json!({ "enabled": self.has_kvm, "present": true }),
            ("query-sev", Some(LaunchFacts { policy, firmware, .. }), answer) => {
                *answer = json!({
                    "enabled": true,
                    "api-major": firmware.major,
                    "api-minor": firmware.minor,
                    "build-id": firmware.build,
                    "state": "running",
                    "sev-type": "sev-snp",
                    "snp-policy": policy.0,
                });
            }
            // Whichever list of types has this one has that too: both are plain objects that a user can create.
            ("qom-list-types", _, Value::Array(types))
                if types.iter().any(|kind| kind["name"] == "secret") =>
            {
                types.retain(|kind| kind["name"] != "igvm-cfg");
                types.push(json!({ "name": "igvm-cfg", "parent": "object" }));
            }
            ("query-cpu-definitions", _, Value::Array(models)) => {
                let is_epyc =
                    |model: &&mut Value| model["name"].as_str().and_then(CpuSignature::of_model).is_some();
                models.iter_mut().filter(is_epyc).for_each(|model| model["unavailable-features"] = json!([]));
            }
            // libvirt fails at a CPU that the domain does not have, such as the stand-in.
            ("query-cpus-fast", Some(launch), Value::Array(cpus)) => cpus.truncate(launch.vcpus.into()),
            _ => {}
        }
    }
}

fn imitate(version: &mut Value) {
    let real = ["major", "minor", "micro"].map(|part| version["qemu"][part].to_string());
    let [major, minor, micro] = VERSION;
    *version = json!({ "qemu": { "major": major, "minor": minor, "micro": micro }, "package": package(&real.join(".")) });
}

/// The keys are those of SEV before SNP, which the emulator lacks. Whoever decodes them reads why.
fn capabilities() -> Value {
    let notice = STANDARD.encode(EMULATOR_NOTICE);
    json!({
        "pdh": notice,
        "cert-chain": notice,
        "cpu0-id": notice,
        "cbitpos": Encryption::USUAL.c_bit,
        "reduced-phys-bits": 1,
    })
}
