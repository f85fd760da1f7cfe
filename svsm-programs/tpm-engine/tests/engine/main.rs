//! The engine's own ELF file, run without a VM.

#[allow(unsafe_code)]
mod sys;
mod tpm;

use libc::{SIGILL, SIGSEGV};
use sha2::{Digest, Sha256};
use snp_abi::program::{BASE, MAX_STATE, Operation};
use snp_abi::tpm::{EndorsementManifest, MAX_COMMAND, QUOTING_KEY};
use tpm::*;
use zerocopy::IntoBytes;

const INDEX: u32 = 0x0100_0000;
const FAILED_TRIES: u32 = 0x20e;
const TPM_RC_FAILURE: u32 = 0x101;

fn endorsement_key(tpm: &mut Tpm) -> Vec<u8> {
    let (handle, public) = tpm.create_primary(ENDORSEMENT, EndorsementManifest::new([0; 256]).as_bytes());
    tpm.ask(FLUSH_CONTEXT, &handle.to_be_bytes());
    let modulus = *public.last_chunk().unwrap();
    assert_eq!(public, EndorsementManifest::new(modulus).as_bytes());
    modulus.to_vec()
}

fn extend() -> Vec<u8> {
    command(PCR_EXTEND, &[0], Some(b""), &[&[0, 0, 0, 1, 0, 0x0b][..], &[7; 32]].concat())
}

fn write(data: &[u8]) -> Vec<u8> {
    command(NV_WRITE, &[OWNER, INDEX], Some(b""), &[sized(data), vec![0, 0]].concat())
}

#[test]
fn a_new_tpm_has_one_bank_and_passes_its_self_test() {
    let mut tpm = Tpm::boot(&[]);
    let banks = tpm.capability(5, 0, 1);
    let allocated = Vec::from_iter(banks.chunks(6).filter(|bank| bank[3..] != [0; 3]));
    assert_eq!(allocated, [[0, 0x0b, 3, 0xff, 0xff, 0xff]]);
    assert_eq!([FAILED_TRIES, 0x20f, 0x210].map(|property| tpm.property(property)), [0, 32, 600]);
    tpm.ask(SELF_TEST, &[1]);

    tpm.state.clear();
    tpm.send(&extend()).unwrap();
    assert_eq!(tpm.pcr(), Sha256::digest([[0; 32], [7; 32]].concat())[..]);
    tpm.milliseconds = 61_000;
    assert_eq!(tpm.ask(READ_CLOCK, &[])[..8], 61_000u64.to_be_bytes());
    assert!(tpm.state.is_empty(), "nothing lasting has changed");
}

#[test]
fn both_keys_are_those_of_create_primary_whatever_l1_does() {
    let mut tpm = Tpm::boot(&[]);
    let modulus = endorsement_key(&mut tpm);
    let (_, public) = tpm.create_primary(NULL, &QUOTING_KEY);
    while tpm.send(&create_primary(NULL, &QUOTING_KEY)).is_ok() {}
    tpm.order(HIERARCHY_CHANGE_AUTH, &[ENDORSEMENT], &sized(b"secret"));
    let objects = tpm.capability(1, 0x8000_0000, 8);

    tpm.state.clear();
    assert_eq!(tpm.key(Operation::ENDORSEMENT_KEY), modulus);
    let point = tpm.key(Operation::QUOTING_KEY);
    assert_eq!(public, [&QUOTING_KEY[..20], &sized(&point[..32]), &sized(&point[32..])].concat());
    assert!(tpm.state.is_empty());
    assert_eq!(tpm.capability(1, 0x8000_0000, 8), objects);

    tpm.ask(FLUSH_CONTEXT, &objects[..4]);
    tpm.order(CHANGE_EPS, &[PLATFORM], &[]);
    let changed = tpm.key(Operation::ENDORSEMENT_KEY);
    assert_ne!(changed, modulus);
    assert_eq!(changed, endorsement_key(&mut tpm));
}

#[test]
fn each_acknowledged_write_is_in_the_state() {
    let mut tpm = Tpm::boot(&[]);
    let modulus = tpm.key(Operation::ENDORSEMENT_KEY);
    tpm.send(&define_index(INDEX, 4, b"", b"")).unwrap();
    for data in [b"abcd", b"abcd", b"efgh"] {
        tpm.send(&write(data)).unwrap();
        tpm = Tpm::boot(&tpm.state);
        assert_eq!(tpm.order(NV_READ, &[OWNER, INDEX], &[0, 4, 0, 0])[6..10], *data);
    }
    assert_eq!(tpm.key(Operation::ENDORSEMENT_KEY), modulus);
    assert_ne!(Tpm::boot(&[]).key(Operation::ENDORSEMENT_KEY), modulus);
}

#[test]
fn a_wrong_password_is_counted_in_the_state_and_forgiven_in_time() {
    let mut tpm = Tpm::boot(&[]);
    tpm.send(&define_index(INDEX, 4, b"right", b"")).unwrap();
    tpm.send(&command(NV_READ, &[INDEX, INDEX], Some(b"wrong"), &[0, 4, 0, 0])).unwrap_err();
    // The stop without TPM2_Shutdown costs a second try.
    let mut tpm = Tpm::boot(&tpm.state);
    for (milliseconds, tries) in [(1, 2), (599_000, 2), (601_000, 1)] {
        tpm.milliseconds = milliseconds;
        assert_eq!(tpm.property(FAILED_TRIES), tries);
    }
}

#[test]
fn a_damaged_state_ends_the_program() {
    let state = Tpm::boot(&[]).state;
    let flipped = |place: usize| {
        let mut state = state.clone();
        state[place] ^= 1;
        state
    };
    let cut = (1..state.len()).step_by(97).map(|size| state[..size].to_vec());
    let others = [flipped(2), flipped(state.len() - 1), vec![0; state.len()], [&state[..], &[0]].concat()];
    for damaged in cut.chain(others) {
        assert_eq!(Tpm::start(&ENGINE, &damaged).err(), Some(SIGILL), "{damaged:02x?}");
    }
}

#[test]
fn a_failed_assertion_of_libtpms_is_failure_mode_and_stores_nothing() {
    let mut tpm = Tpm::boot(&[]);
    tpm.send(&define_index(INDEX, 4, b"", b"")).unwrap();
    // The index now claims to be a counter, but is too small for one.
    let public = [&INDEX.to_be_bytes()[..], &[0, 0x0b, 0, 6, 0, 6]].concat();
    let place = tpm.state.windows(public.len()).position(|bytes| bytes == public).unwrap();
    tpm.state[place + 9] |= 0x10;

    let mut tpm = Tpm::boot(&tpm.state);
    tpm.state.clear();
    assert_eq!(tpm.send(&command(NV_INCREMENT, &[OWNER, INDEX], Some(b""), &[])), Err(TPM_RC_FAILURE));
    assert_eq!(tpm.send(&extend()), Err(TPM_RC_FAILURE));
    assert!(tpm.ask(GET_TEST_RESULT, &[]).ends_with(&TPM_RC_FAILURE.to_be_bytes()));
    // In failure mode, this asks some TPMs to manufacture themselves again.
    tpm.ask(GET_CAPABILITY, &[0, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0, 0]);
    assert!(tpm.state.is_empty());
    assert_eq!(tpm.operate(Operation::QUOTING_KEY, &[]), Err(SIGILL));
}

#[test]
fn each_boot_is_a_reset() {
    for shutdown in [None, Some([0, 0]), Some([0, 1])] {
        let mut tpm = Tpm::boot(&[]);
        let first = tpm.key(Operation::QUOTING_KEY);
        tpm.send(&extend()).unwrap();
        if let Some(kind) = shutdown {
            tpm.ask(SHUTDOWN, &kind);
        }
        let [second, copy] = [(); 2].map(|()| {
            let mut tpm = Tpm::boot(&tpm.state);
            assert_eq!(tpm.pcr(), [0; 32]);
            // resetCount, restartCount, and whether the clock is safe.
            assert_eq!(tpm.ask(READ_CLOCK, &[])[16..], [0, 0, 0, 2, 0, 0, 0, 0, shutdown.is_some().into()]);
            tpm.key(Operation::QUOTING_KEY)
        });
        assert!(first != second && first != copy && second != copy);
    }
}

/// An empty index with the longest password and policy grows most on its way into the state. The rest of the TPM's
/// memory, less than 32 KiB, is kept for persistent keys.
#[test]
fn the_fullest_tpm_fits_the_mailbox() {
    const TPM_RC_NV_SPACE: u32 = 0x14b;
    let mut tpm = Tpm::boot(&[]);
    let refusal = (INDEX..).find_map(|index| tpm.send(&define_index(index, 0, &[1; 64], &[2; 64])).err());
    assert_eq!(refusal, Some(TPM_RC_NV_SPACE));
    let indexes = tpm.property(0x202);
    tpm.ask(SHUTDOWN, &[0, 1]);
    assert!((160 << 10..MAX_STATE - (32 << 10)).contains(&tpm.state.len()));
    assert_eq!(Tpm::boot(&tpm.state).property(0x202), indexes);
}

#[test]
fn every_curve_and_size_of_key_fits_the_heap_and_the_stack() {
    let mut tpm = Tpm::boot(&[]);
    let curves = tpm.capability(8, 0, 32);
    assert_eq!(curves.len(), 2 * 8);
    let on_curves = curves.chunks(2).map(|curve| [&QUOTING_KEY[..16], curve, &QUOTING_KEY[18..]].concat());
    // With RSASSA and SHA-256.
    let rsa = [1024u16, 3072].map(|bits| {
        [&[0, 1], &QUOTING_KEY[2..12], &[0, 0x14, 0, 0x0b], &bits.to_be_bytes()[..], &[0; 6]].concat()
    });
    for (place, template) in (0x8100_0000u32..).zip(on_curves.chain(rsa)) {
        let (key, _) = tpm.create_primary(OWNER, &template);
        tpm.order(EVICT_CONTROL, &[OWNER, key], &place.to_be_bytes());
        tpm.ask(FLUSH_CONTEXT, &key.to_be_bytes());
        let response = tpm.order(QUOTE, &[place], &[0, 0, 0, 0x10, 0, 0, 0, 0]);
        let (quote, signature) = response[6..response.len() - 5].split_at(response[5].into());
        let parameters = [&sized(&Sha256::digest(quote)), signature].concat();
        tpm.send(&command(VERIFY_SIGNATURE, &[place], None, &parameters)).unwrap();
    }
}

#[test]
fn fuzz_tpm() {
    let mut first = Tpm::boot(&[]);
    assert!(
        first.send(&[]).is_err() && first.send(&command(SELF_TEST, &[], None, &[0; MAX_COMMAND])).is_err()
    );
    fuzzing::scripts(100, 300, |choices| send_commands(Tpm::boot(&first.state), choices));
}

/// Each must get an answer, and the state must open afterwards.
fn send_commands(mut tpm: Tpm, choices: &fuzzing::Choices<'_>) -> u64 {
    let below = |limit| choices.index(limit);
    let (key, _) = tpm.create_primary(OWNER, &QUOTING_KEY);
    let handles = [OWNER, NULL, ENDORSEMENT, PLATFORM, INDEX, key, 0, 0x0200_0000];
    let valid = [
        define_index(INDEX, 4, b"", b""),
        write(b"abcd"),
        extend(),
        create_primary(NULL, &QUOTING_KEY),
        command(QUOTE, &[key], Some(b""), &[0, 0, 0, 0x10, 0, 0, 0, 1, 0, 0x0b, 3, 1, 0, 0]),
        command(GET_CAPABILITY, &[], None, &[0, 0, 0, 6, 0, 0, 1, 0, 0, 0, 0, 9]),
    ];
    let mut successes = 0;
    while !choices.is_spent() {
        let mut bytes = if below(4) == 0 {
            valid[below(valid.len())].clone()
        } else {
            let handles = Vec::from_iter((0..below(3)).map(|_| handles[below(handles.len())]));
            let mut parameters =
                Vec::from_iter((0..below(16)).map(|_| choices.pick(&[0, 0, 1, choices.byte()])));
            parameters
                .resize(choices.pick(&[parameters.len(), parameters.len(), below(MAX_COMMAND - 64)]), 0);
            command(0x11f + below(0x80) as u32, &handles, [None, Some(&b""[..])][below(2)], &parameters)
        };
        for _ in 0..below(3) {
            let place = below(bytes.len());
            bytes[place] ^= 1 << below(8);
        }
        let response = tpm.send(&bytes);
        assert_ne!(response, Err(TPM_RC_FAILURE), "{bytes:02x?}");
        successes += u64::from(response.is_ok());
    }
    Tpm::boot(&tpm.state);
    successes
}

#[test]
fn only_the_faulty_engine_reads_where_it_is_told() {
    const TPM_RC_COMMAND_CODE: u32 = 0x143;
    let read = |address: u64| command(0x2000_0001, &[], None, &address.to_be_bytes());
    assert_eq!(Tpm::boot(&[]).send(&read(BASE)), Err(TPM_RC_COMMAND_CODE));

    let elf = elf("faulty-engine");
    let mut tpm = Tpm::start(&elf, &[]).unwrap();
    assert_eq!(tpm.send(&read(BASE)).unwrap(), elf[snp_abi::PAGE_SIZE..][..32]);
    assert_eq!(tpm.pcr(), [0; 32]);
    assert_eq!(tpm.operate(Operation::REQUEST, &read(8)), Err(SIGSEGV));
}
