//! Times whole exchanges with `nsvsm broker serve`, and follows its memory: `exchange_rate NSVSM [COUNT]`.
//!
//! Each has a TLS connection, a key, a challenge and a guest's report of its own, and ends with the decrypted secret.

#[path = "../tests/suite/guest.rs"]
mod guest;

use anyhow::{Context, Result, ensure};
use broker::{Keys, Store};
use container_abi::Statement;
use guest::{CHIP, Guest};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs, thread};
use tokio::net::TcpSocket;
use wire::kbs::Client;
use wire::tls::KeyHash;

const SECRET: &[u8] = b"correct horse battery staple";
const ROUNDS: u32 = 10;
/// Each has a loopback address of its own, so that none reaches the limit of one caller.
const CALLERS: u8 = 8;

async fn call(host: u8, broker: SocketAddr, key: &KeyHash, count: u32) -> Result<()> {
    let guest = Guest::new();
    let name = "db".parse().map_err(anyhow::Error::msg)?;
    for _ in 0..count {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, host], 0).into())?;
        socket.set_nodelay(true)?;
        let client = Client::connect(socket.connect(broker).await?, key).await?;
        let mut session =
            client.introduce(Some(&name), |binding| Ok(guest.attest(Statement::Key(binding)))).await?;
        ensure!(session.secret(&name).await? == SECRET, "the secret is wrong");
    }
    Ok(())
}

fn measure(process: u32, broker: SocketAddr, key: &KeyHash, count: u32) -> Result<()> {
    let each = count.div_ceil(ROUNDS * u32::from(CALLERS));
    let per_round = each * u32::from(CALLERS);
    println!("exchanges  a second  broker's memory");
    for round in 1..=ROUNDS {
        let start = Instant::now();
        thread::scope(|scope| {
            let spawn = |host| scope.spawn(move || wire::block_on(call(host, broker, key, each)));
            let callers = Vec::from_iter((1..=CALLERS).map(spawn));
            callers.into_iter().try_for_each(|caller| caller.join().ok().context("a caller panicked")?)
        })?;
        let rate = f64::from(per_round) / start.elapsed().as_secs_f64();
        let status = fs::read_to_string(format!("/proc/{process}/status"))?;
        let memory =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("the broker has ended")?;
        println!("{:>9}  {rate:>8.0}  {}", round * per_round, memory.trim());
    }
    Ok(())
}

fn main() -> Result<()> {
    let nsvsm = env::args_os().nth(1).context("usage: exchange_rate NSVSM [COUNT]")?;
    let count = env::args().nth(2).map_or(Ok(100_000), |count| count.parse())?;
    let folder = tempfile::tempdir()?;
    let keys = Keys::generate(&[])?;
    let name = "db".parse().map_err(anyhow::Error::msg)?;
    Store::create(folder.path(), &keys)?.add(&name, Guest::new().policy().as_bytes(), Some(SECRET), false)?;
    fs::write(folder.path().join("root.pem"), CHIP.root_pem())?;

    let mut command = Command::new(fs::canonicalize(nsvsm)?);
    command.args(["broker", "serve", ".", "--listen", "0", "--trust-root", "root.pem"]).current_dir(&folder);
    let mut broker = command.stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(broker.stderr.take().context("it has no standard error")?).lines();
    let address = lines.find_map(|line| line.ok()?.strip_prefix("Serving at https://")?.parse().ok());
    let measured = measure(broker.id(), address.context("the broker did not start")?, &keys.hash()?, count);
    broker.kill()?;
    broker.wait()?;
    measured
}
