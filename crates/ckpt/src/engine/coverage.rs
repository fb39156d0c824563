//! Checksums across processes. One zip record can be read by many parts of a job, none of which
//! sees all of it. The CRCs of their ranges add up to the record's all the same.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::Entry;
use crate::source::Span;
use crate::source::zip::Crc;

/// A range of a record, and its CRC.
type CoveredRange = (Range<u64>, u32);

/// What has been read of some records: by file, then by the record's offset in it.
#[derive(Default, Serialize, Deserialize)]
pub struct Coverage(BTreeMap<String, BTreeMap<u64, Vec<CoveredRange>>>);

impl Coverage {
    /// What this process has read of the records that `entries` come from.
    pub fn of(entries: &[Entry]) -> Self {
        let mut coverage = Self::default();
        for ((file, offset), (_, crc)) in records(entries) {
            if let runs @ [_, ..] = &crc.runs()[..] {
                coverage.0.entry(file.to_owned()).or_default().insert(offset, runs.to_vec());
            }
        }
        coverage
    }

    pub fn extend(&mut self, other: Self) {
        for (file, records) in other.0 {
            let own = self.0.entry(file).or_default();
            for (offset, runs) in records {
                own.entry(offset).or_default().extend(runs);
            }
        }
    }

    /// Tells the records of `entries` what others have read, and fails if one is shown corrupt.
    pub fn apply(&self, entries: &[Entry]) -> Result<()> {
        let mut verdict = Ok(());
        for ((file, offset), (span, crc)) in records(entries) {
            let Some(runs) = self.0.get(file).and_then(|file| file.get(&offset)) else { continue };
            // A record of which the job wanted only a part is not read for its checksum's sake.
            if crc.adopt(runs.clone()) {
                verdict = verdict.and_then(|()| span.verify());
            }
        }
        verdict
    }
}

fn records(entries: &[Entry]) -> BTreeMap<(&str, u64), (&Span, &Crc)> {
    let mut records = BTreeMap::new();
    for entry in entries {
        entry.tensor.for_each_span(&mut |span| {
            records.extend(span.checksum().map(|(at, crc)| ((span.file(), at), (span, crc))));
        });
    }
    records
}
