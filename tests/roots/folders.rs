//! A folder or an executable as the source.

use super::read::{build, list_folder, refused};
use crate::harness::Folder;
use container_root::{Overrides, Source};
use rustix::fs::{XattrFlags, setxattr};
use std::fs::File;
use std::path::Path;

const FILL: &str =
    "mkdir -p a/tmp a/bin && cd a && echo text >text && echo run >bin/run && chmod u+x bin/run &&
                    ln bin/run bin/again && ln -s /etc/passwd link && mkfifo fifo && : >empty";

#[test]
fn every_copy_of_a_folder_gives_the_same_root() {
    let folder = Folder::new();
    folder.run("sh", &["-c", FILL]).exits(0);
    let copy = "umask 077; cp -R a b; touch -d 2001-01-01 b/text; [ $(id -u) != 0 ] || chown -hR 5:6 b";
    folder.run("sh", &["-c", copy]).exits(0);
    let root = build(folder.path("a"));
    assert_eq!(build(folder.path("b")).built.root, root.built.root);
    assert_eq!(root.names(), "bin bin/again bin/run empty fifo link text tmp");
    let files = root.list();
    let modes = ["bin", "bin/run", "text", "tmp", "link"].map(|path| files[Path::new(path)].mode);
    assert_eq!(modes, [0o40_755, 0o100_755, 0o100_644, 0o41_777, 0o120_777]);
    // The superblock, two different files, and the inodes.
    assert_eq!(root.built.root.blocks, 4);

    let mut inside = File::create_new(folder.path("a/root.img")).unwrap();
    let built =
        container_root::build(&Source::parse(folder.path("a").as_ref()).unwrap(), &mut inside, &mut |_| {});
    assert_eq!(built.unwrap().root, root.built.root);
    folder.write("b/text", "other");
    assert_ne!(build(folder.path("b")).built.root, root.built.root);
}

#[test]
fn a_rootfs_keeps_its_attributes_and_not_what_an_engine_touches() {
    let folder = Folder::new();
    folder.run("sh", &["-c", &format!("{FILL} && chmod 4710 bin/run")]).exits(0);
    setxattr(folder.path("a/text"), "user.note", b"kept", XattrFlags::empty()).unwrap();
    let source = format!("rootfs:{}", folder.path("a").display());
    let root = build(&source);
    let mut wanted = list_folder(&folder.path("a"));
    for path in ["bin", "tmp", "link", "fifo", "empty"] {
        wanted.get_mut(Path::new(path)).unwrap().mtime = (0, 0);
    }
    assert_eq!(Vec::from_iter(root.list().iter().skip(1)), Vec::from_iter(wanted.iter().skip(1)));
    folder.run("sh", &["-c", "chmod 700 a; touch -h -d 2001-01-01 a a/tmp a/empty a/link"]).exits(0);
    assert_eq!(build(&source).built.root, root.built.root);
}

#[test]
fn an_executable_runs_from_its_root_alone() {
    let folder = Folder::new();
    folder.compile("int seven(void) { return 7; }", "libseven.so", &["-shared"]);
    folder.compile("int main(void) { return 7; }", "static", &["-static"]);
    let flags = ["-L.", "-lseven", "-Wl,-rpath,$ORIGIN"];
    folder.compile("int seven(void); int main(void) { return seven(); }", "dynamic", &flags);
    assert_eq!(build(folder.path("static")).names(), "bin bin/static");
    for name in ["static", "dynamic"] {
        let root = build(folder.path(name));
        let process = root.built.process(&Overrides::default()).unwrap();
        assert_eq!(process.args, [format!("/bin/{name}")]);
        let unpacked = format!("{name}.root");
        folder.run("fsck.erofs", &[&format!("--extract={unpacked}"), root.path()]).exits(0);
        folder.run("unshare", &["-r", "--root", &unpacked, &process.args[0]]).exits(7);
    }

    std::fs::remove_file(folder.path("libseven.so")).unwrap();
    refused(folder.path("dynamic"), "it needs libseven.so, which this machine lacks");
    let mut arm = folder.read("static");
    arm[18] = 183;
    for (contents, cause) in [
        (&arm[..], "is not a program for linux/amd64"),
        (&folder.read("static")[..60], "cut short"),
        (b"#!/bin/sh\n", "is a script, which needs its interpreter"),
        (b"", "neither an image's archive nor an executable"),
    ] {
        folder.write("other", contents);
        refused(folder.path("other"), cause);
    }
}
