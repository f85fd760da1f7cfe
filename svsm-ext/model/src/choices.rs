//! Every decision of an exploration comes from one stream of bytes: a generator's, or a fuzzer's.

use std::cell::{Cell, RefCell};

pub(crate) struct Choices<'a> {
    bytes: RefCell<&'a mut dyn Iterator<Item = u8>>,
    spent: Cell<bool>,
}

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a mut dyn Iterator<Item = u8>) -> Self {
        Self { bytes: RefCell::new(bytes), spent: Cell::new(false) }
    }

    pub fn is_spent(&self) -> bool {
        self.spent.get()
    }

    /// 0 once the stream has ended.
    pub fn byte(&self) -> u8 {
        let byte = self.bytes.borrow_mut().next();
        self.spent.set(byte.is_none());
        byte.unwrap_or(0)
    }

    pub fn word(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|_| self.byte()))
    }

    /// `limit` is at most 256.
    pub fn below(&self, limit: u64) -> u64 {
        u64::from(self.byte()) % limit
    }

    /// Never true once the stream has ended.
    pub fn one_in(&self, chances: u64) -> bool {
        self.below(chances) == chances - 1
    }

    pub fn pick<T: Copy>(&self, options: &[T]) -> T {
        options[self.below(options.len() as u64) as usize]
    }
}
