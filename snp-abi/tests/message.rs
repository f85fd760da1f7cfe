use snp_abi::message::{MAX_PAYLOAD, Message, MessageError, MessageType};
use zerocopy::IntoBytes;

const KEY: [u8; 32] = [7; 32];

fn sealed() -> Message {
    let mut message = Message::default();
    message.seal(&KEY, 1, 3, MessageType::REPORT_REQUEST, b"payload").unwrap();
    message
}

#[test]
fn opens_only_under_its_key() {
    assert_ne!(&sealed().payload[..7], b"payload");
    assert_eq!(sealed().open(&KEY), Ok(&b"payload"[..]));
    assert_eq!(sealed().open(&[8; 32]), Err(MessageError::BadTag));
}

#[test]
fn any_changed_byte_is_refused() {
    let unused_half_of_tag = 16..32;
    for index in (0..sealed().used_bytes().len()).filter(|index| !unused_half_of_tag.contains(index)) {
        let mut message = sealed();
        message.as_mut_bytes()[index] ^= 0x80;
        assert!(message.open(&KEY).is_err(), "byte {index}");
    }
}

#[test]
fn a_payload_must_fit_the_page() {
    let result = sealed().seal(&KEY, 0, 1, MessageType::KEY_REQUEST, &[0; MAX_PAYLOAD + 1]);
    assert_eq!(result, Err(MessageError::Malformed));
}
