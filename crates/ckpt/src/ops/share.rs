//! Which tensors of a new file can keep the blocks that they have on the disk.
//!
//! Blocks are shared only by bytes that lie as far into a block in both files. Renaming a tensor
//! changes the header's length and so moves them all, which padding the header undoes.

use foldhash::HashMap;

use crate::format::writer::{Blueprint, Frame, Manifest, Writer};
use crate::model::Entry;
use crate::source::Span;
use crate::source::share::BLOCK;

/// A shorter run is copied as fast as it is shared, and would fragment the file.
const MIN_RUN_BYTES: u64 = 1 << 20;

/// Says whether the new file can share blocks with the file that some bytes are in.
pub type CanShare<'a> = &'a dyn Fn(&Span) -> bool;

/// Tensors that lie end to end, both in the file that they are read from and in the new one.
pub struct TensorRun {
    pub bytes: Span,
    /// Where they go.
    pub offset: u64,
    /// Their indices.
    pub entries: Vec<usize>,
}

impl TensorRun {
    /// How much later it must go for its blocks to be shared.
    fn lag(&self) -> u64 {
        let (_, from) = self.bytes.place();
        from.wrapping_sub(self.offset) % BLOCK
    }
}

/// The runs that can be shared where `blueprint` has them.
pub fn shared_runs(
    entries: &[Entry],
    blueprint: &Blueprint,
    can_share: CanShare<'_>,
) -> Vec<TensorRun> {
    let mut runs = runs(entries, blueprint);
    runs.retain(|run| run.lag() == 0);
    keep_possible(runs, can_share)
}

/// The file with a longer header, if more of it can then be shared.
pub fn padded(
    writer: &Writer,
    manifest: &Manifest,
    blueprint: &Blueprint,
    can_share: CanShare<'_>,
) -> Option<Blueprint> {
    let plan_padded = writer.plan_padded?;
    let mut bytes_by_lag = vec![0; BLOCK as usize];
    for run in keep_possible(runs(&manifest.entries, blueprint), can_share) {
        bytes_by_lag[run.lag() as usize] += run.bytes.len();
    }
    // Of lags that are as good, the least.
    let lag = (0..BLOCK).rev().max_by_key(|&lag| bytes_by_lag[lag as usize])?;
    if lag == 0 {
        return None;
    }
    // The format's own alignment may rule that lag out.
    plan_padded(manifest, lag).ok().filter(|padded| padded.len == blueprint.len + lag)
}

fn runs(entries: &[Entry], blueprint: &Blueprint) -> Vec<TensorRun> {
    // A frame with checksums has to see every byte.
    let Frame::Fixed(_) = blueprint.frame else { return Vec::new() };
    let plain = |(at, entry): (usize, &Entry)| {
        let bytes = entry.tensor.stored_bytes().filter(Span::is_plain_file)?;
        Some((blueprint.offsets[at], at, bytes))
    };
    let mut tensors: Vec<_> = entries.iter().enumerate().filter_map(plain).collect();
    tensors.sort_by_key(|&(offset, at, _)| (offset, at));

    let mut runs = Vec::<TensorRun>::new();
    for (offset, at, bytes) in tensors {
        if let Some(run) = runs.last_mut()
            && run.offset + run.bytes.len() == offset
            && let Some(joined) = run.bytes.followed_by(&bytes)
        {
            run.bytes = joined;
            run.entries.push(at);
        } else {
            runs.push(TensorRun { bytes, offset, entries: vec![at] });
        }
    }
    runs.retain(|run| run.bytes.len() >= MIN_RUN_BYTES);
    runs
}

/// Each file is asked about once, since the answer is found by trying.
fn keep_possible(mut runs: Vec<TensorRun>, can_share: CanShare<'_>) -> Vec<TensorRun> {
    let mut answers = HashMap::default();
    runs.retain(|run| {
        let (file, _) = run.bytes.place();
        *answers.entry(file).or_insert_with(|| can_share(&run.bytes))
    });
    runs
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use ckpt_numeric::DType;

    use super::*;
    use crate::engine::Engine;
    use crate::format::Format;
    use crate::layout::{View, open};
    use crate::model::Tensor;
    use crate::ops::write;
    use crate::source::output::Staging;

    /// `b` is too short for a run of its own, and neither long one is whole blocks.
    const SIZES: [(&str, u64); 3] = [("a", 300_008), ("b", 8), ("c", 400_016)];

    fn writer(format: Format) -> &'static Writer {
        format.row().writer.as_ref().unwrap()
    }

    fn manifest(entries: Vec<Entry>) -> Manifest {
        let (aliases, metadata, typed_keys) = Default::default();
        Manifest { entries, aliases, metadata, typed_keys, part: None }
    }

    /// Writes a file as if its disk could share blocks, and gives its tensors as they are read back.
    /// On a disk that cannot, the kernel copies what it is asked to share.
    fn written(folder: &Path, name: &str, entries: &[Entry], blueprint: &Blueprint) -> Vec<Entry> {
        let engine = Engine::default();
        let mut staging = Staging::new(folder, 0, Default::default()).unwrap();
        let sink = staging.create(name).unwrap();
        let meter = engine.meter("writing", entries);
        write::sharing(entries, blueprint, &sink, &|_| true, &engine, &meter).unwrap();
        drop(sink);
        staging.commit(&[]).unwrap();
        open(folder.join(name)).unwrap().tensors(View::Stored).unwrap().entries.to_vec()
    }

    /// The tensors of a new file, under longer names.
    fn renamed(folder: &Path, format: Format) -> Manifest {
        let entry = |(name, count): (&str, u64)| {
            let bytes = (0..count).flat_map(|at| ((at + count) as f32).to_le_bytes()).collect();
            Entry::new(name, Tensor::from_bytes(DType::F32, &[count], bytes).unwrap())
        };
        let first = manifest(SIZES.map(entry).to_vec());
        let name = format!("first.{}", writer(format).extensions[0]);
        let entries = written(folder, &name, &first.entries, &writer(format).plan(&first).unwrap());
        let rename =
            |entry: &Entry| entry.renamed(format!("a.much.longer.name.for.{}", entry.name));
        manifest(entries.iter().map(rename).collect())
    }

    fn shared(manifest: &Manifest, blueprint: &Blueprint) -> Vec<Vec<usize>> {
        let runs = shared_runs(&manifest.entries, blueprint, &|_| true);
        runs.into_iter().map(|run| run.entries).collect()
    }

    fn hashes(entries: &[Entry]) -> Vec<[u8; 32]> {
        Engine::default().sha256(entries).unwrap().into_iter().map(Result::unwrap).collect()
    }

    #[test]
    fn padding_lets_renamed_and_resharded_tensors_be_shared() {
        for format in [Format::Safetensors, Format::Gguf] {
            let folder = tempfile::tempdir().unwrap();
            let all = renamed(folder.path(), format);
            let later_shard = manifest(all.entries[1..].to_vec());
            for (name, manifest, run) in
                [("all", all, vec![0, 1, 2]), ("shard", later_shard, vec![0, 1])]
            {
                let plain = writer(format).plan(&manifest).unwrap();
                assert!(shared(&manifest, &plain).is_empty());
                assert!(padded(writer(format), &manifest, &plain, &|_| false).is_none());

                let longer = padded(writer(format), &manifest, &plain, &|_| true).unwrap();
                assert!(longer.len < plain.len + BLOCK);
                assert_eq!(shared(&manifest, &longer), [run]);
                assert!(shared_runs(&manifest.entries, &longer, &|_| false).is_empty());
                assert!(padded(writer(format), &manifest, &longer, &|_| true).is_none());

                let read = written(folder.path(), name, &manifest.entries, &longer);
                assert_eq!(hashes(&read), hashes(&manifest.entries));
            }
        }
    }

    #[test]
    fn the_longest_run_decides_and_the_rest_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let mut manifest = renamed(folder.path(), Format::Safetensors);
        manifest.entries.remove(1);
        let writer = writer(Format::Safetensors);
        let longer =
            padded(writer, &manifest, &writer.plan(&manifest).unwrap(), &|_| true).unwrap();
        assert_eq!(shared(&manifest, &longer), [[1]]);
        let read = written(folder.path(), "out", &manifest.entries, &longer);
        assert_eq!(hashes(&read), hashes(&manifest.entries));
    }

    #[test]
    fn bytes_with_a_checksum_on_either_side_are_never_shared() {
        for (from, to) in
            [(Format::PyTorch, Format::Safetensors), (Format::Safetensors, Format::PyTorch)]
        {
            let folder = tempfile::tempdir().unwrap();
            let manifest = renamed(folder.path(), from);
            assert!(runs(&manifest.entries, &writer(to).plan(&manifest).unwrap()).is_empty());
        }
    }
}
