//! The record with the weights, whose one CRC also covers what no export reads.
//!
//! A record is checked once all of it has been read, and that would never be. So when as many
//! bytes as the model has have been read, the rest is read for the checksum's sake.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::source::zip::Crc;
use crate::source::{Source, Span};

pub struct WeightsRecord {
    record: Span,
    /// The bytes to be read before the rest is. It is 0 until that is known, and after.
    due: AtomicU64,
}

impl WeightsRecord {
    pub fn new(record: Span) -> Self {
        Self { record, due: AtomicU64::new(0) }
    }

    pub fn verify_after(&self, bytes: u64) {
        self.due.store(bytes, Ordering::Relaxed);
    }
}

impl Source for WeightsRecord {
    fn file(&self) -> &str {
        self.record.file()
    }

    fn len(&self) -> u64 {
        self.record.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.record.read_at(offset, buffer)?;
        let len = buffer.len() as u64;
        let count_down = |due: u64| (due > 0).then(|| due.saturating_sub(len));
        match self.due.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count_down) {
            Ok(due) if due <= len => self.verify(),
            _ => Ok(()),
        }
    }

    fn verify(&self) -> Result<()> {
        self.record.verify()
    }

    fn checksum(&self) -> Option<(u64, &Crc)> {
        self.record.checksum()
    }

    fn expect(&self, range: Range<u64>) {
        self.record.expect(range.start, range.end - range.start);
    }

    fn is_sequential(&self) -> bool {
        self.record.is_sequential()
    }

    fn compressed_len(&self) -> Option<u64> {
        self.is_sequential().then(|| self.record.stored_len())
    }
}
