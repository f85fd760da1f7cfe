//! The checks of the manual that need no VM.

use super::markdown::{Page, files, root};
use super::transcript::{self, NOT_RUN, follow};
use crate::harness::Folder;
use crate::harness::attest::CHIP;
use crate::harness::ovmf::Judge;
use crate::harness::python::Tools;
use igvm_images::{CpuSignature, OvmfLaunch, Plan};
use snp_abi::vmsa::SevFeatures;
use std::os::unix::fs::symlink;
use std::{env, fs};
use zerocopy::IntoBytes;

const PREFACE: &str = "# Commands

This page is what `nsvsm help` prints for each command. A test writes it, so change the parser in `cli/src` and not this
file. The [conventions](conventions.md) hold for all commands, and the [guides](../../README.md#the-manual) show them in use.
";

/// The help of a command and of all that it lists.
fn help(folder: &Folder, words: &[&str]) -> String {
    // `nsvsm qemu --help` would ask QEMU.
    let text = folder.nsvsm(&[&["help"], words].concat()).exits(0).stdout;
    let lines: Vec<_> = text.trim_end().lines().map(str::trim_end).collect();
    let title = [&["nsvsm"], words].concat().join(" ");
    let mut page = format!("\n## {title}\n\n```text\n{}\n```\n", lines.join("\n"));
    let listed = lines.iter().skip_while(|line| **line != "Commands:").skip(1);
    for command in listed.map_while(|line| line.split_whitespace().next()).filter(|it| *it != "help") {
        page += &help(folder, &[words, &[command]].concat());
    }
    page
}

#[track_caller]
fn assert_none(mistakes: &[String]) {
    assert!(mistakes.is_empty(), "\n{}", mistakes.join("\n"));
}

#[test]
fn the_command_reference_is_the_parsers() {
    let path = root().join("docs/reference/commands.md");
    let page = PREFACE.to_owned() + &help(&Folder::new(), &[]);
    assert!(page.contains("\n## nsvsm attest verify\n"));
    if env::var_os("NSVSM_WRITE_MANUAL").is_some() {
        fs::write(&path, &page).unwrap();
    }
    let is_current = fs::read_to_string(&path).unwrap() == page;
    assert!(is_current, "to write {} again, run this test with NSVSM_WRITE_MANUAL=1", path.display());
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_every_page_is_linked() {
    let pages = Page::all();
    let mut reached = vec![root().join("README.md").canonicalize().unwrap()];
    let mut mistakes = Vec::new();
    for page in &pages {
        for link in page.links().filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !Page::read(&target).has_anchor(anchor) {
                mistakes.push(format!("{}: {link} leads nowhere", page.name()));
            } else if page.name() == "README.md" {
                reached.push(target.canonicalize().unwrap());
            }
        }
    }
    let unlisted = pages.iter().filter(|page| !reached.contains(&page.path.canonicalize().unwrap()));
    mistakes.extend(unlisted.map(|page| format!("README.md does not list {}", page.name())));
    assert_none(&mistakes);
}

#[test]
fn every_source_path_in_the_manual_exists() {
    let mut mistakes = Vec::new();
    for page in Page::all() {
        for path in page.code_spans().filter_map(|span| span.split_whitespace().next()) {
            let Some((folder, _)) = path.split_once('/') else { continue };
            let in_source = !["", ".", "..", "target"].contains(&folder) && root().join(folder).is_dir();
            let is_source = [".rs", ".h", ".ld", ".s"].iter().any(|ending| path.ends_with(ending));
            let is_the_readers = page.blocks.iter().any(|block| block.file() == Some(path));
            if (in_source || is_source) && !is_the_readers && !root().join(path).exists() {
                mistakes.push(format!("{}: there is no {path}", page.name()));
            }
        }
    }
    assert_none(&mistakes);
}

#[test]
fn every_page_that_the_source_names_exists() {
    let mut mistakes = Vec::new();
    for file in files(root()).iter().filter(|file| !file.starts_with(root().join("tests"))) {
        let Ok(text) = fs::read_to_string(file) else { continue };
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"/-.".contains(it));
        for path in words.map(|word| word.trim_end_matches('.')).filter(|word| word.starts_with("docs/")) {
            if path.ends_with(".md") && !root().join(path).exists() {
                mistakes.push(format!("{}: there is no {path}", file.display()));
            }
        }
    }
    assert_none(&mistakes);
}

#[test]
fn every_command_of_a_guide_is_run_or_says_why_not() {
    let tests = [include_str!("pages.rs"), include_str!("boots.rs")].concat();
    let mut mistakes = Vec::new();
    for page in Page::all().iter().filter(|page| page.name().starts_with("docs/guide/")) {
        let is_followed = tests.contains(&format!("follow({:?}", page.path.file_stem().unwrap()));
        for block in page.blocks.iter().filter(|block| !block.text.starts_with(NOT_RUN)) {
            let is_unchecked = match block.label.as_str() {
                "console" | "console slow" => !is_followed,
                label => ["", "sh", "bash"].contains(&label) || label.starts_with("console"),
            };
            if is_unchecked {
                mistakes.push(format!("{}: no test runs\n{}", page.name(), block.text));
            }
        }
    }
    assert_none(&mistakes);
}

#[test]
fn verifying_a_cloud_vms_report() {
    let reports = root().join("../shared/data/reports");
    if !reports.exists() {
        println!("SKIPPED: needs ../shared for the reports of real hardware");
        return;
    }
    let folder = Folder::new();
    for (name, source) in [
        ("good.bin", "milan-v3-dstack/report.bin"),
        ("report.bin", "milan-v3-dstack/report.bin"),
        ("vcek.der", "milan-v3-dstack/vcek.der"),
        ("hcl.bin", "milan-v3-azure-hcl/hcl.bin"),
        ("outblob", "milan-v3-certtable/report.bin"),
        ("auxblob", "milan-v3-certtable/certtable.bin"),
        ("azure-vcek.der", "milan-v3-azure-hcl/vcek.der"),
    ] {
        symlink(reports.join(source), folder.path(name)).unwrap();
    }
    follow("cloud-report", &folder);
}

#[test]
fn predicting_and_explaining_digests() {
    let Some(Judge { folder, .. }) = &Judge::new() else { return };
    let launch = OvmfLaunch {
        signature: CpuSignature::GENOA,
        guest_features: SevFeatures::SNP_ACTIVE | SevFeatures::DEBUG_SWAP,
        ..OvmfLaunch::new(4)
    };
    let digest = Plan::from_ovmf(&folder.read("OVMF.fd"), &launch).unwrap().measure();
    folder.write("report.bin", CHIP.sign(&CHIP.report(digest, [0; 64])).as_bytes());
    fs::rename(folder.path("tiny.fd"), folder.path("AmdSev.fd")).unwrap();
    follow("digests", folder);
}

#[test]
fn verifying_from_python_with_the_wheel() {
    let case = root().join("../shared/data/reports/milan-v3-dstack");
    if !case.exists() {
        return println!("SKIPPED: needs ../shared for the reports of real hardware");
    }
    let Some(tools) = Tools::find() else { return };
    let folder = Folder::new();
    tools.install(&folder);
    for (name, source) in [("good.bin", "report.bin"), ("report.bin", "report.bin"), ("vcek.der", "vcek.der")]
    {
        symlink(case.join(source), folder.path(name)).unwrap();
    }
    follow("python", &folder);
}

#[test]
fn only_an_ellipsis_matches_other_text() {
    let patterns = &transcript::steps("$ command \\\n  argument\ndigest 7f…, VMPL…\n…\nend\n")[0].output;
    assert!(transcript::matches(patterns, &["digest 7f51, VMPL2", "end"]));
    assert!(transcript::matches(patterns, &["digest 7f, VMPL", "one", "two", "end"]));
    assert!(!transcript::matches(patterns, &["digest 8f51, VMPL2", "end"]));
    assert!(!transcript::matches(patterns, &["digest 7f51", "end"]));
    assert!(!transcript::matches(patterns, &["digest 7f51, VMPL2", "end", "more"]));
    assert!(!transcript::matches(patterns, &["digest 7f51, VMPL2", "ending"]));
}
