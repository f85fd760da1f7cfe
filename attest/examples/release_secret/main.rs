//! A service that releases a secret only to a guest that meets a policy, and a Linux guest's side of it.

mod exchange;

use exchange::{Result, Service};
use nsvsm_attest::{Policy, Verifier, request};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};
use std::{env, fs};

const USAGE: &str = "usage: release_secret serve ADDRESS POLICY SECRET [TRUST_ROOT]
       release_secret ask ADDRESS

POLICY must name an image that runs `ask` itself and never attests bytes that L1 gives it. A guest that does,
such as the sample guest or one that was built with --evidence, gets the secret for L1. Whatever POLICY
allows, a guest that allows debugging, an unnamed guest, an SVSM and L1 itself are refused.";

fn read(path: &str) -> Result<Vec<u8>> {
    Ok(fs::read(path).map_err(|error| format!("cannot read {path}: {error}"))?)
}

fn serve(address: &str, policy: &str, secret: &str, root: Option<&str>) -> Result<()> {
    let mut verifier = Verifier::new(SystemTime::now());
    if let Some(root) = root {
        verifier = verifier.trust_root(&read(root)?)?;
    }
    let service = Service { verifier, policy: Policy::parse(&read(policy)?)?, secret: read(secret)? };
    for peer in TcpListener::bind(address)?.incoming() {
        let mut peer = peer?;
        peer.set_read_timeout(Some(Duration::from_secs(30)))?;
        if let Err(error) = service.release(&mut peer) {
            eprintln!("{error}");
        }
    }
    Ok(())
}

fn ask(address: &str) -> Result<()> {
    let secret = exchange::ask(&mut TcpStream::connect(address)?, |data| Ok(request::evidence(data, None)?))?;
    Ok(io::stdout().write_all(&secret)?)
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address, policy, secret] => serve(address, policy, secret, None),
        ["serve", address, policy, secret, root] => serve(address, policy, secret, Some(root)),
        ["ask", address] => ask(address),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
