//! From a stranger's layer to a root.

use crate::layer::Layer;
use crate::limits::Budget;
use crate::process::Accounts;
use crate::store::Store;
use crate::tree::Tree;
use crate::{compression, erofs};
use anyhow::Result;
use flate2::read::GzEncoder;
use std::fs::File;
use std::io::Read;
use std::process::Command;

/// Every kind of entry that needs no privileges, as GNU tar writes it.
fn archive(options: &str) -> Vec<u8> {
    let script = format!(
        "mkdir -p etc a/b && echo root:x:0:0::/:/sh >etc/passwd && ln etc/passwd twin && ln -s ../etc a/link && mkfifo pipe &&
        touch a/.wh.b a/b/.wh..wh..opq $(printf %0120d 1) && truncate -s 64K holes && echo end >>holes &&
        tar -c -b 1 --sparse --sort=name --mtime=@0 --owner=a:1 --group=a:1 {options} ."
    );
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new("sh").args(["-c", &script]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn with_right_checksums(input: &[u8]) -> Vec<u8> {
    let mut archive = input.to_vec();
    for header in archive.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    archive
}

/// The layer is applied twice, so that its whiteouts and links have something to act on.
fn build(layer: &[u8], out: &File) -> Result<u64> {
    out.set_len(0)?;
    let budget = Budget::default();
    budget.stored_in(layer.len() as u64);
    // Of the 4 GiB to which any image may unpack, 4 MiB are left.
    budget.data((4 << 30) - (4 << 20))?;
    let mut tree = Tree::new(&budget);
    let mut store = Store::new(out);
    for _ in 0..2 {
        Layer::read(&mut compression::expand(layer)?, &mut store, &budget)?.apply(&mut tree)?;
    }
    Accounts::read(&tree, out)?;
    Ok(erofs::write(&tree, store)?)
}

#[test]
fn fuzz_layer() {
    let pax = "--format=posix --pax-option=delete=atime,delete=ctime,SCHILY.xattr.user.a:=b --sparse-version";
    let mut seeds = ["--format=gnu", &format!("{pax}=1.0"), &format!("{pax}=0.1")].map(archive).to_vec();
    let mut gzipped = Vec::new();
    GzEncoder::new(&*seeds[0], Default::default()).read_to_end(&mut gzipped).unwrap();
    seeds.extend([gzipped, zstd::encode_all(&*seeds[0], 0).unwrap()]);
    let out = tempfile::tempfile().unwrap();
    fuzzing::files(&seeds, |input| {
        let blocks = build(&with_right_checksums(input), &out);
        blocks.is_ok_and(|blocks| {
            assert_eq!(out.metadata().unwrap().len(), blocks * crate::store::BLOCK);
            true
        })
    });
}
