//! `image sign` with keys in SoftHSM.

use crate::harness::signing::{MODULE, Owner, PIN, uri};
use igvm_images::{Identity, Plan};

fn identity(owner: &Owner, file: &str) -> Identity {
    Plan::from_igvm(&owner.0.read(file)).unwrap().identity().unwrap()
}

#[test]
fn a_key_is_found_by_any_of_its_names_and_the_pin_comes_from_any_of_its_places() {
    let owner = Owner::with_token();
    owner.sign("tiny.igvm --key id.pem -o expected").exits(0);
    let expected = identity(&owner, "expected");
    let signs = |before: &str, uri: &str| {
        owner.shell(&format!("{before} \"$NSVSM\" image sign tiny.igvm --key '{uri}' -o signed")).exits(0);
        let signed = identity(&owner, "signed");
        assert_eq!((signed.verify(), signed.id_key_digest()), (Ok(()), expected.id_key_digest()), "{uri}");
    };
    let in_file = format!("pkcs11:object=id?{MODULE}&pin-source=pin");
    let as_p11tool_lists =
        "model=SoftHSM%20v2;manufacturer=SoftHSM%20project;token=release;id=%01;type=private";
    signs("", &format!("pkcs11:{as_p11tool_lists}?{MODULE}&pin-value=s3cret%3bpin"));
    signs(
        &format!("NSVSM_PKCS11_PIN='{PIN}'"),
        &format!("PKCS11:library-manufacturer=SoftHSM;id=%01;{MODULE}"),
    );
    signs("cat pin |", &format!("pkcs11:object=id?{MODULE}&pin-source=file:///dev/stdin"));
    signs("NSVSM_PKCS11_PIN=other", &in_file);
    let windows = format!("\u{feff}{PIN}\r\n");
    for saved in [PIN.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), Vec::from(windows)]
    {
        owner.0.write("pin", saved);
        signs("", &in_file);
    }
}

#[test]
fn a_terminal_is_asked_once_for_two_keys_and_does_not_show_the_pin() {
    let owner = Owner::with_token();
    let keys = format!("--key 'pkcs11:object=id?{MODULE}' --author-key 'pkcs11:object=author?{MODULE}'");
    owner.0.write("job", format!("tty >terminal; \"$NSVSM\" image sign tiny.igvm {keys} -o signed"));
    let typist = "until [ -s terminal ] && stty -aF \"$(cat terminal)\" | grep -qw -- -echo; do sleep 0.1; done; cat pin";
    owner.0.write("typist", typist);
    let run = owner.shell("timeout 60 sh typist | timeout 60 script -qec 'sh job' /dev/null").exits(0);
    assert_eq!(run.stdout.trim(), "PIN of token=release:");
    assert!(identity(&owner, "signed").has_author_key);
}

#[test]
fn each_mistake_is_named_and_no_message_has_the_pin() {
    let owner = Owner::with_token();
    owner.make_key("small", "P-256");
    owner.import("release", "small", "03");
    owner.make_token("the other");
    owner.0.write("empty", "\n");
    owner.0.write("spaced", "s3cret \n");
    owner.0.write("lines", "s3cret\nmore\n");
    let right = format!("{MODULE}&pin-value=s3cret%3Bpin");
    let key = format!("pkcs11:token=release;object=id?{MODULE}");
    for (uri, reason) in [
        (
            format!("pkcs11:token=none?{right}"),
            "no token matches the URI. The module has token=release;serial=",
        ),
        (format!("pkcs11:token=release;serial=0?{right}"), ", token=the%20other;serial="),
        (format!("pkcs11:object=id?{right}"), "several tokens match the URI: token=release;serial="),
        (
            format!("pkcs11:token=release;object=none?{right}"),
            "It has object=author;id=%02, object=id;id=%01, ",
        ),
        (format!("pkcs11:token=release;object=id;id=%02?{right}"), "no private key in token=release matches"),
        (format!("pkcs11:token=the%20other?{right}"), "It has none"),
        (format!("pkcs11:token=release?{right}"), "several private keys in token=release match"),
        (format!("pkcs11:token=release;object=small?{right}"), "object=small;id=%03 is not a P-384 key"),
        (format!("pkcs11:object=id;type=cert?{right}"), "type must be private"),
        (format!("{key}&pin-value=s3cret"), "the PIN is wrong for token=release. It was tried once"),
        (format!("{key}&pin-source=empty"), "is empty, and was not tried"),
        (format!("{key}&pin-source=lines"), "it has more than one line"),
        (format!("{key}&pin-source=spaced"), "starts or ends with a space"),
        (format!("{key}&pin-source=s3cret"), "cannot read the URI's pin-source"),
        (format!("{key}&pin-source=pin&pin-value=s3cret"), "both pin-source and pin-value"),
        (format!("{key}&pin-value=1&s3cret"), "not of the form name=value"),
        (format!("{key}&pin-value=1&s3cret=2"), "an unknown attribute"),
        (format!("{key}&pin-value=s3cret%"), "lacks its two hex digits"),
        (format!("{key};pin-value=s3cret"), "with & after it"),
        (format!("{key}&objekt=id"), "an unknown attribute, objekt"),
        (format!("{key}&object=id"), "has object twice"),
        (key.clone(), "no terminal to ask for the PIN: set NSVSM_PKCS11_PIN"),
        ("pkcs#11:object=id?pin-value=s3cret".into(), "starts with pkcs11:"),
        ("pkcs11:?module-path=/none.so&pin-value=s3cret".into(), "/none.so: cannot open"),
        ("pkcs11:?module-path=here.so".into(), "must be absolute"),
        ("pkcs11:?module-name=softhsm2".into(), "give module-path"),
    ] {
        let run = owner.refuses(&format!("--key '{uri}'"), reason);
        assert!(!run.stderr.contains("s3cret"), "{run:?}");
    }
    owner.refuses(
        &format!("--key id.pem --author-key {}", uri("none")),
        "cannot use --author-key: no private key",
    );
    owner.refuses(&format!("--key {} --signature pin", uri("id")), "goes with a public key");
}

#[test]
fn a_private_key_without_its_own_public_key_signs_nothing() {
    let owner = Owner::with_token();
    let import = |label, id| {
        let object = format!("--token release --label {label} --id {id} --force --no-public-key");
        owner.shell(&format!("softhsm2-util --import author.pem {object} --pin '{PIN}'")).exits(0);
        format!("--key {}", uri(label))
    };
    owner.refuses(&import("alone", "07"), "no public key for object=alone;id=%07");
    owner.refuses(&import("stranger", "01"), "the ID key's signature does not verify");
}
