//! Compressed files and unzipped ones, beyond the answers in the corpus.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::support::{ckpt, command, contents, hashes, run, scratch_copy, write_floats};

/// A file of 6 MiB, which is more than is kept in memory, and its gzip.
fn large() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let values = Vec::from_iter((0..3 << 19).map(|at| at as f32));
    let (first, second) = values.split_at(5 << 18);
    write_floats(folder.path().join("w.safetensors"), &[("a", first), ("b", second)]);
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(&fs::read(folder.path().join("w.safetensors")).unwrap()).unwrap();
    fs::write(folder.path().join("w.safetensors.gz"), encoder.finish().unwrap()).unwrap();
    folder
}

#[test]
fn a_compressed_file_that_is_read_in_order_needs_no_temporary_file() {
    let folder = large();
    let args = ["convert", "w.safetensors.gz", "out.safetensors", "--threads", "1"];
    run(command(folder.path(), &args).env("TMPDIR", "/nowhere")).ok();
    ckpt(&folder, &["diff", "w.safetensors", "out.safetensors"]).ok();
    let backwards = |path| ckpt(&folder, &["get", path, "a[::-70000]", "--json"]).json();
    assert_eq!(backwards("w.safetensors.gz"), backwards("w.safetensors"));
}

#[test]
fn a_compressed_file_is_held_to_its_checksum() {
    let folder = large();
    let path = folder.path().join("w.safetensors.gz");
    let mut bytes = fs::read(&path).unwrap();
    let late = bytes.len() - 100;
    bytes[late] ^= 1;
    fs::write(path, bytes).unwrap();
    ckpt(&folder, &["ls", "w.safetensors.gz"]).fails(2, &["w.safetensors.gz", "corrupt"]);
}

#[test]
fn a_file_that_expands_absurdly_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    // A zstd frame that states 1 TiB, and starts with blocks that each repeat a byte 2^17 times.
    let header = [&b"\x28\xb5\x2f\xfd\xc0\x50"[..], &(1u64 << 40).to_le_bytes()].concat();
    let blocks = [b"\x02\0\x10x".repeat(64), b"\x03\0\x10x".to_vec()].concat();
    fs::write(folder.path().join("bomb.zst"), [header, blocks].concat()).unwrap();
    ckpt(&folder, &["ls", "bomb.zst"]).fails(2, &["expand to more than the limit"]);
}

#[test]
fn an_archive_is_an_input_and_is_never_edited() {
    let scratch = scratch_copy("archives/pt-gz-members");
    let folder = scratch.path().join("case");
    let before = contents(&folder);
    let args = ["convert", "model.pt.gz", "model.pt.gz", "--format", "safetensors", "--force"];
    ckpt(&folder, &args).fails(2, &["a part of the input"]);
    ckpt(&folder, &["set", "model.pt.gz", "epoch=4", "--in-place"]).fails(2, &["archive"]);
    assert!(contents(&folder) == before);
}

#[test]
fn an_unzipped_file_is_mended_by_convert_and_never_edited() {
    let scratch = scratch_copy("archives/pth-unzipped");
    let folder = scratch.path().join("case");
    let before = contents(&folder);
    for change in ["epoch=4", "lm_head.weight[0,0]=1"] {
        ckpt(&folder, &["set", "model", change, "--in-place"]).fails(2, &["read, and not edited"]);
    }
    assert!(contents(&folder) == before);
    ckpt(&folder, &["convert", "model", "mended.pth"]).ok();
    for path in ["model", "model/best", "model/best/data.pkl"] {
        assert_eq!(hashes(&folder, path, &[]), hashes(&folder, "mended.pth", &[]));
    }
}
