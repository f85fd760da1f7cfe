//! Logging in to a registry, on loopback.

use super::make::{Layout, file, for_platform, gzip, layer};
use super::read::{build, refused};
use crate::harness::images::{self, Registry};
use crate::harness::{Finished, Folder};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::{env, fs, thread};

/// Builds `source` with these entries in Docker's `config.json`, and prints the hash or the error.
///
/// A test cannot change its own environment, so the calling test runs again in a process of its own, where it must
/// begin with [`is_child`].
fn pull(source: &str, auths: Value, certificate: Option<&Path>) -> Finished {
    let folder = Folder::new();
    folder.write("config.json", json!({ "auths": auths }).to_string());
    let mut command = folder.command(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env("NSVSM_TEST_PULL", source).env("DOCKER_CONFIG", folder.path("")).env_remove("SSL_CERT_FILE");
    command.envs(certificate.map(|path| ("SSL_CERT_FILE", path))).output().unwrap().into()
}

fn is_child() -> bool {
    let source = env::var_os("NSVSM_TEST_PULL");
    source.map(|source| println!("{}", hex::encode(build(source).built.root.hash))).is_some()
}

fn login(host: &str, credentials: &str) -> Value {
    json!({ host: { "auth": BASE64_STANDARD.encode(credentials) } })
}

#[test]
fn a_registry_with_https_and_a_password_takes_dockers_credentials() {
    if is_child() {
        return;
    }
    let registry = Registry::with_password();
    let reference = registry.push(images::busybox(), "app");
    let certificate = registry.certificate();
    let right = login(&registry.host, Registry::CREDENTIALS);
    let wanted = hex::encode(build(images::busybox()).built.root.hash);
    pull(&reference, right.clone(), Some(&certificate)).exits(0).prints(&wanted);
    pull(&reference, right, None).complains("invalid peer certificate");
    pull(&reference, login(&registry.host, "tester:wrong"), Some(&certificate))
        .complains("does not take Docker's");
    pull(&reference, login("other.example", Registry::CREDENTIALS), Some(&certificate))
        .complains("run `docker login");
}

/// A status with any headers, and a body.
type Answer = (String, Vec<u8>);

/// Serves until the tests end, and returns `127.0.0.1:PORT`. `answer` gets the path, and the whole request.
fn serve(answer: impl Fn(&str, &str) -> Answer + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut stream in listener.incoming().map(|stream| BufReader::new(stream.unwrap())) {
            let mut request = String::new();
            while stream.read_line(&mut request).unwrap() > 2 {}
            let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            stream.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request).unwrap();
            let (head, body) = answer(request.split(' ').nth(1).unwrap(), &request);
            let head =
                format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            stream.get_mut().write_all(&[head.as_bytes(), &body].concat()).unwrap();
        }
    });
    host
}

fn status(head: impl Into<String>) -> Answer {
    (head.into(), Vec::new())
}

#[test]
fn a_token_goes_to_the_registry_and_not_to_where_it_redirects() {
    if is_child() {
        return;
    }
    let layout = Layout::new();
    let image = layout.image(&[layer(&[file("a", "a")])], json!({}), gzip);
    let index = layout.index(&[for_platform(&image, "linux/amd64")]);
    layout.offer(&[("app", &index)]);
    let blobs = layout.path().join("blobs/sha256");
    let storage = serve(move |path, request| match request.contains("authorization") {
        true => status("403 Forbidden"),
        false => ("200 OK".into(), fs::read(blobs.join(&path[1..])).unwrap()),
    });
    let tokens = serve(|_, request| {
        let is_known =
            request.contains(&BASE64_STANDARD.encode("a:b")) || request.contains("refresh_token=identity");
        match is_known && request.contains("scope=repository%3Ateam%2Fapp%3Apull&service=a%2Cb") {
            true => ("200 OK".into(), br#"{"access_token":"granted"}"#.into()),
            false => status("401 Unauthorized"),
        }
    });
    let host = serve(move |path, request| {
        let path = path.replace("latest", index["digest"].as_str().unwrap());
        status(match request.contains("authorization: Bearer granted") {
            true => {
                format!("307 Elsewhere\r\nLocation: http://{storage}/{}", path.split_once(':').unwrap().1)
            }
            false => {
                format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{tokens}/token\",service=\"a,b\"")
            }
        })
    });
    let reference = format!("{host}/team/app");
    let wanted = hex::encode(build(layout.path()).built.root.hash);
    pull(&reference, login(&host, "a:b"), None).exits(0).prints(&wanted);
    pull(&reference, json!({ &host: { "identitytoken": "identity" } }), None).exits(0).prints(&wanted);
    pull(&reference, json!({}), None).complains("401 Unauthorized");
}

#[test]
fn a_registry_cannot_swap_a_manifest_or_redirect_for_ever() {
    let host = serve(|path, _| match path {
        "/v2/app/manifests/loop" => status("302 Again\r\nLocation: loop"),
        "/v2/app/manifests/old" => ("200 OK".into(), br#"{"schemaVersion":1}"#.into()),
        _ => ("200 OK".into(), b"{}".into()),
    });
    refused(format!("{host}/app@sha256:{}", "0".repeat(64)), "the registry sent another manifest");
    refused(format!("{host}/app:loop"), "redirects more than 10 times");
    refused(format!("{host}/app:old"), "has schema 1");
}
