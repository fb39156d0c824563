//! Changes to a file that have been worked out and not yet made.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::Span;
use crate::error::{Error, Result};

/// New bytes for a range of a source. Both spans are of one length.
#[derive(Clone)]
pub struct Write {
    pub target: Span,
    pub bytes: Span,
}

/// A span with some ranges replaced, and perhaps with another length.
#[derive(Clone)]
pub struct Overlay {
    base: Span,
    /// By offset. None is empty, and none overlap.
    patches: BTreeMap<u64, Span>,
    len: u64,
}

impl Overlay {
    pub fn new(base: Span) -> Self {
        Self { len: base.len(), base, patches: BTreeMap::new() }
    }

    /// The files after `writes`. Of two writes that overlap, the later counts.
    pub fn of_files(writes: Vec<Write>) -> Result<Vec<Self>> {
        Ok(by_source(down_to(writes, |_| false)?).collect())
    }

    /// What turns `old` into `new`, which is as long. Only the blocks that differ are kept.
    pub fn difference(old: &Span, new: &Span) -> Result<Vec<Write>> {
        const BLOCK: usize = 64;
        let mut runs = Vec::<(u64, Vec<u8>)>::new();
        let mut before = Vec::new();
        new.for_each_part(|start, after| {
            before.resize(after.len(), 0);
            old.read_at(start, &mut before)?;
            let blocks =
                (start..).step_by(BLOCK).zip(after.chunks(BLOCK).zip(before.chunks(BLOCK)));
            for (offset, (block, _)) in blocks.filter(|(_, (after, before))| after != before) {
                match runs.last_mut().filter(|(at, run)| at + run.len() as u64 == offset) {
                    Some((_, run)) => run.extend(block),
                    None => runs.push((offset, block.to_vec())),
                }
            }
            Ok(())
        })?;
        let write = |(offset, run): (u64, Vec<u8>)| {
            Ok(Write { target: old.slice(offset, run.len() as u64)?, bytes: Span::new_bytes(run) })
        };
        runs.into_iter().map(write).collect()
    }

    /// `base` after `writes`, which are to parts of it or of the records in it.
    pub fn after(base: &Span, writes: Vec<Write>) -> Result<Self> {
        let mut overlay = Self::new(base.clone());
        for Write { target, bytes } in down_to(writes, |target| target.place().0 == base.place().0)?
        {
            overlay.write(target.offset - base.offset, bytes);
        }
        Ok(overlay)
    }

    pub fn base(&self) -> &Span {
        &self.base
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn patches(&self) -> impl Iterator<Item = (u64, &Span)> {
        self.patches.iter().map(|(&offset, patch)| (offset, patch))
    }

    /// The patches, as writes to the same places in `target`.
    pub fn writes_to(&self, target: &Span) -> Result<Vec<Write>> {
        let write = |(offset, patch): (u64, &Span)| {
            Ok(Write { target: target.slice(offset, patch.len())?, bytes: patch.clone() })
        };
        self.patches().map(write).collect()
    }

    pub fn is_unchanged(&self) -> bool {
        self.patches.is_empty() && self.len == self.base.len()
    }

    pub fn patched_bytes(&self) -> u64 {
        self.patches.values().map(Span::len).sum()
    }

    /// Puts `bytes` at `offset`, which may make it longer.
    pub fn write(&mut self, offset: u64, bytes: Span) {
        if bytes.len() > 0 {
            let end = offset + bytes.len();
            self.clear(offset, end);
            self.patches.insert(offset, bytes);
            self.len = self.len.max(end);
        }
    }

    pub fn truncate(&mut self, len: u64) {
        self.clear(len, u64::MAX);
        self.len = self.len.min(len);
    }

    /// Goes on with the changes of `later`, which lies over what this one shows.
    pub fn absorb(&mut self, later: &Self) {
        later.patches().for_each(|(offset, patch)| self.write(offset, patch.clone()));
        self.truncate(later.len);
    }

    fn clear(&mut self, start: u64, end: u64) {
        while let Some((&at, _)) =
            self.patches.range(..end).next_back().filter(|(at, patch)| *at + patch.len() > start)
        {
            let Some(patch) = self.patches.remove(&at) else { break };
            let part = |offset, len| Span { offset: patch.offset + offset, len, ..patch.clone() };
            if at < start {
                self.patches.insert(at, part(0, start - at));
            }
            if end < at + patch.len() {
                self.patches.insert(end, part(end - at, at + patch.len() - end));
            }
        }
    }

    /// The bytes as they will be.
    pub fn span(&self) -> Result<Span> {
        let mut parts = Vec::new();
        let mut position = 0;
        let end = Span::zeros(0);
        for (offset, patch) in self.patches().chain([(self.len, &end)]) {
            if position < offset {
                parts.push(self.base.slice(position, offset - position)?);
            }
            parts.push(patch.clone());
            position = offset + patch.len();
        }
        Ok(Span::concat(self.base.file(), parts))
    }
}

fn by_source(writes: Vec<Write>) -> impl Iterator<Item = Overlay> {
    let mut overlays = IndexMap::<usize, Overlay>::new();
    for Write { target, bytes } in writes {
        let whole = || Overlay::new(Span::whole(target.source.clone()));
        overlays.entry(target.place().0).or_insert_with(whole).write(target.offset, bytes);
    }
    overlays.into_values()
}

/// Carries `writes` out of their containers, until they `have_arrived` or are to a file. Each
/// container adds what it must change to stay true, such as a zip record's CRC.
fn down_to(writes: Vec<Write>, have_arrived: impl Fn(&Span) -> bool + Copy) -> Result<Vec<Write>> {
    let (mut arrived, others): (Vec<_>, _) =
        writes.into_iter().partition(|write| have_arrived(&write.target));
    for overlay in by_source(others) {
        let source = &overlay.base;
        if !source.is_writable() {
            let message = "its values are compressed or inside a pickle, and cannot be overwritten";
            return Err(Error::unsupported(message).in_file(source.file()));
        }
        arrived.extend(match source.source.pass_on(&overlay)? {
            Some(outer) => down_to(outer, have_arrived)?,
            None => overlay.writes_to(source)?,
        });
    }
    Ok(arrived)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn it_shows_what_a_file_would_hold(
            steps in prop::collection::vec((0..40usize, prop::collection::vec(any::<u8>(), 0..12)), 0..9),
        ) {
            let mut plain: Vec<u8> = (0..30).collect();
            let mut overlay = Overlay::new(Span::new_bytes(plain.clone()));
            for (offset, bytes) in steps {
                let offset = offset.min(plain.len());
                if bytes.is_empty() {
                    plain.truncate(offset);
                    overlay.truncate(offset as u64);
                } else {
                    plain.splice(offset..(offset + bytes.len()).min(plain.len()), bytes.clone());
                    overlay.write(offset as u64, Span::new_bytes(bytes));
                }
            }
            prop_assert_eq!(overlay.span().unwrap().to_vec().unwrap(), plain);
        }
    }
}
