//! How QEMU reads its arguments: options, and their lists of properties in either syntax.

use anyhow::{Context, Result, bail};
use serde_json::Value;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// QEMU's options that take no value. The word after any other is its value, even if it looks like an option.
const FLAGS: &str = "S daemonize enable-kvm enable-sync-profile full-screen h help jitdump mem-prealloc no-fd-bootchk \
                     no-hpet no-reboot no-shutdown no-user-config nodefaults nographic only-migratable perfmap \
                     preconfig s semihosting snapshot usb version win2k-hack";

/// The name of the option that `word` is. QEMU takes one dash or two.
fn option_name(word: &OsStr) -> Option<&str> {
    word.to_str()?.strip_prefix('-').map(|name| name.strip_prefix('-').unwrap_or(name))
}

fn takes_value(name: &str) -> bool {
    FLAGS.split(' ').all(|flag| flag != name)
}

/// Removes the options that are not QEMU's from `words`, and returns them. `own` knows them by name, and says whether
/// each takes a value.
pub fn take_own_options(words: &mut Vec<OsString>, own: impl Fn(&str) -> Option<bool>) -> Vec<OsString> {
    let mut taken = Vec::new();
    let mut rest = std::mem::take(words).into_iter();
    while let Some(word) = rest.next() {
        // With one dash, `-seed` is QEMU's.
        if let Some(name) = word.to_str().and_then(|word| word.strip_prefix("--"))
            && let Some(has_value) = name.split('=').next().and_then(&own)
        {
            taken.push(word.clone());
            taken.extend(rest.by_ref().take((has_value && !name.contains('=')).into()));
        } else {
            let values = option_name(&word).is_some_and(takes_value).into();
            words.extend([word].into_iter().chain(rest.by_ref().take(values)));
        }
    }
    taken
}

/// An option, or with an empty name a disk image.
#[derive(Debug, PartialEq)]
pub struct Argument {
    pub name: String,
    pub value: OsString,
}

/// A command line. Each part of the emulator takes out what it stands in for, and the rest is for the real QEMU.
#[derive(Debug, Default, PartialEq)]
pub struct Arguments(pub Vec<Argument>);

impl Arguments {
    pub fn split(words: &[OsString]) -> Result<Self> {
        let mut arguments = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            match option_name(word) {
                None => arguments.push("", word),
                Some(name) if takes_value(name) => {
                    let value = words.next().with_context(|| format!("-{name} needs a value"))?;
                    arguments.push(if name == "M" { "machine" } else { name }, value);
                }
                Some(name) => arguments.push(name, ""),
            }
        }
        Ok(arguments)
    }

    pub fn push(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.push(Argument { name: name.into(), value: value.into() });
    }

    pub fn values(&self, name: &str) -> impl DoubleEndedIterator<Item = &OsStr> {
        self.0.iter().filter(move |argument| argument.name == name).map(|argument| argument.value.as_os_str())
    }

    /// The values of the option `name` as lists, whose first item may leave out the key `implied`.
    pub fn lists(&self, name: &str, implied: &str) -> Result<Vec<Properties>> {
        let parse = |list| Properties::parse(list, implied).with_context(|| format!("-{name}"));
        self.values(name).map(parse).collect()
    }

    /// Removes the options with these names.
    pub fn take(&mut self, names: &[&str]) -> Vec<Argument> {
        self.0.extract_if(.., |argument| names.contains(&argument.name.as_str())).collect()
    }

    /// Removes those of [`Self::lists`] that are `wanted`.
    pub fn take_lists(
        &mut self,
        name: &str,
        implied: &str,
        wanted: impl Fn(&Properties) -> bool,
    ) -> Result<Vec<Properties>> {
        let lists = self.lists(name, implied)?;
        let mut each = lists.iter();
        self.0.retain(|argument| argument.name != name || !each.next().is_some_and(&wanted));
        Ok(lists.into_iter().filter(wanted).collect())
    }

    pub fn words(&self) -> impl Iterator<Item = OsString> {
        self.0.iter().flat_map(|Argument { name, value }| {
            let option = (!name.is_empty()).then(|| format!("-{name}").into());
            option.into_iter().chain(takes_value(name).then(|| value.clone()))
        })
    }
}

/// A list such as `a=1,b.c=on`, or the same in JSON. Of two values for a key, the later counts.
#[derive(Debug, Default, PartialEq)]
pub struct Properties(pub Vec<(String, OsString)>);

impl Properties {
    /// A first item with no `=` is the value of `implied`.
    pub fn parse(list: &OsStr, implied: &str) -> Result<Self> {
        let mut properties = Self::default();
        if list.as_bytes().starts_with(b"{") {
            let json = serde_json::from_slice(&with_double_quotes(list.as_bytes()));
            properties.flatten("", json.context("its JSON is malformed")?);
            return Ok(properties);
        }
        let mut items = vec![Vec::new()];
        let mut bytes = list.as_bytes().iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            if byte == b',' && bytes.next_if_eq(&b',').is_none() {
                items.push(Vec::new());
            } else if let Some(item) = items.last_mut() {
                item.push(byte);
            }
        }
        for (index, item) in items.into_iter().enumerate().filter(|(_, item)| !item.is_empty()) {
            match item.iter().position(|byte| *byte == b'=') {
                Some(at) => {
                    properties.set(&String::from_utf8_lossy(&item[..at]), OsStr::from_bytes(&item[at + 1..]));
                }
                None if index == 0 => properties.set(implied, OsString::from_vec(item)),
                None => properties.set(&String::from_utf8_lossy(&item), "on"),
            }
        }
        Ok(properties)
    }

    fn flatten(&mut self, key: &str, value: Value) {
        match value {
            Value::Object(members) => members.into_iter().for_each(|(name, member)| {
                self.flatten(format!("{key}.{name}").trim_start_matches('.'), member);
            }),
            Value::String(text) => self.set(key, text),
            Value::Bool(on) => self.set(key, if on { "on" } else { "off" }),
            other => self.set(key, other.to_string()),
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<OsString>) {
        self.0.retain(|(name, _)| name != key);
        self.0.push((key.into(), value.into()));
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(name, _)| name == key)?;
        Some(value.to_str().unwrap_or("\u{fffd}"))
    }

    pub fn path(&mut self, key: &str) -> Option<PathBuf> {
        self.0.extract_if(.., |(name, _)| name == key).next().map(|(_, value)| value.into())
    }

    /// This and the following remove the property, so that what nobody has asked for is left.
    pub fn text(&mut self, key: &str) -> Option<String> {
        self.path(key).map(|value| value.to_string_lossy().into())
    }

    pub fn number(&mut self, key: &str) -> Result<Option<u64>> {
        self.text(key).map(|value| text::number(&value).with_context(|| key.to_owned())).transpose()
    }

    pub fn switch(&mut self, key: &str) -> Result<Option<bool>> {
        match self.text(key).as_deref() {
            None => Ok(None),
            Some("on" | "yes" | "true" | "y") => Ok(Some(true)),
            Some("off" | "no" | "false" | "n") => Ok(Some(false)),
            Some(other) => bail!("{key} must be on or off, not {other:?}"),
        }
    }

    pub fn is_on(&mut self, key: &str) -> Result<bool> {
        Ok(self.switch(key)? == Some(true))
    }

    pub fn discard(&mut self, keys: &[&str]) {
        self.0.retain(|(name, _)| !keys.contains(&name.as_str()));
    }

    /// Fails with the name of a property that is left.
    pub fn finish(self) -> Result<()> {
        self.0.first().map_or(Ok(()), |(key, _)| bail!("{key} cannot be emulated"))
    }
}

/// QEMU's JSON may have its strings in single quotes. The result is as long as `json`.
pub fn with_double_quotes(json: &[u8]) -> Vec<u8> {
    let mut open = None;
    let mut is_escaped = false;
    let convert = |&byte: &u8| {
        let is_quote = !is_escaped && open.map_or(matches!(byte, b'"' | b'\''), |quote| quote == byte);
        is_escaped = !is_escaped && byte == b'\\';
        if is_quote {
            open = open.xor(Some(byte));
        }
        if is_quote { b'"' } else { byte }
    };
    json.iter().map(convert).collect()
}
