//! Finding tensors that are equal, bit for bit.

use foldhash::HashMap;
use xxhash_rust::xxh3::Xxh3;

use crate::engine::Engine;
use crate::error::Result;
use crate::model::Entry;

const SAMPLE_BLOCKS: u64 = 256;

/// For each entry, the index of the first in its `scope` that is the same tensor.
pub fn ties(entries: &[Entry], scope: &[usize]) -> Vec<usize> {
    // Sorting takes a third of the memory that a map would, and addresses mostly ascend already.
    let key = |&at: &usize| (scope[at], entries[at].tensor.identity());
    let mut firsts = Vec::from_iter(0..entries.len());
    let mut order = firsts.clone();
    order.sort_by_key(key);
    for tied in order.chunk_by(|a, b| key(a) == key(b)) {
        tied.iter().for_each(|&at| firsts[at] = tied[0]);
    }
    firsts
}

/// For each entry, the index of the first that equals it, which is its own if none comes earlier.
///
/// Only tensors with the same `scope` are compared. Tied ones are equal with nothing read, and
/// most of the rest differ in their first bytes, so little but real copies is read whole.
pub fn originals(engine: &Engine, entries: &[Entry], scope: &[usize]) -> Result<Vec<usize>> {
    let tensor = |at: usize| &entries[at].tensor;
    let mut originals = ties(entries, scope);
    let untied = (0..entries.len()).filter(|&at| originals[at] == at && tensor(at).byte_len() > 0);
    let description = |at: usize| (scope[at], tensor(at).dtype(), tensor(at).shape());
    let alike = with_company(untied.map(|at| (description(at), at)));

    let samples = engine.map(&alike, |&at| {
        let len = tensor(at).byte_len().min(SAMPLE_BLOCKS * tensor(at).dtype().block_bytes());
        let mut head = vec![0; len as usize];
        tensor(at).read(0, &mut head).map_err(|error| error.at_key(&entries[at].name))?;
        Ok(((description(at), xxhash_rust::xxh3::xxh3_64(&head)), at))
    })?;
    let suspects = with_company(samples.into_iter());

    let meter = engine.meter("comparing", suspects.iter().map(|&at| &entries[at]));
    let digests = engine.map(&suspects, |&at| {
        let mut hasher = Xxh3::new();
        engine.stream(&entries[at], &meter, |bytes| hasher.update(bytes))?;
        Ok(hasher.digest128())
    })?;
    let mut first_copy = HashMap::default();
    for (&at, digest) in suspects.iter().zip(digests) {
        originals[at] = *first_copy.entry((description(at), digest)).or_insert(at);
    }
    Ok(originals.iter().map(|&tied_to| originals[tied_to]).collect())
}

/// The indices, in order, whose key some other has too.
fn with_company<K: Eq + std::hash::Hash>(keyed: impl Iterator<Item = (K, usize)>) -> Vec<usize> {
    let mut groups = HashMap::<K, Vec<usize>>::default();
    keyed.for_each(|(key, at)| groups.entry(key).or_default().push(at));
    let mut indices: Vec<usize> =
        groups.into_values().filter(|group| group.len() > 1).flatten().collect();
    indices.sort_unstable();
    indices
}
