//! What the commands that boot a VM refuse before they do.

use crate::harness::disks::{BOOT, folder_with_disk, for_a_nested_guest};
use crate::harness::{Finished, Folder, NSVSM};
use std::fs;

#[test]
fn boot_names_mistakes_before_anything_is_built() {
    let folder = Folder::new();
    folder.write("junk", [1; 4096]);
    folder.write("cut.igvm", "IGVM");
    fs::File::create(folder.path("large")).unwrap().set_len(33 << 20).unwrap();
    let cases: [(&[&str], &str); 21] = [
        (&["missing.igvm"], "cannot read missing.igvm"),
        (&["junk"], "not an IGVM file"),
        (&["cut.igvm", "--host", "plain"], "takes OVMF"),
        (&["--kernel", "missing"], "cannot read missing"),
        (&["--disk", "tmp"], "neither a regular file"),
        (&["--disk", "junk", "--log", "./junk"], "would overwrite"),
        (&["--smp", "0"], "--smp"),
        (&["--smp", "17"], "at most 16 without --hardware"),
        (&["--memory", "1T"], "at most 256G without --hardware"),
        (&["--throttle", "often"], "such as 2/1s"),
        (&["--throttle", "1/s", "--host", "plain"], "need the emulator"),
        (&["--cpu", "EPYC-Genoa", "--host", "plain"], "--cpu needs the emulator"),
        (&["--cpu", "Genoa"], "the models are EPYC, EPYC-Rome"),
        (&["--fault", "slow"], "the faults are small-pages, busy"),
        (&["--fault", "busy", "--host", "plain"], "need the emulator"),
        (&["--memory", "lots"], "such as 512M"),
        (&["--memory", "256M"], "needs --memory 512M"),
        (&["--copy", "junk"], "--run"),
        (&["--run", "true", "--copy", "junk", "--copy", "./junk"], "two files are named junk"),
        (&["--run", "true", "--memory", "512M", "--copy", "large"], "room for 32 MiB"),
        (&["--run", "true", "--log", "no/folder"], "cannot write no/folder"),
    ];
    for (arguments, message) in cases {
        let output =
            folder.command(NSVSM).env("NSVSM_CACHE", "cache").arg("boot").args(arguments).output().unwrap();
        Finished::from(output).exits(2).complains(message);
    }
    assert!(!folder.path("cache").exists());
}

#[test]
fn bench_refuses_mistakes_before_anything_is_written() {
    const PLAN: &str = "version = 1\nfiles = ['number']\n[[benchmark]]\nname = 'a'\ncommand = 'true'";
    let folder = Folder::new();
    folder.write("plan.toml", PLAN);
    let refused = |arguments: &[&str]| folder.nsvsm(&[&["bench"], arguments].concat()).exits(2);
    refused(&["run", "quik"]).complains("the shipped ones are quick,");
    refused(&["run", "plan.toml"]).complains("number is not a readable file");
    refused(&["run", "quick", "--place", "l1,l2"]).complains("expected one of `plain`");
    refused(&["run", "quick", "--set", "ROW=1"]).complains("\"ROW\" is not among");
    refused(&["run", "quick", "--only", "redis"]).complains("no benchmark's name contains");
    refused(&["run", "quick", "-o", "plan.toml"]).complains("header line");
    refused(&["report", "plan.toml"]).complains("header line");
    let listed =
        folder.nsvsm(&["bench", "run", "fio", "--dry-run", "--small", "--place", "l1,keyed"]).exits(0);
    listed.prints("fio nvme BLOCK=4k MODE=randread: l1\n").prints("\n24 samples");
    assert_eq!((folder.text("plan.toml").as_str(), folder.path("").read_dir().unwrap().count()), (PLAN, 2));
    folder.nsvsm(&["bench", "plans"]).exits(0).prints("redis      Redis with 50 clients");
    folder.nsvsm(&["bench", "plans", "fio"]).exits(0).prints("packages = [\"fio\"]");

    let fio = folder.nsvsm(&["bench", "plans", "fio"]).stdout;
    folder.write("large.toml", format!("cpus = 64\n{fio}"));
    refused(&["run", "large.toml", "--dry-run"]).complains("it needs --hardware");
    folder
        .nsvsm(&["bench", "run", "large.toml", "--dry-run", "--hardware"])
        .exits(0)
        .prints("fio nvme BLOCK=4k MODE=randread: ");
}

#[test]
fn questions_go_to_qemu_and_the_impossible_is_refused() {
    let folder = Folder::new();
    folder.nsvsm(&["qemu", "--version"]).exits(0).prints("QEMU emulator version");
    folder
        .nsvsm(&["qemu", "-object", "tdx-guest,id=tdx0"])
        .exits(2)
        .complains("tdx-guest cannot be emulated");
}

fn command_line(name: &str, start: &[u8]) -> Finished {
    folder_with_disk(name, start).nsvsm(&[&BOOT[..], &[name, "--dry-run"]].concat())
}

#[test]
fn contents_that_do_not_fit_the_name_are_refused_and_never_choose_the_format() {
    let qcow2 = b"QFI\xfb\0\0\0\x03";
    command_line("disk.img", qcow2).exits(2).complains("it is a qcow2 image: end its name in .qcow2");
    command_line("disk.img", b"KDMV").exits(2).complains("qemu-img convert -O raw");
    command_line("disk.qcow2", b"").exits(2).complains("not in the qcow2 format");
    command_line("disk.QCOW2", qcow2).exits(0).prints("format=qcow2");
    command_line("disk.raw", qcow2).exits(0).prints("format=raw");
    command_line("disk.img", b"").exits(0).prints("format=raw,read-only=off");

    let folder = folder_with_disk("disk.qcow2", qcow2);
    for_a_nested_guest(&folder, "disk.qcow2").exits(2).complains("qemu-img convert -O raw");
}

#[test]
fn source_code_is_no_job() {
    let folder = Folder::new();
    folder.write("primes.c", "#include <stdio.h>\n\nint main(void) {\n    return 0;\n}\n");
    folder.write("primes.py", "print(\"2 3 5\")\n");
    for (name, line) in [("primes.c", "line 3"), ("primes.py", "line 1")] {
        folder
            .nsvsm(&["image", "build", "--job", name, "-o", "job.igvm"])
            .exits(2)
            .complains(&format!("{name} would not run: it is neither an x86-64 Linux executable nor a shell"))
            .complains(line);
        assert!(!folder.path("job.igvm").exists());
    }
}

#[test]
fn an_ordinary_program_is_pointed_to_the_job_option() {
    let folder = Folder::new();
    folder.compile("int main(void) { return 0; }", "static", &["-static"]);
    for (program, cause) in [("/bin/true", "linked at a fixed address"), ("static", "2 MiB boundary")] {
        let complaint = format!("{cause}. If it is an ordinary Linux program, name it with --job");
        folder.nsvsm(&["image", "build", program, "-o", "guest.igvm"]).exits(2).complains(&complaint);
    }
}
