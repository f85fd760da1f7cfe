//! `nsvsm attest connect`.

use super::{Trust, load};
use crate::failure::{Failure, Outcome, bad_input};
use crate::files;
use crate::listen::Listen;
use crate::progress::say;
use anyhow::{Context, Result, anyhow};
use clap::Args;
use container_run::Address;
use nsvsm_attest::{Policy, Verifier};
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;
use std::time::SystemTime;
use tokio::io;
use wire::channel::Offer;
use wire::{asynchronous, carry};

const CUT: &str = "the connection was cut, so what came through it may be incomplete";

#[derive(Args)]
pub struct Arguments {
    /// Where a container's port is published with /tls.
    #[arg(value_name = "HOST:PORT")]
    address: Address,
    /// What each level must be. `nsvsm container build` writes one.
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// The workload's own port, if it has several with /tls.
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Forwards each connection to this local port, in place of the standard streams.
    #[arg(long, value_name = "[ADDRESS:]PORT")]
    listen: Option<Listen>,
    #[command(flatten)]
    trust: Trust,
    /// Prints nothing but errors.
    #[arg(short, long)]
    quiet: bool,
}

/// The way to one workload.
struct Route<'a> {
    arguments: &'a Arguments,
    verifier: Verifier,
    policy: Policy,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let Arguments { policy, listen, trust, quiet, .. } = arguments;
    if listen.is_none() && trust.files().chain([policy]).any(|path| files::is_standard(path)) {
        return bad_input("no file can be -, since standard input goes to the workload");
    }
    let verifier = trust.verifier(SystemTime::now())?;
    let route = Route { arguments, verifier, policy: load(policy, Policy::parse)? };
    let Some(listener) = listen.as_ref().map(Listen::bind).transpose()? else {
        return Ok(wire::block_on(route.carry_streams())?);
    };
    // A wrong policy should show now, and not as a client's broken connection.
    wire::block_on(route.open(*quiet))?;
    say(*quiet, &format!("Forwarding {}", listener.local_addr()?));
    route.serve(&listener);
    Ok(())
}

impl Route<'_> {
    /// Each connection has evidence of its own.
    async fn open(&self, quiet: bool) -> Result<Offer> {
        let Arguments { address, port, .. } = self.arguments;
        let offer = Offer::request(asynchronous(address.connect()?)?).await?;
        let policy = self.policy.clone().expect_report_data(offer.challenge).expect_channel(offer.key, *port);
        let verified = self.verifier.at(SystemTime::now()).verify(&offer.evidence, &policy);
        let verified =
            verified.map_err(|refusal| anyhow!("nothing was sent. {}", refusal.to_string().trim_end()))?;
        let how = if verified.is_amd_rooted() { "" } else { " (emulated)" };
        let app = hex::encode(verified.leaf().host_data);
        say(quiet, &format!("Verified{how}: the channel ends inside the app {app}."));
        Ok(offer)
    }

    /// Ends when the workload closes its side.
    async fn carry_streams(&self) -> Result<()> {
        let (from_guest, to_guest) = io::split(self.open(self.arguments.quiet).await?.accept().await?);
        let output = async {
            match carry::pass(from_guest, io::stdout(), || true).await.ok().context(CUT)? {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
                written => written.context("cannot write the output"),
            }
        };
        // If the guest takes no more, the other direction says how it has ended.
        let input = carry::pass(io::stdin(), to_guest, || true);
        tokio::select! {
            ending = output => ending,
            Err(error) = input => Err(error).context("cannot read standard input"),
        }
    }

    fn serve(&self, listener: &TcpListener) {
        thread::scope(|scope| {
            for client in listener.incoming().flatten() {
                let forward = move || {
                    wire::block_on(self.forward(client)).map_err(|error| Failure::from(error).report())
                };
                // A client that gets no thread sees its connection closed.
                let _ = thread::Builder::new().spawn_scoped(scope, forward);
            }
        });
    }

    async fn forward(&self, client: TcpStream) -> Result<()> {
        let client = asynchronous(client)?;
        match async { self.open(true).await?.accept().await }.await {
            Ok(channel) => carry::both_ways(channel, client, || true, ()).await.ok().context(CUT),
            Err(error) => client.set_zero_linger().map_err(Into::into).and(Err(error)),
        }
    }
}
