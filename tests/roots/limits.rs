//! Layers that are wrong, or that would exhaust the builder.

use super::make::{Entry, Layout, dir, entry, file, gzip, layer, link, symlink};
use super::read::{refused, try_build};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde_json::json;
use std::io::Write;
use tar::{EntryType, Header};

#[track_caller]
fn refused_layer(entries: &[Entry], cause: &str) {
    refused(Layout::of(&[layer(entries)]).path(), cause);
}

fn sparse(size: u64, map: &str) -> Entry {
    file("sparse", "").with("GNU.sparse.size", size.to_string()).with("GNU.sparse.map", map)
}

#[test]
fn a_wrong_entry_is_refused_with_its_cause() {
    for (entries, cause) in [
        (vec![symlink("a", "b"), symlink("b", "a"), file("a/\x1b", "")], "more than 40 symbolic links"),
        (vec![file("a", ""), file("a/b", "")], "\"a/b\": a part of its path is not a folder"),
        (vec![link("a", "../../etc/passwd")], "hard link to \"etc/passwd\", which is missing"),
        (vec![dir("a"), link("a/b", "a")], "a folder cannot have a hard link"),
        (vec![symlink("..", "/etc")], "the top of the root must be a folder"),
        (vec![symlink("a", "")], "a link's target must have 1 to 4095 bytes"),
        (vec![file("n".repeat(256), "")], "a name has more than 255 bytes"),
        (vec![file("a/".repeat(2048), "")], "a path may have 4095 bytes"),
        (vec![file("a", "").with("path", "a\0b")], "no NUL"),
        (vec![file("a", "").with("uid", "4294967296")], "Linux has no uid 4294967296"),
        (vec![file("a", "").with("mtime", "soon")], "\"soon\" is no time"),
        (vec![entry(EntryType::Char, "a").device(4096, 0)], "Linux has no device 4096:0"),
        (vec![entry(EntryType::new(b'M'), "a")], "unknown type \"M\""),
        (vec![file("a", "").xattr("user.a", [0; 1 << 16])], "attributes take more than 64 KiB"),
        (vec![file("a", "").with("comment", vec![b'x'; 1 << 20])], "an extended header has more than 1 MiB"),
        (vec![file("a", "").with("size", "100000")], "ends after 1024 of its 100000 bytes"),
        (vec![file("a", "").with("size", "5000000000")], "more than 4 GiB plus 100 times its own size"),
        (vec![sparse(u64::MAX, "0,0")], "unpacks to more than 128 GiB"),
        (vec![sparse(10, "5,0,4,0")], "its map of holes is malformed"),
        (vec![sparse(10, "5,5")], "its map of holes is malformed"),
    ] {
        refused_layer(&entries, cause);
    }
    refused(Layout::of(&vec![layer(&[]); 1001]).path(), "more than 1000 layers");
    refused(Layout::of(&[b"\xfd7zXZ\0".into()]).path(), "compressed with xz");
}

#[test]
fn implicit_folders_count_as_entries() {
    let deep = Vec::from_iter((0..1001).map(|top| file(format!("{top}/{}", "a/".repeat(2000)), "")));
    refused_layer(&deep, "more than 2000000 entries");
}

#[test]
fn a_maze_of_links_is_given_up() {
    let maze =
        (0..40).map(|number| symlink(number.to_string(), format!("{}{}", "/".repeat(4090), number + 1)));
    let entries = Vec::from_iter(maze.chain((0..700).map(|_| file("0/file", ""))));
    refused_layer(&entries, "more than 100000000 steps");
}

#[test]
fn compression_is_no_way_round_the_limits() {
    let refused_as = |compress: &dyn Fn(&[u8]) -> Vec<u8>, cause| {
        let layout = Layout::new();
        layout.offer(&[("app", &layout.image(&[layer(&[])], json!({}), compress))]);
        refused(layout.path(), cause);
    };
    let zeros = gzip(&[0; 1 << 20]);
    refused_as(&|_| zeros.repeat(18), "more than 16 MiB follow the archive's end");
    let wide = |bytes: &[u8]| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(28).unwrap();
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    refused_as(&wide, "too much memory");

    let layout = Layout::new();
    layout.0.write("bomb.tar.zst", zstd::encode_all(&vec![0; 16 << 20][..], 1).unwrap().repeat(300));
    refused(layout.0.path("bomb.tar.zst"), "more than 4 GiB plus 100 times its own size");
}

#[test]
fn no_damage_to_a_layer_panics_the_builder_or_gives_an_unreadable_root() {
    let entries = [
        sparse(9000, "4,0").xattr("user.a", "b").with("mtime", "1.5"),
        entry(EntryType::GNUSparse, "old"),
        symlink("l", "d"),
        dir("d"),
        file("l/".repeat(2) + &"n".repeat(120), "data"),
        link("h", "l"),
        file("d/.wh.x", ""),
    ];
    let sound = layer(&entries);
    let places = Vec::from_iter((0..sound.len()).filter(|&at| sound[at] != 0));
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut built = 0;
    for _ in 0..400 {
        let mut bytes = sound.clone();
        for _ in 0..2 {
            let choices = b"\0\n /.,-=0123579SLKxg\x80\xff";
            bytes[places[random.next_u32() as usize % places.len()]] =
                choices[random.next_u32() as usize % choices.len()];
        }
        for block in bytes.chunks_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
            let mut header = Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        match try_build(Layout::of(&[bytes]).path()) {
            Ok(root) => built += usize::from(!root.list().is_empty()),
            Err(error) => assert!(!error.to_string().contains(char::is_control)),
        }
    }
    assert!((40..360).contains(&built), "{built}");
}
