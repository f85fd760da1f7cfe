//! The kernel's command line, and the arguments that would open the guest to L1.

use super::recipe::LinuxImage;
use crate::Error;
use derive_more::Display;

/// Each bounce-buffer slab is 2 KiB, and costs time to share. Without PCI, `pci_arch_init` only logs "PCI: Fatal".
const COMMON: &str = "efi=noruntime pci=off initcall_blacklist=pci_arch_init swiotlb=4096 panic=-1";

/// A console would print the registers at any exception that L1 injects, and take SysRq from L1. Nor may
/// the kernel go on without a task that such an exception has killed.
const CLOSED: &str = "console=null sysctl.kernel.sysrq=0 oops=panic";

/// Our module starts the other CPUs. Linux would go on after one that L1 holds back, which could later run on the next one's stack.
const WITH_MODULE: &str = "maxcpus=1 noreplace-smp";

/// On dedicated vCPUs the machine's devices are L1's, so Linux must not reset it or find its serial port. Our module
/// stands in for the bounce buffer and `sev-guest`.
const DEDICATED: &str = "panic=0 8250.nr_uarts=0 swiotlb=noforce initcall_blacklist=snp_init_platform_device";

const MAX_LENGTH: usize = 2047;

/// An argument that lets L1 see into the guest or steer it, and so makes a debug image.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
#[display("{argument:?} gives L1 {what}")]
pub struct Opening {
    /// As the kernel reads it.
    pub argument: String,
    what: &'static str,
    /// Whether it takes effect before init could check the guest's policy.
    early: bool,
}

/// The openings among a user's kernel arguments.
pub fn openings(append: &str) -> Vec<Opening> {
    let arguments = split(append);
    let verified = verified_root(&arguments);
    let opening = |argument: &String| {
        let (name, value) = argument.split_once('=').unwrap_or((argument, ""));
        // The kernel takes - for _ in a name and / for . in a sysctl's, and `__setup` matches a name's start.
        let name = name.replace('-', "_").replace('/', ".");
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let (what, early) = match name.as_str() {
            "console" if matches!(value, "" | "null" | "ttynull") => return None,
            "console" => ("a kernel console", true),
            _ if starts(&["earlycon", "earlyprintk", "netconsole"]) => ("a kernel console", true),
            _ if starts(&["kgdb", "ekgdb"]) => ("a kernel debugger", true),
            "sysctl.kernel.sysrq" if value != "0" => ("SysRq", false),
            _ if starts(&["sysrq_always_enabled"]) => ("SysRq", false),
            "root" if Some(value) == verified => return None,
            "root" | "nfsroot" | "mount.usr" => ("the choice of the root file system", false),
            "resume" => ("the choice of a memory image to resume", true),
            "rdinit" if ["sh", "ash", "bash", "dash"].contains(&value.rsplit('/').next()?) => {
                ("a shell", true)
            }
            _ => return None,
        };
        Some(Opening { argument: argument.clone(), what, early })
    };
    arguments.iter().filter_map(opening).collect()
}

/// The one device that these arguments put under dm-verity, if none of them weakens that.
fn verified_root(arguments: &[String]) -> Option<&'static str> {
    let arguments: Vec<_> = arguments.iter().map(|argument| argument.replace('-', "_")).collect();
    let weakens = |argument: String| match argument.split_once("systemd.verity=") {
        Some((_, switch)) => !["1", "yes", "true", "on"].contains(&switch),
        None => argument.contains("ignore_corruption") || argument.contains("check_at_most_once"),
    };
    if arguments.iter().any(|argument| weakens(argument.to_lowercase())) {
        return None;
    }
    let all = |name| arguments.iter().filter_map(|argument| argument.strip_prefix(name)).collect::<Vec<_>>();
    let devices = match (&all("dm_mod.create=")[..], &all("roothash=")[..]) {
        ([], [hash]) if !hash.is_empty() => return Some("/dev/mapper/root"),
        (&[devices], _) => devices,
        _ => return None,
    };
    // A name, a UUID, a minor number, flags and one table. More would be another table or device.
    let [_, _, "" | "0", _, table] = devices.split([',', ';']).collect::<Vec<_>>()[..] else { return None };
    (table.split_whitespace().nth(2) == Some("verity")).then_some("/dev/dm-0")
}

/// As Linux's `next_arg`, whose white space takes in the byte 0xa0. It also reads on past `--`, where an
/// initramfs may.
fn split(line: &str) -> Vec<String> {
    words(line).map(unquoted).collect()
}

/// One byte lies between each and the next.
fn words(line: &str) -> impl Iterator<Item = &[u8]> {
    let mut quoted = false;
    line.as_bytes().split(move |&byte| {
        quoted ^= byte == b'"';
        !quoted && matches!(byte, b'\t'..=b'\r' | b' ' | 0xa0)
    })
}

fn unquoted(word: &[u8]) -> String {
    String::from_utf8_lossy(word).replace('"', "")
}

impl LinuxImage<'_> {
    /// All that the kernel is told.
    pub fn command_line(&self) -> String {
        self.line(self.console(!self.keyed), if self.has_module { WITH_MODULE } else { "" })
    }

    /// What it is told on dedicated vCPUs, if the image can run there.
    pub fn dedicated_command_line(&self) -> Option<String> {
        let line = self.line(self.console(false), &format!("{WITH_MODULE} {DEDICATED}"));
        (self.has_module && !self.keyed && line.len() <= MAX_LENGTH).then_some(line)
    }

    /// `last` follows the user's arguments, so that it counts. It comes before those for init, and before an open quote.
    fn line(&self, console: &str, last: &str) -> String {
        let is_closed = |word: &[u8]| word.iter().filter(|&&byte| byte == b'"').count().is_multiple_of(2);
        let for_kernel = words(self.append).take_while(|word| is_closed(word) && unquoted(word) != "--");
        let end = for_kernel.map(|word| word.len() + 1).sum::<usize>();
        // A byte 0xa0 can end a word in the middle of a character.
        let end = if last.is_empty() { self.append.len() } else { self.append.floor_char_boundary(end) };
        let (kernel, rest) = self.append.split_at(end);
        let parts = [console, COMMON, kernel, last, rest].into_iter().filter(|part| !part.is_empty());
        parts.collect::<Vec<_>>().join(" ").trim_end().to_owned()
    }

    fn console(&self, has_serial_port: bool) -> &'static str {
        match (self.is_debug(), has_serial_port) {
            (false, _) => CLOSED,
            (true, true) => "console=ttyS0",
            (true, false) => "console=hvc0",
        }
    }

    pub(super) fn check_command_line(&self) -> Result<(), Error> {
        let openings = openings(self.append);
        let excess = self.command_line().len().saturating_sub(MAX_LENGTH);
        let problem = if self.append.contains('\0') {
            "it holds a NUL".into()
        } else if excess > 0 {
            format!("it is {excess} bytes longer than the {MAX_LENGTH} that Linux takes")
        } else if let Some(opening) = openings.iter().find(|opening| self.keyed && opening.early) {
            format!("{opening}, before a keyed guest could check that its policy allows debugging")
        } else if let Some(opening) = openings.first().filter(|_| !self.is_debug()) {
            format!("{opening}, which only a debug image may do, and the policy forbids debugging")
        } else {
            return Ok(());
        };
        Err(Error::CommandLine(problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_for_our_module_are_the_kernels_last() {
        let image = |append| LinuxImage { append, has_module: true, ..LinuxImage::new(&[], &[]) };
        let arguments = |line: &str| split(line).into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>();
        for (append, after) in [
            ("", ""),
            ("panic=5 maxcpus=8", ""),
            ("-- a", "-- a"),
            ("a=1\t--\nb c", "-- b c"),
            ("a=\"x -- y\"", ""),
            ("a \"--\" b", "-- b"),
            ("maxcpus=8 a=\"open quote", "a=\"open quote"),
            ("maxcpus=8\u{a0}-- b", "-- b"),
        ] {
            let ends =
                |line: String, ours: &str| arguments(&line).ends_with(&arguments(&format!("{ours} {after}")));
            assert!(ends(image(append).command_line(), WITH_MODULE), "{append:?}");
            let ours = format!("{WITH_MODULE} {DEDICATED}");
            assert!(ends(image(append).dedicated_command_line().unwrap(), &ours), "{append:?}");
        }
        assert_eq!(image(&"x".repeat(1850)).dedicated_command_line(), None);

        let own = LinuxImage { append: "a -- b", ..LinuxImage::new(&[], &[]) };
        assert_eq!(own.command_line(), format!("{CLOSED} {COMMON} a -- b"));
        assert_eq!(own.dedicated_command_line(), None);
    }

    #[test]
    fn an_opening_is_found_however_it_is_spelled() {
        for (append, argument) in [
            ("quiet console=ttyS0,115200", "console=ttyS0,115200"),
            ("\"console=hvc0\"", "console=hvc0"),
            ("a=1\tconsole=\"ttyS0\"\r\n", "console=ttyS0"),
            ("a\u{a0}earlyprintk=serial", "earlyprintk=serial"),
            ("earlycon", "earlycon"),
            ("sysrq-always-enabled=1", "sysrq-always-enabled=1"),
            ("sysctl.kernel.sysrq=1", "sysctl.kernel.sysrq=1"),
            ("kgdboc=ttyS0", "kgdboc=ttyS0"),
            ("-- root=/dev/vda", "root=/dev/vda"),
            ("root=/dev/vda roothash=ab", "root=/dev/vda"),
            ("root=/dev/mapper/root", "root=/dev/mapper/root"),
            ("root=/dev/mapper/other roothash=ab", "root=/dev/mapper/other"),
            ("root=/dev/mapper/root usrhash=ab", "root=/dev/mapper/root"),
            ("root=/dev/mapper/root roothash=ab rd.systemd.verity=no", "root=/dev/mapper/root"),
            (
                "root=/dev/dm-0 dm-mod.create=\"r,,,ro,0 8 verity 1 a b 1 IGNORE_CORRUPTION\"",
                "root=/dev/dm-0",
            ),
            ("root=/dev/dm-0 dm-mod.create=\"r,,,ro,0 8 linear a 0;v,,,ro,0 8 verity 1\"", "root=/dev/dm-0"),
            ("root=/dev/dm-0 dm-mod.create=\"r,,,ro,0 8 verity 1,8 8 linear a 0\"", "root=/dev/dm-0"),
            ("root=/dev/dm-0 dm-mod.create=r -- dm-mod.create=\"r,,,ro,0 8 verity 1\"", "root=/dev/dm-0"),
            ("sysctl/kernel.sysrq=1", "sysctl/kernel.sysrq=1"),
            ("rdinit=/bin/sh", "rdinit=/bin/sh"),
            ("resume=/dev/vdb", "resume=/dev/vdb"),
        ] {
            let found: Vec<_> = openings(append).into_iter().map(|opening| opening.argument).collect();
            assert_eq!(found, [argument], "{append}");
        }
    }

    #[test]
    fn harmless_arguments_and_a_verified_root_open_nothing() {
        for append in [
            "",
            "quiet console=null rootwait consoleblank=0 sysctl.kernel.sysrq=0 rdinit=/app",
            "note=\"no console=ttyS0 here\"",
            "root=/dev/mapper/root roothash=ab rd.systemd.verity=1",
            "root=/dev/dm-0 dm-mod.create=\"r,,,ro,0 8 verity 1 /dev/vda /dev/vdb\"",
        ] {
            assert_eq!(openings(append), [], "{append}");
        }
    }
}
