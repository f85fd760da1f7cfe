//! What SoftHSM has signed, before the emulator's AMD-SP and beside sev-snp-measure's `snp-create-id-block`.

use crate::harness::signing::{Owner, uri};
use crate::harness::{Finished, outside_tool, terminating_image};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use igvm_images::Plan;
use snp_abi::id_block::IdAuth;
use snp_abi::termination::Termination;
use vm::Parts;
use zerocopy::FromBytes;

/// The firmware's first instructions ask for that.
const RAN: &str = "asked to be terminated";

fn launch(owner: &Owner, options: &str, properties: &str) -> Finished {
    owner.shell(&format!(
        "timeout -s KILL 300 \"$NSVSM\" qemu -cpu EPYC-Milan -m 512M -nographic -nic none {options} \
         -machine q35,confidential-guest-support=sev0 \
         -object sev-snp-guest,id=sev0,cbitpos=51,reduced-phys-bits=1,{properties}"
    ))
}

/// The output of `snp-create-id-block` for the digest that `measure` prints in base64.
fn their_block(owner: &Owner, measure: &str) -> String {
    let line =
        format!("snp-create-id-block --measurement \"$({measure})\" --idkey id.pem --authorkey author.pem");
    owner.shell(&line).exits(0).stdout
}

fn decoded(text: &str, label: &str) -> Vec<u8> {
    let value = text.split([',', '\n']).find_map(|part| part.strip_prefix(label));
    STANDARD.decode(value.unwrap_or_else(|| panic!("no {label} in {text}"))).unwrap()
}

#[test]
fn an_image_signed_through_softhsm_launches() {
    let Some(_) = outside_tool("snp-create-id-block") else { return };
    let owner = Owner::with_token();
    owner.sign(&format!("tiny.igvm --key {} --author-key {} -o signed", uri("id"), uri("author"))).exits(0);
    launch(&owner, "", "igvm-file=signed").exits(1).complains(RAN);

    let mut plan = Plan::from_igvm(&owner.0.read("signed")).unwrap();
    let theirs = their_block(&owner, &format!("echo {}", STANDARD.encode(plan.measure())));
    let identity = plan.identity().unwrap();
    assert_eq!(decoded(&theirs, "id_key_hash: "), identity.id_key_digest());
    assert_eq!(decoded(&theirs, "author_key: "), identity.author_key_digest().unwrap());

    plan.id_block.as_mut().unwrap().guest_svn += 1;
    owner.0.write("changed", plan.to_igvm().unwrap());
    launch(&owner, "", "igvm-file=changed").exits(1).complains("signature does not match");
}

/// OVMF, with a jump from its reset vector to the code of a tiny image.
fn terminating_ovmf() -> Vec<u8> {
    let tiny = Plan::from_igvm(&terminating_image(Termination::GENERAL)).unwrap();
    let mut ovmf = Parts::open().unwrap().ovmf().unwrap();
    let segment = ovmf.last_chunk_mut::<0x10000>().unwrap();
    segment[..0x1000].copy_from_slice(tiny.pages[0].contents());
    segment[0xfff0..][..3].copy_from_slice(b"\xe9\x0d\x00"); // jmp 0
    ovmf
}

#[test]
fn a_plain_ovmf_gets_the_block_of_snp_create_id_block_and_launches_with_it() {
    let Some(_) = outside_tool("snp-create-id-block") else { return };
    let owner = Owner::with_token();
    owner.0.write("OVMF.fd", terminating_ovmf());
    let machine = "--vcpus 2 --vcpu-type EPYC-Milan";
    let keys = format!("--key {} --author-key {}", uri("id"), uri("author"));
    let ours = owner.sign(&format!("OVMF.fd {machine} {keys} -o -")).exits(0).stdout;
    let measure = format!("sev-snp-measure --mode snp --ovmf OVMF.fd {machine} --output-format base64");
    let theirs = their_block(&owner, &measure);
    assert_eq!(decoded(&ours, "id-block="), decoded(&theirs, "id-block="));
    // ECDSA's signatures are random.
    let [our_keys, their_keys] = [&ours, &theirs].map(|text| IdAuth {
        id_block_signature: Default::default(),
        id_key_signature: Default::default(),
        ..IdAuth::read_from_bytes(&decoded(text, "id-auth=")).unwrap()
    });
    assert_eq!(our_keys, their_keys);
    assert!(ours.ends_with(",author-key-enabled=on\n"));

    owner.sign(&format!("OVMF.fd {machine} {keys} --policy 0xb0000 -o properties")).exits(0);
    assert!(owner.0.text("properties").starts_with("policy=0xb0000,"));
    launch(&owner, "-bios OVMF.fd -smp 2", "$(cat properties)").exits(1).complains(RAN);
    let signed_digest = hex::encode(&decoded(&ours, "id-block=")[..48]);
    launch(&owner, "-bios OVMF.fd -smp 1", "$(cat properties)").exits(1).complains(&signed_digest);
}
