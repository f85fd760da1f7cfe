//! Guest requests from a tiny guest. It has no cryptography, so the test seals them with the key in its secrets page.

use crate::run::{Host, Run};
use conformance::Guest;
use conformance::layout::{FREE, SECRETS, shared};
use snp_abi::ghcb::{ExitCode, Field};
use snp_abi::message::{KeyRequest, KeyResponse, Message, MessageType, ReportRequest, ReportResponse};
use snp_abi::secrets::SecretsPage;
use snp_abi::{PAGE_SIZE, Vmpl};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};
use zerocopy::{FromBytes, IntoBytes};

/// The guest writes 1 there when it runs, and the test 2 when the requests are ready.
const HANDSHAKE: u64 = FREE;
const CERTIFICATES: u64 = FREE + 0x10_0000;

/// Of a request. Its response gets the next page.
fn place(index: usize) -> u64 {
    FREE + 0x1_0000 + index as u64 * 0x2000
}

pub fn read<T: FromBytes>(ram: &File, address: u64) -> T {
    let mut bytes = vec![0; size_of::<T>()];
    ram.read_exact_at(&mut bytes, address).unwrap();
    T::read_from_bytes(&bytes).ok().unwrap()
}

/// What the AMD-SP and the host gave a guest.
pub struct Answers {
    pub secrets: SecretsPage,
    pub reports: Vec<ReportResponse>,
    pub keys: Vec<KeyResponse>,
    /// The buffer of the first request for a report.
    pub certificates: Vec<u8>,
}

/// Has `guest` make these requests. The first is extended, and its certificates must take exactly `pages`.
pub fn ask(
    host: &Host,
    mut guest: Guest,
    pages: u64,
    reports: &[ReportRequest],
    keys: &[KeyRequest],
) -> Answers {
    let requests = reports.iter().map(|request| (MessageType::REPORT_REQUEST, request.as_bytes()));
    let requests = Vec::from_iter(
        requests.chain(keys.iter().map(|request| (MessageType::KEY_REQUEST, request.as_bytes()))),
    );
    guest.has_secrets = true;
    let program = &mut guest.programs[0];
    program.store(shared(HANDSHAKE), 1);
    program.await_value(shared(HANDSHAKE), 2);
    let pair = |index| [place(index), place(index) + 0x1000];
    // With too small a buffer, the guest learns the size and the request does not use up its sequence number.
    for (offered, error) in pages.checked_sub(1).map(|few| (few, 1 << 32)).into_iter().chain([(pages, 0u64)])
    {
        let buffer = [(Field::Rax, CERTIFICATES), (Field::Rbx, offered)];
        program.request(ExitCode::EXTENDED_GUEST_REQUEST, pair(0), &buffer);
        program.reply(Field::ExitInfo2).gives(error);
        if error != 0 {
            program.reply(Field::Rbx).gives(pages);
        }
    }
    for index in 1..requests.len() {
        program.request(ExitCode::GUEST_REQUEST, pair(index), &[]);
        program.reply(Field::ExitInfo2).gives(0u64);
    }

    let Run { ram, .. } = host.check_while(&guest.finishes_at(Vmpl::Vmpl0), |ram| {
        let start = Instant::now();
        while read::<u64>(ram, HANDSHAKE) == 0 && start.elapsed() < Duration::from_secs(120) {
            thread::sleep(Duration::from_millis(10));
        }
        let key = read::<SecretsPage>(ram, SECRETS).vmpck[0];
        for (index, (kind, payload)) in requests.iter().enumerate() {
            let mut message = Message::default();
            message.seal(&key, 0, 2 * index as u64 + 1, *kind, payload).unwrap();
            ram.write_all_at(message.as_bytes(), place(index)).unwrap();
        }
        ram.write_all_at(&[2], HANDSHAKE).unwrap();
    });
    let secrets: SecretsPage = read(&ram, SECRETS);
    let open = |index| read::<Message>(&ram, pair(index)[1]).open(&secrets.vmpck[0]).unwrap().to_vec();
    let mut certificates = vec![0; pages as usize * PAGE_SIZE];
    ram.read_exact_at(&mut certificates, CERTIFICATES).unwrap();
    Answers {
        reports: Vec::from_iter(
            (0..reports.len()).map(|index| FromBytes::read_from_bytes(&open(index)).unwrap()),
        ),
        keys: Vec::from_iter(
            (reports.len()..requests.len()).map(|index| FromBytes::read_from_bytes(&open(index)).unwrap()),
        ),
        secrets,
        certificates,
    }
}
