//! Every command that writes a file, with its inputs and its outputs.

/// Where a command gets as far as writing.
#[derive(Clone, Copy, PartialEq)]
pub enum Site {
    ThisMachine,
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

const HERE: Option<Site> = Some(Site::ThisMachine);
const L1: Option<Site> = Some(Site::L1);

const OUTPUT: &[&str] = &["--output"];
const OUT: &[&str] = &["--out"];
const EVIDENCE: &[&str] = &["--evidence"];
const IMAGE: &[&str] = &["--output", "--manifest"];
const LOGS: &[&str] = &["--log", "--trace", "--exit-counts", "--result"];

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
const APP: Kind = Kind::Folder(&["root.img", "initdata.toml", "guest.igvm", "policy.toml", "nsvsm-app.toml"]);
const PROOF: Kind =
    Kind::Folder(&["receipt.json", "svsm.igvm", "emulator-root.pem", "console.log", "root.img"]);

#[rustfmt::skip]
pub const WRITERS: &[Writer] = &[
    writer("image build", "recipe.toml", &["recipe.toml", "svsm.elf", "ovmf.fd"], IMAGE, Kind::Whole, HERE),
    writer("image build", "measured.toml", &["kernel", "initrd"], IMAGE, Kind::Whole, None),
    writer("image build", "--kernel kernel --initrd initrd --source source", &["kernel", "initrd", "tarball"], IMAGE, Kind::Whole, None),
    writer("image build", "guest.elf", &["guest.elf"], IMAGE, Kind::Whole, None),
    writer("image build", "--job job --copy data", &["job", "data"], IMAGE, Kind::Whole, None),
    writer("image build", "--keyed --kernel kernel --initrd initrd", &["kernel", "initrd"], IMAGE, Kind::Whole, None),
    writer("image sign", "tiny.igvm --key key.pem --author-key author.pem", &["key.pem", "author.pem"], OUTPUT, Kind::Whole, HERE),
    writer("image sign", "tiny.igvm --key key.pem --signature data", &["data"], OUTPUT, Kind::Whole, None),
    writer("image sign", "tiny.igvm --key key.pem --author-key author.pem --author-signature data", &["data"], OUTPUT, Kind::Whole, None),
    writer("image sign", "tiny.igvm --key pkcs11:pin-source=data", &["data"], OUTPUT, Kind::Whole, None),
    writer("image sign", "ovmf.fd --key key.pem --vcpus 1 --vcpu-type EPYC --kernel kernel --initrd initrd", &["ovmf.fd", "kernel", "initrd"], OUTPUT, Kind::Whole, None),
    writer("image sign", "tiny.igvm --key key.pem --author-key author.pem", &["tiny.igvm"], &["--export-block", "--export-id-key"], Kind::Whole, HERE),
    writer("attest policy", "svsm.igvm guest.igvm", &["svsm.igvm", "guest.igvm"], OUTPUT, Kind::Whole, HERE),
    writer("attest policy", "report.bin", &["report.bin"], OUTPUT, Kind::Whole, None),
    writer("attest policy", "svsm.igvm --kernel kernel --initrd initrd --shim data", &["kernel", "initrd", "data"], OUTPUT, Kind::Whole, None),
    writer("attest request", "", &[], OUTPUT, Kind::Whole, L1),
    writer("attest request", "--tpm --add-to report.bin", &["report.bin"], OUTPUT, Kind::Whole, None),
    writer("attest fetch", "report.bin --no-cache --kds $KDS", &["report.bin"], OUT, COLLATERAL, HERE),
    writer("bench run", "plan.toml --place plain --small", &["plan.toml", "data", "chip"], OUT, Kind::Journal, HERE),
    writer("bench report", "results.jsonl", &["results.jsonl"], OUT, REPORT, HERE),
    writer("boot", "tiny.igvm --kernel kernel --initrd initrd --disk disk", &["tiny.igvm", "kernel", "initrd", "disk", "chip"], LOGS, Kind::Logs, None),
    writer("boot", "tiny.igvm --run true --copy data --disk disk:ro", &["data", "disk"], LOGS, Kind::Logs, None),
    writer("boot", "--run true", &[], &["--log"], Kind::Logs, HERE),
    writer("boot", "tiny.igvm --run true", &[], &["--trace", "--exit-counts", "--result"], Kind::Logs, HERE),
    writer("selftest", "", &["chip"], &["--log", "--junit"], Kind::Logs, HERE),
    writer("selftest", "--hardware", &["chip"], &["--out", "--log", "--junit"], Kind::Whole, None),
    writer("demo", "", &["chip"], OUT, DEMO, HERE),
    writer("container build", "./guest.elf --svsm svsm.igvm", &["guest.elf", "svsm.igvm"], OUT, APP, None),
    writer("container run", "app", &[], &["--receipt"], Kind::Whole, None),
    writer("run", "./guest.elf", &["guest.elf"], OUT, PROOF, None),
    writer("guest run", "guest.igvm", &["guest.igvm"], EVIDENCE, Kind::Whole, L1),
    writer("guest run", "linux.igvm --disk disk --control data", &["linux.igvm", "disk", "data"], EVIDENCE, Kind::Whole, L1),
    writer("guest run", "--keyed ovmf.fd --kernel kernel --initrd initrd", &["ovmf.fd", "kernel", "initrd"], EVIDENCE, Kind::Whole, None),
    writer("confine", "./program", &["program"], EVIDENCE, Kind::Whole, L1),
    writer("confine", "--policy confine.toml --kernel guest.elf ./program", &["confine.toml", "guest.elf"], EVIDENCE, Kind::Whole, None),
];
