//! `image sign` with signatures that OpenSSL makes of the exported bytes.

use crate::harness::signing::Owner;
use igvm_images::Plan;
use p384::ecdsa::Signature;

const PUBLIC: &str = "--key id.pub --author-key author.pub";
const SIGNATURES: &str = "--signature block.sig --author-signature key.sig";

fn export_and_sign(owner: &Owner, arguments: &str) {
    owner.sign(&format!("{arguments} {PUBLIC} --export-block block --export-id-key key")).exits(0);
    owner.shell("openssl dgst -sha384 -sign id.pem -out block.sig block").exits(0);
    owner.shell("openssl dgst -sha384 -sign author.pem -out key.sig key").exits(0);
}

/// Its digest depends on the signer.
#[test]
fn an_image_with_a_tpm_gets_the_digest_that_keys_on_disk_give_it() {
    let owner = Owner::new();
    owner.0.nsvsm(&["image", "build", "tpm", "-o", "tpm.igvm"]).exits(0);
    let image = format!("tpm.igvm --svn 2 --image-id {}", "01".repeat(16));
    export_and_sign(&owner, &image);
    owner.sign(&format!("{image} {PUBLIC} {SIGNATURES} -o elsewhere")).exits(0);
    owner.sign(&format!("{image} --key id.pem --author-key author.pem -o here")).exits(0);
    let [elsewhere, here, unsigned] =
        ["elsewhere", "here", "tpm.igvm"].map(|name| Plan::from_igvm(&owner.0.read(name)).unwrap());
    assert_eq!(elsewhere.identity().unwrap().block, here.identity().unwrap().block);
    assert_ne!(elsewhere.measure(), unsigned.measure());
    owner.0.nsvsm(&["image", "check", "elsewhere"]).exits(0).prints("the ID block is for this image");
}

#[test]
fn a_signature_and_a_public_key_may_be_in_any_form_that_a_key_service_gives() {
    let owner = Owner::new();
    export_and_sign(&owner, "tiny.igvm");
    owner.0.write("raw", Signature::from_der(&owner.0.read("block.sig")).unwrap().to_bytes());
    owner.shell("openssl pkey -pubin -in id.pub -outform DER -out id.der").exits(0);
    owner.sign("tiny.igvm --key id.pub --signature block.sig -o expected").exits(0);
    for form in [
        "cat raw",
        "base64 block.sig | sed 's/$/\\r/'",
        "basenc --base64url -w0 raw | sed 's/.*/\"&\"/'",
        "base64 block.sig | iconv -t UTF-16",
        "od -An -v -tx1 raw",
    ] {
        owner.sign(&format!("tiny.igvm --key id.der --signature <({form}) -o signed")).exits(0);
        assert!(owner.0.read("signed") == owner.0.read("expected"), "{form}");
    }
    // The author's signature holds for whatever that ID key signs.
    owner
        .sign("tiny.igvm --svn 9 --key id.pem --author-key author.pub --author-signature key.sig -o next")
        .exits(0);
    owner.0.nsvsm(&["image", "check", "next"]).prints("the ID block is signed by");
}

#[test]
fn a_signature_that_does_not_fit_writes_nothing() {
    let owner = Owner::new();
    export_and_sign(&owner, "tiny.igvm");
    owner.make_key("small", "P-256");
    owner
        .shell("openssl dgst -sha256 -sign id.pem -out sha256.sig block; head -c 50 block.sig >cut")
        .exits(0);
    let wrong = "the ID key's signature does not verify";
    for (options, reason) in [
        ("--key id.pub --signature block.sig --svn 1", wrong),
        ("--key id.pub --signature sha256.sig", wrong),
        ("--key author.pub --signature block.sig", wrong),
        ("--key id.pem --signature key.sig", wrong),
        (
            "--key id.pem --author-key author.pub --author-signature block.sig",
            "the author key's signature does not",
        ),
        ("--key id.pub --signature cut", "cannot use cut: it is not an ECDSA signature"),
        ("--key id.pub --signature /dev/null", "it is not an ECDSA signature"),
        ("--key small.pub --signature block.sig", "P-384"),
        ("--key <(cat id.pub author.pub) --signature block.sig", "several keys"),
        ("--key id.pub", "sign the bytes of --export-block elsewhere, and give --signature"),
        ("--key id.pem --author-key author.pub", "--export-id-key elsewhere, and give --author-signature"),
        ("--key id.pub --export-block block", "cannot be used with"),
        ("--key id.pem --policy 0x30000", "--policy is for a plain OVMF"),
        ("--key id.pem --vcpus 2", "--vcpus is for a plain OVMF"),
    ] {
        owner.refuses(options, reason);
    }
}
