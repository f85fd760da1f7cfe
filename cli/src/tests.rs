//! Every option that takes hex, a size or a number, in each spelling.

use crate::Cli;
use clap::{Arg, ArgMatches, Command, CommandFactory};
use snp_abi::report::GuestPolicy;
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
enum Takes {
    /// Exactly this many bytes in hex.
    Bytes(usize),
    /// Up to 64 bytes in hex.
    Challenge,
    /// Hex, with or without its prefix.
    Address,
    /// Hex after its prefix.
    Policy,
    /// Decimal, or hex after its prefix.
    Number,
    /// A size whose bare number counts in this many bytes.
    Size(u64),
    Decimal,
    /// The command reads it itself, so `tests/spellings.rs` has it.
    Text,
}
use Takes::*;

const MEMORY: Takes = Size(1 << 20);

const OPTIONS: &[(&str, Takes)] = &[
    ("attest connect --port", Decimal),
    ("attest fetch --timeout", Decimal),
    ("attest policy --guest-features", Number),
    ("attest policy --nonce", Challenge),
    ("attest policy --vcpu-family", Decimal),
    ("attest policy --vcpu-model", Decimal),
    ("attest policy --vcpu-sig", Number),
    ("attest policy --vcpu-stepping", Decimal),
    ("attest policy --vcpus", Decimal),
    ("attest request --nonce", Challenge),
    ("attest verify --measurement", Text),
    ("attest verify --report-data", Text),
    ("attest verify --status", Text),
    ("bench run --repetitions", Decimal),
    ("bench run --rounds", Decimal),
    ("boot --device-plane", Decimal),
    ("boot --memory", MEMORY),
    ("boot --seed", Number),
    ("boot --smp", Decimal),
    ("boot --timeout", Decimal),
    ("confine --base", Address),
    ("confine --count", Address),
    ("confine --memory", MEMORY),
    ("confine --nonce", Challenge),
    ("confine --stop-at", Address),
    ("container build --scratch", MEMORY),
    ("container relay --memory", MEMORY),
    ("container relay --nonce", Challenge),
    ("container run --memory", MEMORY),
    ("container run --nonce", Challenge),
    ("container stop --timeout", Decimal),
    ("container vmm --cpus", Decimal),
    ("container vmm --host-data", Bytes(32)),
    ("container vmm --memory", MEMORY),
    ("container vmm --nonce", Challenge),
    ("demo --nonce", Challenge),
    ("guest dump --address", Number),
    ("guest dump --length", Size(1)),
    ("guest run --cpus", Decimal),
    ("guest run --host-data", Bytes(32)),
    ("guest run --memory", MEMORY),
    ("guest run --nonce", Challenge),
    ("image build --base", Address),
    ("image build --cpus", Decimal),
    ("image build --memory", MEMORY),
    ("image build --policy", Policy),
    ("image build --window", MEMORY),
    ("image check --expect", Text),
    ("image check --policy", Policy),
    ("image diff --guest-features", Number),
    ("image diff --vcpu-family", Decimal),
    ("image diff --vcpu-model", Decimal),
    ("image diff --vcpu-sig", Number),
    ("image diff --vcpu-stepping", Decimal),
    ("image diff --vcpus", Decimal),
    ("image measure --guest-features", Number),
    ("image measure --vcpu-family", Decimal),
    ("image measure --vcpu-model", Decimal),
    ("image measure --vcpu-sig", Number),
    ("image measure --vcpu-stepping", Decimal),
    ("image measure --vcpus", Decimal),
    ("image sign --family-id", Bytes(16)),
    ("image sign --guest-features", Number),
    ("image sign --image-id", Bytes(16)),
    ("image sign --policy", Policy),
    ("image sign --svn", Decimal),
    ("image sign --vcpu-family", Decimal),
    ("image sign --vcpu-model", Decimal),
    ("image sign --vcpu-sig", Number),
    ("image sign --vcpu-stepping", Decimal),
    ("image sign --vcpus", Decimal),
    ("run --memory", MEMORY),
    ("run --nonce", Challenge),
    ("run --scratch", MEMORY),
];

const VALUE_NAMES: [&str; 10] =
    ["ADDRESS", "BYTES", "DIGEST", "HEX", "MIB", "N", "POLICY", "SECONDS", "SIZE", "VMPL"];

/// The options of `command` and of those below it whose values have such names.
fn options(command: &Command, words: &str) -> BTreeMap<String, Arg> {
    let is_numeric = |option: &&Arg| {
        option.get_value_names().is_some_and(|names| VALUE_NAMES.contains(&names[0].as_str()))
    };
    let own = command.get_arguments().filter(is_numeric);
    let own = own.filter_map(|option| Some((format!("{words}--{}", option.get_long()?), option.clone())));
    own.chain(
        command.get_subcommands().flat_map(|below| options(below, &format!("{words}{} ", below.get_name()))),
    )
    .collect()
}

/// What the option's own parser makes of `text`: bytes in hex, or a number in decimal.
fn value(option: &Arg, text: &str) -> Option<String> {
    fn get<T: Copy + Send + Sync + 'static>(matches: &ArgMatches) -> Option<T> {
        matches.try_get_one("value").ok()?.copied()
    }
    let alone = Arg::new("value").value_parser(option.get_value_parser().clone());
    let matches = &Command::new("test").arg(alone).try_get_matches_from(["test", "--", text]).ok()?;
    let numbers = [
        get::<u8>(matches).map(u64::from),
        get::<u16>(matches).map(u64::from),
        get::<u32>(matches).map(u64::from),
        get::<u64>(matches),
        get::<GuestPolicy>(matches).map(|policy| policy.0),
    ];
    let bytes = [
        get::<[u8; 16]>(matches).map(hex::encode),
        get::<[u8; 32]>(matches).map(hex::encode),
        get::<[u8; 64]>(matches).map(hex::encode),
    ];
    let found = numbers
        .map(|number| number.map(|number| number.to_string()))
        .into_iter()
        .chain(bytes)
        .flatten()
        .next();
    Some(found.expect("the value has a type that this test knows"))
}

/// The value, its spellings, and what must be refused.
fn cases(takes: Takes) -> (String, Vec<String>, &'static [&'static str]) {
    let prefixed = |digits: &str| {
        vec![format!("0x{digits}"), format!("0X{digits}"), format!("0X{}", digits.to_uppercase())]
    };
    let hex = |digits: &str| [prefixed(digits), vec![digits.into(), digits.to_uppercase()]].concat();
    let with = |first: Vec<String>, more: &[&str]| {
        first.into_iter().chain(more.iter().map(ToString::to_string)).collect()
    };
    match takes {
        Bytes(count) => {
            ("ab".repeat(count), with(hex(&"ab".repeat(count)), &[&vec!["AB"; count].join(":")]), &["ab"])
        }
        Challenge => {
            (format!("{:0<128}", "c0ffee"), with(hex("c0ffee"), &["C0:FF:EE", "c0 ff ee"]), &["abc"])
        }
        Address => (0xa00_0000.to_string(), hex("a000000"), &["1G", "10000000000000000"]),
        Policy => (0xb_0000.to_string(), prefixed("b0000"), &["720896", "0x10000"]),
        Number => ("171".into(), with(prefixed("ab"), &["171"]), &["ab"]),
        Size(unit) => {
            let count = (1536 << 20) / unit;
            let spellings = [&count.to_string(), "1536M", "1536 MiB", "1536mb", "1.5G", "1572864k"];
            ((1536 << 20).to_string(), with(prefixed(&format!("{count:x}")), &spellings), &["1,5G", "1G1"])
        }
        Decimal => ("2".into(), with(Vec::new(), &["2", "02", "+2"]), &["2.0", "2M"]),
        Text => (String::new(), Vec::new(), &[]),
    }
}

#[test]
fn every_option_takes_every_spelling_of_its_value() {
    let offered = options(&Cli::command(), "");
    assert_eq!(Vec::from_iter(offered.keys()), Vec::from_iter(OPTIONS.iter().map(|(name, _)| name)));
    for (name, takes) in OPTIONS.iter().filter(|(_, takes)| !matches!(takes, Text)) {
        let (expected, spellings, mistakes) = cases(*takes);
        for text in spellings {
            assert_eq!(value(&offered[*name], &text).as_ref(), Some(&expected), "{name} {text}");
        }
        for text in mistakes.iter().chain(&["", "0x", "-1", "lots"]) {
            assert_eq!(value(&offered[*name], text), None, "{name} {text}");
        }
    }
}

#[test]
fn boot_has_the_default_memory_of_every_other_machine() {
    let option = &options(&Cli::command(), "")["boot --memory"];
    let default = option.get_default_values()[0].to_str().unwrap();
    assert_eq!(value(option, default), Some(vm::Machine::DEFAULT_MEMORY.to_string()));
}

#[test]
fn every_visible_argument_has_help_in_the_words_of_the_glossary() {
    fn check(command: &mut Command) {
        let name = command.get_name().to_owned();
        for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
            assert!(argument.get_help().is_some(), "{name} {}", argument.get_id());
        }
        let help = command.render_long_help().to_string();
        assert!(!["unmodified", "hosted", "acquired"].iter().any(|word| help.contains(word)), "{help}");
        command.get_subcommands_mut().filter(|below| !below.is_hide_set()).for_each(check);
    }
    check(&mut Cli::command());
}
