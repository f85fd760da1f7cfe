//! The published ports: each of L1's connections is passed on to the workload, as it is or out of its TLS.

use crate::network::CALLER;
use crate::watch::Watch;
use crate::{attest, link};
use anyhow::{Context, Result};
use container_abi::protocol::ADDRESS;
use container_abi::{Channel, Initdata, Statement};
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, RwLock};
use std::thread;
use wire::{carry, channel};

/// Held for reading while a connection has more to pass on to its caller.
static ANSWERING: RwLock<()> = RwLock::new(());

pub fn publish(initdata: &'static Initdata, watch: &'static Watch, port: u16) -> Result<()> {
    let listener = link::listen(port).with_context(|| format!("cannot publish port {port}"))?;
    let tls =
        Arc::new(initdata.description().tls_ports.contains(&port).then(channel::Server::new).transpose()?);
    thread::spawn(move || {
        // A connection that fails is closed, which tells the caller.
        for (caller, _) in std::iter::repeat_with(|| listener.accept()).flatten() {
            let tls = tls.clone();
            let _ = thread::Builder::new().spawn(move || match &*tls {
                Some(server) => wire::block_on(relay_channel(initdata, watch, server, caller, port)),
                None => Ok(relay(&caller, port)?),
            });
        }
    });
    Ok(())
}

/// Returns once all that the workload has sent its callers is on its way to L1.
pub fn wait_for_answers() {
    drop(ANSWERING.write());
}

fn reach(port: u16) -> io::Result<Socket> {
    let server = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    server.set_tcp_nodelay(true)?;
    server.bind(&SocketAddr::from((CALLER, 0)).into())?;
    server.connect(&SocketAddr::from((ADDRESS, port)).into())?;
    Ok(server)
}

fn relay(caller: &Socket, port: u16) -> io::Result<()> {
    let answering = ANSWERING.read();
    let server = reach(port)?;
    let copy = |mut from: &Socket, mut to: &Socket| {
        let copied = io::copy(&mut io::BufReader::with_capacity(64 << 10, &mut from), &mut to);
        to.shutdown(if copied.is_ok() { Shutdown::Write } else { Shutdown::Both })
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(caller, &server))?;
        let copied = copy(&server, caller);
        drop(answering);
        copied
    })
}

async fn relay_channel(
    initdata: &Initdata,
    watch: &Watch,
    tls: &channel::Server,
    caller: Socket,
    port: u16,
) -> Result<()> {
    let attest =
        |challenge, key| attest::evidence(initdata, Statement::Channel(Channel { challenge, key, port }));
    let reach = || Ok((ANSWERING.read(), reach(port)?));
    let (channel, (answering, server)) = tls.accept(link::asynchronous(caller)?, attest, reach).await?;
    // Linux closes the socket of a process that L1 has killed as if that had said all.
    let is_whole = || watch.is_undisturbed();
    Ok(carry::both_ways(channel, wire::asynchronous(server.into())?, is_whole, answering).await?)
}
