//! Debian's own kernel and busybox, and our driver built for that kernel.

use crate::Parts;
use anyhow::{Context, Result};
use artifacts::{Apt, Cache, Key, Scratch, local_suite, step, tool, unpack_deb};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;

const SERIES: &str = "6.12";

/// `sev-guest` needs AES-GCM without depending on its modules. Dependencies are added.
const MODULES: [&str; 5] = ["gcm", "ghash-generic", REPORT_MODULE, "virtio_blk", "tun"];
const REPORT_MODULE: &str = "sev-guest";

/// Those of a nested Linux guest.
const GUEST_MODULES: [&str; 7] = [
    "gcm",
    "ghash-generic",
    "sev-guest",
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "vmw_vsock_virtio_transport",
];

/// L1 loads these only under an SVSM with a vTPM.
const VARIABLE_MODULES: [&str; 1] = ["efivarfs"];

const SCSI_MODULES: [&str; 2] = ["virtio_scsi", "sd_mod"];

/// Those of the containers' guest: what it always loads, and what a scratch disk and a network card need.
const CONTAINER_MODULES: [&str; 10] = [
    "gcm",
    "ghash-generic",
    "sev-guest",
    "virtio_mmio",
    "virtio_blk",
    "vmw_vsock_virtio_transport",
    "sha256-ssse3",
    "dm-verity",
    "erofs",
    "overlay",
];
const SCRATCH_MODULES: [&str; 4] = ["aesni-intel", "dm-integrity", "dm-crypt", "brd"];
const NETWORK_MODULES: [&str; 1] = ["virtio_net"];

/// Each set of modules, and its folder in the cache entry.
const MODULE_SETS: [(&[&str], &str); 7] = [
    (&MODULES, "."),
    (&GUEST_MODULES, "guest"),
    (&VARIABLE_MODULES, "variables"),
    (&SCSI_MODULES, "scsi"),
    (&CONTAINER_MODULES, "base"),
    (&SCRATCH_MODULES, "scratch"),
    (&NETWORK_MODULES, "network"),
];

const GUEST_MODULE: &str = "guest/nested_guest.ko";

const SHIM: &str = "shimx64.efi";

const HEADERS: [&str; 3] = ["headers.deb", "headers-common.deb", "kbuild.deb"];

/// A cache entry with the files that the stock L1 takes from Debian's packages.
pub struct Debian {
    /// It has L1's modules.
    pub folder: PathBuf,
    /// As `uname -r` prints it.
    release: String,
}

impl Debian {
    pub fn fetch(cache: &Cache) -> Result<Self> {
        // The driver must be built with the kernel's own compiler, so the suite follows this machine's.
        let suite = if local_suite() == "bookworm" { "bookworm-backports" } else { local_suite() };
        let key = Key::default().with(suite).with(SERIES).with(format!("{MODULE_SETS:?}"));
        let folder = cache.entry("linux", &key, |entry| {
            step(&format!("Fetching Linux {SERIES} and busybox from Debian"), || {
                fetch_kernel(cache, suite, entry)?;
                fetch_busybox(cache, local_suite(), entry)
            })
        })?;
        Ok(Self { release: fs::read_to_string(folder.join("release"))?, folder })
    }

    pub fn kernel(&self) -> PathBuf {
        self.folder.join("vmlinuz")
    }

    pub fn busybox(&self) -> PathBuf {
        self.folder.join("busybox")
    }

    /// Two lists of names that two CPUs can load at once, with each module after those that it needs.
    pub fn load_order(&self) -> Result<[String; 2]> {
        let names = fs::read_to_string(self.folder.join("modules"))?.replace('\n', " ");
        let (first, rest) =
            names.split_once(REPORT_MODULE).context("the kernel has no driver for reports")?;
        Ok([format!("{first}{REPORT_MODULE}"), rest.to_owned()])
    }

    /// The modules of a set, by its folder, each after those that it depends on.
    pub fn modules_of(&self, set: &str) -> Result<Vec<PathBuf>> {
        let folder = self.folder.join(set);
        let names = fs::read_to_string(folder.join("modules"))?;
        Ok(names.lines().map(|name| folder.join(format!("{name}.ko"))).collect())
    }

    /// A folder with the modules built from the driver's `source` folder. A guest's own is [`GUEST_MODULE`] in it.
    pub fn driver(&self, cache: &Cache, source: &Path) -> Result<PathBuf> {
        let key = Key::default().with(&self.release).with_tree(source)?;
        cache.entry("driver", &key, |entry| {
            let title = format!("Building the driver for Linux {}", self.release);
            step(&title, || self.build_driver(source, entry)).context("cannot build the driver")
        })
    }

    /// The stock guests' own module.
    pub fn guest_module(&self, parts: &Parts) -> Result<PathBuf> {
        Ok(self.driver(parts.cache(), &parts.driver_source()?)?.join(GUEST_MODULE))
    }

    fn build_driver(&self, source: &Path, entry: &Path) -> Result<()> {
        let folder = tool::build_folder("driver")?;
        for deb in HEADERS {
            unpack_deb(&self.folder.join(deb), folder.path())?;
        }
        let module = folder.path().join("module");
        tool::run(tool::isolated("cp").arg("-R").arg(source).arg(&module))?;
        let headers = |name: &str| folder.path().join(format!("usr/src/linux-headers-{name}"));
        let common = headers(&self.release.replace("cloud-amd64", "common"));
        for part in ["", "guest"] {
            // The flavour's own Makefile only includes the common one, by its installed path.
            let mut make = tool::isolated("make");
            make.arg("-C").arg(headers(&self.release)).arg("-f").arg(common.join("Makefile"));
            make.arg(format!("-j{}", thread::available_parallelism()?));
            make.arg(format!("M={}", module.join(part).components().as_path().display()));
            // A guest's digest covers its module, so that must not depend on where it was built.
            make.arg(format!("KCFLAGS=-ffile-prefix-map={}=", folder.path().display()));
            tool::run(make.args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"]))?;
            let built = modules_in(&module.join(part))?;
            tool::run(
                tool::isolated("strip").args(["--strip-debug", "-R", ".note.gnu.build-id"]).args(&built),
            )?;
            fs::create_dir_all(entry.join(part))?;
            tool::run(tool::isolated("cp").args(&built).arg(entry.join(part)))?;
        }
        Ok(())
    }
}

/// The program that gives a container its network, linked against this machine's libraries.
pub fn passt(cache: &Cache) -> Result<Vec<u8>> {
    let entry = cache.entry("passt", &Key::default().with(local_suite()), |entry| {
        step("Fetching passt from Debian", || {
            let package = unpack(&Apt::binaries(cache, local_suite())?, "passt")?;
            Ok(fs::copy(package.path().join("usr/bin/passt"), entry.join("passt")).map(drop)?)
        })
    })?;
    Ok(fs::read(entry.join("passt"))?)
}

/// Debian's first boot loader, as Microsoft signed it. It trusts the key that signs Debian's kernels.
pub fn shim(cache: &Cache) -> Result<PathBuf> {
    let entry = cache.entry("shim", &Key::default().with(local_suite()), |entry| {
        step("Fetching shim from Debian", || {
            let package = unpack(&Apt::binaries(cache, local_suite())?, "shim-signed")?;
            let signed = package.path().join("usr/lib/shim/shimx64.efi.signed");
            Ok(fs::copy(signed, entry.join(SHIM)).map(drop)?)
        })
    })?;
    Ok(entry.join(SHIM))
}

pub fn modules_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "ko"));
    paths.sort();
    Ok(paths)
}

fn fetch_kernel(cache: &Cache, suite: &str, entry: &Path) -> Result<()> {
    let apt = Apt::binaries(cache, suite)?;
    let images = apt.dependencies("linux-image-cloud-amd64")?;
    let release = images
        .iter()
        .filter_map(|package| package.strip_prefix("linux-image-"))
        .find(|release| release.starts_with(&format!("{SERIES}.")))
        .with_context(|| format!("Debian {suite} offers no Linux {SERIES}, only [{}]", images.join(", ")))?;
    let version = release.trim_end_matches("-cloud-amd64");
    let headers = [
        format!("linux-headers-{release}"),
        format!("linux-headers-{version}-common"),
        format!("linux-kbuild-{version}"),
    ];
    for (package, file) in headers.iter().zip(HEADERS) {
        apt.download(package, &entry.join(file))?;
    }

    let image = unpack(&apt, &format!("linux-image-{release}"))?;
    fs::copy(find(image.path(), &format!("vmlinuz-{release}"))?, entry.join("vmlinuz"))?;
    for (names, folder) in MODULE_SETS {
        let folder = &entry.join(folder);
        fs::create_dir_all(folder)?;
        let mut order = Vec::new();
        names.iter().try_for_each(|name| take_module(image.path(), name, folder, &mut order))?;
        fs::write(folder.join("modules"), order.join("\n"))?;
    }
    Ok(fs::write(entry.join("release"), release)?)
}

fn fetch_busybox(cache: &Cache, suite: &str, entry: &Path) -> Result<()> {
    let package = unpack(&Apt::binaries(cache, suite)?, "busybox-static")?;
    let binary = ["bin/busybox", "usr/bin/busybox"].iter().map(|path| package.path().join(path));
    let binary = binary.into_iter().find(|path| path.exists()).context("busybox-static has no busybox")?;
    fs::copy(binary, entry.join("busybox"))?;
    Ok(())
}

fn unpack(apt: &Apt, package: &str) -> Result<Scratch> {
    let folder = tool::build_folder("deb")?;
    let deb = folder.path().join("package.deb");
    apt.download(package, &deb)?;
    unpack_deb(&deb, folder.path())?;
    Ok(folder)
}

fn find(folder: &Path, pattern: &str) -> Result<PathBuf> {
    let mut command = tool::isolated("find");
    let found = tool::output(command.arg(folder).args(["-type", "f", "-name", pattern, "-print", "-quit"]))?;
    Ok(found.lines().next().with_context(|| format!("Debian's kernel package has no {pattern}"))?.into())
}

/// Decompresses a module into `entry`, where an emulated CPU need not, and appends it to the load `order`.
fn take_module(image: &Path, name: &str, entry: &Path, order: &mut Vec<String>) -> Result<()> {
    let module = entry.join(format!("{name}.ko"));
    if module.exists() {
        return Ok(());
    }
    let mut xz = tool::isolated("xz");
    tool::output(xz.arg("-dc").arg(find(image, &format!("{name}.ko.xz"))?).stdout(File::create(&module)?))?;
    for dependency in dependencies(&fs::read(&module)?) {
        take_module(image, &dependency, entry, order)?;
    }
    order.push(name.to_owned());
    Ok(())
}

fn dependencies(module: &[u8]) -> Vec<String> {
    let list = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
    String::from_utf8_lossy(list.unwrap_or_default()).split_terminator(',').map(str::to_owned).collect()
}
