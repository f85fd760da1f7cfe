//! All that L1 can send to a container's init.

use container_abi::protocol::{Order, receive, send};
use container_abi::{Description, Initdata, Secrets};

fn start(initdata: &Initdata) -> Vec<u8> {
    let mut line = Vec::new();
    send(&mut line, &Order::Start { initdata: initdata.text().into(), challenge: [7; 64] }).unwrap();
    line
}

/// An input is an order that carries a description, or else a description.
#[test]
fn fuzz_description() {
    let plain = Initdata::parse(include_str!("../../src/initdata-v1.toml").into()).unwrap();
    let names = ["db", "a/b/c"].map(|name| name.parse().unwrap()).into();
    let full = Description {
        scratch: Some(1 << 30),
        tls_ports: [80].into(),
        secrets: Some(Secrets { broker_key: [3; 32], names, logs: true }),
        ..plain.description().clone()
    };
    let full = Initdata::new(&full).unwrap();
    fuzzing::files(&[plain.text().into(), full.text().into(), start(&full)], |input| {
        let text = match receive(&mut &*input) {
            Ok(Order::Start { initdata, .. }) => initdata,
            _ => String::from_utf8_lossy(input).into(),
        };
        match Initdata::parse(text) {
            Ok(read) => {
                assert_eq!(Initdata::new(read.description()).unwrap().description(), read.description())
            }
            Err(error) => {
                assert!(!error.to_string().contains(char::is_control));
                return false;
            }
        }
        true
    });
}
