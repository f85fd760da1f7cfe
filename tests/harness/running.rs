//! An `nsvsm` that goes on beside the test.

use super::{Folder, NSVSM};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::thread;

/// Ends it if the test fails first.
pub struct Running(pub Child);

impl Running {
    /// Starts a command that listens at a free port, and returns that port once it has said it.
    pub fn server(folder: &Folder, line: &str) -> (Self, u16) {
        let mut command = folder.command(NSVSM);
        command.args(line.split_whitespace()).args(["--listen", "0"]).stderr(Stdio::piped());
        let mut running = Self(command.spawn().unwrap());
        let mut lines = BufReader::new(running.0.stderr.take().unwrap()).lines().map(Result::unwrap);
        let port = |line: String| line.rsplit_once("127.0.0.1:")?.1.parse().ok();
        let port =
            lines.by_ref().inspect(|line| println!("{line}")).find_map(port).expect("it does not listen");
        thread::spawn(move || lines.for_each(|line| println!("{line}")));
        (running, port)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
