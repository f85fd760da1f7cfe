//! The broker that `nsvsm run --secret NAME=FILE` has to itself. Its keys and secrets stay in this process's memory.

use crate::container::options::{AppOptions, SecretOption, check_outside};
use crate::failure::{Failure, OrBadInput, bad_input};
use crate::files;
use anyhow::{Result, anyhow};
use broker::{Broker, Entry, Keys, Limits};
use container_abi::SecretName;
use container_root::Source;
use container_run::Address;
use nsvsm_attest::{Policy, Verifier};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::thread;

pub struct OwnBroker {
    pub keys: Keys,
    secrets: BTreeMap<SecretName, Vec<u8>>,
}

impl OwnBroker {
    /// `None` if no secret comes with a file.
    pub fn prepare(
        options: &AppOptions,
        source: Option<&Source>,
        is_in_l1: bool,
    ) -> Result<Option<Self>, Failure> {
        if options.secret.iter().all(|secret| secret.file.is_none()) {
            return Ok(None);
        } else if is_in_l1 {
            return bad_input(
                "this is L1, which must not see a secret: run `nsvsm broker` outside, and name it",
            );
        } else if options.broker_key.is_some() {
            return bad_input("an app has one broker: give either --secret NAME=FILE or --broker-key");
        }
        let mut secrets = BTreeMap::<SecretName, _>::new();
        for SecretOption { name, file } in &options.secret {
            let file =
                file.as_deref().ok_or_else(|| anyhow!("--secret {name} needs a file too")).or_bad_input()?;
            if secrets.keys().any(|other| other.resource() == name.resource()) {
                return Err(anyhow!("the secret {name} is given twice")).or_bad_input();
            } else if files::is_standard(file) && options.stdin {
                return bad_input("a secret's file cannot be -, since standard input goes to the workload");
            }
            check_outside(source, file)?;
            secrets.insert(name.clone(), files::read_secret(file)?);
        }
        Ok(Some(Self { keys: Keys::generate(&[])?, secrets }))
    }

    /// Serves on loopback for as long as this process lives.
    pub fn start(self, policy: &Policy, verifier: Verifier, audit: Option<PathBuf>) -> Result<Address> {
        let entry = |(name, secret)| (name, Entry { policy: policy.clone(), secret: Some(secret) });
        let vault = BTreeMap::from_iter(self.secrets.into_iter().map(entry));
        let broker = Broker::new(&self.keys, vault, verifier, audit, Limits::default())?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?.into();
        // If it fails, the guest says that no broker answers.
        thread::spawn(move || broker::serve(broker, listener));
        Ok(address)
    }
}
