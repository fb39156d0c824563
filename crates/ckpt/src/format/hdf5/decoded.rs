//! The filtered chunks of one file that have been decoded. Consecutive reads cut across the same ones.

use std::collections::VecDeque;
use std::sync::Mutex;

use foldhash::HashMap;

use crate::error::Result;
use crate::source::compressed::Spill;
use crate::source::{Span, lock};

const MAX_BYTES_IN_MEMORY: u64 = 64 << 20;
/// What a chunk counts as beyond its length.
const OVERHEAD: u64 = 128;

/// Each is known by its address.
#[derive(Default)]
pub struct DecodedChunks {
    recent: Mutex<Recent>,
    spilled: Mutex<HashMap<u64, Span>>,
    spill: Spill,
}

impl DecodedChunks {
    /// `band_len` is the bytes of all the chunks that are read by turns with this one. If they do not
    /// fit in memory, each read would decode them all again, so they go to a temporary file.
    pub fn get(
        &self,
        address: u64,
        band_len: u64,
        decode: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Span> {
        if band_len > MAX_BYTES_IN_MEMORY / 2 {
            // The lock is held throughout, so that each thread does not decode a huge chunk for itself.
            let mut spilled = lock(&self.spilled);
            if let Some(chunk) = spilled.get(&address) {
                return Ok(chunk.clone());
            }
            let chunk = self.spill.keep(&decode()?)?;
            spilled.insert(address, chunk.clone());
            return Ok(chunk);
        }
        if let Some(chunk) = lock(&self.recent).by_address.get(&address) {
            return Ok(chunk.clone());
        }
        let chunk = Span::new_bytes(decode()?);
        lock(&self.recent).insert(address, chunk.clone());
        Ok(chunk)
    }
}

#[derive(Default)]
struct Recent {
    by_address: HashMap<u64, Span>,
    oldest_first: VecDeque<u64>,
    bytes: u64,
}

impl Recent {
    fn insert(&mut self, address: u64, chunk: Span) {
        if self.by_address.contains_key(&address) {
            return;
        }
        self.bytes += chunk.len() + OVERHEAD;
        while self.bytes > MAX_BYTES_IN_MEMORY
            && let Some(old) = self.oldest_first.pop_front()
        {
            self.bytes -= self.by_address.remove(&old).map_or(0, |old| old.len() + OVERHEAD);
        }
        self.by_address.insert(address, chunk);
        self.oldest_first.push_back(address);
    }
}
