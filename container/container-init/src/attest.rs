//! The only code in the guest that asks for reports.

use crate::root;
use anyhow::{Context, Result, ensure};
use container_abi::protocol::EVIDENCE_SOCKET;
use container_abi::{Initdata, Statement};
use evidence::{Evidence, parse_report_data, request};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

/// Above 64 bytes in any spelling of hex.
const MAX_REQUEST: u64 = 512;

/// Parses L1's `text` only once it has proved to be what this guest was launched for.
pub fn check(text: String) -> Result<Initdata> {
    let own = request::evidence(&[0; 64], None).context("the guest cannot get its own report")?;
    let report = own.links().last().context("the guest's evidence is empty")?.report();
    ensure!(
        Initdata::hash(&text) == report.host_data,
        "the description is not the one that the guest was launched for: its hash is not HOST_DATA"
    );
    Initdata::parse(text).context("cannot read the description")
}

/// The whole chain, down to `statement`.
pub fn evidence(initdata: &Initdata, statement: Statement) -> Result<Evidence> {
    Ok(request::evidence(&statement.report_data(), None)?.with_container(initdata, statement))
}

/// Answers each line of hex that the workload sends to its socket with evidence over those bytes.
pub fn serve(initdata: &'static Initdata) -> Result<()> {
    let listener = UnixListener::bind(format!("{}{EVIDENCE_SOCKET}", root::FOLDER))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            // A caller that gets no answer sees its connection closed.
            let _ = thread::Builder::new().spawn(move || {
                let answer = answer(initdata, &stream).unwrap_or_else(|error| format!("error: {error:#}\n"));
                (&stream).write_all(answer.as_bytes())
            });
        }
    });
    Ok(())
}

fn answer(initdata: &Initdata, stream: &UnixStream) -> Result<String> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_REQUEST)).read_line(&mut line)?;
    Ok(evidence(initdata, Statement::Workload(parse_report_data(&line)?))?.to_json())
}
