//! A broker in a folder of its own, and ways to ask it.

use crate::guest::{CHIP, Guest};
use anyhow::Result;
use broker::{Broker, Keys, Limits, Store};
use container_abi::{SecretName, Statement};
use nsvsm_attest::{Evidence, Verifier};
use serde_json::Value;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::SystemTime;
use std::{fs, thread};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use wire::kbs::Client;
use wire::tls::KeyHash;

pub const SECRET: &str = "correct horse battery staple";

pub fn name(text: &str) -> SecretName {
    text.parse().unwrap()
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, wanted: &str) {
    let message = result.map_or_else(|error| format!("{error:#}"), |_| "no error".into());
    assert!(message.contains(wanted), "{wanted:?} is not in {message:?}");
}

pub struct Rig {
    folder: TempDir,
    pub store: Store,
    pub address: SocketAddr,
    pub key: KeyHash,
}

impl Rig {
    /// It trusts the test chip, and has `db` for [`Guest::new`].
    pub fn start() -> Self {
        Self::with(Limits::default(), Verifier::new(SystemTime::now()).trust_root(CHIP.ark_der()).unwrap())
    }

    pub fn limited(change: impl FnOnce(&mut Limits)) -> Self {
        let mut limits = Limits::default();
        change(&mut limits);
        Self::with(limits, Verifier::new(SystemTime::now()).trust_root(CHIP.ark_der()).unwrap())
    }

    pub fn with(limits: Limits, verifier: Verifier) -> Self {
        let folder = TempDir::new().unwrap();
        let keys = Keys::generate(&[]).unwrap();
        let store = Store::create(folder.path(), &keys).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let rig = Self { folder, address: listener.local_addr().unwrap(), key: keys.hash().unwrap(), store };
        let broker =
            Broker::new(&keys, rig.store.clone(), verifier, Some(rig.store.audit_file()), limits).unwrap();
        thread::spawn(move || broker::serve(broker, listener));
        rig.add("db", &Guest::new().policy(), Some(SECRET.as_bytes()));
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn add(&self, entry: &str, policy: &str, secret: Option<&[u8]>) {
        self.store.add(&name(entry), policy.as_bytes(), secret, true).unwrap();
    }

    /// From 127.0.0.`host`.
    pub async fn client_at(&self, host: u8) -> Result<Client> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, host], 0).into())?;
        socket.set_nodelay(true)?;
        Client::connect(socket.connect(self.address).await?, &self.key).await
    }

    pub async fn client(&self) -> Result<Client> {
        self.client_at(1).await
    }

    /// One whole exchange.
    pub fn fetch_with(&self, secret: &str, attest: impl FnOnce([u8; 64]) -> Evidence) -> Result<String> {
        wire::block_on(async {
            let mut session = self.client().await?.introduce(None, |binding| Ok(attest(binding))).await?;
            Ok(String::from_utf8(session.secret(&name(secret)).await?)?)
        })
    }

    pub fn fetch(&self, secret: &str, guest: &Guest) -> Result<String> {
        self.fetch_with(secret, |binding| guest.attest(Statement::Key(binding)))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Result<Value> {
        wire::block_on(async { self.client().await?.ask(path, Some(body.to_string().into())).await })
    }

    pub fn audit(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.store.audit_file()).unwrap();
        assert!(!log.contains(SECRET));
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
