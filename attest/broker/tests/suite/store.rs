//! The broker's folder.

use crate::guest::Guest;
use crate::rig::{Rig, SECRET, assert_error, name};
use base64::prelude::{BASE64_STANDARD, Engine};
use broker::{Keys, Store, Vault};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

const DB: &str = "secrets/default+secret+db.json";

#[test]
fn only_its_owner_can_read_it() {
    let rig = Rig::start();
    for (path, mode) in
        [("", 0o700), ("secrets", 0o700), ("keys.json", 0o600), (DB, 0o600), ("audit.log", 0o600)]
    {
        assert_eq!(fs::metadata(rig.path(path)).unwrap().mode() & 0o777, mode, "{path}");
    }
    fs::set_permissions(rig.path(""), Permissions::from_mode(0o750)).unwrap();
    assert_error(Store::open(&rig.path("")), "other users can enter it");
}

#[test]
fn nothing_is_replaced_unasked() {
    let rig = Rig::start();
    let policy = Guest::new().policy();
    let add = |entry, policy: &str, secret: &[u8]| {
        rig.store.add(&name(entry), policy.as_bytes(), Some(secret), false)
    };
    assert_error(add("default/secret/db", &policy, b"new"), "already");
    assert_error(add("empty", &policy, b""), "from 1 byte");
    assert_error(add("lax", &(policy + "any_host_data = true"), b"x"), "cannot guard a secret");
    assert_error(Store::create(&rig.path(""), &Keys::generate(&[]).unwrap()), "holds a broker already");
    assert_error(Store::create(&rig.path("secrets"), &Keys::generate(&[]).unwrap()), "not empty");
    assert_eq!(rig.store.names().unwrap(), [name("default/secret/db")]);
    assert_eq!(rig.store.keys().unwrap().hash().unwrap(), rig.key);
    assert_eq!(rig.fetch("db", &Guest::new()).unwrap(), SECRET);
}

#[test]
fn an_entry_of_version_1_opens_and_a_damaged_one_is_not_quoted() {
    let rig = Rig::start();
    let policy = BASE64_STANDARD.encode(Guest::new().policy());
    let entry = format!(r#"{{ "version": 1, "policy": "{policy}", "secret": "aHVudGVyMg==" }}"#);
    fs::write(rig.path(DB), &entry).unwrap();
    assert_eq!(rig.fetch("db", &Guest::new()).unwrap(), "hunter2");
    for (text, reason) in [
        (entry.replace(": 1", ": 2"), "it has version 2, which needs a newer nsvsm"),
        (entry.replace(r#""secret": "#, r#""secret": 0, "#), "it is damaged"),
        (r#""aHVudGVyMg==""#.into(), "it is damaged"),
        (entry.replace("==", "!"), "its base64 is damaged"),
    ] {
        fs::write(rig.path(DB), text).unwrap();
        let error = rig.store.entry(&name("db")).err().unwrap();
        assert_eq!(format!("{error:#}"), format!("cannot read the entry db: {reason}"));
        assert_error(rig.fetch("db", &Guest::new()), "it has failed");
    }
}
