//! The key service client, against a server on the loopback interface.

use crate::fixture::*;
use nsvsm_attest::kds::{Client, Error};
use nsvsm_attest::{Evidence, Product, Unverified};
use snp_abi::report::{KeyInfo, TcbVersion};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, SystemTime};
use std::{fs, thread};
use test_ca::pem;

/// A status line with any headers, and a body.
type Reply = (&'static str, Vec<u8>);

struct Server {
    client: Client,
    paths: Receiver<String>,
}

impl Server {
    /// Gives `replies` in order, whatever is asked, and then refuses connections.
    fn start(replies: Vec<Reply>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Client::new(&format!("http://{}/", listener.local_addr().unwrap())).unwrap();
        let (sender, paths) = channel();
        thread::spawn(move || {
            for (status, body) in replies {
                let (mut stream, _) = listener.accept().unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                sender.send(request[0].split(' ').nth(1).unwrap().to_owned()).unwrap();
                let head = format!(
                    "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                // The client hangs up on a body that is too large.
                let _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        Self { client, paths }
    }

    fn asked(&self) -> Vec<String> {
        self.paths.try_iter().collect()
    }
}

fn ok(body: impl Into<Vec<u8>>) -> Reply {
    ("200 OK", body.into())
}

fn good_replies(leaf: &Leaf) -> Vec<Reply> {
    let chain = pem(ASK.certificate()) + &pem(ARK.certificate());
    vec![ok(leaf.certificate(&ASK)), ok(chain), ok(ARK.revocation_list(&[], 0..2_400_000_000))]
}

fn bare(leaf: &Leaf) -> Evidence {
    Evidence::report(&leaf.signed_report(), vec![])
}

#[test]
fn what_is_fetched_verifies_the_report() {
    let leaf = Leaf::new();
    let server = Server::start(good_replies(&leaf));
    let fetched = server.client.fetch(&bare(&leaf)).unwrap();
    let vcek = format!("/vcek/v1/Milan/{}?blSPL=4&teeSPL=0&snpSPL=24&ucodeSPL=219", hex::encode(CHIP.id()));
    assert_eq!(server.asked(), [&vcek, "/vcek/v1/Milan/cert_chain", "/vcek/v1/Milan/crl"]);

    let verifier =
        verifier().certificates(&fetched.vcek.unwrap()).unwrap().certificates(&fetched.chain).unwrap();
    let verifier = verifier.revocation_list(&fetched.crl).unwrap();
    assert_eq!(failed(verifier.verify(&bare(&leaf), &waived())), []);
}

#[test]
fn turin_siena_and_vleks_have_their_own_urls() {
    let asked = |change: fn(&mut Leaf), skip| {
        let mut leaf = Leaf::new();
        change(&mut leaf);
        let server = Server::start(good_replies(&leaf).split_off(skip));
        server.client.fetch(&bare(&leaf)).unwrap();
        server.asked()
    };
    let turin = |leaf: &mut Leaf| {
        leaf.report.cpuid_family = 0x1a;
        leaf.report.reported_tcb = TcbVersion { bytes: [1, 2, 3, 4, 0, 0, 0, 81] };
    };
    let query = "fmcSPL=1&blSPL=2&teeSPL=3&snpSPL=4&ucodeSPL=81";
    assert_eq!(asked(turin, 0)[0], format!("/vcek/v1/Turin/{}?{query}", hex::encode(&CHIP.id()[..8])));
    assert_eq!(asked(|leaf| leaf.report.cpuid_model = 0xa0, 0)[2], "/vcek/v1/Genoa/crl");
    let vlek = asked(|leaf| leaf.report.key_info = KeyInfo(1 << 2), 1);
    assert_eq!(vlek, ["/vlek/v1/Milan/cert_chain", "/vlek/v1/Milan/crl"]);
}

#[test]
fn venice_is_asked_for_as_venice_and_an_unknown_processor_not_at_all() {
    let mut leaf = Leaf::new();
    leaf.report.cpuid_family = 0x1a;
    leaf.report.reported_tcb = TcbVersion { bytes: [5, 6, 7, 0, 0, 0, 0, 0] };
    for model in [0x5f, 0xc0] {
        leaf.report.cpuid_model = model;
        let server = Server::start(good_replies(&leaf));
        server.client.fetch(&bare(&leaf)).unwrap();
        let chip = hex::encode(&CHIP.id()[..8]);
        assert_eq!(server.asked()[0], format!("/vcek/v1/Venice/{chip}?fmcSPL=5&teeSPL=6&snpSPL=7"));
    }
    leaf.report.cpuid_model = 0x70;
    let server = Server::start(good_replies(&leaf));
    assert_error(server.client.fetch(&bare(&leaf)), "unknown (family 0x1a, model 0x70");
    assert!(server.asked().is_empty());
    let shown = Unverified::of(&leaf.under(&[&ASK])).to_string();
    assert!(shown.contains("unknown") && shown.contains("0506070000000000"), "{shown}");
}

#[test]
fn a_version_2_report_is_tried_under_each_product() {
    let mut leaf = Leaf::new();
    leaf.report.version = 2;
    for miss in [("404 Not Found", vec![]), ok(CHIP.vcek_der())] {
        let server = Server::start([vec![miss], good_replies(&leaf)].concat());
        assert_eq!(server.client.fetch(&bare(&leaf)).unwrap().product, Product::Genoa);
    }
    let server = Server::start(good_replies(&leaf));
    server.client.clone().product(Product::Genoa).fetch(&bare(&leaf)).unwrap();
    assert!(server.asked()[0].starts_with("/vcek/v1/Genoa/"));
}

#[test]
fn the_cache_answers_until_an_entry_is_damaged_or_old() {
    let leaf = Leaf::new();
    let folder = tempfile::tempdir().unwrap();
    let good = good_replies(&leaf);
    let server = Server::start([&good[..], &good[2..], &good[..]].concat());
    let client = server.client.clone().cache(folder.path().into());
    let requests = || {
        assert_eq!(client.fetch(&bare(&leaf)).unwrap().crl, good[2].1);
        server.asked().len()
    };
    let entries = || fs::read_dir(folder.path().join("v1")).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!((requests(), requests()), (3, 0));
    let two_days_ago = SystemTime::now() - Duration::from_secs(48 * 60 * 60);
    entries().for_each(|path| fs::File::open(path).unwrap().set_modified(two_days_ago).unwrap());
    assert_eq!((requests(), requests()), (1, 0));
    entries().for_each(|path| fs::write(path, "damaged").unwrap());
    assert_eq!((requests(), requests()), (3, 0));
}

#[test]
fn a_busy_service_is_retried_within_limits() {
    let leaf = Leaf::new();
    let busy_now = ("429 Too Many Requests\r\nRetry-After: 0", vec![]);
    let server = Server::start(
        [vec![("429 Too Many Requests", vec![]), busy_now.clone()], good_replies(&leaf)].concat(),
    );
    server.client.fetch(&bare(&leaf)).unwrap();
    assert_eq!(server.asked().len(), 5);

    for (reply, attempts) in [(busy_now, 6), (("429 Too Many Requests\r\nRetry-After: 3600", vec![]), 1)] {
        let server = Server::start(vec![reply; 9]);
        assert!(matches!(server.client.fetch(&bare(&leaf)), Err(Error::Status { status: 429, .. })));
        assert_eq!(server.asked().len(), attempts);
    }
}

#[test]
fn a_silent_service_times_out() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for scheme in ["http", "https"] {
        let client = Client::new(&format!("{scheme}://{}", listener.local_addr().unwrap())).unwrap();
        assert_error(
            client.timeout(Duration::from_millis(200)).fetch(&bare(&Leaf::new())),
            "timed out after 200ms",
        );
    }
}

#[test]
fn a_wrong_answer_is_named_and_not_kept() {
    let leaf = Leaf::new();
    let cases = [
        (0, ok("<html>"), "it holds no certificate"),
        (0, ok(CHIP.vcek_der()), "its key did not sign the report"),
        (0, ok(vec![0; 2 << 20]), "larger than"),
        (0, ("500 Internal Server Error", vec![]), "HTTP status 500"),
        (0, ("302 Found\r\nLocation: /elsewhere", vec![]), "HTTP status 302"),
        (1, ok(pem(ASK.certificate())), "not a root with its intermediate"),
        (2, ok(ASK.revocation_list(&[], 0..2_400_000_000)), "the root did not sign"),
        (2, ok(ARK.revocation_list(&[], 0..1)), "stale"),
    ];
    for (position, reply, message) in cases {
        let folder = tempfile::tempdir().unwrap();
        let server = Server::start([&good_replies(&leaf)[..position], &[reply]].concat());
        assert_error(server.client.clone().cache(folder.path().into()).fetch(&bare(&leaf)), message);
        assert_eq!(fs::read_dir(folder.path().join("v1")).map_or(0, Iterator::count), position);
    }
}

#[test]
fn nothing_is_asked_without_a_chip_id_or_a_usable_url() {
    let server = Server::start(vec![]);
    let mut leaf = Leaf::new();
    leaf.report.chip_id = [0; 64];
    assert_error(server.client.fetch(&bare(&leaf)), "masked the chip id");
    for url in ["", "localhost", "file:///tmp", "http://127.0.0.1/?a=b"] {
        assert_error(Client::new(url), "is not an http");
    }
}
