//! What a killed run leaves is removed by the next.

use crate::harness::{Folder, NSVSM, tiny_image};
use std::fs::{self, File};
use std::io::Read;
use std::process::Stdio;

fn folders_in(folder: &Folder, name: &str) -> usize {
    folder.path(name).read_dir().unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir()).count()
}

#[test]
fn the_files_of_a_vm_stay_while_it_runs_and_go_after_it_is_killed() {
    let folder = Folder::new();
    folder.write("brief", tiny_image(b"\xf4")); // hlt
    let brief = ["boot", "brief", "--kernel", "brief"];
    let mut endless = folder.command(NSVSM).arg("boot").stdout(Stdio::piped()).spawn().unwrap();
    let mut console = endless.stdout.take().unwrap();
    console.read_exact(&mut [0]).unwrap();
    let beside = folder.nsvsm(&brief);
    endless.kill().unwrap();
    endless.wait().unwrap();
    // It ends with QEMU.
    console.read_to_end(&mut Vec::new()).unwrap();
    beside.complains("every vCPU has halted");
    assert_eq!(folders_in(&folder, "tmp"), 1);

    folder.nsvsm(&brief).complains("every vCPU has halted");
    assert_eq!(folders_in(&folder, "tmp"), 0);
}

#[test]
fn a_half_made_cache_entry_goes_when_the_next_is_made() {
    let folder = Folder::new();
    let tarball = format!("source/{}", ovmf_build::tarball_names().next().unwrap());
    fs::create_dir(folder.path("source")).unwrap();
    folder.run("mkfifo", &[&tarball]).exits(0);
    let mut build = folder.command(NSVSM);
    build.env("NSVSM_CACHE", "cache").args(["image", "build", "--source", "source", "-o", "image"]);
    let mut killed = build.spawn().unwrap();
    // This returns when the build has begun to read its source.
    let _source = File::options().write(true).open(folder.path(&tarball)).unwrap();
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert_eq!(folders_in(&folder, "cache"), 1);

    fs::remove_file(folder.path(&tarball)).unwrap();
    assert_eq!(build.output().unwrap().status.code(), Some(1));
    assert_eq!(folders_in(&folder, "cache"), 0);
    let mut names: Vec<_> =
        folder.path("").read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["cache", "source", "tmp"]);
}
