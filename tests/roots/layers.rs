//! How layers are applied, and what the root's bytes are.

use super::make::{Entry, Layout, dir, entry, file, gzip, layer, link, symlink};
use super::read::{assert_umoci_agrees, build, hash, try_build};
use crate::harness::{Folder, images};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde_json::json;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use tar::EntryType;

/// CAP_DAC_OVERRIDE and CAP_FOWNER, which together are a line feed.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// Mode 644, and reading for the user 1000.
const ACL: &[u8] =
    b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\xe8\x03\0\0\x04\0\x04\0\xff\xff\xff\xff\
                     \x10\0\x04\0\xff\xff\xff\xff\x20\0\x04\0\xff\xff\xff\xff";

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    ChaCha8Rng::seed_from_u64(size as u64).fill_bytes(&mut bytes);
    bytes
}

fn awkward_layers() -> Vec<Vec<u8>> {
    let long = "n".repeat(255);
    let mut first = vec![
        dir("./").mode(0o751).xattr("user.top", "1"),
        dir("usr/"),
        dir("usr/lib/").xattr("user.old", "1"),
        symlink("lib", "usr/lib"),
        symlink("absolute", "/usr/../usr/lib"),
        symlink("up", "../../.."),
        symlink("dangling", "made/on/demand"),
        symlink("far", "x/".repeat(2047)),
        file("setuid", "s").mode(0o6755).owner(1, 2),
        file("capable", "c").xattr("security.capability", CAPABILITY).xattr("user.binary", b"\0\n=\xff"),
        file("acl", "a").xattr("system.posix_acl_access", ACL),
        dir("default").xattr("system.posix_acl_default", ACL),
        file("foreign", "").xattr("security.selinux", "x").xattr("com.apple.quarantine", "x"),
        file("precise", "").with("mtime", "1234567890.012345678999").with("uid", "3000000000"),
        file("early", "").with("mtime", "-1.25").owner(70_000, 4_000_000),
        file("short", "").with("path", "named/by/pax"),
        file(format!("{long}/{long}"), "long"),
        file(b"latin-\xe9\x1b\n", "bytes"),
        file("-sorts-before-dots", ""),
        dir("sticky").mode(0o1777),
        entry(EntryType::Fifo, "fifo"),
        entry(EntryType::Char, "character").device(1, 3),
        entry(EntryType::Block, "block").device(259, 70_000),
        file("original", "first"),
        link("alias", "original"),
        link("linked-link", "lib"),
        file("gone/deep/file", "a deleted secret"),
        file("opaque/old/file", "a hidden secret"),
        file("opaque/kept/old", "old"),
        file("to-file/child", "child"),
        file("to-folder", "a replaced secret"),
    ];
    first.extend(
        [1, 4095, 4096, 4097, 256 << 10, 700_001].map(|size| file(format!("size/{size}"), noise(size))),
    );
    first.push(file("zeros", [vec![0; 600_000], vec![1], vec![0; 600_000]].concat()));
    first.extend((0..400).map(|number| file(format!("many/{number}{}", &long[..number % 50]), "")));
    let second = [
        dir("usr/lib").mode(0o750).owner(5, 5),
        file("lib/through-relative", "1"),
        file("absolute/through-absolute", "2"),
        file("up/up/at-the-top", "3"),
        file("dangling/file", "4"),
        file("../../outside", "5"),
        file("/rooted//./path", "6"),
        link("across", "/up/original"),
        file("original", "second"),
        file(".wh.gone", ""),
        file(".wh.never-there", ""),
        dir("opaque"),
        dir("opaque/kept"),
        file("opaque/kept/before", "7"),
        file("opaque/.wh..wh..opq", ""),
        file("opaque/after", "8"),
        file("new", "9"),
        file(".wh.new", ""),
        file("to-file", "file"),
        dir("to-folder"),
        file("to-folder/child", "child"),
    ];
    let third = [
        dir("to-file"),
        file("lib/.wh.through-absolute", ""),
        link("moved", "setuid"),
        file(".wh.setuid", ""),
    ];
    vec![layer(&first), layer(&second), layer(&[]), layer(&third)]
}

#[test]
fn umoci_agrees_on_awkward_layers() {
    let layout = Layout::of(&awkward_layers());
    let root = build(layout.path());
    assert_umoci_agrees(&layout.0, &root);

    // What umoci cannot show to an ordinary user.
    let files = root.list();
    let facts = |path| &files[Path::new(path)];
    assert_eq!((facts("moved").mode, facts("moved").owner), (0o106_755, (1, 2)));
    assert_eq!([facts("precise").owner, facts("early").owner], [(3_000_000_000, 0), (70_000, 4_000_000)]);
    assert_eq!((facts("block").mode, facts("block").device), (0o60_755, rustix::fs::makedev(259, 70_000)));
    assert_eq!(facts("capable").xattrs["security.capability"], CAPABILITY);
    assert_eq!(facts("acl").xattrs["system.posix_acl_access"], ACL);

    let bytes = fs::read(root.path()).unwrap();
    let holds = |text: &str| bytes.windows(text.len()).any(|window| window == text.as_bytes());
    assert!(holds("second") && !holds("secret"));
}

#[test]
fn umoci_agrees_on_an_image_from_buildah() {
    let folder = Folder::new();
    let archive = format!("oci-archive:{}", images::busybox().display());
    folder.run("skopeo", &["--insecure-policy", "copy", &archive, "oci:layout:app"]).exits(0);
    assert_umoci_agrees(&folder, &build(archive));
}

/// A change here changes the identity of every app.
#[test]
fn the_same_layers_give_the_same_bytes_however_they_are_compressed() {
    let in_halves = |bytes: &[u8], compress: fn(&[u8]) -> Vec<u8>| {
        bytes.chunks(bytes.len() / 2 + 1).flat_map(compress).collect::<Vec<u8>>()
    };
    let zstd =
        |bytes: &[u8]| [b"\x50\x2a\x4d\x18\x01\0\0\0x", &zstd::encode_all(bytes, 1).unwrap()[..]].concat();
    for compress in [<[u8]>::to_vec, gzip, zstd] {
        let layout = Layout::new();
        layout.offer(&[(
            "app",
            &layout.image(&awkward_layers(), json!({}), |bytes| in_halves(bytes, compress)),
        )]);
        let root = build(layout.path());
        assert_eq!(
            hex::encode(root.built.root.hash),
            "2f365bac56a20c01831942b100817361e923c4d7c497acb3fb0eb83676e352fc"
        );
        assert_eq!(
            hash(fs::read(root.path()).unwrap()),
            "25bb23d036b8c84b24455ffb124903f722bbd065fa94f943f184ee38097c7942"
        );
    }
}

#[test]
fn a_whiteout_does_not_pass_through_a_link_that_its_layer_replaces() {
    let lower = layer(&[file("real/file", ""), symlink("link", "real")]);
    let upper = layer(&[file("link/.wh..wh..opq", ""), dir("link"), file("link/own", "")]);
    assert_eq!(build(Layout::of(&[lower, upper]).path()).names(), "link link/own real real/file");
}

#[test]
fn attributes_may_span_blocks_and_none_speaks_to_overlayfs() {
    let top = dir(".").xattr("user.big", noise(60_000)).xattr("trusted.overlay.opaque", "y");
    let files = build(Layout::of(&[layer(&[top, file("a", "a")])]).path()).list();
    assert_eq!(files[Path::new("")].xattrs, [("user.big".into(), noise(60_000))].into());
    assert_eq!(files[Path::new("a")].contents, hash("a"));
}

#[test]
fn each_form_of_gnu_tars_sparse_files_is_read() {
    let folder = Folder::new();
    let sparse = File::create(folder.path("sparse")).unwrap();
    (1..60).for_each(|piece| sparse.write_all_at(&noise(piece), piece as u64 * 20_000).unwrap());
    sparse.set_len(16 << 20).unwrap();
    folder.write("after", "after");
    let wanted = hash(folder.read("sparse"));
    for form in ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"] {
        folder.run("tar", &["--format=pax", form, "--sparse", "-cf", "layer", "sparse", "after"]).exits(0);
        assert!(folder.read("layer").len() < 1 << 20);
        let root = build(Layout::of(&[folder.read("layer")]).path());
        let contents = ["sparse", "after"].map(|path| root.list()[Path::new(path)].contents.clone());
        assert_eq!(contents, [wanted.clone(), hash("after")], "{form}");
        assert!(root.file.as_file().metadata().unwrap().blocks() * 512 < 4 << 20);
    }
}

#[test]
fn veritysetup_accepts_trees_of_one_two_and_three_levels_and_no_altered_byte() {
    let folder = Folder::new();
    for (blocks, tree_blocks) in [(2, 1), (128, 1), (129, 2 + 1), (128 * 128 + 1, 129 + 2 + 1)] {
        let size = (blocks - 2) * 4096;
        let data = noise(size.min(1 << 20) as usize);
        let map = format!("{},{}", size - data.len() as u64, data.len());
        let sparse = file("file", data).with("GNU.sparse.size", size.to_string()).with("GNU.sparse.map", map);
        let root = build(Layout::of(&[layer(&[sparse])]).path());
        let image = root.file.as_file();
        assert_eq!(root.built.root.blocks, blocks);
        assert_eq!(image.metadata().unwrap().len(), (blocks + 1 + tree_blocks) * 4096);
        let offset = format!("--hash-offset={}", blocks * 4096);
        let hash = hex::encode(root.built.root.hash);
        let verify =
            || folder.run("/sbin/veritysetup", &["verify", &offset, root.path(), root.path(), &hash]);
        verify().exits(0);
        image.write_all_at(b"x", 17).unwrap();
        verify().complains("Verification failed at position 0");
    }
}

/// Whiteouts do not lead through the links `l` and `m`, since umoci's result would depend on their order.
fn random_entry(random: &mut ChaCha8Rng, is_whiteout: bool) -> Entry {
    let number = random.next_u32();
    let mut pick = |choices: &[&'static str]| choices[random.next_u32() as usize % choices.len()];
    let plain = format!("{}{}", pick(&["", "", "a/", "b/"]), pick(&["", "a/", "b/"]));
    let name = pick(&["a", "b", "c"]);
    if is_whiteout {
        return file(format!("{plain}.wh.{}", pick(&[name, name, name, "l", ".wh..opq"])), "");
    }
    let folder = format!("{}{plain}", pick(&["", "", "l/", "a/m/"]));
    let path = format!("{folder}{name}");
    let entry = match number % 8 {
        0..3 => file(path, noise(number as usize % 9000)),
        3..5 => dir(path).mode(0o700 | (number >> 8 & 0o77)),
        5 => symlink(format!("{folder}{}", pick(&["l", "m"])), pick(&["a", "/b", "..", "/a/b", "../b"])),
        // umoci cannot put a hard link in the place of its own target.
        _ => link(format!("{folder}c"), format!("{}{}", pick(&["", "a/", "b/", "l/"]), pick(&["a", "b"]))),
    };
    entry.owner((number >> 16 & 3).into(), 7).with("mtime", (number >> 2).to_string())
}

#[test]
fn umoci_agrees_on_random_layers_and_the_place_of_a_whiteout_does_not_matter() {
    let mut accepted = 0;
    for seed in 0..12 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut apart = Vec::new();
        let mut mixed = Vec::new();
        for _ in 0..3 {
            let whiteouts = [(); 2].map(|()| random_entry(random, true));
            apart.push(layer(&whiteouts));
            let mut entries = Vec::new();
            for _ in 0..14 {
                entries.push(random_entry(random, false));
                if try_build(Layout::of(&[&apart[..], &[layer(&entries)]].concat()).path()).is_err() {
                    entries.pop();
                }
            }
            accepted += entries.len();
            apart.push(layer(&entries));
            for whiteout in whiteouts {
                entries.insert(random.next_u32() as usize % (entries.len() + 1), whiteout);
            }
            mixed.push(layer(&entries));
        }
        println!("seed {seed}");
        let layout = Layout::of(&apart);
        let root = build(layout.path());
        assert_umoci_agrees(&layout.0, &root);
        assert_eq!(build(Layout::of(&mixed).path()).built.root, root.built.root);
    }
    assert!(accepted > 250, "{accepted}");
}
