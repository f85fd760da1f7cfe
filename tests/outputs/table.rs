//! Every command that writes a file, with its inputs and its outputs.

use crate::harness::Folder;
use std::collections::BTreeSet;

/// Where a command gets as far as writing.
#[derive(Clone, Copy, PartialEq)]
pub enum Site {
    Host,
    L1,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Files that appear together, or not at all.
    Whole,
    /// Files that each record a run, however it ends.
    Logs,
    /// A file that a later run reads and continues.
    Journal,
    /// A folder for files of these names.
    Folder(&'static [&'static str]),
}

pub struct Writer {
    pub command: &'static str,
    /// What follows the outputs.
    pub arguments: &'static str,
    /// Besides the program itself.
    pub inputs: &'static [&'static str],
    pub outputs: &'static [&'static str],
    pub kind: Kind,
    /// `None` if the row only adds inputs to another that writes in the same way.
    pub site: Option<Site>,
}

const fn writer(
    command: &'static str,
    arguments: &'static str,
    inputs: &'static [&'static str],
    outputs: &'static [&'static str],
    kind: Kind,
    site: Option<Site>,
) -> Writer {
    Writer { command, arguments, inputs, outputs, kind, site }
}

const HOST: Option<Site> = Some(Site::Host);
const L1: Option<Site> = Some(Site::L1);

const OUTPUT: &[&str] = &["--output"];
const OUT: &[&str] = &["--out"];
const EVIDENCE: &[&str] = &["--evidence"];
const IMAGE: &[&str] = &["--output", "--manifest"];
const LOGS: &[&str] = &["--log", "--trace", "--exit-counts"];

const COLLATERAL: Kind = Kind::Folder(&["vcek.der", "cert_chain.pem", "crl.der"]);
const REPORT: Kind = Kind::Folder(&["report.json", "summary.csv", "samples.csv", "report.html"]);
const DEMO: Kind = Kind::Folder(&[
    "svsm.igvm",
    "guest.igvm",
    "evidence.json",
    "policy.toml",
    "emulator-root.pem",
    "console.log",
]);

#[rustfmt::skip]
pub const WRITERS: &[Writer] = &[
    writer("image build", "recipe.toml", &["recipe.toml", "svsm.elf", "ovmf.fd"], IMAGE, Kind::Whole, HOST),
    writer("image build", "measured.toml", &["kernel", "initrd"], IMAGE, Kind::Whole, None),
    writer("image build", "--kernel kernel --initrd initrd --source source", &["kernel", "initrd", "tarball"], IMAGE, Kind::Whole, None),
    writer("image build", "guest.elf", &["guest.elf"], IMAGE, Kind::Whole, None),
    writer("image build", "--job job --copy data", &["job", "data"], IMAGE, Kind::Whole, None),
    writer("image build", "--keyed --kernel kernel --initrd initrd", &["kernel", "initrd"], IMAGE, Kind::Whole, None),
    writer("image sign", "tiny.igvm --key key.pem --author-key author.pem", &["key.pem", "author.pem"], OUTPUT, Kind::Whole, HOST),
    writer("attest policy", "svsm.igvm guest.igvm", &["svsm.igvm", "guest.igvm"], OUTPUT, Kind::Whole, HOST),
    writer("attest policy", "report.bin", &["report.bin"], OUTPUT, Kind::Whole, None),
    writer("attest request", "", &[], OUTPUT, Kind::Whole, L1),
    writer("attest fetch", "report.bin --no-cache --kds $KDS", &["report.bin"], OUT, COLLATERAL, HOST),
    writer("bench run", "plan.toml --place plain --small", &["plan.toml", "data", "chip"], OUT, Kind::Journal, HOST),
    writer("bench report", "results.jsonl", &["results.jsonl"], OUT, REPORT, HOST),
    writer("boot", "tiny.igvm --kernel kernel --initrd initrd --disk disk", &["tiny.igvm", "kernel", "initrd", "disk", "chip"], LOGS, Kind::Logs, None),
    writer("boot", "tiny.igvm --run true --copy data --disk disk:ro", &["data", "disk"], LOGS, Kind::Logs, None),
    writer("boot", "--run true", &[], &["--log"], Kind::Logs, HOST),
    writer("boot", "tiny.igvm --run true", &[], &["--trace", "--exit-counts"], Kind::Logs, HOST),
    writer("selftest", "", &["chip"], &["--log"], Kind::Logs, HOST),
    writer("demo", "", &["chip"], OUT, DEMO, HOST),
    writer("guest run", "guest.igvm", &["guest.igvm"], EVIDENCE, Kind::Whole, L1),
    writer("guest run", "linux.igvm --disk disk --control data", &["linux.igvm", "disk", "data"], EVIDENCE, Kind::Whole, L1),
    writer("guest run", "--keyed ovmf.fd --kernel kernel --initrd initrd", &["ovmf.fd", "kernel", "initrd"], EVIDENCE, Kind::Whole, None),
    writer("confine", "./program", &["program"], EVIDENCE, Kind::Whole, L1),
    writer("confine", "--policy confine.toml --kernel guest.elf ./program", &["confine.toml", "guest.elf"], EVIDENCE, Kind::Whole, None),
];

/// Options that name a program or a socket, or belong to a command that writes no file.
const OTHERS: &[&str] = &[
    "attest verify --cert",
    "attest verify --crl",
    "attest verify --policy",
    "attest verify --trust-root",
    "bench run --qemu",
    "boot --qemu",
    "confine --forward",
    "doctor --qemu",
    "guest run --vsock",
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
