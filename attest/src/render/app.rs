//! An app's description, with all that L1 can feed it and see of it.

use crate::format::quoted;
use container_abi::{Description, Initdata, Process, Secrets, User};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// The app's identity, what it runs, and what L1 can feed it and see of it, as lines of printable ASCII.
pub fn describe(initdata: &Initdata) -> String {
    let description = initdata.description();
    let Process { args, env, user, workdir, no_new_privileges, .. } = &description.process;
    let mut text = row("identity", &hex::encode(initdata.host_data()));
    text += &row("image", &digest(&description.image.digest));
    text += &row("image ID", &digest(&description.image.id));
    text += &row("root hash", &hex::encode(description.root.hash));
    text += &row("arguments", &arguments(args));
    if env.is_empty() {
        text += &row("environment", "none");
    }
    for (index, (name, value)) in env.iter().enumerate() {
        text += &row(if index == 0 { "environment" } else { "" }, &quoted(&format!("{name}={value}")));
    }
    text += &row("user", &(ids(user) + if *no_new_privileges { ", with no new privileges" } else { "" }));
    text += &row("workdir", &quoted(workdir));
    if let Some(Secrets { broker_key, names, .. }) = &description.secrets {
        text += &row("secrets", &if names.is_empty() { "none at the start".into() } else { listed(names) });
        text += &row("broker's key", &hex::encode(broker_key));
    }
    for (title, items) in [("L1 can feed:", feeds(description)), ("L1 can see:", sights(description))] {
        text += &format!("{title}\n");
        text.extend(items.iter().map(|item| format!("  - {item}\n")));
    }
    text
}

/// What [`describe`] says, as a JSON object.
pub fn describe_json(initdata: &Initdata) -> Value {
    let description = initdata.description();
    let Description { image, root, process, stdin, ports, network, scratch, tls_ports, secrets, .. } =
        description;
    json!({
        "host_data": hex::encode(initdata.host_data()),
        "image": image,
        "root": root,
        "process": process,
        "stdin": stdin,
        "ports": ports,
        "network": network,
        "scratch": scratch,
        "tls_ports": tls_ports,
        "secrets": secrets,
        "l1_can_feed": feeds(description),
        "l1_can_see": sights(description),
    })
}

pub fn row(name: &str, value: &str) -> String {
    format!("{name:<13}{value}\n")
}

pub fn arguments(args: &[String]) -> String {
    args.iter().map(|argument| quoted(argument)).collect::<Vec<_>>().join(" ")
}

/// A description may hold any text in a digest's place.
pub fn digest(digest: &Option<String>) -> String {
    let Some(text) = digest else { return "none".into() };
    let is_word = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let is_digest = text.split_once(':').is_some_and(|(algorithm, hash)| is_word(algorithm) && is_word(hash));
    if is_digest { text.clone() } else { quoted(text) }
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn ids(User { uid, gid, groups }: &User) -> String {
    match groups.is_empty() {
        true => format!("{uid}:{gid}"),
        false => format!("{uid}:{gid}, also in the groups {}", listed(groups)),
    }
}

fn ports(protocol: &str, ports: &BTreeSet<u16>) -> Option<String> {
    let plural = if ports.len() > 1 { "s" } else { "" };
    (!ports.is_empty()).then(|| format!("the published {protocol} port{plural} {}", listed(ports)))
}

fn plain_ports(description: &Description) -> Option<String> {
    ports("TCP", &(&description.ports - &description.tls_ports))
}

fn feeds(description: &Description) -> Vec<String> {
    let items = [
        description.stdin.then(|| "standard input".into()),
        Some("the challenge".into()),
        Some("signals (a run that got one has no receipt)".into()),
        plain_ports(description).map(|ports| format!("connections to {ports}")),
        ports("TLS", &description.tls_ports).map(|ports| format!("connections of its own to {ports}")),
        description.network.then(|| "all network traffic and DNS answers, to any port".into()),
        Some("the amount of memory, the number of vCPUs, the clock and all timing".into()),
    ];
    items.into_iter().flatten().collect()
}

fn sights(description: &Description) -> Vec<String> {
    let streams =
        if description.stdin { "standard input, output and error" } else { "standard output and error" };
    let items = [
        Some("this description, the root's files, and which of its blocks are read".into()),
        description.shows_output().then(|| streams.into()),
        Some("the exit status".into()),
        plain_ports(description).map(|ports| format!("the traffic of {ports}")),
        ports("TLS", &description.tls_ports).map(|ports| format!("when and how much passes through {ports}")),
        description.secrets.as_ref().map(|_| "when a secret is fetched, and its size".into()),
        description.network.then(|| "all network traffic and DNS queries".into()),
        description
            .scratch
            .map(|_| "when and how much is written to the scratch disk, which is encrypted".into()),
    ];
    items.into_iter().flatten().collect()
}
