//! The ways to name an image, to pick one of several, and to get a damaged one.

use super::make::{Layout, digest, file, for_platform, gzip, layer, symlink};
use super::read::{build, refused};
use crate::harness::images::{self, Registry};
use crate::harness::{Folder, assert_contains};
use container_root::{Overrides, Source};
use serde_json::{Value, json};
use std::{fs, thread};

#[test]
fn all_transports_of_an_image_agree() {
    let folder = Folder::new();
    let archive = format!("oci-archive:{}", images::busybox().display());
    let wanted = build(&archive).built;
    assert_eq!(wanted.process(&Overrides::default()).unwrap().args, ["sh"]);
    let copy = |options: &[&str]| {
        folder.run("skopeo", &[&["--insecure-policy", "copy", &archive], options].concat())
    };
    copy(&["oci:layout:app"]).exits(0);
    copy(&["oci:zstd:app", "--dest-compress-format", "zstd"]).exits(0);
    copy(&["docker-archive:docker.tar:localhost/app:1"]).exits(0);
    folder.run("sh", &["-c", "gzip -1k docker.tar; mkfifo pipe"]).exits(0);
    let registry = Registry::start();
    let reference = registry.push(images::busybox(), "team/app:1");
    let digest = wanted.image.digest.clone().unwrap();
    let inspected = folder.run("skopeo", &["inspect", "--format", "{{.Digest}}", &archive]).exits(0);
    assert_eq!(inspected.stdout.trim(), digest);

    let here = folder.path("").display().to_string();
    for source in [
        images::busybox().display().to_string(),
        format!("{archive}:busybox"),
        format!("{here}layout"),
        format!("oci:{here}layout:app"),
        format!("docker://{reference}"),
        format!("{}/team/app@{digest}", registry.host),
        reference,
    ] {
        let built = build(&source).built;
        assert_eq!((built.root, &built.image), (wanted.root, &wanted.image), "{source}");
    }
    let pipe = folder.path("pipe");
    let saved = folder.read("docker.tar");
    let writer = thread::spawn(|| fs::write(pipe, saved).unwrap());
    for source in [
        format!("oci:{here}zstd"),
        format!("docker-archive:{here}docker.tar:app:1"),
        format!("{here}docker.tar.gz"),
        format!("docker-archive:{here}pipe"),
    ] {
        let built = build(&source).built;
        assert_eq!(built.root, wanted.root, "{source}");
        assert_eq!(
            built.process(&Overrides::default()).unwrap(),
            wanted.process(&Overrides::default()).unwrap()
        );
    }
    writer.join().unwrap();
    refused(format!("{}/team/app:2", registry.host), "404 Not Found, \"manifest unknown\"");
}

fn marked(layout: &Layout, name: &str, fields: Value) -> Value {
    layout.image(&[layer(&[file(name, "")])], fields, gzip)
}

#[test]
fn a_name_and_the_platform_pick_one_image() {
    let layout = Layout::new();
    let plain = marked(&layout, "plain", json!({}));
    let arm = marked(&layout, "arm", json!({ "architecture": "arm64" }));
    let mut attestation = marked(&layout, "attestation", json!({}));
    attestation["annotations"] = json!({ "vnd.docker.reference.type": "attestation-manifest" });
    let others = [attestation, for_platform(&arm, "linux/arm64")];
    let newer = for_platform(&marked(&layout, "newer", json!({})), "linux/amd64/v3");
    let all = layout.index(&[&others[..], &[newer, for_platform(&plain, "linux/amd64")]].concat());
    let deep = (0..8).fold(plain.clone(), |inner, _| layout.index(&[inner]));
    layout.offer(&[
        ("host.example/all:latest", &all),
        ("arm", &arm),
        ("others", &layout.index(&others)),
        ("deep", &deep),
    ]);
    let named = |name| format!("oci:{}:{name}", layout.path().display());
    for name in ["host.example/all:latest", "all:latest", "all"] {
        let root = build(named(name));
        assert_eq!(root.names(), "plain");
        assert_eq!(json!(root.built.image.digest), plain["digest"]);
        assert_eq!(json!(root.built.image.id), layout.document(&plain)["config"]["digest"]);
    }
    refused(layout.path(), "several images, so add :NAME; its names are: \"arm\", \"deep\"");
    refused(named("ll"), "no image named \"ll\"");
    refused(named("arm"), "the image is for \"linux/arm64\", and only linux/amd64 runs");
    refused(named("others"), "the image is for \"linux/arm64\", and only linux/amd64 runs");
    refused(named("deep"), "nested more than 8 deep");
}

#[test]
fn both_of_dockers_forms_are_read() {
    let layout = Layout::new();
    let repeated = layer(&[file("a", "a")]);
    let image = layout.image(&[repeated.clone(), repeated.clone()], json!({}), <[u8]>::to_vec);
    let config = fs::read(layout.blob_path(&layout.document(&image)["config"])).unwrap();
    let config_name = format!("{}.json", &digest(&config)[7..]);
    let saved =
        json!([{ "Config": config_name, "RepoTags": null, "Layers": ["1/layer.tar", "2/layer.tar"] }]);
    let old = |config: &[u8]| {
        let files = [
            file("1/layer.tar", &repeated),
            symlink("2/layer.tar", "../1/layer.tar"),
            file(&config_name, config),
        ];
        layout.0.write("old.tar", layer(&[&files[..], &[file("manifest.json", saved.to_string())]].concat()));
        layout.0.path("old.tar")
    };
    let from_old = build(old(&config)).built;
    assert_eq!(from_old.image, container_abi::Image { digest: None, id: Some(digest(&config)) });
    refused(old(&[&config[..], b" "].concat()), "the image's configuration: its digest is");

    layout.offer(&[("app", &image)]);
    layout.0.write("layout/manifest.json", saved.to_string());
    layout.0.run("tar", &["-czf", "new:1.tgz", "--force-local", "-C", "layout", "."]).exits(0);
    let from_new = build(format!("docker-archive:{}:app", layout.0.path("new:1.tgz").display())).built;
    assert_eq!((from_new.root, json!(from_new.image.digest)), (from_old.root, image["digest"].clone()));
}

#[test]
fn every_blob_and_every_diff_id_is_checked() {
    let layout = Layout::new();
    let image = marked(&layout, "a", json!({}));
    layout.offer(&[("app", &image)]);
    let manifest = layout.document(&image);
    for descriptor in [&image, &manifest["config"], &manifest["layers"][0]] {
        let path = layout.blob_path(descriptor);
        let sound = fs::read(&path).unwrap();
        let mut altered = sound.clone();
        altered[20] ^= 1;
        fs::write(&path, altered).unwrap();
        refused(layout.path(), &format!("and should be {}", descriptor["digest"].as_str().unwrap()));
        fs::write(&path, &sound[1..]).unwrap();
        refused(layout.path(), &format!("bytes and should have {}", sound.len()));
        fs::remove_file(&path).unwrap();
        refused(layout.path(), "is missing");
        fs::write(&path, sound).unwrap();
    }
    layout
        .0
        .run("sh", &["-c", "tar -c -C layout blobs | head -c 1540 >cut.tar; tar -cf files.tar tmp"])
        .exits(0);
    refused(layout.0.path("cut.tar"), "cut short");
    refused(layout.0.path("files.tar"), "it holds no image");
    for (diff_ids, cause) in [
        (json!([digest(b"")]), "layer 1: it does not match its diff_id"),
        (json!([]), "1 layers and 0 diff_ids"),
        (json!(["sha256:../../x"]), "is not a SHA-256 or SHA-512 digest"),
    ] {
        layout.offer(&[("app", &marked(&layout, "a", json!({ "rootfs": { "diff_ids": diff_ids } })))]);
        refused(layout.path(), cause);
    }
}

#[test]
fn a_mistyped_path_is_never_taken_for_a_reference() {
    let error = |text: &str| format!("{:#}", Source::parse(text.as_ref()).unwrap_err());
    for text in [
        "app",
        "app:1",
        "app.tar",
        "out/app:1",
        "out.d/app",
        "./a.b/c:1",
        "out.d/app.tar:1",
        "oci:app",
        "/a.b/c:1",
    ] {
        assert_contains(&error(text), "no such file");
    }
    assert_contains(&error("docker://app:1"), "names no registry");
    assert_contains(&error("docker://localhost/a/../b"), "is no image's name");
    assert_contains(&error("docker://localhost/a:b?c"), "is not a tag");
    for text in ["host.example/a/b:1", "localhost:5000/a", "[::1]:5000/a", "docker://host.example/a"] {
        assert_eq!(Source::parse(text.as_ref()).unwrap().path(), None);
    }
}
