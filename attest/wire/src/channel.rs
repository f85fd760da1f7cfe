//! A TLS connection that ends inside a container's guest. See docs/guide/channels.md.
//!
//! After the handshake the caller sends a challenge of 64 bytes. The guest answers with its evidence, after the
//! evidence's length in 4 bytes, most significant first. Each side then sends a byte of 1: the caller if it accepts the
//! evidence, and the guest once it has reached the workload. All that follows is the workload's.

use crate::jwe::KeyPair;
use crate::patiently;
use crate::tls::{self, Acceptor, Form, KeyHash, Stream};
use anyhow::{Context, Result, ensure};
use evidence::input::MAX_INPUT_SIZE;
use evidence::{Evidence, request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// As ALPN names it, with its version.
const PROTOCOL: &[u8] = b"nested-svsm/1";
const GO: u8 = 1;

async fn say_go(stream: &mut impl Stream) -> Result<()> {
    stream.write_u8(GO).await?;
    Ok(stream.flush().await?)
}

async fn hear_go(stream: &mut impl Stream) -> Result<()> {
    ensure!(stream.read_u8().await? == GO, "it speaks another protocol");
    Ok(())
}

/// The guest's end. Its key is made here and never leaves it.
pub struct Server {
    acceptor: Acceptor,
    key: KeyHash,
}

impl Server {
    /// With a fresh key.
    pub fn new() -> Result<Self> {
        let (acceptor, key) = tls::bare_server(&KeyPair::generate()?.to_pem()?, PROTOCOL)?;
        Ok(Self { acceptor, key })
    }

    /// Proves the guest to a caller, and only then calls `reach`. `attest` gives evidence over a challenge and a key.
    pub async fn accept<L: Stream, T>(
        &self,
        link: L,
        attest: impl FnOnce([u8; 64], KeyHash) -> Result<Evidence>,
        reach: impl FnOnce() -> Result<T>,
    ) -> Result<(Box<dyn Stream>, T)> {
        patiently(async {
            let mut stream = self.acceptor.accept(link).await?;
            let mut challenge = [0; 64];
            stream.read_exact(&mut challenge).await?;
            let file = attest(challenge, self.key)?.to_json();
            stream.write_all(&[&u32::try_from(file.len())?.to_be_bytes(), file.as_bytes()].concat()).await?;
            stream.flush().await?;
            hear_go(&mut stream).await?;
            let workload = reach()?;
            say_go(&mut stream).await?;
            Ok((Box::new(stream) as _, workload))
        })
        .await
    }
}

/// The caller's end, before it has judged who answers.
pub struct Offer {
    stream: Box<dyn Stream>,
    /// What the caller sent.
    pub challenge: [u8; 64],
    /// The key that the other end has proved to hold.
    pub key: KeyHash,
    /// What it answered. Nothing in it has been checked.
    pub evidence: Evidence,
}

impl Offer {
    /// Asks the other end of `link` for fresh evidence.
    pub async fn request(link: impl Stream) -> Result<Self> {
        patiently(async {
            let connected = tls::connect(link, Form::Bare, PROTOCOL).await;
            let (mut stream, key) = connected.context("what answers is not a container's port with /tls")?;
            let challenge = request::random_nonce()?;
            stream.write_all(&challenge).await?;
            stream.flush().await?;
            let length = stream.read_u32().await.ok().context("it gives no evidence")? as usize;
            ensure!(length <= MAX_INPUT_SIZE, "its evidence has more than {MAX_INPUT_SIZE} bytes");
            let mut file = vec![0; length];
            stream.read_exact(&mut file).await.ok().context("its evidence is cut short")?;
            let evidence = Evidence::from_json(&file).context("cannot read its evidence")?;
            Ok(Self { stream: Box::new(stream), challenge, key, evidence })
        })
        .await
    }

    /// Goes on to the workload. A read fails if the connection is cut before the guest has closed it.
    pub async fn accept(mut self) -> Result<Box<dyn Stream>> {
        say_go(&mut self.stream).await?;
        patiently(hear_go(&mut self.stream))
            .await
            .ok()
            .context("the workload does not listen at its port")?;
        Ok(self.stream)
    }
}
