//! The options that name a file, and how a file is replaced. `outputs` has what takes a VM.

use crate::harness::Folder;
use crate::harness::fixture::Fixture;
use crate::harness::writers::{WRITERS, Writer};
use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

/// Options that name a program, a socket or a folder of a guest's, or belong to a command that writes no file. And the
/// scratch disk and the state, which are written in place: `container_commands` and `tpm` have those.
/// `secrets` has the inputs of its commands.
const OTHERS: &[&str] = &[
    "attest connect --cert",
    "attest connect --crl",
    "attest connect --policy",
    "attest connect --trust-root",
    "attest policy --from",
    "attest verify --cert",
    "attest verify --crl",
    "attest verify --errors",
    "attest verify --input",
    "attest verify --output",
    "attest verify --policy",
    "attest verify --trust-root",
    "bench run --qemu",
    "boot --qemu",
    "boot --state",
    "broker add --policy",
    "broker get --broker-key",
    "broker serve --cert",
    "broker serve --crl",
    "broker serve --trust-root",
    "confine --forward",
    "container build --broker-key",
    "container build --workdir",
    "container run --scratch-disk",
    "doctor --qemu",
    "guest run --vsock",
    "image diff --initrd",
    "image diff --kernel",
    "image measure --initrd",
    "image measure --kernel",
    "run --broker-key",
    "run --scratch-disk",
    "run --workdir",
    "selftest --qemu",
];

/// Each option of `command` and of the commands below it whose value is a path, after the command's name.
fn path_options(folder: &Folder, command: &[&str]) -> Vec<String> {
    let help = folder.nsvsm(&[&["help"], command].concat()).exits(0).stdout;
    let is_path = |value: &str| ["<FILE", "<DIR", "<PATH"].iter().any(|name| value.starts_with(name));
    let options = help.lines().filter(|line| line.trim_start().starts_with('-')).filter_map(|line| {
        let mut words = line.split_whitespace().skip_while(|word| !word.starts_with("--"));
        let (option, value) = words.next().zip(words.next())?;
        is_path(value).then(|| format!("{} {option}", command.join(" ")))
    });
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let below = listed.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    options.chain(below.flat_map(|name| path_options(folder, &[command, &[name]].concat()))).collect()
}

#[test]
fn it_has_every_option_that_names_a_file() {
    let offered = BTreeSet::from_iter(path_options(&Folder::new(), &[]));
    let mut known = BTreeSet::from_iter(OTHERS.iter().map(ToString::to_string));
    for Writer { command, arguments, outputs, .. } in WRITERS {
        let options = outputs.iter().copied().chain(arguments.split(' '));
        known.extend(options.map(|option| format!("{command} {option}")));
        assert!(outputs.iter().all(|option| offered.contains(&format!("{command} {option}"))), "{command}");
    }
    assert_eq!(Vec::from_iter(offered.difference(&known)), [""; 0], "add these to the table");
}

#[test]
fn a_file_is_replaced_through_its_link_with_its_mode_and_an_image_is_signed_in_place() {
    let fixture = Fixture::new();
    let folder = &fixture.folder;
    fixture.shell("nsvsm image sign tiny.igvm --key key.pem -o signed").exits(0);
    fixture
        .shell("chmod 640 tiny.igvm; ln -s tiny.igvm link; nsvsm image sign link --key key.pem -o link")
        .exits(0);
    assert!(folder.path("link").is_symlink() && folder.read("tiny.igvm") == folder.read("signed"));
    assert_eq!(folder.path("tiny.igvm").metadata().unwrap().permissions().mode() & 0o777, 0o640);

    fixture.shell("ln -s recipe.toml image.manifest.json").exits(0);
    fixture.refuses("nsvsm image build recipe.toml -o image", "would overwrite an input");
    fixture.shell("nsvsm image build recipe.toml -o out").exits(1).complains("cannot write out");
    fixture.shell("nsvsm image build recipe.toml -o /dev/null --manifest /dev/null").exits(0);
}
