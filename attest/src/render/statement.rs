//! What a container's init attests.

use super::app::{arguments, describe_json, digest, row};
use crate::format::format_stream;
use crate::verified::Gaps;
use container_abi::{Channel, Description, Statement};
use evidence::Container;
use serde_json::{Value, json};

/// The statement's fields. Only a verdict has `gaps`, which say what was compared.
pub fn rows(statement: &Statement, gaps: Option<&Gaps>) -> String {
    let receipt = match statement {
        Statement::Receipt(receipt) => receipt,
        Statement::Workload(data) => return row("data", &hex::encode(data)),
        Statement::Key(binding) => return row("binding", &hex::encode(binding)),
        Statement::Channel(Channel { challenge, key, port }) => {
            let key = row("TLS key", &hex::encode(key));
            return key + &row("port", &port.to_string()) + &row("challenge", &hex::encode(challenge));
        }
    };
    let stream = |name, stream, is_gap: Option<bool>| {
        let remark = is_gap.map_or("", |is_gap| if is_gap { " (not compared)" } else { " (matches)" });
        row(name, &(format_stream(stream) + remark))
    };
    [
        stream("input", &receipt.input, gaps.map(|gaps| gaps.input)),
        if receipt.unread > 0 {
            row("unread", &format!("its last {} bytes", receipt.unread))
        } else {
            String::new()
        },
        stream("output", &receipt.output, gaps.map(|gaps| gaps.output)),
        stream("errors", &receipt.errors, gaps.map(|gaps| gaps.errors)),
        row("status", &receipt.status.to_string()),
        row("challenge", &hex::encode(receipt.challenge)),
        row("memory", &format!("{} MiB", receipt.memory >> 20)),
        row("vCPUs", &receipt.cpus.to_string()),
    ]
    .concat()
}

/// What verified evidence proves, in one sentence and the values that it refers to.
pub fn conclusion(Container { initdata, statement }: &Container, gaps: &Gaps) -> String {
    let sentence = match statement {
        Statement::Receipt(receipt) => format!(
            "Receipt: this image, with these arguments, turned this input into this output, with status {}.\n",
            receipt.status
        ),
        Statement::Workload(_) => {
            "No receipt: this image, with these arguments, chose this data while it ran.\n".into()
        }
        Statement::Key(_) => "Key: secrets under it reach only this image, with these arguments.\n".into(),
        Statement::Channel(_) => {
            "Channel: it ends at this port of this image, with these arguments.\n".into()
        }
    };
    let description = initdata.description();
    sentence
        + &row("image", &image(description))
        + &row("arguments", &arguments(&description.process.args))
        + &rows(statement, Some(gaps))
}

/// The best known name that it has.
fn image(Description { image, root, .. }: &Description) -> String {
    match (&image.digest, &image.id) {
        (Some(_), _) => digest(&image.digest),
        (None, Some(_)) => format!("ID {}", digest(&image.id)),
        (None, None) => format!("the files with the root hash {}", hex::encode(root.hash)),
    }
}

pub fn to_json(Container { initdata, statement }: &Container) -> Value {
    json!({ "app": describe_json(initdata), "statement": statement })
}
