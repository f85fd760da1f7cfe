//! `nsvsm attest connect`, against the guest's end of a channel with a test chip's evidence.

use super::guest::{CHIP, Guest};
use crate::harness::proxy::{Proxy, holds};
use crate::harness::running::Running;
use crate::harness::{Finished, Folder, NSVSM};
use container_abi::{Channel, Statement};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use wire::{asynchronous, carry, channel};

const TRUST: &str = "--policy policy.toml --trust-root root.pem";

fn serve(handle: impl Fn(TcpStream) + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || listener.incoming().flatten().for_each(handle));
    port
}

/// A guest whose workload reads all of its input and answers it three times. Returns its port, and how each input ended.
fn guest(state: fn(Channel) -> Statement) -> (u16, Receiver<Result<usize, ErrorKind>>) {
    let (sender, inputs) = mpsc::channel();
    let workload = serve(move |mut caller| {
        let mut input = Vec::new();
        let read = caller.read_to_end(&mut input);
        let _ = sender.send(read.map_err(|error| error.kind()));
        let _ = caller.write_all(&input.repeat(3));
    });
    let server = channel::Server::new().unwrap();
    let port = serve(move |caller| {
        let _ = wire::block_on(async {
            let attest =
                |challenge, key| Ok(Guest::new().attest(state(Channel { challenge, key, port: 80 })));
            let reach = || Ok(TcpStream::connect(("127.0.0.1", workload))?);
            let (channel, plain) = server.accept(asynchronous(caller)?, attest, reach).await?;
            Ok(carry::both_ways(channel, asynchronous(plain)?, || true, ()).await?)
        });
    });
    (port, inputs)
}

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("policy.toml", Guest::new().policy());
    folder.write("root.pem", CHIP.root_pem());
    folder.write("in", "private words\n".repeat(10_000));
    folder
}

fn connect(folder: &Folder, port: u16, options: &str) -> Finished {
    let mut command = folder.command(NSVSM);
    command.args(format!("attest connect localhost:{port} {options}").split(' '));
    command.stdin(File::open(folder.path("in")).unwrap()).output().unwrap().into()
}

#[test]
fn the_streams_and_a_local_port_reach_the_workload_unseen() {
    let folder = folder();
    let proxy = Proxy::to(guest(Statement::Channel).0);
    let run = connect(&folder, proxy.port, TRUST).exits(0).complains("Verified (emulated)");
    assert!(run.stdout == folder.text("in").repeat(3));

    let (_forwarder, port) =
        Running::server(&folder, &format!("attest connect localhost:{} {TRUST}", proxy.port));
    for _ in 0..2 {
        let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
        client.write_all(b"private").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(io::read_to_string(client).unwrap(), "privateprivateprivate");
    }
    assert!(proxy.seen().len() > 560_000 && !holds(&proxy.seen(), "private"));
}

#[test]
fn nothing_is_sent_to_an_end_that_is_not_shown_to_be_the_guest() {
    let folder = folder();
    folder.write("other.toml", Guest::with(|guest| guest.app.network = true).policy());
    let relayed: fn(_) -> _ = |channel| Statement::Channel(Channel { key: [0; 32], ..channel });
    for (state, options, reason) in [
        (relayed, TRUST, "[channel-key]"),
        (|channel| Statement::Channel(Channel { challenge: [0; 64], ..channel }), TRUST, "[report-data]"),
        (|channel| Statement::Workload(channel.challenge), TRUST, "[purpose]"),
        (Statement::Channel, &format!("{TRUST} --port 81"), "[channel-port]"),
        (Statement::Channel, "--policy other.toml --trust-root root.pem", "[host-data]"),
        (Statement::Channel, "--policy policy.toml --listen 0", "[untrusted-root]"),
    ] {
        let (port, inputs) = guest(state);
        assert_eq!(connect(&folder, port, options).exits(1).complains(reason).stdout, "");
        assert!(inputs.try_recv().is_err());
    }
    let plain = serve(|mut caller| drop(caller.write_all(b"-ERR unknown command\r\n")));
    connect(&folder, plain, TRUST).exits(1).complains("not a container's port with /tls");
}

#[test]
fn a_cut_is_no_end_of_the_data_on_either_side() {
    let folder = folder();
    let (port, inputs) = guest(Statement::Channel);
    connect(&folder, Proxy::cutting(port, 100_000).port, TRUST).exits(1).complains("the connection was cut");
    assert_eq!(inputs.recv().unwrap(), Err(ErrorKind::ConnectionReset));

    let in_answer = Proxy::cutting(port, 200_000).port;
    connect(&folder, in_answer, TRUST).exits(1).complains("the connection was cut");
    assert_eq!(inputs.recv().unwrap(), Ok(140_000));
    let (_forwarder, port) =
        Running::server(&folder, &format!("attest connect localhost:{in_answer} {TRUST}"));
    let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
    client.write_all(&folder.read("in")).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(client).unwrap_err().kind(), ErrorKind::ConnectionReset);
}
