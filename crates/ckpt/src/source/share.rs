//! Giving a new file the very blocks of an old one, where the file system can: a reflink.

use std::ops::Range;
use std::path::Path;

use super::output::nearest_existing;
use super::sys::{self, Stat};
use super::{Sink, Span, Tick};
use crate::error::Result;

/// Bytes can be shared only if they lie as far into a block in both files.
pub const BLOCK: u64 = 4096;
/// How much the kernel is given between two chances to cancel.
const STEP: u64 = 1 << 30;

impl Span {
    /// Whether these are bytes of a local file as they lie, with no checksum that reading checks.
    pub fn is_plain_file(&self) -> bool {
        self.source.as_disk_file().is_some()
    }

    /// This and `next` as one span, if that starts where this ends.
    pub fn followed_by(&self, next: &Self) -> Option<Self> {
        let (source, offset) = self.place();
        (next.place() == (source, offset + self.len))
            .then(|| Self { len: self.len + next.len, ..self.clone() })
    }
}

/// Whether a new file at `target`, whose folder need not exist yet, can share the blocks of `bytes`.
pub fn is_possible(bytes: &Span, target: &Path) -> bool {
    let (Some(file), Ok(target)) = (bytes.source.as_disk_file(), std::path::absolute(target))
    else {
        return false;
    };
    let folder = nearest_existing(target.parent().unwrap_or(&target));
    Stat::at(folder).is_ok_and(|folder| folder.inode.device == file.device())
        && sys::can_share_blocks(folder)
}

impl Sink {
    pub fn can_share(&self, bytes: &Span) -> bool {
        is_possible(bytes, &self.target)
    }

    /// Puts `bytes` at `offset`. The kernel is given their whole blocks, and the rest is copied.
    pub fn share(&self, offset: u64, bytes: &Span, tick: Tick<'_>) -> Result<()> {
        let Range { start, end } = whole_blocks(offset, bytes.len());
        let mut done = start;
        if let Some(file) = bytes.source.as_disk_file() {
            while done < end {
                let from = bytes.offset + done..bytes.offset + end.min(done + STEP);
                // Whatever makes the kernel stop, copying either gets past it or explains it.
                match sys::copy_range(&*file.handle()?, from, &self.file, offset + done) {
                    Ok(0) | Err(_) => break,
                    Ok(len) => tick(len).map(|()| done += len)?,
                }
            }
        }
        self.write_span(offset, &bytes.slice(0, start)?, tick)?;
        self.write_span(offset + done, &bytes.tail(done)?, tick)
    }
}

/// Of `len` bytes that go to `offset`, those that fill whole blocks there.
fn whole_blocks(offset: u64, len: u64) -> Range<u64> {
    let start = (offset.next_multiple_of(BLOCK) - offset).min(len);
    start..start + (len - start) / BLOCK * BLOCK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_blocks_go_to_the_kernel() {
        assert_eq!(whole_blocks(0, 2 * BLOCK), 0..2 * BLOCK);
        assert_eq!(whole_blocks(BLOCK - 8, 2 * BLOCK), 8..8 + BLOCK);
        assert_eq!(whole_blocks(8, BLOCK), BLOCK - 8..BLOCK - 8);
        assert_eq!(whole_blocks(8, 16), 16..16);
    }
}
