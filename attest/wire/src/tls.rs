//! TLS 1.3 in which a server is known by the hash of its key. No name, date or authority counts, since a guest has only
//! L1's word for those.

use anyhow::{Context, Result, ensure};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, ParsedCertificate, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, PeerIncompatible, ServerConfig, SignatureScheme};
use sha2::{Digest, Sha256};
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

pub use tokio_rustls::TlsAcceptor as Acceptor;

/// The SHA-256 of a SubjectPublicKeyInfo in DER.
pub type KeyHash = [u8; 32];

/// A connection of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| rustls::crypto::aws_lc_rs::default_provider().into());

/// How a server shows its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    /// In a certificate, so that any HTTPS client can reach it.
    Certificate,
    /// Alone, as RFC 7250 has it.
    Bare,
}

impl Form {
    fn key(self, shown: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
        match self {
            Self::Certificate => Ok(ParsedCertificate::try_from(shown)?.subject_public_key_info()),
            Self::Bare => Ok(shown.to_vec().into()),
        }
    }
}

/// The hash of the key in a file with one certificate, DER or PEM.
pub fn key_hash(file: &[u8]) -> Result<KeyHash> {
    let mut certificates = evidence::bundle::der_items(file, "CERTIFICATE")?;
    ensure!(certificates.len() == 1, "it holds {} certificates, and a broker has one", certificates.len());
    let key =
        Form::Certificate.key(&certificates.remove(0).into()).context("its certificate is malformed")?;
    Ok(Sha256::digest(key).into())
}

fn signer(key: &str) -> Result<Arc<dyn SigningKey>> {
    let der = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok().context("the TLS key is damaged")?;
    Ok(PROVIDER.key_provider.load_private_key(der)?)
}

fn acceptor(keys: impl ResolvesServerCert + 'static, protocols: Vec<Vec<u8>>) -> Result<Acceptor> {
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13])?;
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(keys));
    config.send_tls13_tickets = 0;
    config.alpn_protocols = protocols;
    Ok(Arc::new(config).into())
}

/// A server that shows `certificate`. Both are PEM.
pub fn certified_server(key: &str, certificate: &str) -> Result<Acceptor> {
    let certificate =
        CertificateDer::from_pem_slice(certificate.as_bytes()).context("the certificate is damaged")?;
    let keys = CertifiedKey::new(vec![certificate], signer(key)?);
    keys.keys_match().context("the certificate is for another key")?;
    acceptor(SingleCertAndKey::from(keys), Vec::new())
}

/// A server that shows its key alone, and speaks only `protocol`.
pub(crate) fn bare_server(key: &str, protocol: &[u8]) -> Result<(Acceptor, KeyHash)> {
    let signer = signer(key)?;
    let public = signer.public_key().context("the key has no public half")?.to_vec();
    let hash = Sha256::digest(&public).into();
    let keys = AlwaysResolvesServerRawPublicKeys::new(CertifiedKey::new(vec![public.into()], signer).into());
    Ok((acceptor(keys, vec![protocol.into()])?, hash))
}

/// Connects to whoever answers, and returns the hash of the key that it has proved to hold. The caller must judge that
/// before it trusts the connection with anything.
pub(crate) async fn connect(
    link: impl Stream,
    form: Form,
    protocol: &[u8],
) -> Result<(impl Stream, KeyHash)> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13])?.dangerous();
    let mut config = builder.with_custom_certificate_verifier(Arc::new(form)).with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.alpn_protocols = vec![protocol.into()];
    let stream = TlsConnector::from(Arc::new(config)).connect(Ipv4Addr::UNSPECIFIED.into(), link).await?;
    let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("it showed no key")?;
    let hash = Sha256::digest(form.key(shown)?).into();
    Ok((stream, hash))
}

impl ServerCertVerifier for Form {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &self.key(shown)?, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }

    fn requires_raw_public_keys(&self) -> bool {
        *self == Self::Bare
    }
}
