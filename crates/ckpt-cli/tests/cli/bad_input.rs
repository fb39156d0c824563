//! Small files that describe huge or impossible things.

use std::fs;

use crate::support::{Run, ckpt, safetensors_header};

fn tree_of(bytes: &[u8]) -> Run {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("file"), bytes).unwrap();
    ckpt(scratch.path(), &["tree", "file"])
}

#[test]
fn a_pickle_of_nested_shared_references_is_refused() {
    tree_of(&[&b"\x80\x02N"[..], &b"2\x86".repeat(80), b"."].concat()).fails(2, &["unfold"]);
}

#[test]
fn deep_nesting_is_refused_and_the_limit_itself_works() {
    let pickle = |depth| [&b"\x80\x02N"[..], &b"\x85".repeat(depth), b"."].concat();
    tree_of(&pickle(500)).ok();
    tree_of(&pickle(100_000)).fails(2, &["512 deep"]);
    tree_of(&b"[".repeat(100_000)).fails(2, &["deep"]);
}

#[test]
fn counts_beyond_the_file_allocate_nothing() {
    let gguf = [&b"GGUF\x03\0\0\0"[..], &(1u64 << 60).to_le_bytes(), &[0; 8]].concat();
    tree_of(&gguf).fails(2, &["truncated"]);
    tree_of(&[&(1u64 << 30).to_le_bytes()[..], b"{}"].concat()).fails(2, &["truncated"]);
}

#[test]
fn a_shape_that_overflows_is_refused() {
    let header = r#"{"w":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}"#;
    tree_of(&safetensors_header(header)).fails(2, &["w: ", "impossibly large"]);
}

#[test]
fn other_kinds_of_file_are_named() {
    tree_of(b"\x1f\x8b\x08\0\0\0\0\0\0\x03").fails(2, &["gzip", "unpack"]);
    tree_of(b"Entry not found").fails(2, &["Entry not found"]);
    tree_of(&[0; 4096]).fails(2, &["blank"]);
    tree_of(b"\xff\xfe{\0}\0").fails(2, &["UTF-16"]);
}

#[test]
fn a_servers_reply_under_a_weight_files_name_is_quoted() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("model.safetensors"), r#"{"error": "Access is restricted"}"#)
        .unwrap();
    ckpt(scratch.path(), &["."]).fails(2, &["Access is restricted"]);
}
