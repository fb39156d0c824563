//! CRC-32C, and ranges that are held to one by the reads that pass.

use std::ops::Range;
use std::sync::Arc;

use super::zip::{Algorithm, Crc};
use super::{Source, Span};
use crate::error::{Error, Result};

/// Castagnoli's polynomial. As in a CRC, the highest bit stands for x⁰.
const POLYNOMIAL: u32 = 0x82F6_3B78;
const X_TO_THE_8: u32 = 1 << 23;

pub fn hash(bytes: &[u8]) -> u32 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, bytes) as u32
}

/// The CRC of two runs of bytes, end to end: the first's is multiplied by x for each bit after it.
/// `crc_fast` does this with matrices, which takes as long as hashing a megabyte.
fn combine(mut first: u32, second: u32, second_len: u64) -> u32 {
    let mut power = X_TO_THE_8;
    for bit in 0..u64::BITS - second_len.leading_zeros() {
        if second_len >> bit & 1 == 1 {
            first = multiply(first, power);
        }
        power = multiply(power, power);
    }
    first ^ second
}

fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= right * (left >> bit & 1);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
    }
    product
}

impl Span {
    /// The same bytes. The read that completes them fails unless their CRC-32C is `saved`.
    pub fn with_crc32c(self, saved: u32) -> Self {
        let crc = Crc::with_algorithm(self.len(), Algorithm { hash, combine });
        Self::whole(Arc::new(Summed { bytes: self, saved, crc }))
    }
}

struct Summed {
    bytes: Span,
    saved: u32,
    crc: Crc,
}

impl Source for Summed {
    fn file(&self) -> &str {
        self.bytes.file()
    }

    fn len(&self) -> u64 {
        self.bytes.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let found = self.crc.read_through(offset, buffer, |at, out| self.bytes.read_at(at, out))?;
        found.filter(|&found| found != self.saved).map_or(Ok(()), |found| {
            let saved = self.saved;
            let message = format!(
                "the data is corrupt: its CRC-32C checksum is {found:08x}, and was saved as {saved:08x}"
            );
            Err(Error::damaged(message).with_help("copy or download the file again"))
        })
    }

    fn verify(&self) -> Result<()> {
        self.crc.read_gaps(|at, out| self.read_at(at, out))
    }

    fn checksum(&self) -> Option<(u64, &Crc)> {
        Some((self.bytes.place().1, &self.crc))
    }

    fn expect(&self, range: Range<u64>) {
        self.bytes.expect(range.start, range.end - range.start);
    }

    fn is_sequential(&self) -> bool {
        self.bytes.is_sequential()
    }
}
