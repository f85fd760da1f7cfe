//! Plain firmware, a seeded spread of ways to launch it, and sev-snp-measure as the judge of their digests.

use super::{Finished, Folder, outside_tool};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use std::path::PathBuf;
use vm::Parts;

/// A folder with our `OVMF.fd`, the firmware `tiny.fd` of `tiny_ovmf.s`, a `vmlinuz` and an `initrd`.
pub struct Judge {
    pub folder: Folder,
    tool: PathBuf,
}

impl Judge {
    pub fn new() -> Option<Self> {
        let tool = outside_tool("sev-snp-measure")?;
        let folder = Folder::new();
        folder.write("OVMF.fd", Parts::open().unwrap().ovmf().unwrap());
        folder.write("tiny.s", include_str!("tiny_ovmf.s"));
        folder.run("as", &["tiny.s", "-o", "tiny.o"]).exits(0);
        folder.run("objcopy", &["-O", "binary", "-j", ".text", "tiny.o", "tiny.fd"]).exits(0);
        // As much of a Linux as QEMU wants to see: four sectors of setup, boot protocol 2.15, loaded high.
        let mut kernel = vec![0; 0x2000];
        kernel[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
        kernel[0x211] = 1;
        kernel[0x22c..0x230].copy_from_slice(&0x7fff_ffffu32.to_le_bytes());
        folder.write("vmlinuz", kernel);
        folder.write("initrd", "an initramfs");
        Some(Self { folder, tool })
    }

    /// sev-snp-measure's digest for a firmware and its options, which `line` has as a shell would.
    pub fn digest(&self, line: &str) -> String {
        let words = shell_words::split(&format!("--mode snp --ovmf {line}")).unwrap();
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        self.folder.run(&self.tool, &words).exits(0).stdout.trim().into()
    }

    /// Runs `nsvsm` with the words of `line`.
    pub fn nsvsm(&self, line: &str) -> Finished {
        let words = shell_words::split(line).unwrap();
        self.folder.nsvsm(&words.iter().map(String::as_str).collect::<Vec<_>>())
    }
}

/// Seeded choices.
pub struct Spread(ChaCha8Rng);

impl Spread {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    pub fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.0.next_u32() as usize % values.len()]
    }

    /// No kernel, or one with or without the rest.
    pub fn boot(&mut self) -> String {
        let initrd = self.pick(&["", "--initrd initrd"]);
        let append = self.pick(&["", "--append console=ttyS0", "--append 'a,b  \"c\" é '"]);
        let boot = format!("--kernel vmlinuz {initrd} {append}");
        self.pick(&["", &boot, &boot]).into()
    }
}
