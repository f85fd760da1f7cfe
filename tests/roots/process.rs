//! What runs, and as whom.

use super::make::{Layout, file, layer, symlink};
use super::read::build;
use crate::harness::assert_contains;
use container_root::{Built, Overrides};
use serde_json::{Value, json};

fn image(config: Value) -> Built {
    let files = layer(&[
        symlink("etc/passwd", "/accounts"),
        file("accounts", "# comment\nroot:x:0:0::/root:/bin/sh\nbroken\napp:x:1000:100::/home/app:/bin/sh\n"),
        file("etc/group", "users:x:100:\nvideo:x:44:other,app\naudio:x:29:apple\n"),
    ]);
    let layout = Layout::new();
    layout.offer(&[("app", &layout.image(&[files], json!({ "config": config }), <[u8]>::to_vec))]);
    build(layout.path()).built
}

#[test]
fn arguments_replace_the_command_and_an_entry_point_drops_it() {
    let built = image(json!({ "Entrypoint": ["entry", "-x"], "Cmd": ["command"], "Env": null }));
    let args = |entrypoint: Option<&str>, args: &[&str]| {
        let args = args.iter().map(|&word| word.into()).collect();
        let overrides = Overrides { entrypoint: entrypoint.map(Into::into), args, ..Overrides::default() };
        built.process(&overrides).map_or_else(|error| error.to_string(), |process| process.args.join(" "))
    };
    assert_eq!(args(None, &[]), "entry -x command");
    assert_eq!(args(None, &["a", "b"]), "entry -x a b");
    assert_eq!(args(Some("other"), &[]), "other");
    assert_eq!(args(Some(""), &["a"]), "a");
    assert_contains(&args(Some(""), &[]), "there is no program to run");
}

#[test]
fn users_and_groups_are_the_images_own() {
    let built = image(json!({ "Cmd": ["sh"], "User": "app" }));
    let process = |user: &str| built.process(&Overrides { user: Some(user.into()), ..Overrides::default() });
    for (user, wanted) in [
        ("", "1000 100 {44, 100} /home/app"),
        ("1000", "1000 100 {44, 100} /home/app"),
        ("app:audio", "1000 29 {29} /home/app"),
        ("root:root", "0 0 {0} /root"),
        ("7", "7 0 {0} /"),
        ("7:8", "7 8 {8} /"),
    ] {
        let container_abi::Process { user, env, .. } = process(user).unwrap();
        assert_eq!(format!("{} {} {:?} {}", user.uid, user.gid, user.groups, env["HOME"]), wanted);
    }
    assert_contains(
        &process("nobody").unwrap_err().to_string(),
        "\"nobody\" is not in the image's /etc/passwd",
    );
    assert_contains(
        &process("app:staff").unwrap_err().to_string(),
        "\"staff\" is not in the image's /etc/group",
    );
}

#[test]
fn variables_the_working_directory_and_the_stop_signal_follow_docker() {
    let built = image(json!({ "Cmd": ["sh"], "Env": ["A=1", "B=2=3", "HOME=/h"], "WorkingDir": "w" }));
    let process =
        built.process(&Overrides { env: vec![("A".into(), "4".into())], ..Overrides::default() }).unwrap();
    let path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    assert_eq!(json!(process.env), json!({ "A": "4", "B": "2=3", "HOME": "/h", "PATH": path }));
    assert_eq!((&process.workdir[..], process.stop_signal), ("/w", 15));
    let relative = built.process(&Overrides { workdir: Some("w".into()), ..Overrides::default() });
    assert_contains(&relative.unwrap_err().to_string(), "not an absolute path");

    for (name, number) in [
        ("SIGQUIT", Some(3)),
        ("winch", Some(28)),
        ("9", Some(9)),
        ("SIGRTMIN+3", Some(37)),
        ("65", None),
        ("SIGH", None),
    ] {
        let process = image(json!({ "Cmd": ["sh"], "StopSignal": name })).process(&Overrides::default());
        assert_eq!(process.ok().map(|process| process.stop_signal), number, "{name}");
    }
}
