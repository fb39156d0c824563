//! Which ranges to ask for, and which to keep.
//!
//! A reader that knows what it will need says so, and exactly that is fetched. Others ask for bytes
//! as they would of a disk, a few at a time. As a kernel does, this spots reads that follow one
//! another, and fetches the further ahead of them the longer they have gone on.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// Fetched at a file's start, where most headers fit in it.
pub const HEAD: u64 = 64 << 10;
/// Fetched beyond any read, since it costs far less than another round trip.
const MARGIN: u64 = 32 << 10;
/// Reads that are this near each other count as following.
const GAP: u64 = 64 << 10;
/// Expected ranges that are shorter than this, and follow one another, share requests.
const SMALL: u64 = 256 << 10;
/// A run this long is no longer likely to be a header, and gets requests that nobody waits for yet.
const BULK: u64 = 2 << 20;
const MAX_PIECE: u64 = 4 << 20;
/// How far ahead of their readers all runs together may be.
const MAX_AHEAD: u64 = 24 << 20;
const MAX_HELD: u64 = 64 << 20;
/// Beyond this, what was expected and has been read makes way, as its reader has moved on.
const MAX_HELD_IN_PASSING: u64 = 32 << 20;
/// Beyond this many, a piece counts as larger than it is, which keeps the searches short.
const MAX_PIECES: u64 = 4096;
/// A run is forgotten after this many reads that are not its own.
const RUN_LIFETIME: u64 = 1024;

/// A file's number, and an offset in it.
type FileOffset = (usize, u64);

/// Pieces of files, which never overlap. A `T` is a piece's bytes, which may be on their way.
pub struct RangeCache<T> {
    pieces: BTreeMap<FileOffset, CachedRange<T>>,
    held: u64,
    /// All that has ever been held, which serves as a clock.
    fetched: u64,
    /// The latest first.
    runs: VecDeque<Streak>,
    reads: u64,
}

struct CachedRange<T> {
    len: u64,
    unread: u64,
    is_expected: bool,
    last_wanted: u64,
    bytes: T,
}

/// What consecutive reads have covered.
struct Streak {
    file: usize,
    range: Range<u64>,
    last_read: u64,
}

impl<T> CachedRange<T> {
    fn weight(&self) -> u64 {
        self.len.max(MAX_HELD / MAX_PIECES)
    }

    fn is_spent(&self) -> bool {
        self.unread <= self.len / 64
    }

    /// The least goes first. What has been read is seldom read again.
    fn worth(&self) -> u64 {
        self.last_wanted + if self.is_spent() { 0 } else { MAX_HELD }
    }
}

impl<T> Default for RangeCache<T> {
    fn default() -> Self {
        Self { pieces: BTreeMap::new(), held: 0, fetched: 0, runs: VecDeque::new(), reads: 0 }
    }
}

impl<T: Clone> RangeCache<T> {
    /// The pieces that hold `wanted` of a file of `file_len` bytes, each with its offset. `fetch`
    /// starts on those that are missing, and on those that are likely to be wanted next.
    pub fn read(
        &mut self,
        (file, file_len): (usize, u64),
        wanted: Range<u64>,
        fetch: impl FnMut(Range<u64>) -> T,
    ) -> Vec<(u64, T)> {
        let first = self.at(file, wanted.start);
        let is_expected = first.is_some_and(|start| self.pieces[&(file, start)].is_expected);
        let run = if is_expected { 0 } else { self.extend_run(file, &wanted) };
        let limit = self.limit(file, wanted.end).unwrap_or(file_len);
        let share = self.share();
        let step = (2 * run).min(MAX_PIECE).min(share / 2);
        let ahead = if run >= BULK { (2 * run).min(share) } else { 0 };
        let end_from = |at: u64| (wanted.end + MARGIN).max(at + step).max(HEAD).min(limit);
        let all = wanted.start..(wanted.end + ahead).min(limit);

        let mut found = self.cover(file, all, false, end_from, fetch);
        found.retain(|(offset, _)| {
            let Some(piece) = self.pieces.get_mut(&(file, *offset)) else { return false };
            let read = wanted.end.min(offset + piece.len).saturating_sub(wanted.start.max(*offset));
            piece.unread = piece.unread.saturating_sub(read);
            read > 0
        });
        self.trim();
        found
    }

    /// Starts on `range`, which is about to be read.
    pub fn expect(
        &mut self,
        (file, file_len): (usize, u64),
        range: Range<u64>,
        fetch: impl FnMut(Range<u64>) -> T,
    ) {
        let run = if range.end - range.start < SMALL { self.extend_run(file, &range) } else { 0 };
        let step = (2 * run).min(4 * SMALL).min(self.share());
        let end_from = |at: u64| range.end.max(at + step).min(file_len);
        self.cover(file, range.clone(), true, end_from, fetch);
        self.trim_to(MAX_HELD_IN_PASSING, |piece| piece.is_expected && piece.is_spent());
        self.trim();
    }

    /// Takes a file's first `len` bytes, which came by other means.
    pub fn insert_head(&mut self, file: usize, len: u64, bytes: T) {
        self.cover(file, 0..len, false, |_| len, |_| bytes.clone());
        self.trim();
    }

    /// Drops the pieces that `is_bad` picks.
    pub fn purge(&mut self, is_bad: impl Fn(&T) -> bool) {
        self.pieces.retain(|_, piece| !is_bad(&piece.bytes));
        self.held = self.pieces.values().map(CachedRange::weight).sum();
    }

    /// The offset of the piece that holds a byte.
    fn at(&self, file: usize, offset: u64) -> Option<u64> {
        let ((_, start), piece) = self.pieces.range((file, 0)..=(file, offset)).next_back()?;
        (offset < start + piece.len).then_some(*start)
    }

    /// Fills the holes in `range`. `end_from` says where a new piece would like to end.
    fn cover(
        &mut self,
        file: usize,
        range: Range<u64>,
        is_expected: bool,
        end_from: impl Fn(u64) -> u64,
        mut fetch: impl FnMut(Range<u64>) -> T,
    ) -> Vec<(u64, T)> {
        let mut found = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let start = self.at(file, at).unwrap_or(at);
            let next = self.pieces.range((file, at + 1)..=(file, u64::MAX)).next();
            let end = next.map_or(u64::MAX, |((_, start), _)| *start).min(end_from(at));
            let piece = self.pieces.entry((file, start)).or_insert_with(|| {
                let len = end - at;
                let bytes = fetch(at..end);
                let piece = CachedRange { len, unread: len, is_expected, last_wanted: 0, bytes };
                self.held += piece.weight();
                self.fetched += piece.weight();
                piece
            });
            piece.last_wanted = self.fetched;
            piece.is_expected |= is_expected;
            found.push((start, piece.bytes.clone()));
            at = start + piece.len;
        }
        found
    }

    /// Adds a read to the run that it follows, and returns how long that was, if it may go on.
    fn extend_run(&mut self, file: usize, read: &Range<u64>) -> u64 {
        self.reads += 1;
        self.runs.retain(|run| self.reads - run.last_read < RUN_LIFETIME);
        let follows = |Streak { file: of, range, .. }: &Streak| {
            *of == file && read.start >= range.start && read.start.abs_diff(range.end) <= GAP
        };
        let followed = self.runs.iter().position(follows).and_then(|at| self.runs.remove(at));
        let start = followed.map_or(read.start, |run| run.range.start);
        // Threads take turns along a file, so one's run arrives where another's began.
        let is_reached = |Streak { file: of, range, .. }: &&mut Streak| {
            *of == file
                && (read.start + 1..=read.end).contains(&range.start)
                && range.end > read.end
        };
        if let Some(next) = self.runs.iter_mut().find(is_reached) {
            next.range.start = start;
            return 0;
        }
        self.runs.push_front(Streak { file, range: start..read.end, last_read: self.reads });
        read.start - start
    }

    /// Where the next run from `offset` on has started. The bytes there have been had already.
    fn limit(&self, file: usize, offset: u64) -> Option<u64> {
        let starts = self.runs.iter().filter(|run| run.file == file).map(|run| run.range.start);
        starts.filter(|start| *start >= offset).min()
    }

    /// How far ahead one run may be, when threads or a run's ranks have several going.
    fn share(&self) -> u64 {
        let long = self.runs.iter().filter(|run| run.range.end - run.range.start > GAP);
        MAX_AHEAD / long.count().max(1) as u64
    }

    fn trim(&mut self) {
        self.trim_to(MAX_HELD, |_| true);
    }

    fn trim_to(&mut self, limit: u64, may_go: impl Fn(&CachedRange<T>) -> bool) {
        while self.held > limit {
            let candidates = self.pieces.iter().filter(|(_, piece)| may_go(piece));
            let Some((&place, _)) = candidates.min_by_key(|(_, piece)| piece.worth()) else {
                return;
            };
            self.held -= self.pieces.remove(&place).map_or(0, |piece| piece.weight());
        }
    }
}

#[cfg(test)]
mod tests;
