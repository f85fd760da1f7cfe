//! Debian's unmodified tpm2-tools, in the stock L1.

use super::{Finished, Folder};
use anyhow::Result;
use artifacts::{Apt, Cache, Key, tool, unpack_deb};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const SUITE: &str = "trixie";

/// Defines the program `tpm2`, which runs on the libraries of its own disk. `tpm2 quote` is `tpm2_quote`.
const PRELUDE: &str = r#"
    mkdir /tools && mount -t ext4 -o ro /dev/vda /tools || exit
    libraries=/tools/usr/lib/x86_64-linux-gnu
    printf '#!/bin/sh\nexec %s "$@"\n' \
        "$libraries/ld-linux-x86-64.so.2 --library-path $libraries /tools/usr/bin/tpm2" >/bin/tpm2
    chmod +x /bin/tpm2
    export TPM2TOOLS_TCTI=device:/dev/tpmrm0
"#;

/// Unpacks `packages` of Debian 13 and all that they depend on as `root`. None of their scripts runs.
pub fn unpack_debian(cache: &Cache, packages: &[&str], root: &Path) -> Result<()> {
    let downloads = tool::build_folder("debs")?;
    let debs = Apt::binaries(cache, SUITE)?.download_with_dependencies(packages, downloads.path())?;
    debs.iter().try_for_each(|deb| unpack_deb(deb, root))
}

/// A file system with the tools, in the cache.
fn tools_disk() -> PathBuf {
    let cache = Cache::open().unwrap();
    let make = |entry: &Path| {
        let folder = tool::build_folder("tpm2-tools")?;
        let root = folder.path().join("root");
        unpack_debian(&cache, &["tpm2-tools"], &root)?;
        fs::remove_dir_all(root.join("usr/share"))?;
        let mut mke2fs = tool::isolated("/sbin/mke2fs");
        mke2fs.args(["-q", "-t", "ext4", "-O", "^has_journal", "-b", "4096", "-d"]);
        tool::run(mke2fs.arg(root).arg(entry.join("disk")).arg("96M"))
    };
    cache.entry("tpm2-tools", &Key::default().with(SUITE), make).unwrap().join("disk")
}

impl Folder {
    /// As [`Folder::in_l1`], for a script that runs `tpm2`. The tools take `/dev/vda`.
    pub fn with_tpm_tools(&self, options: &[&str], files: &[(&str, &[u8])], script: &str) -> Finished {
        let disk = format!("{}:ro", tools_disk().display());
        self.in_l1(&[&["--disk", &disk], options].concat(), files, &format!("{PRELUDE}{script}"))
    }
}

/// A script that prints what [`replayed_pcrs`] needs.
pub const REPLAY: &str = "
    tpm2 eventlog /sys/kernel/security/tpm0/binary_bios_measurements >events.yaml
    echo replayed=$(sed -n '/^pcrs:/,$p' events.yaml | tr -d ' ')
    echo read=$(tpm2 pcrread | tr -d ' ')
";

/// Checks that the firmware's log replays to the TPM's PCRs in every bank, and returns the PCRs that it extends in SHA-256's.
#[track_caller]
pub fn replayed_pcrs(run: &Finished) -> Vec<u8> {
    let replayed = banks(run.value("replayed"));
    let read = banks(run.value("read"));
    assert!(replayed.keys().eq(read.keys()), "a bank is not measured into: {replayed:?} {read:?}");
    for (bank, pcrs) in &replayed {
        for (index, value) in pcrs {
            assert_eq!(value, &read[bank][index], "PCR {index} of {bank}");
        }
    }
    replayed["sha256"].keys().copied().collect()
}

/// Reads words such as `sha256: 0:0x12ab 1:0x34cd`. A bank without PCRs is left out.
fn banks(words: &str) -> BTreeMap<&str, BTreeMap<u8, String>> {
    let mut banks = BTreeMap::<_, BTreeMap<_, _>>::new();
    let mut bank = "";
    for (name, value) in words.split(' ').map(|word| word.split_once(':').unwrap()) {
        match name.parse() {
            Ok(index) => drop(banks.entry(bank).or_default().insert(index, value.to_lowercase())),
            Err(_) => bank = name,
        }
    }
    banks
}
