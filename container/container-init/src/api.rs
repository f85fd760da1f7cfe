//! Confidential Containers' API for workloads, on loopback. L1's connections cannot reach it.

use crate::{attest, secrets};
use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use container_abi::{Initdata, SecretName, Statement};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;

const PORT: u16 = 8006;
const RESOURCE: &str = "/cdh/resource/";

/// A status, and its reason.
struct Refusal(StatusCode, String);

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{:#}", error.into()))
    }
}

fn bad_request(reason: &str) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, reason.into())
}

/// An app that publishes this port needs it for itself.
pub fn serve(initdata: &'static Initdata) -> Result<()> {
    if initdata.description().ports.contains(&PORT) {
        return Ok(());
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            // A caller that gets no answer sees its connection closed.
            let _ = thread::Builder::new().spawn(move || wire::block_on(converse(initdata, stream)));
        }
    });
    Ok(())
}

async fn converse(initdata: &Initdata, stream: TcpStream) -> Result<()> {
    let stream = TokioIo::new(wire::asynchronous(stream)?);
    let service = service_fn(|request: Request<Incoming>| async move {
        let (status, kind, body) = match answer(initdata, &request).await {
            Ok(body) if request.uri().path() == "/info" => (StatusCode::OK, "application/json", body),
            Ok(body) => (StatusCode::OK, "application/octet-stream", body),
            Err(Refusal(status, reason)) => (status, "text/plain", reason.into()),
        };
        Response::builder().status(status).header(CONTENT_TYPE, kind).body(Full::new(Bytes::from(body)))
    });
    Ok(http1::Builder::new().half_close(true).serve_connection(stream, service).await?)
}

async fn answer(initdata: &Initdata, request: &Request<Incoming>) -> Result<Vec<u8>, Refusal> {
    let path = request.uri().path();
    let query =
        BTreeMap::from_iter(form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()));
    let parameter = |name| query.get(name).map(|value| &**value);
    match (request.method(), path, path.strip_prefix(RESOURCE)) {
        (&Method::GET, _, Some(name)) => {
            let name: SecretName = name.parse().map_err(|reason| Refusal(StatusCode::NOT_FOUND, reason))?;
            Ok(secrets::introduce(initdata, Some(&name)).await?.secret(&name).await?)
        }
        (&Method::GET, "/aa/evidence", _) => {
            let data = runtime_data(parameter("runtime_data"), parameter("encoding"))?;
            Ok(attest::evidence(initdata, Statement::Workload(data))?.to_json().into())
        }
        // The guest has no device that attests.
        (&Method::GET, "/aa/additional-evidence", _) => Ok(Vec::new()),
        (&Method::GET, "/aa/token", _) if parameter("token_type") == Some("kbs") => {
            let first = initdata.description().secrets.as_ref().and_then(|secrets| secrets.names.first());
            let session = secrets::introduce(initdata, first).await?;
            Ok(json!({ "token": session.token, "tee_keypair": session.key.to_pem()? }).to_string().into())
        }
        (&Method::GET, "/aa/token", _) => Err(bad_request("token_type must be kbs")),
        (&Method::GET, "/info", _) => {
            Ok(json!({ "version": env!("CARGO_PKG_VERSION"), "tee": "snp", "feature": "all" })
                .to_string()
                .into())
        }
        (_, "/aa/aael", _) => {
            Err(Refusal(StatusCode::NOT_IMPLEMENTED, "the guest has no register to extend".into()))
        }
        _ => Err(Refusal(StatusCode::NOT_FOUND, "there is no such path for this method".into())),
    }
}

/// Zeros fill 64 bytes.
fn runtime_data(text: Option<&str>, encoding: Option<&str>) -> Result<[u8; 64], Refusal> {
    let text = text.ok_or_else(|| bad_request("runtime_data is missing"))?;
    let bytes = match encoding {
        None => text.into(),
        Some("base64") => {
            BASE64.decode(text).map_err(|_| bad_request("runtime_data is not unpadded base64url"))?
        }
        Some(_) => return Err(bad_request("encoding must be base64")),
    };
    let mut data = [0; 64];
    let start =
        data.get_mut(..bytes.len()).ok_or_else(|| bad_request("runtime_data has more than 64 bytes"))?;
    start.copy_from_slice(&bytes);
    Ok(data)
}
