//! `nsvsm broker`, and the options for secrets.

use super::guest::{CHIP, Guest};
use crate::harness::running::Running;
use crate::harness::{Finished, Folder, NSVSM, outside_tool};
use broker::{Store, Vault};
use container_abi::Statement;
use std::collections::HashMap;
use std::fs;
use tokio::net::TcpStream;
use wire::kbs::Client;

fn nsvsm(folder: &Folder, line: &str) -> Finished {
    folder.nsvsm(&Vec::from_iter(line.split(' ')))
}

/// Has the broker `vault`, whose `db` is the file `old`.
fn folder_with_broker() -> Folder {
    let folder = Folder::new();
    folder.write("policy.toml", Guest::new().policy());
    folder.write("old", b"\xef\xbb\xbfold\0secret\r\n");
    nsvsm(&folder, "broker init vault").exits(0).prints("--broker-key vault/broker.pem");
    nsvsm(&folder, "broker add vault db old --policy policy.toml").exits(0);
    folder
}

fn stored(folder: &Folder, name: &str) -> Option<Vec<u8>> {
    Store::open(&folder.path("vault")).unwrap().entry(&name.parse().unwrap()).unwrap()?.secret
}

#[test]
fn a_served_secret_has_its_files_exact_bytes_and_can_change_while_it_is_served() {
    let folder = folder_with_broker();
    folder.write("root.pem", CHIP.root_pem());
    let (_broker, port) = Running::server(&folder, "broker serve vault --trust-root root.pem");
    let key = wire::tls::key_hash(&folder.read("vault/broker.pem")).unwrap();
    let fetch = || {
        wire::block_on(async {
            let client = Client::connect(TcpStream::connect(("127.0.0.1", port)).await?, &key).await?;
            let attest = |binding| Ok(Guest::new().attest(Statement::Key(binding)));
            client.introduce(None, attest).await?.secret(&"db".parse().unwrap()).await
        })
    };
    assert_eq!(fetch().unwrap(), folder.read("old"));
    folder.write("new", "new");
    nsvsm(&folder, "broker add vault db new --policy policy.toml").exits(2).complains("--replace");
    nsvsm(&folder, "broker add vault db new --policy policy.toml --replace").exits(0);
    assert_eq!(fetch().unwrap(), b"new");
    nsvsm(&folder, "broker add vault a/b/c --verify-only --policy policy.toml").exits(0);
    assert_eq!(
        nsvsm(&folder, "broker list vault").stdout,
        "a/b/c\tpolicy alone\ndefault/secret/db\tsecret\n"
    );
    nsvsm(&folder, "broker remove vault db").exits(0);
    assert!(fetch().is_err());
    nsvsm(&folder, &format!("broker serve vault --listen {port}")).exits(1).complains("cannot listen at");
}

#[test]
fn a_kill_at_any_system_call_of_add_leaves_the_old_secret_or_the_new() {
    let Some(strace) = outside_tool("strace") else { return };
    let folder = folder_with_broker();
    folder.write("new", "new");
    nsvsm(&folder, "broker add vault other new --policy policy.toml").exits(0);
    let replace = |options: &[&str]| {
        let add = [NSVSM, "broker", "add", "vault", "db", "new", "--policy", "policy.toml", "--replace"];
        folder.run(&strace, &[&["-o", "trace"], options, &add].concat())
    };
    replace(&[]).exits(0);
    let trace = folder.text("trace");
    let store = Store::open(&folder.path("vault")).unwrap();
    let mut counts = HashMap::<_, u32>::new();
    let mut outcomes = Vec::new();
    let mut has_begun = false;
    for (call, arguments) in trace.lines().filter_map(|line| line.split_once('(')) {
        let count = counts.entry(call).or_default();
        *count += 1;
        has_begun |= call != "execve" && arguments.contains("vault");
        // The calls for memory differ from run to run, and change no file.
        if has_begun && !["brk", "mmap", "munmap"].contains(&call) {
            store.add(&"db".parse().unwrap(), &folder.read("policy.toml"), Some(b"old"), true).unwrap();
            assert_eq!(fs::read_dir(folder.path("vault/secrets")).unwrap().count(), 2, "a copy is left");
            let killed = replace(&["-e", &format!("inject={call}:signal=KILL:when={count}")]);
            assert_eq!(killed.status, None, "{call} {count}");
            assert_eq!(stored(&folder, "other").unwrap(), b"new");
            outcomes.push(stored(&folder, "db").unwrap());
        }
    }
    outcomes.dedup();
    assert_eq!(outcomes, [b"old", b"new"]);
}

#[test]
fn a_mistake_with_a_secret_is_named_before_an_app_is_built() {
    let folder = folder_with_broker();
    fs::create_dir(folder.path("tree")).unwrap();
    folder.write("tree/password", "x");
    fs::create_dir(folder.path("app")).unwrap();
    folder.write("app/policy.toml", folder.read("vault/broker.pem"));
    folder.write("empty", "");
    folder.write("lax.toml", Guest::new().policy() + "allow_debug = true");
    for (line, reason) in [
        ("broker init vault", "holds a broker already"),
        ("broker init tree", "it is not empty"),
        ("broker add tree db old --policy policy.toml", "not a folder that `nsvsm broker init` made"),
        ("broker add vault new empty --policy policy.toml", "it is empty"),
        ("broker add vault new old --policy lax.toml", "`allow_debug`"),
        ("broker add vault new --policy policy.toml", "<FILE>"),
        ("broker add vault ../new old --policy policy.toml", "a secret's name is"),
        ("broker remove vault new", "it has no new"),
        ("container build tree -o app --secret db=old", "an app holds no secret"),
        ("container build tree -o app --secret db", "needs --broker-key"),
        ("container build tree -o app --secret db --broker-key old", "a broker has one"),
        ("run tree --secret db=tree/password", "it lies inside the source"),
        ("run tree --secret db=old --stdin", "add --allow-stdin"),
        ("run tree --secret db=- --stdin --allow-stdin", "cannot be -"),
        ("run tree --secret db=old --secret other", "needs a file too"),
        ("run tree --secret db=old --secret default/secret/db=old", "given twice"),
        ("run tree --secret db=old --broker-key vault", "one broker"),
        ("run tree --secret db=old --broker localhost:1", "one broker"),
        ("run tree --secret db=old --out vault", "is a broker's"),
        (
            "container build . -o ../app --secret db --broker-key vault/broker.pem",
            "it lies inside the source",
        ),
        ("run . --secret db --broker-key vault", "it lies inside the source"),
        ("container build tree -o app --secret db --broker-key app/policy.toml", "would overwrite an input"),
        ("run tree -o app --secret db=app/policy.toml", "would overwrite an input"),
        ("attest policy --from policy.toml --format corim -o policy.toml", "would overwrite an input"),
        ("run tree --secret db=missing", "cannot read missing"),
    ] {
        nsvsm(&folder, line).exits(2).complains(reason);
    }
    assert_eq!(stored(&folder, "db").unwrap(), folder.read("old"));
}
