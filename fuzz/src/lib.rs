//! What the fuzz targets share. `scripts/fuzz` runs them.

use std::io::Write;

use ckpt::{Entry, OutlineOptions, View};

/// Opens `bytes` as a file, lists its views, and reads both ends of its tensors.
pub fn exercise(bytes: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let checkpoint = match ckpt::open(&file) {
        Ok(checkpoint) => checkpoint,
        Err(error) => return assert_eq!(error.file(), file.path().to_str(), "{error}"),
    };
    for view in [View::Stored, View::Model, View::Optimizer] {
        let Ok(tensors) = checkpoint.tensors(view) else { continue };
        tensors.entries.iter().take(32).for_each(read_ends);
    }
    let _ = checkpoint.summary(View::Model);
    let _ = checkpoint.outline("", View::Stored, &OutlineOptions::default());
}

/// Reads the first and last few values, where a wrong bound would show.
pub fn read_ends(entry: &Entry) {
    let count = entry.tensor.element_count();
    let few = count.min(4);
    for range in [0..few, count - few..count] {
        if let Ok(values) = entry.values(range) {
            assert_eq!(values.len() as u64, few, "{}", entry.name);
        }
    }
}
