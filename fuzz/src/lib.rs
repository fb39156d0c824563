//! What the fuzz targets share. `scripts/fuzz` runs them.

use std::io::Write;
use std::num::NonZero;
use std::sync::LazyLock;

use ckpt::{CheckOptions, Checkpoint, Engine, Entry, ErrorKind, OutlineOptions, View};

/// Counting the cores and starting threads, for each input, would take longer than the work.
static OPTIONS: LazyLock<CheckOptions> = LazyLock::new(|| {
    let mut options = CheckOptions::default();
    options.open.engine = Engine::default().threads(NonZero::<usize>::MIN);
    options
});

/// Checks `bytes` as a file, and browses it, or else what can be salvaged of it.
pub fn exercise(bytes: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let report = ckpt::check(&file, &OPTIONS, &OPTIONS.open.engine).unwrap();
    let error = match OPTIONS.open.open(&file) {
        Ok(checkpoint) => return browse(&checkpoint),
        Err(error) => error,
    };
    assert_eq!(error.file(), file.path().to_str(), "{error}");
    assert!(!report.checkpoints[0].sound, "{error}");
    if error.kind() == ErrorKind::Truncated {
        let mut options = OPTIONS.open.clone();
        options.salvage = true;
        options.open(&file).iter().for_each(browse);
    }
}

/// As [`exercise`], for a file whose errors may name one of its members.
pub fn exercise_archive(bytes: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let _ = ckpt::check(&file, &OPTIONS, &OPTIONS.open.engine);
    OPTIONS.open.open(&file).iter().for_each(browse);
}

/// Checks and browses `bytes` as the file `name`, which may have its values in the file `data`.
pub fn exercise_with_data(name: &str, bytes: &[u8], data: &str) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(name);
    std::fs::write(&file, bytes).unwrap();
    std::fs::write(folder.path().join(data), [1; 8 << 10]).unwrap();
    // A name in the input may be one that the system refuses, and then there is no verdict.
    let report = ckpt::check(&file, &OPTIONS, &OPTIONS.open.engine);
    match OPTIONS.open.open(&file) {
        Ok(checkpoint) => browse(&checkpoint),
        Err(error) => assert!(!report.is_ok_and(|report| report.checkpoints[0].sound), "{error}"),
    }
}

/// Checks and browses a folder of these files.
pub fn exercise_folder(files: &[(&str, &[u8])]) {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let file = folder.path().join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, bytes).unwrap();
    }
    let _ = ckpt::check(&folder, &OPTIONS, &OPTIONS.open.engine);
    OPTIONS.open.open(&folder).iter().for_each(browse);
}

/// For inputs that must get past a checksum.
pub fn crc32c(bytes: &[u8]) -> u32 {
    let step = |crc: u32, _| (crc >> 1) ^ (0x82F6_3B78 * (crc & 1));
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step))
}

/// Lists the views, and reads both ends of their tensors.
fn browse(checkpoint: &Checkpoint) {
    for view in [View::Stored, View::Model, View::Optimizer] {
        let Ok(tensors) = checkpoint.tensors(view) else { continue };
        tensors.entries.iter().take(32).for_each(read_ends);
    }
    let _ = checkpoint.summary(View::Model);
    let _ = checkpoint.outline("", View::Stored, &OutlineOptions::default());
}

/// Reads the first and last few values, where a wrong bound would show.
fn read_ends(entry: &Entry) {
    let count = entry.tensor.element_count();
    let few = count.min(4);
    for range in [0..few, count - few..count] {
        if let Ok(values) = entry.values(range) {
            assert_eq!(values.len() as u64, few, "{}", entry.name);
        }
    }
}
