//! A client of QEMU's monitor.

use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

pub struct Qmp {
    pub stream: BufReader<UnixStream>,
    pub greeting: Value,
}

impl Qmp {
    pub fn connect(path: &Path) -> Self {
        let stream = UnixStream::connect(path).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(600))).unwrap();
        let mut qmp = Self { stream: BufReader::new(stream), greeting: Value::Null };
        qmp.greeting = qmp.until(|_| true);
        qmp.ask("qmp_capabilities");
        qmp
    }

    /// The next message that is `wanted`.
    pub fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        let mut messages =
            (&mut self.stream).lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap());
        messages.find(wanted).expect("the monitor has closed")
    }

    pub fn reply(&mut self) -> Value {
        self.until(|message| message.get("event").is_none())
    }

    pub fn send(&mut self, text: &str) {
        self.stream.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// What a command without arguments returns.
    pub fn ask(&mut self, command: &str) -> Value {
        self.send(&json!({ "execute": command }).to_string());
        let reply = self.reply();
        assert_eq!(Vec::from_iter(reply.as_object().unwrap().keys()), ["return"], "{reply}");
        reply["return"].clone()
    }
}
