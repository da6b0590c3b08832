//! The TPM's encoding: big-endian integers, and buffers that follow their size.

use super::error::TpmError;

/// Builds a command or a structure.
#[derive(Default)]
pub(super) struct Writer(pub Vec<u8>);

/// What is left to read of a reply or a structure.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl Writer {
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u16(self, value: u16) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    pub fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    /// A `TPM2B`. All that keylet writes as one is a constant, a digest, or was read as one, so its size fits.
    pub fn sized(self, bytes: &[u8]) -> Self {
        self.u16(bytes.len() as u16).bytes(bytes)
    }
}

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], TpmError> {
        self.0.split_off(..count).ok_or(TpmError::BadReply)
    }

    pub fn u32(&mut self) -> Result<u32, TpmError> {
        self.integer(4)
    }

    /// The contents of a `TPM2B`.
    pub fn sized(&mut self) -> Result<&'a [u8], TpmError> {
        let size = self.integer(2)?;
        self.bytes(size as usize)
    }

    fn integer(&mut self, width: usize) -> Result<u32, TpmError> {
        Ok(self.bytes(width)?.iter().fold(0, |value, byte| value << 8 | u32::from(*byte)))
    }
}
