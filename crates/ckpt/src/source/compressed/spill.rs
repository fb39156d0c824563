//! Temporary room for decoded bytes that are read out of order, or are too many to keep in memory.

use std::fs::File;
use std::sync::{Arc, Mutex, Weak};

use foldhash::HashMap;

use super::{Stream, spill_error};
use crate::error::Result;
use crate::source::sys::Positional;
use crate::source::{Source, Span, lock};

/// Further archives share a temporary file, so that hundreds need no more descriptors.
const MAX_SCRATCH_FILES: usize = 4;
const STEP_BYTES: u64 = 1 << 20;

/// Those that some archive still uses.
static SCRATCH_FILES: Mutex<Vec<Weak<Scratch>>> = Mutex::new(Vec::new());

struct Scratch {
    file: File,
    room: Mutex<Room>,
    /// The process that made it. A fork would count the room apart, and write over its records.
    owner: u32,
}

#[derive(Default)]
struct Room {
    end: u64,
    /// Where the ranges start that were given back, by their length. An array's chunks have one length.
    free: HashMap<u64, Vec<u64>>,
}

impl Scratch {
    fn obtain() -> Result<Arc<Self>> {
        let mut files = lock(&SCRATCH_FILES);
        files.retain(|file| file.upgrade().is_some_and(|file| file.is_ours()));
        if let Some(shared) = files.get(MAX_SCRATCH_FILES - 1).and_then(Weak::upgrade) {
            return Ok(shared);
        }
        let file = tempfile::tempfile().map_err(spill_error)?;
        let scratch = Arc::new(Self { file, room: Mutex::default(), owner: std::process::id() });
        files.push(Arc::downgrade(&scratch));
        Ok(scratch)
    }

    fn is_ours(&self) -> bool {
        self.owner == std::process::id()
    }
}

/// One temporary file for all that an archive, or a tree of arrays, spills. It is made when first needed.
#[derive(Default)]
pub struct Spill {
    scratch: Mutex<Option<Arc<Scratch>>>,
    /// Each stream that waits for its next read holds a clone.
    pub(super) waiting_streams: Arc<()>,
}

impl Spill {
    fn reserve(&self, len: u64) -> Result<Spilled> {
        let mut held = lock(&self.scratch);
        let ours = held.take().filter(|scratch| scratch.is_ours());
        let scratch = held.insert(ours.map_or_else(Scratch::obtain, Ok)?);
        let mut room = lock(&scratch.room);
        let start = room.free.get_mut(&len).and_then(Vec::pop).unwrap_or(room.end);
        room.end = room.end.max(start.saturating_add(len));
        Ok(Spilled { scratch: scratch.clone(), start, len })
    }

    /// The same bytes, in the temporary file.
    pub fn keep(&self, bytes: &[u8]) -> Result<Span> {
        let spilled = self.reserve(bytes.len() as u64)?;
        spilled.write_at(0, bytes)?;
        Ok(Span::whole(Arc::new(spilled)))
    }

    /// Copies in the first `len` bytes of a new stream.
    pub(super) fn take(&self, stream: &mut Stream, len: u64) -> Result<Spilled> {
        let spilled = self.reserve(len)?;
        let mut buffer = vec![0; len.min(STEP_BYTES) as usize];
        while stream.position < len {
            let offset = stream.position;
            let part = &mut buffer[..(len - offset).min(STEP_BYTES) as usize];
            stream.read_at(offset, part)?;
            spilled.write_at(offset, part)?;
        }
        Ok(spilled)
    }
}

/// A range of a temporary file.
pub(super) struct Spilled {
    scratch: Arc<Scratch>,
    start: u64,
    len: u64,
}

impl Spilled {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.scratch.file.write_all_at(bytes, self.start + offset).map_err(spill_error)
    }

    /// In a fork it is not, and the parent may release it.
    pub fn is_ours(&self) -> bool {
        self.scratch.is_ours()
    }

    /// Lets other bytes take its place.
    pub fn release(self) {
        lock(&self.scratch.room).free.entry(self.len).or_default().push(self.start);
    }
}

impl Source for Spilled {
    fn file(&self) -> &str {
        ""
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.scratch.file.read_exact_at(buffer, self.start + offset).map_err(spill_error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_archives_spill_into_few_files() {
        let spills: Vec<Spill> = (0..100).map(|_| Spill::default()).collect();
        let kept = spills.iter().zip(0..).map(|(spill, byte)| spill.keep(&[byte]).unwrap());
        for (span, expected) in Vec::from_iter(kept).iter().zip(0..) {
            assert_eq!(span.to_vec().unwrap(), [expected]);
        }
        let files = spills.iter().map(|spill| lock(&spill.scratch).as_ref().map(Arc::as_ptr));
        assert!(files.collect::<foldhash::HashSet<_>>().len() <= MAX_SCRATCH_FILES);
    }

    #[test]
    fn only_room_that_was_released_is_used_again() {
        let spill = Spill::default();
        let [first, second] = [(); 2].map(|()| spill.reserve(7).unwrap());
        let start = first.start;
        assert_ne!(start, second.start);
        first.release();
        assert_ne!(spill.reserve(8).unwrap().start, start);
        assert_eq!(spill.reserve(7).unwrap().start, start);
        assert_ne!(spill.reserve(7).unwrap().start, start);
    }
}
