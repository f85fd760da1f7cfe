//! Taking fields from the front of some bytes. A TPM's numbers are big-endian, and a log's are little-endian.

/// Each method gives `None` if too little is left.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub fn u16_le(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32_le(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// An event's data, after its size.
    pub fn event_data(&mut self) -> Option<&'a [u8]> {
        let size = self.u32_le()?;
        self.bytes(size as usize)
    }

    /// The contents of a TPM2B.
    pub fn sized(&mut self) -> Option<&'a [u8]> {
        let size = u16::from_be_bytes(self.array()?);
        self.bytes(size.into())
    }

    /// Takes exactly these bytes.
    pub fn expect(&mut self, bytes: &[u8]) -> Option<()> {
        (self.bytes(bytes.len())? == bytes).then_some(())
    }
}
