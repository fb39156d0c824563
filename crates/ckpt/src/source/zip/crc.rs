//! A record's CRC from whatever reads or writes happen to pass, in any order, on any thread.
//!
//! The CRCs of adjacent ranges combine, so each read is hashed while it is still in the cache and
//! joined to its neighbours. The verdict comes when one range covers the record. That holds
//! however the record is cut into tensors and chunks, and costs no second pass.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crc32fast::Hasher;

use crate::error::Result;
use crate::source::lock;

/// Beyond this many separate ranges, the reads are too scattered to be worth following.
const MAX_RANGES: usize = 1 << 18;
/// This little may be read for the checksum's sake, such as the padding of a ZeRO partition.
const MAX_EXTRA_BYTES: u64 = 64 << 10;

/// One kind of CRC.
#[derive(Clone, Copy)]
pub struct Algorithm {
    pub hash: fn(&[u8]) -> u32,
    /// As [`combine`].
    pub combine: fn(u32, u32, u64) -> u32,
}

pub struct Crc {
    len: u64,
    algorithm: Algorithm,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// Disjoint and not adjacent, by start: the end, and the CRC.
    ranges: BTreeMap<u64, (u64, u32)>,
    bytes: u64,
}

impl Crc {
    /// For the CRC-32 of a zip record.
    pub fn new(len: u64) -> Self {
        Self::with_algorithm(len, Algorithm { hash: crc32fast::hash, combine })
    }

    pub fn with_algorithm(len: u64, algorithm: Algorithm) -> Self {
        Self { len, algorithm, seen: Mutex::default() }
    }

    /// Fills `buffer` by `read`, and gives the CRC if that, or very little more, completes it.
    pub fn read_through(
        &self,
        offset: u64,
        buffer: &mut [u8],
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<Option<u32>> {
        read(offset, buffer)?;
        self.observe(offset, buffer);
        for gap in self.last_gaps() {
            let mut bytes = vec![0; (gap.end - gap.start) as usize];
            read(gap.start, &mut bytes)?;
            self.observe(gap.start, &bytes);
        }
        Ok(self.value())
    }

    /// Has `read` go through all that has not been seen, and then read nothing, for its verdict.
    pub fn read_gaps(&self, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<()> {
        const STEP: usize = 1 << 20;
        for gap in self.gaps() {
            let mut buffer = vec![0; (gap.end - gap.start).min(STEP as u64) as usize];
            for start in gap.clone().step_by(STEP) {
                read(start, &mut buffer[..(gap.end - start).min(STEP as u64) as usize])?;
            }
        }
        read(0, &mut [])
    }

    /// Takes in `bytes`, which lie at `offset`.
    pub fn observe(&self, offset: u64, bytes: &[u8]) {
        let read = offset..offset + bytes.len() as u64;
        let mut unseen = lock(&self.seen).gaps(read);
        while let Some(gap) = unseen.pop() {
            // Hashing is the slow part, so it is done outside the lock.
            let crc = (self.algorithm.hash)(
                &bytes[(gap.start - offset) as usize..(gap.end - offset) as usize],
            );
            let mut seen = lock(&self.seen);
            match &seen.gaps(gap.clone())[..] {
                [still] if *still == gap => seen.insert(gap, crc, self.algorithm),
                // Another thread covered a part of it meanwhile.
                rest => unseen.extend_from_slice(rest),
            }
        }
    }

    /// What has been seen, as ranges with their CRCs.
    pub fn runs(&self) -> Vec<(Range<u64>, u32)> {
        lock(&self.seen).runs()
    }

    /// Takes in what other processes have seen, and says whether all of the record, but for some
    /// padding, has been seen by someone. Of ranges that overlap, only one can count.
    pub fn adopt(&self, mut runs: Vec<(Range<u64>, u32)>) -> bool {
        let mut seen = lock(&self.seen);
        runs.extend(seen.runs());
        runs.retain(|(range, _)| !range.is_empty() && range.end <= self.len);
        runs.sort_by_key(|(range, _)| Reverse(range.end - range.start));
        let mut by_anyone = Seen::default();
        *seen = Seen::default();
        for (range, crc) in runs {
            by_anyone
                .gaps(range.clone())
                .into_iter()
                .for_each(|gap| by_anyone.insert(gap, 0, self.algorithm));
            if seen.gaps(range.clone()).first() == Some(&range) {
                seen.insert(range, crc, self.algorithm);
            }
        }
        self.is_nearly_all(&by_anyone)
    }

    fn is_nearly_all(&self, seen: &Seen) -> bool {
        self.len - seen.bytes <= MAX_EXTRA_BYTES.min(self.len / 4)
    }

    /// What has not been seen.
    pub fn gaps(&self) -> Vec<Range<u64>> {
        lock(&self.seen).gaps(0..self.len)
    }

    /// What is left to read, once that is next to nothing.
    pub fn last_gaps(&self) -> Vec<Range<u64>> {
        let seen = lock(&self.seen);
        if self.is_nearly_all(&seen) { seen.gaps(0..self.len) } else { Vec::new() }
    }

    /// The CRC, once the whole record has been seen.
    pub fn value(&self) -> Option<u32> {
        lock(&self.seen).ranges.get(&0).filter(|(end, _)| *end == self.len).map(|(_, crc)| *crc)
    }
}

impl Seen {
    fn runs(&self) -> Vec<(Range<u64>, u32)> {
        self.ranges.iter().map(|(&start, &(end, crc))| (start..end, crc)).collect()
    }

    fn gaps(&self, within: Range<u64>) -> Vec<Range<u64>> {
        let before = self.ranges.range(..within.start).next_back();
        let mut position = before.map_or(0, |(_, &(end, _))| end).max(within.start);
        let mut gaps = Vec::new();
        for (&start, &(end, _)) in self.ranges.range(within.clone()) {
            gaps.push(position..start);
            position = end;
        }
        gaps.push(position..within.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    fn insert(&mut self, new: Range<u64>, crc: u32, Algorithm { combine, .. }: Algorithm) {
        let before = self.ranges.range(..new.start).next_back();
        let before =
            before.map(|(&start, &rest)| (start, rest)).filter(|(_, (end, _))| *end == new.start);
        let after = self.ranges.remove(&new.end);
        if before.is_none() && after.is_none() && self.ranges.len() >= MAX_RANGES {
            return;
        }
        self.bytes += new.end - new.start;
        let (start, crc) = before.map_or((new.start, crc), |(start, (_, first))| {
            (start, combine(first, crc, new.end - new.start))
        });
        let joined =
            after.map_or((new.end, crc), |(end, last)| (end, combine(crc, last, end - new.end)));
        self.ranges.insert(start, joined);
    }
}

/// The CRC of two runs of bytes, end to end.
pub fn combine(first: u32, second: u32, second_len: u64) -> u32 {
    let mut hasher = Hasher::new_with_initial(first);
    hasher.combine(&Hasher::new_with_initial_len(second, second_len));
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATA: &[u8] = b"the quick brown fox jumps over the lazy dog";

    fn after(reads: &[Range<usize>]) -> Crc {
        let crc = Crc::new(DATA.len() as u64);
        reads.iter().for_each(|read| crc.observe(read.start as u64, &DATA[read.clone()]));
        crc
    }

    #[test]
    fn order_and_overlap_do_not_matter() {
        assert_eq!(
            after(&[30..43, 5..9, 12..20, 7..35, 0..6]).value(),
            Some(crc32fast::hash(DATA))
        );
    }

    #[test]
    fn other_processes_ranges_add_up_with_our_own() {
        let ours = after(&[0..4, 30..43]);
        let theirs = after(&[0..10, 10..30]).runs();
        assert!(ours.adopt(theirs));
        assert_eq!(ours.value(), Some(crc32fast::hash(DATA)));

        let ours = after(&[0..2, 20..43]);
        assert!(ours.adopt(after(&[0..11, 11..22]).runs()));
        assert_eq!(ours.gaps().last(), Some(&(2..20)));
        assert!(!after(&[0..4, 8..9]).adopt(after(&[0..2, 30..43]).runs()));
    }

    #[test]
    fn a_part_has_no_value_until_its_last_gaps_are_read() {
        let crc = after(&[0..20, 22..40]);
        assert_eq!(crc.value(), None);
        assert_eq!(crc.last_gaps(), [20..22, 40..43]);
        assert_eq!(after(&[0..5, 9..12]).last_gaps(), []);
    }
}
