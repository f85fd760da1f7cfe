//! Connections, and the way from an HTTP request to the broker and back.

use crate::Broker;
use crate::answer::{Denial, Grant};
use crate::audit::Facts;
use crate::exchange::bearer_id;
use crate::ledger::Id;
use crate::meter::{self, Meter};
use anyhow::Result;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, COOKIE, SET_COOKIE};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{self, AbortHandle};
use tokio::time::{sleep, timeout};
use wire::kbs;

const VERIFY: &str = "/verify";
const KEY_SET: &str = "/.well-known/jwks.json";
const SESSION_COOKIE: &str = "kbs-session-id=";

/// The bytes of a request's head, which may hold a token.
const MAX_HEAD: usize = 32 << 10;
/// The requests that are worked on at once. Most of them may be waiting for the disk.
const WORKERS: usize = 16;
/// A request counts as one more for each so many bytes, since parsed JSON can take a hundred times its size.
const BYTES_PER_WORKER: usize = 128 << 10;
const HOUR: Duration = Duration::from_secs(3600);

struct Server {
    broker: Broker,
    requests: Meter,
    refusals: Meter,
    all_refusals: Meter,
    workers: Arc<Semaphore>,
}

/// Serves for as long as the process lives.
pub fn serve(broker: Broker, listener: std::net::TcpListener) -> Result<Infallible> {
    let limits = broker.limits;
    let server = Arc::new(Server {
        broker,
        requests: Meter::new(Duration::from_secs(1), limits.rate),
        refusals: Meter::new(HOUR, limits.refusals),
        all_refusals: Meter::new(HOUR, limits.refusals.saturating_mul(10)),
        workers: Semaphore::new(WORKERS).into(),
    });
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    runtime.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        let mut open: Vec<(IpAddr, AbortHandle)> = Vec::new();
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                // The caller has left, or this process is out of descriptors until another does.
                sleep(Duration::from_millis(10)).await;
                continue;
            };
            if server.requests.excess(peer.ip(), Instant::now()) > 0 {
                continue;
            }
            open.retain(|(_, task)| !task.is_finished());
            if open.len() >= limits.connections {
                open.remove(oldest_of_busiest(&open)).1.abort();
            }
            open.push((
                meter::caller(peer.ip()),
                task::spawn(server.clone().converse(stream, peer)).abort_handle(),
            ));
        }
    })
}

fn oldest_of_busiest<T>(open: &[(IpAddr, T)]) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    open.iter().for_each(|(caller, _)| *counts.entry(caller).or_default() += 1);
    let most = counts.values().max();
    open.iter().position(|(caller, _)| counts.get(caller) == most).unwrap_or_default()
}

impl Server {
    async fn converse(self: Arc<Self>, stream: TcpStream, peer: SocketAddr) -> Result<()> {
        let patience = self.broker.limits.patience;
        stream.set_nodelay(true)?;
        let stream = timeout(patience, self.broker.acceptor.accept(stream)).await??;
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(MAX_HEAD);
        let service = service_fn(|request| self.clone().respond(request, peer));
        Ok(http.serve_connection(TokioIo::new(stream), service).await?)
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: SocketAddr,
    ) -> Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let body = match self.requests.excess(peer.ip(), Instant::now()) {
            0 => self.receive(body).await,
            _ => Err(Denial::new(
                StatusCode::TOO_MANY_REQUESTS,
                "this address has made too many requests in a second",
            )),
        };
        // It waits here, and not as a task, so that its body goes when its connection does.
        let weight = body.as_ref().map_or(1, |body| 1 + body.len() / BYTES_PER_WORKER).min(WORKERS);
        let turn = self.workers.clone().acquire_many_owned(weight as u32).await?;
        let answer = task::spawn_blocking(move || {
            let _turn = turn;
            let mut facts = Facts { peer, name: None, guest: None };
            body.and_then(|body| self.route(&head, &body, &mut facts))
                .inspect_err(|denial| self.record(denial, &facts))
        });
        let response =
            Response::builder().header(CONTENT_TYPE, "application/json").header(CACHE_CONTROL, "no-store");
        let (response, body) = match answer.await? {
            Ok(Grant { body, cookie: Some(id) }) => {
                (response.header(SET_COOKIE, format!("{SESSION_COOKIE}{id}; Path=/; Secure; HttpOnly")), body)
            }
            Ok(Grant { body, cookie: None }) => (response, body),
            Err(denial) => (response.status(denial.status), denial.body()),
        };
        Ok(response.body(body.to_string().into())?)
    }

    async fn receive(&self, body: Incoming) -> Result<Bytes, Denial> {
        let limits = &self.broker.limits;
        let too_large = || {
            Denial::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the request has more than {} bytes", limits.body),
            )
        };
        if body.size_hint().lower() > limits.body as u64 {
            return Err(too_large());
        }
        // One buffer, since each small piece would hold on to a large one of the connection's.
        let mut bytes = Vec::new();
        let mut body = Limited::new(body, limits.body);
        let read = async {
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(|error| match error.is::<LengthLimitError>() {
                    true => too_large(),
                    false => Denial::malformed("the request is cut short or malformed"),
                })?;
                bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
            }
            Ok(bytes.into())
        };
        let too_slow = |_| Denial::new(StatusCode::REQUEST_TIMEOUT, "the request came too slowly");
        timeout(limits.patience, read).await.map_err(too_slow)?
    }

    fn route(&self, head: &Parts, body: &[u8], facts: &mut Facts) -> Result<Grant, Denial> {
        let path = head.uri.path();
        match (&head.method, path, path.strip_prefix(kbs::RESOURCE)) {
            (&Method::POST, kbs::AUTH, _) => self.broker.challenge(body, facts),
            (&Method::POST, kbs::ATTEST, _) => self.broker.attest(cookie(&head.headers), body, facts),
            (&Method::GET, _, Some(name)) => {
                // Confidential Containers' `trustee-attester` doubles the slash.
                let name = name.trim_start_matches('/');
                self.broker.release(bearer(&head.headers).or(cookie(&head.headers)), name, facts)
            }
            (&Method::POST, VERIFY, _) => self.broker.verify(body, facts),
            (&Method::GET, KEY_SET, _) => self.broker.key_set(),
            _ => Err(Denial::new(StatusCode::NOT_FOUND, "it has no such path for this method")),
        }
    }

    /// Refusals must not fill the disk, without which no secret can leave.
    fn record(&self, denial: &Denial, facts: &Facts) {
        let now = Instant::now();
        let excess = match self.refusals.excess(facts.peer.ip(), now) {
            own @ (0 | 1) => own.max(self.all_refusals.excess(Ipv4Addr::UNSPECIFIED.into(), now)),
            own => own,
        };
        if excess <= 1
            && let Err(error) = self.broker.audit.refusal(facts, denial, excess == 1)
        {
            // There is nowhere else to say it.
            let _ = writeln!(io::stderr(), "error: {error:#}");
        }
    }
}

fn cookie(headers: &HeaderMap) -> Option<Id> {
    let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
    let id =
        lines.flat_map(|line| line.split(';')).find_map(|pair| pair.trim().strip_prefix(SESSION_COOKIE))?;
    hex::FromHex::from_hex(id).ok()
}

fn bearer(headers: &HeaderMap) -> Option<Id> {
    headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ").map(bearer_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caller_with_most_connections_loses_its_oldest() {
        let open = [1, 2, 3, 2, 2, 3].map(|host| (IpAddr::from([10, 0, 0, host]), ()));
        assert_eq!(oldest_of_busiest(&open), 1);
    }
}
