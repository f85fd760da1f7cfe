//! The fields of a tar header, and PAX's records.

use crate::limits::quoted;
use crate::store::is_zero;
use anyhow::{Context, Result, ensure};
use std::io::Read;
use std::ops::Range;

/// Of a header, and the unit of an archive.
pub const SIZE: usize = 512;
/// Of a long name, one entry's records, or a sparse file's map.
pub const MAX_EXTENSION: usize = 1 << 20;

const NAME: Range<usize> = 0..100;
pub const MODE: Range<usize> = 100..108;
pub const UID: Range<usize> = 108..116;
pub const GID: Range<usize> = 116..124;
pub const FILE_SIZE: Range<usize> = 124..136;
pub const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const KIND: usize = 156;
const TARGET: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
pub const MAJOR: Range<usize> = 329..337;
pub const MINOR: Range<usize> = 337..345;
const PREFIX: Range<usize> = 345..500;

/// Up to the first NUL.
pub fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

pub struct Block(pub [u8; SIZE]);

impl Block {
    pub fn read(from: &mut impl Read) -> Result<Self> {
        let mut block = Self([0; SIZE]);
        from.read_exact(&mut block.0).context("the archive is cut short")?;
        Ok(block)
    }

    /// `None` at the archive's end, which need not be marked.
    pub fn header(from: &mut impl Read) -> Result<Option<Self>> {
        let mut bytes = Vec::with_capacity(SIZE);
        from.take(SIZE as u64).read_to_end(&mut bytes)?;
        if is_zero(&bytes) {
            return Ok(None);
        }
        let block = bytes.try_into().ok().map(Self).filter(Self::has_checksum);
        block.map(Some).context("it is not a tar archive, or is damaged or cut short")
    }

    /// Some writers add the bytes up as signed numbers.
    pub fn has_checksum(&self) -> bool {
        let bytes = self.0[..CHECKSUM.start].iter().chain(b"        ").chain(&self.0[CHECKSUM.end..]);
        let unsigned: i32 = bytes.clone().map(|&byte| i32::from(byte)).sum();
        let signed = || bytes.map(|&byte| i32::from(byte.cast_signed())).sum::<i32>();
        self.number::<i32>(CHECKSUM).is_ok_and(|sum| sum == unsigned || sum == signed())
    }

    pub fn kind(&self) -> u8 {
        self.0[KIND]
    }

    pub fn name(&self) -> Vec<u8> {
        let prefix = text(&self.0[PREFIX]);
        let name = text(&self.0[NAME]);
        if self.0[MAGIC] == *b"ustar\0" && !prefix.is_empty() {
            [prefix, name].join(&b'/')
        } else {
            name.into()
        }
    }

    pub fn target(&self) -> &[u8] {
        text(&self.0[TARGET])
    }

    /// Octal, or if the top bit is set, the other bits in two's complement.
    pub fn number<T: TryFrom<i128>>(&self, field: Range<usize>) -> Result<T> {
        let field = &self.0[field];
        let value = if field[0] & 0x80 != 0 {
            let top = i128::from((field[0] << 1).cast_signed() >> 1);
            Some(field[1..].iter().fold(top, |value, &byte| (value << 8) | i128::from(byte)))
        } else {
            str::from_utf8(field).ok().and_then(|digits| match digits.trim_matches([' ', '\0']) {
                "" => Some(0),
                digits => u64::from_str_radix(digits, 8).ok().map(i128::from),
            })
        };
        value.and_then(|value| value.try_into().ok()).context("a number in its header is out of range")
    }
}

/// A number in a record or a map.
pub fn decimal(digits: &[u8]) -> Result<u64> {
    let number = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    number.with_context(|| format!("{} is not a number", quoted(digits)))
}

/// Seconds and nanoseconds, from a decimal fraction that may be negative.
pub fn time(text: &[u8]) -> Option<(i64, u32)> {
    const BILLION: i128 = 1_000_000_000;
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fraction: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    let sign = if whole.starts_with('-') { -1 } else { 1 };
    let total = i128::from(whole.parse::<i64>().ok()?) * BILLION + sign * i128::from(fraction);
    Some((total.div_euclid(BILLION).try_into().ok()?, total.rem_euclid(BILLION) as u32))
}

/// Keys and values, in their order.
#[derive(Default)]
pub struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Each is `LENGTH KEY=VALUE` and a line feed, where the value may hold any byte.
    pub fn parse(mut bytes: &[u8]) -> Result<Self> {
        const MALFORMED: &str = "a PAX record is malformed";
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let space = bytes.iter().position(|&byte| byte == b' ').context(MALFORMED)?;
            let length = decimal(&bytes[..space]).context(MALFORMED)? as usize;
            let record = bytes.get(space + 1..length).and_then(|record| record.strip_suffix(b"\n"));
            let record = record.context(MALFORMED)?;
            let equals = record.iter().position(|&byte| byte == b'=').context(MALFORMED)?;
            ensure!(equals > 0, MALFORMED);
            records.push((record[..equals].into(), record[equals + 1..].into()));
            bytes = &bytes[length..];
        }
        Ok(Self(records))
    }

    pub fn all(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(key, value)| (&key[..], &value[..]))
    }

    /// The last value of `key`, unless that is empty.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(found, _)| found == key.as_bytes())?;
        Some(&value[..]).filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(decimal).transpose()
    }
}
