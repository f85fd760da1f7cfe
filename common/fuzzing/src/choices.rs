//! Decisions that all come from one stream of bytes: a generator's, or a fuzzer's.

use std::cell::{Cell, RefCell};

/// Once the stream has ended, every byte is 0.
pub struct Choices<'a> {
    bytes: RefCell<&'a mut dyn Iterator<Item = u8>>,
    spent: Cell<bool>,
}

impl<'a> Choices<'a> {
    /// The stream may be endless.
    pub fn new(bytes: &'a mut dyn Iterator<Item = u8>) -> Self {
        Self { bytes: RefCell::new(bytes), spent: Cell::new(false) }
    }

    /// Whether a choice has gone beyond the stream's end.
    pub fn is_spent(&self) -> bool {
        self.spent.get()
    }

    /// The next of the stream.
    pub fn byte(&self) -> u8 {
        let byte = self.bytes.borrow_mut().next();
        self.spent.set(byte.is_none());
        byte.unwrap_or(0)
    }

    /// The next eight bytes.
    pub fn word(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|_| self.byte()))
    }

    /// It takes only as many bytes as `limit` needs.
    pub fn below(&self, limit: u64) -> u64 {
        let bytes = (limit - 1).checked_ilog(256).unwrap_or(0) + 1;
        (0..bytes).fold(0, |number, _| number << 8 | u64::from(self.byte())) % limit
    }

    /// The same for a length.
    pub fn index(&self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    /// Never true once the stream has ended.
    pub fn one_in(&self, chances: u64) -> bool {
        self.below(chances) == chances - 1
    }

    /// The first, once the stream has ended.
    pub fn pick<T: Copy>(&self, options: &[T]) -> T {
        options[self.index(options.len())]
    }

    /// One of `values`, one that is close to it, or any.
    pub fn near(&self, values: &[u64]) -> u64 {
        let value = self.pick(values);
        match self.below(8) {
            7 => self.word(),
            6 => value.wrapping_add(self.below(32)).wrapping_sub(16),
            _ => value,
        }
    }
}
