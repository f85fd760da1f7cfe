//! `nsvsm broker serve`.

use crate::attest::Trust;
use crate::failure::{OrBadInput, Outcome};
use crate::listen::Listen;
use crate::progress::say;
use broker::{Broker, Limits};
use clap::Args;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use std::path::PathBuf;
use std::time::SystemTime;

#[derive(Args)]
pub struct Arguments {
    /// The broker's.
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Where it listens. Without an address, only this machine can reach it. Port 0 is any free one.
    #[arg(long, value_name = "[ADDRESS:]PORT", default_value = "8080")]
    listen: Listen,
    #[command(flatten)]
    trust: Trust,
}

pub fn run(Arguments { folder, listen, trust }: &Arguments) -> Outcome {
    // A core file would hold its keys.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let store = super::open(folder)?;
    let verifier = trust.verifier(SystemTime::now())?;
    let audit = Some(store.audit_file());
    let broker = store.keys().and_then(|keys| Broker::new(&keys, store, verifier, audit, Limits::default()));
    let broker = broker.or_cannot("use", folder)?;
    let listener = listen.bind()?;
    say(
        trust.is_amd_alone(),
        "warning: whoever holds a named root's key, such as the emulator's, can get every secret",
    );
    say(false, &format!("Serving at https://{}", listener.local_addr()?));
    match broker::serve(broker, listener)? {}
}
