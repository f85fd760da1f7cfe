//! An SEV-SNP command line for QEMU, split into what the emulator takes over and what passes through.

use crate::Emulator;
use crate::interrupt::Deferral;
use crate::qemu::{self, POLL_PERIOD, Process};
use anyhow::{Context, Result, bail, ensure};
use artifacts::Scratch;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use igvm_images::{DEFAULT_POLICY, Identity, Plan};
use snp_abi::id_block::{IdAuth, IdBlock};
use snp_abi::report::GuestPolicy;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::thread;
use text::number;
use zerocopy::FromBytes;

/// QEMU's options that take no value. The word after any other is its value, even if it looks like an option.
const FLAGS: &[&str] = &[
    "S",
    "enable-sync-profile",
    "full-screen",
    "jitdump",
    "mem-prealloc",
    "no-fd-bootchk",
    "no-reboot",
    "no-shutdown",
    "no-user-config",
    "nodefaults",
    "nographic",
    "only-migratable",
    "perfmap",
    "preconfig",
    "s",
    "semihosting",
    "snapshot",
    "usb",
    "win2k-hack",
];

/// The units that `-smp` can name.
const TOPOLOGY: [&str; 6] = ["sockets", "dies", "clusters", "modules", "cores", "threads"];

/// The devices that offer legacy virtio, which cannot reach a confidential guest's memory.
const TRANSITIONAL_VIRTIO: [&str; 7] = ["9p", "balloon", "blk", "net", "rng", "scsi", "serial"];

/// Each word written to a frame buffer is an exit, so OVMF would spend minutes on clearing the screen.
const NO_DEFAULT_DISPLAY: [&str; 2] = ["-vga", "none"];

/// The last line of the answer to `-version`.
pub(crate) const EMULATOR_NOTICE: &str = "nsvsm-qemu: SEV-SNP is emulated, and gives no confidentiality";

/// What QEMU's arguments say of an SEV-SNP launch, and the rest of them, which pass through.
#[derive(Debug, Default, PartialEq)]
pub struct CommandLine {
    /// An IGVM file.
    pub igvm: Option<PathBuf>,
    /// Plain OVMF.
    pub bios: Option<PathBuf>,
    /// From `-smp`, at most as many as the emulator has.
    pub vcpus: Option<u16>,
    /// As written, such as `2G`.
    pub memory: Option<String>,
    /// Zeros unless `host-data=` is given.
    pub host_data: [u8; 32],
    /// `--loader` and `--zero-pages` with their values, which are `nsvsm`'s options and not QEMU's.
    pub loader_options: Vec<OsString>,
    /// The value of `policy=`.
    pub policy: Option<u64>,
    id_block: Option<IdBlock>,
    id_auth: Option<Box<IdAuth>>,
    author_key_enabled: bool,
    has_snp_guest: bool,
    /// The id of the machine's memory back end.
    backend: Option<String>,
    passed: Vec<OsString>,
}

/// One of QEMU's comma-separated lists.
struct Options(Vec<(String, String)>);

impl Options {
    /// A first item with no `=` is the value of `implied`.
    fn parse(list: &OsStr, implied: &str) -> Result<Self> {
        let list = list.to_str().context("it is not UTF-8")?;
        ensure!(!list.starts_with('{'), "the JSON syntax is not supported here; write key=value");
        // No argument can hold a NUL.
        let escaped = list.replace(",,", "\0");
        let items = escaped.split(',').filter(|item| !item.is_empty()).map(|item| item.replace('\0', ","));
        let pairs = items.enumerate().map(|(index, item)| match item.split_once('=') {
            Some((key, value)) => (key.to_owned(), value.to_owned()),
            None if index == 0 => (implied.to_owned(), item),
            None => (item, "on".to_owned()),
        });
        Ok(Self(pairs.collect()))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

fn is_on(value: &str) -> bool {
    matches!(value, "on" | "yes" | "true" | "y")
}

fn base64<T: FromBytes>(key: &str, text: &str) -> Result<T> {
    let value = STANDARD.decode(text).ok().and_then(|bytes| T::read_from_bytes(&bytes).ok());
    value.with_context(|| format!("{key} must be {} bytes in base64", size_of::<T>()))
}

impl CommandLine {
    /// Whether the arguments only ask QEMU about itself, as launch scripts do before they launch.
    pub fn is_query(arguments: &[OsString]) -> bool {
        let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
        match words.as_slice() {
            [flag] => matches!(flag.trim_start_matches('-'), "h" | "help" | "version"),
            [_, value] => value == "help" || value == "?" || value.ends_with(",help"),
            _ => false,
        }
    }

    /// The line to add to QEMU's answer to such a query, for what the emulator offers beyond it.
    pub fn addition(query: &[OsString]) -> Option<&'static str> {
        let words: Vec<_> = query.iter().map(|word| word.to_str()).collect::<Option<_>>()?;
        match (words.first()?.trim_start_matches('-'), &words[1..]) {
            ("version", []) => Some(EMULATOR_NOTICE),
            ("h" | "help", []) => Some("nsvsm-qemu also takes -machine igvm-cfg=id,device-plane=n"),
            ("object", ["help" | "?"]) => Some("  igvm-cfg"),
            _ => None,
        }
    }

    /// The error names the first option that the emulator cannot honour.
    pub fn parse(arguments: &[OsString]) -> Result<Self> {
        let mut line = Self::default();
        let mut backends = Vec::new();
        let mut words = arguments.iter();
        while let Some(word) = words.next() {
            match word.to_str().filter(|word| word.starts_with('-')).map(|word| word.trim_start_matches('-'))
            {
                Some("enable-kvm") => {}
                Some(name) if matches!(name.split('=').next(), Some("loader" | "zero-pages")) => {
                    line.loader_options.push(format!("--{name}").into());
                    if !name.contains('=') {
                        line.loader_options.extend(words.next().cloned());
                    }
                }
                Some("daemonize") => {
                    bail!("-daemonize is not supported: start nsvsm in the background instead")
                }
                Some(name) if !FLAGS.contains(&name) => {
                    let value = words.next().with_context(|| format!("-{name} needs a value"))?;
                    if name == "object" && value.as_encoded_bytes().starts_with(b"memory-backend-") {
                        backends.push(value);
                    } else if !line
                        .take(name, value)
                        .with_context(|| format!("-{name} {}", value.display()))?
                    {
                        line.passed.extend([word.clone(), value.clone()]);
                    }
                }
                _ => line.passed.push(word.clone()),
            }
        }
        for backend in backends {
            line.memory_backend(backend)?;
        }
        ensure!(line.has_snp_guest, "there is no -object sev-snp-guest; QEMU itself runs other VMs");
        ensure!(line.igvm.is_some() != line.bios.is_some(), "name one firmware: an IGVM file or -bios");
        ensure!(line.id_block.is_some() == line.id_auth.is_some(), "id-block and id-auth go together");
        Ok(line)
    }

    /// Returns whether the option is the emulator's, and so is kept from QEMU.
    fn take(&mut self, name: &str, value: &OsStr) -> Result<bool> {
        let text = value.to_string_lossy();
        match name {
            "accel" | "cpu" => {}
            "bios" => self.bios = Some(value.into()),
            "m" => self.memory = Options::parse(value, "size")?.get("size").map(str::to_owned),
            "smp" => {
                let options = Options::parse(value, "cpus")?;
                self.smp(&options)?;
                // A topology decides the APIC ids, so QEMU gets it.
                return Ok(TOPOLOGY.iter().all(|unit| options.get(unit).is_none()));
            }
            "M" | "machine" => self.machine(&Options::parse(value, "type")?)?,
            "object" if ["sev-", "tdx-", "igvm-"].iter().any(|kind| is_object(&text, kind)) => {
                self.object(&Options::parse(value, "qom-type")?)?;
            }
            "numa" | "incoming" | "loadvm" | "readconfig" | "pflash" => bail!("it cannot be emulated"),
            "drive" if text.split(',').any(|item| item == "if=pflash") => {
                bail!("an SEV-SNP guest has no flash; use -bios or an IGVM file")
            }
            "device" if text.starts_with("vfio") => bail!("it cannot be emulated"),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn smp(&mut self, options: &Options) -> Result<()> {
        let count = match options.get("cpus").or(options.get("maxcpus")) {
            Some(count) => number(count)?,
            None => TOPOLOGY
                .iter()
                .filter_map(|unit| options.get(unit))
                .try_fold(1_u64, |product, count| number(count).map(|count| product.saturating_mul(count)))?,
        };
        let most = emulator::MAX_VCPUS;
        ensure!((1..=most.into()).contains(&count), "the emulator runs 1 to {most} vCPUs");
        self.vcpus = Some(count as u16);
        Ok(())
    }

    fn machine(&mut self, options: &Options) -> Result<()> {
        for (key, value) in options.pairs() {
            match key.replace('_', "-").as_str() {
                "type" => ensure!(value == "q35" || value.starts_with("pc-q35-"), "only q35 can be emulated"),
                "smm" => ensure!(!is_on(value), "an SEV-SNP guest has no SMM"),
                "hpet" => ensure!(is_on(value), "the emulator needs the HPET"),
                "pflash0" | "pflash1" => bail!("an SEV-SNP guest has no flash; use -bios or an IGVM file"),
                "firmware" => self.bios = Some(value.into()),
                "memory-backend" => self.backend = Some(value.into()),
                "accel"
                | "confidential-guest-support"
                | "memory-encryption"
                | "igvm-cfg"
                | "kernel-irqchip"
                | "device-plane"
                | "kvm-type" => {}
                _ => self
                    .passed
                    .extend(["-machine".into(), format!("{key}={}", value.replace(',', ",,")).into()]),
            }
        }
        Ok(())
    }

    fn object(&mut self, options: &Options) -> Result<()> {
        match options.get("qom-type").unwrap_or_default() {
            "igvm-cfg" => self.igvm = Some(options.get("file").context("it has no file=")?.into()),
            "sev-snp-guest" => options.pairs().try_for_each(|(key, value)| self.snp_property(key, value))?,
            other => bail!("{other} cannot be emulated, only sev-snp-guest"),
        }
        Ok(())
    }

    fn snp_property(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "qom-type" => self.has_snp_guest = true,
            // These describe the real host. The guest learns the emulated C-bit from CPUID.
            "id" | "sev-device" | "cbitpos" | "reduced-phys-bits" | "init-flags" => {}
            "igvm-file" => self.igvm = Some(value.into()),
            "policy" => self.policy = Some(number(value)?),
            "host-data" => self.host_data = base64(key, value)?,
            "id-block" => self.id_block = Some(base64(key, value)?),
            "id-auth" => self.id_auth = Some(Box::new(base64(key, value)?)),
            "author-key-enabled" | "auth-key-enabled" => self.author_key_enabled = is_on(value),
            "kernel-hashes" | "vcek-disabled" | "secure-tsc" if !is_on(value) => {}
            _ => bail!("{key} cannot be emulated"),
        }
        Ok(())
    }

    /// The emulator lays out the guest's RAM itself. Other back ends belong to devices.
    fn memory_backend(&mut self, list: &OsStr) -> Result<()> {
        let options =
            Options::parse(list, "qom-type").with_context(|| format!("-object {}", list.display()))?;
        if self.backend.is_some() && options.get("id") == self.backend.as_deref() {
            // Unlike that of -m, this size is in bytes unless it has a unit.
            let in_bytes = |size: &str| number(size).map_or(size.into(), |bytes| format!("{}K", bytes >> 10));
            self.memory = self.memory.take().or(options.get("size").map(in_bytes));
        } else {
            self.passed.extend(["-object".into(), list.into()]);
        }
        Ok(())
    }

    /// Gives the launch the command line's policy, and its ID block if it has one. An IGVM file's policy never
    /// counts: QEMU has started the launch by the time that it reads the file.
    pub fn apply(&self, plan: &mut Plan) -> Result<()> {
        let launched = self.policy.map_or(DEFAULT_POLICY, GuestPolicy);
        if let Some((block, auth)) = self.id_block.zip(self.id_auth.clone()) {
            plan.policy = block.policy;
            plan.id_block = Some(Identity::new(block, auth, self.author_key_enabled).to_igvm());
        }
        let signed = plan.policy.0;
        ensure!(
            plan.id_block.is_none() || signed == launched.0,
            "the ID block is for the policy {signed:#x}, not {:#x}; give sev-snp-guest policy={signed:#x}",
            launched.0
        );
        plan.policy = launched;
        Ok(())
    }

    /// Runs QEMU on the emulator with the options that pass through, on this process's standard streams.
    pub fn run(&self, emulator: &Emulator, vcpus: u16, memory: u64) -> Result<ExitStatus> {
        let signals = Deferral::begin()?;
        let scratch = Scratch::new("vm")?;
        let prepared = emulator.prepare(vcpus, memory, scratch.path(), false)?;
        let mut command = qemu::command(&qemu::default_qemu());
        let defaults =
            NO_DEFAULT_DISPLAY.map(OsString::from).into_iter().chain(virtio_defaults().map(Into::into));
        let mut qemu = Process::start(
            command.args(prepared.machine.qemu_arguments(defaults.chain(self.passed.clone()))),
        )?;
        loop {
            signals.check()?;
            if let Some(status) = qemu.ended()? {
                return prepared.conclude().map(|()| status);
            }
            thread::sleep(POLL_PERIOD);
        }
    }
}

/// What QEMU itself does for the devices of a confidential guest.
fn virtio_defaults() -> impl Iterator<Item = String> {
    let modern = TRANSITIONAL_VIRTIO.iter().map(|kind| format!("virtio-{kind}-pci.disable-legacy=on"));
    modern.chain(["virtio-device.iommu_platform=on".into()]).flat_map(|setting| ["-global".into(), setting])
}

/// Whether an `-object` is of a type that starts with `kind`, in either of QEMU's syntaxes.
fn is_object(list: &str, kind: &str) -> bool {
    list.starts_with(kind)
        || list.contains(&format!("qom-type={kind}"))
        || list.contains(&format!("\"{kind}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn both_spellings_mean_the_same_launch() {
        let common = "-enable-kvm -cpu EPYC-v4 -smp sockets=2,cores=2 -append -m -nographic disk.img \
                      -object memory-backend-memfd,id=ram,size=2147483648 --object memory-backend-ram,id=other,size=1M";
        let new = "-machine q35,confidential-guest-support=s,memory-backend=ram,igvm-cfg=i,device-plane=1,vmport=off \
                   -object sev-snp-guest,id=s,cbitpos=51,policy=0x30001 -object igvm-cfg,id=i,file=a,,b=c";
        let old = "-M pc-q35-8.2,memory-encryption=s -machine memory-backend=ram,vmport=off \
                   -object sev-snp-guest,id=s,init-flags=5,igvm-file=a,,b=c,policy=196609";
        let [new, old] =
            [new, old].map(|line| CommandLine::parse(&words(&format!("{line} {common}"))).unwrap());
        assert_eq!(new, old);
        assert_eq!((new.igvm, new.vcpus, new.policy), (Some("a,b=c".into()), Some(4), Some(0x30001)));
        assert_eq!(new.memory.as_deref(), Some("2097152K"));
        let passed = "-machine vmport=off -smp sockets=2,cores=2 -append -m -nographic disk.img -object memory-backend-ram,id=other,size=1M";
        assert_eq!(new.passed, words(passed));
    }

    #[test]
    fn what_cannot_be_emulated_is_refused_by_name() {
        let cases = [
            ("-object sev-guest,id=s", "sev-guest cannot"),
            ("-object tdx-guest,id=s", "tdx-guest cannot"),
            ("-object sev-snp-guest,kernel-hashes=on", "kernel-hashes cannot"),
            ("-object sev-snp-guest,host-data=AAAA", "host-data must be 32 bytes"),
            ("-object sev-snp-guest,policy=high", "\"high\" is not a number"),
            ("-object {\"qom-type\":\"sev-snp-guest\"}", "JSON"),
            ("-object igvm-cfg,file=a", "name one firmware"),
            ("-machine pc", "only q35"),
            ("-machine smm=on", "no SMM"),
            ("-drive if=pflash,file=a", "no flash"),
            ("-numa node", "-numa node: it cannot"),
            ("-smp 0", "vCPUs"),
            ("-daemonize", "-daemonize"),
            ("-kernel", "-kernel needs a value"),
        ];
        for (option, message) in cases {
            let error =
                CommandLine::parse(&words(&format!("-object sev-snp-guest -bios a {option}"))).unwrap_err();
            assert!(format!("{error:#}").contains(message), "{option}: {error:#}");
        }
        assert!(CommandLine::parse(&words("-bios a")).unwrap_err().to_string().contains("sev-snp-guest"));
    }
}
