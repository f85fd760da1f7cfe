//! `nsvsm broker get`.

use crate::failure::Outcome;
use crate::files;
use anyhow::Context;
use clap::Args;
use container_abi::SecretName;
use container_run::Address;
use nsvsm_attest::request;
use std::io::{self, Write};
use std::path::PathBuf;
use wire::asynchronous;
use wire::kbs::Client;

#[derive(Args)]
pub struct Arguments {
    /// The secret's. It goes to standard output.
    name: SecretName,
    /// Where the broker listens.
    #[arg(long, value_name = "HOST:PORT")]
    broker: Address,
    /// The broker's broker.pem. It must be part of what the guest's launch digest covers.
    #[arg(long, value_name = "FILE")]
    broker_key: PathBuf,
}

pub fn run(Arguments { name, broker, broker_key }: &Arguments) -> Outcome {
    let key = files::read_key(broker_key)?;
    let secret = wire::block_on(async {
        let client = Client::connect(asynchronous(broker.connect()?)?, &key).await?;
        client
            .introduce(Some(name), |binding| Ok(request::evidence(&binding, None)?))
            .await?
            .secret(name)
            .await
    });
    let secret = secret.with_context(|| format!("cannot get the secret {name}"))?;
    let mut output = io::stdout();
    Ok(output.write_all(&secret).and_then(|()| output.flush()).context("cannot write the secret")?)
}
