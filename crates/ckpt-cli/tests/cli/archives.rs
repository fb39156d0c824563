//! Compressed files and unzipped ones, beyond the answers in the corpus.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::support::{
    ckpt, command, contents, corpus, hashes, run, safetensors_header, scratch_copy, write_floats,
};

/// A file of 6 MiB, which is more than is kept in memory, and its gzip.
fn large() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let values = Vec::from_iter((0..3 << 19).map(|at| at as f32));
    let (first, second) = values.split_at(5 << 18);
    write_floats(folder.path().join("w.safetensors"), &[("a", first), ("b", second)]);
    let weights = fs::read(folder.path().join("w.safetensors")).unwrap();
    fs::write(folder.path().join("w.safetensors.gz"), gzip(&weights)).unwrap();
    folder
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A frame of raw blocks that states its size, and ends in a checksum of zero.
fn zstd_with_a_wrong_checksum(bytes: &[u8]) -> Vec<u8> {
    let mut frame =
        [&b"\x28\xb5\x2f\xfd\x84\x50"[..], &(bytes.len() as u32).to_le_bytes()].concat();
    for block in bytes.chunks(1 << 17) {
        frame.extend(&((block.len() as u32) << 3).to_le_bytes()[..3]);
        frame.extend(block);
    }
    frame.extend([1, 0, 0, 0, 0, 0, 0]);
    frame
}

/// Each member is a path, a type flag, and its bytes or what it links to.
fn tar(members: &[(&str, u8, &[u8])]) -> Vec<u8> {
    let mut archive = Vec::new();
    for &(path, kind, content) in members {
        let (target, bytes): (&[u8], &[u8]) =
            if kind == b'2' { (content, b"") } else { (b"", content) };
        let mut header = [0; 512];
        let size = format!("{:011o}", bytes.len());
        let fields: [(usize, &[u8]); 6] = [
            (0, path.as_bytes()),
            (124, size.as_bytes()),
            (148, b"        "),
            (156, &[kind]),
            (157, target),
            (257, b"ustar\x0000"),
        ];
        for (at, field) in fields {
            header[at..][..field.len()].copy_from_slice(field);
        }
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..156].copy_from_slice(format!("{sum:07o}\0").as_bytes());
        archive.extend([&header[..], bytes].concat());
        archive.resize(archive.len().next_multiple_of(512), 0);
    }
    archive.extend([0; 10240]);
    archive
}

/// The same as a zip archive, of files and folders.
fn zip(members: &[(&str, u8, &[u8])]) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for &(path, kind, content) in members {
        if kind == b'5' {
            archive.new_dir(path).create().unwrap();
            continue;
        }
        let (mut entry, config) = archive.new_file(path).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(content).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

#[test]
fn a_compressed_file_that_is_read_in_order_needs_no_temporary_file() {
    let folder = large();
    let args = ["convert", "w.safetensors.gz", "out.safetensors", "--threads", "4"];
    run(command(folder.path(), &args).env("TMPDIR", "/nowhere")).ok();
    ckpt(&folder, &["diff", "w.safetensors", "out.safetensors"]).ok();
    let backwards = |path| ckpt(&folder, &["get", path, "a[::-70000]", "--json"]).json();
    assert_eq!(backwards("w.safetensors.gz"), backwards("w.safetensors"));
}

#[test]
fn nor_does_one_of_which_only_some_tensors_are_cast() {
    let folder = large();
    let mut mixed = safetensors_header(
        r#"{"a":{"dtype":"F32","shape":[1310720],"data_offsets":[0,5242880]},
            "b":{"dtype":"I32","shape":[262144],"data_offsets":[5242880,6291456]}}"#,
    );
    mixed.resize(mixed.len() + (6 << 20), 0);
    fs::write(folder.path().join("mixed.safetensors.gz"), gzip(&mixed)).unwrap();
    let args = ["convert", "mixed.safetensors.gz", "out.npz", "--dtype", "f16", "--threads", "1"];
    run(command(folder.path(), &args).env("TMPDIR", "/nowhere")).ok();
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
fn one_tensor_is_not_saved_from_a_member_that_is_corrupt() {
    let folder = large();
    let weights = fs::read(folder.path().join("w.safetensors")).unwrap();
    fs::write(folder.path().join("w.safetensors.zst"), zstd_with_a_wrong_checksum(&weights))
        .unwrap();
    ckpt(&folder, &["get", "w.safetensors.zst", "a", "-o", "a.npy"]).fails(2, &["corrupt"]);
    assert!(!folder.path().join("a.npy").exists());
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
fn a_run_in_an_archive_has_its_table_and_its_last_saves() {
    let files = contents(corpus("runs/trainer"));
    let members = Vec::from_iter(files.iter().map(|(name, bytes)| (&**name, b'0', &bytes[..])));
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("run.tar"), tar(&members)).unwrap();
    assert_eq!(ckpt(&folder, &["run.tar", "--json"]).json()["resume_from"], "run.tar/checkpoint-8");
    ckpt(&folder, &["merge", "run.tar", "--last", "2", "-o", "mean/"]).ok().says(&["checkpoint-6"]);
}

#[test]
fn a_save_that_is_an_empty_folder_is_seen() {
    let files = contents(corpus("runs/trainer"));
    let mut members = Vec::from_iter(files.iter().map(|(name, it)| (&**name, b'0', &it[..])));
    members.push(("checkpoint-10/", b'5', b""));
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("run.tar"), tar(&members)).unwrap();
    fs::write(folder.path().join("run.zip"), zip(&members)).unwrap();
    for archive in ["run.tar", "run.zip"] {
        let run = ckpt(&folder, &[archive, "--json"]).json();
        assert!(run["saves"][4]["step"] == 10 && run["saves"][4]["loads"] == false, "{run}");
        assert_eq!(run["resume_from"], format!("{archive}/checkpoint-8"));
    }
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

#[test]
fn an_export_holds_an_archive_to_a_checksum_that_lies_past_its_tensors() {
    let folder = large();
    let weights = fs::read(folder.path().join("w.safetensors")).unwrap();
    let in_a_tar = tar(&[("w.safetensors", b'0', &weights)]);
    for (name, bytes) in [("w.tar.zst", in_a_tar), ("w.safetensors.zst", weights)] {
        fs::write(folder.path().join(name), zstd_with_a_wrong_checksum(&bytes)).unwrap();
        let args = ["convert", name, "out.safetensors", "--include", "a"];
        ckpt(&folder, &args).fails(2, &[name, "checksum"]);
        ckpt(&folder, &[&args[..], &["--resume"]].concat()).fails(2, &[name, "checksum"]);
        assert!(!folder.path().join("out.safetensors").exists());
    }
}

#[test]
fn a_corrupt_member_of_a_zip_is_a_finding() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.zip");
    write_floats(&path, &[("a", &[1.0; 64])]);
    let mut bytes = zip(&[("w.safetensors", b'0', &fs::read(&path).unwrap())]);
    bytes[300] ^= 1;
    fs::write(path, bytes).unwrap();
    let findings = ckpt(&folder, &["check", "w.zip"]).fails(1, &[]).stdout;
    assert!(findings.contains("the data is corrupt"), "{findings}");
}

#[test]
fn a_link_in_a_tar_leads_only_to_another_member() {
    let folder = tempfile::tempdir().unwrap();
    let outside = folder.path().join("w.safetensors");
    write_floats(&outside, &[("a", &[1.0])]);
    let weights = fs::read(&outside).unwrap();
    let pack = |target: &[u8]| {
        let members: [(&str, u8, &[u8]); 3] = [
            ("models--a--b/snapshots/abc/model.safetensors", b'2', target),
            ("models--a--b/refs/main", b'0', b"abc"),
            ("models--a--b/blobs/123", b'0', &weights),
        ];
        fs::write(folder.path().join("cache.tar"), tar(&members)).unwrap();
    };
    pack(b"../../blobs/123");
    assert_eq!(hashes(&folder, "cache.tar", &[]), hashes(&folder, "w.safetensors", &[]));
    for target in ["../../../../w.safetensors", "/w.safetensors"] {
        pack(target.as_bytes());
        ckpt(&folder, &["ls", "cache.tar"]).fails(2, &["no file of the archive"]);
    }
    pack(b"model.safetensors");
    ckpt(&folder, &["ls", "cache.tar"]).fails(2, &["circle"]);
}

#[test]
fn a_padded_gzip_opens_within_another_archive() {
    let folder = tempfile::tempdir().unwrap();
    let inner = corpus("archives/tar-gz-macos/model.tgz");
    let padded = [fs::read(&inner).unwrap(), vec![0; 999]].concat();
    fs::write(folder.path().join("outer.tar"), tar(&[("model.tgz", b'0', &padded)])).unwrap();
    for path in ["outer.tar", "outer.tar/model.tgz"] {
        assert_eq!(hashes(&folder, path, &[]), hashes(&folder, &inner, &[]));
    }
}

#[test]
fn what_is_not_read_is_not_called_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let sparse = tar(&[("pax", b'x', b"22 GNU.sparse.major=1\n"), ("w.safetensors", b'0', b"0\n")]);
    fs::write(folder.path().join("sparse.tar"), sparse).unwrap();
    ckpt(&folder, &["ls", "sparse.tar"]).fails(2, &["stored sparse"]);
    // A window of 1 GiB, as `zstd --long=30` asks for.
    fs::write(folder.path().join("long.zst"), b"\x28\xb5\x2f\xfd\0\xa0\x09\0\0x").unwrap();
    ckpt(&folder, &["ls", "long.zst"]).fails(2, &["window", "--long=31"]);
}
