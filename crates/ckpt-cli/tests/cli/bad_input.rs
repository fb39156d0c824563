//! Small files that describe huge or impossible things.

use std::fs;
use std::os::unix::fs::FileExt;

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
    tree_of(b"\x1f\x8b\x08\0\0\0\0\0\0\x03").fails(2, &["gzip", "truncated"]);
    tree_of(b"\xfd7zXZ\0\0\x04\xe6").fails(2, &["xz", "unpack"]);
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

#[test]
fn a_cycle_is_shown_as_one() {
    assert!(tree_of(b"\x80\x02}q\0\x8c\x04selfh\0s.").ok().stdout.contains("cycle"));
}

/// A file of `len` bytes that starts with `head`, and takes no room for the rest.
fn tree_of_sparse(head: &[u8], len: u64) -> Run {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("file");
    fs::write(&path, head).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_len(len).unwrap();
    ckpt(scratch.path(), &["tree", "file"])
}

#[test]
fn a_header_or_pickle_over_the_limit_is_refused() {
    let len = &(3u64 << 30).to_le_bytes()[..];
    for head in [
        [len, b"{"].concat(),
        [b"\x80\x04\x8d", len].concat(),
        [b"GGUF\x03\0\0\0", &[0; 8][..], &1u64.to_le_bytes(), len].concat(),
        [b"\x93NUMPY\x02\0", &len[..4]].concat(),
        b"{\"a\":".to_vec(),
    ] {
        tree_of_sparse(&head, 4 << 30).fails(2, &["limit of 2 GiB"]);
    }
}

#[test]
fn a_pickled_array_does_not_count_towards_the_limit() {
    let head = [&b"\x80\x04\x8e"[..], &(3u64 << 30).to_le_bytes()].concat();
    tree_of_sparse(&head, 4 << 30).fails(2, &["unknown opcode"]);
}

#[test]
fn more_than_ten_million_tensors_are_refused() {
    let gguf = [&b"GGUF\x03\0\0\0"[..], &10_000_001u64.to_le_bytes()].concat();
    tree_of_sparse(&gguf, 1 << 30).fails(2, &["limit of 10 million"]);

    // One tensor in 4,000 by 4,000 places, after enough bytes that it may unfold so far.
    let padding = [&b"\x80\x04B"[..], &(8u32 << 20).to_le_bytes(), &vec![0; 8 << 20]].concat();
    let copies = b"2".repeat(3999);
    let tensor = b"((ctorch._utils\n_rebuild_tensor\n)R";
    tree_of(&[&padding[..], tensor, &copies, b"t", &copies, b"t."].concat())
        .fails(2, &["limit of 10 million"]);
}

#[test]
fn a_zip_of_too_many_records_is_refused_before_its_directory_is_read() {
    let (count, len) = (11_000_000u64, 1u64 << 30);
    let numbers =
        |numbers: &[u64]| -> Vec<u8> { numbers.iter().flat_map(|n| n.to_le_bytes()).collect() };
    let end = [
        &b"PK\x06\x06"[..],
        &numbers(&[44]),
        &[0; 12],
        &numbers(&[count, count, len - 4, 4]),
        b"PK\x06\x07\0\0\0\0",
        &numbers(&[len]),
        b"\x01\0\0\0PK\x05\x06\0\0\0\0",
        &[0xff; 12],
        &[0; 2],
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().write_all_at(b"PK\x03\x04", 0).unwrap();
    file.as_file().write_all_at(&end.concat(), len).unwrap();
    ckpt(".", &["ls", file.path().to_str().unwrap()]).fails(2, &["limit of 10 million"]);
}

/// A zip with `bytes`, deflated, under each of `names`.
fn deflated(names: &[&str], bytes: &[u8]) -> Vec<u8> {
    deflated_records(&Vec::from_iter(names.iter().map(|&name| (name, bytes))))
}

pub fn deflated_records(records: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut zip);
    for &(name, bytes) in records {
        let file = archive.new_file(name).compression_method(rawzip::CompressionMethod::DEFLATE);
        let (mut entry, config) = file.start().unwrap();
        let mut data =
            config.wrap(flate2::write::DeflateEncoder::new(&mut entry, Default::default()));
        std::io::Write::write_all(&mut data, bytes).unwrap();
        let (encoder, descriptor) = data.finish().unwrap();
        encoder.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    zip
}

fn npy(descr: &str, len: usize, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({len},)}}");
    [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), data].concat()
}

#[test]
fn a_deflate_bomb_is_refused_as_metadata_and_listed_as_data() {
    const LEN: usize = 6 << 20;
    let pickle = [&b"\x80\x02"[..], &b"]".repeat(LEN), b"."].concat();
    let header = [b"\x93NUMPY\x02\0", &(LEN as u32).to_le_bytes()[..], &vec![b' '; LEN]].concat();
    tree_of(&deflated(&["a/data.pkl"], &pickle)).fails(2, &["inflates"]);
    tree_of(&deflated(&["a.npy"], &header)).fails(2, &["inflates"]);
    tree_of(&deflated(&["a.npy"], &npy("|O", 1, &pickle))).fails(2, &["inflates"]);
    tree_of(&deflated(&["a.npy"], &npy("|u1", LEN, &vec![0; LEN]))).ok();
}

#[test]
fn what_a_deflated_pickle_makes_is_held_against_its_stored_size() {
    let pickle = [&b"\x80\x02"[..], &b"]".repeat(3 << 20), b"."].concat();
    tree_of(&deflated(&["a/data.pkl"], &pickle)).fails(2, &["opcodes", "zip -0"]);
}

#[test]
fn the_pickles_of_an_npz_share_one_allowance() {
    let array = npy("|O", 1, &[&b"\x80\x02N"[..], &b"2\x86".repeat(19), b"."].concat());
    tree_of(&deflated(&["a.npy", "b.npy", "c.npy"], &array)).fails(2, &["its pickles unfold"]);
}

#[test]
fn a_long_storage_key_is_not_read_for_each_reference() {
    let (len, key) = (1u32 << 20, b"k".repeat(1 << 20));
    let id = [&b"\x80\x02(U\x07storageNX"[..], &len.to_le_bytes(), &key, b"t"].concat();
    tree_of(&[&id[..], &b"2Q0".repeat(500_000), b"0N."].concat()).ok();
}

/// A call that loads a legacy file, whose object is `object` and whose storages are `storages`.
fn nested(object: &[u8], storages: &[u8]) -> Vec<u8> {
    let preamble = &b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N."[..];
    let file = [preamble, object, storages].concat();
    [b"ctorch.storage\n_load_from_bytes\nC", &[file.len() as u8][..], &file, b"\x85R"].concat()
}

#[test]
fn a_nested_pickle_cannot_multiply_what_the_outer_one_unfolds_to() {
    let doubled = |times| b"2\x86".repeat(times);
    let inner = nested(&[b"N", &doubled(18)[..], b"."].concat(), b"].");
    tree_of(&[b"\x80\x03", &inner[..], &doubled(12), b"."].concat()).ok();
}

#[test]
fn a_huge_tensor_of_one_stored_element_is_listed_and_never_gone_through() {
    let storage = nested(
        b"(\x8c\x07storagectorch\nFloatStorage\n\x8c\x010\x8c\x03cpuK\x01tQ.",
        b"(\x8c\x010l.\x01\0\0\0\0\0\0\0\0\0\xc0\x3f",
    );
    let pickle = [
        &b"\x80\x04}\x8c\x01wctorch._utils\n_rebuild_tensor\n("[..],
        &storage,
        // The offset, a shape of 2^30 by 2^30, and strides of zero.
        b"K\0J\0\0\0\x402\x86K\x002\x86tRs.",
    ];
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("file"), pickle.concat()).unwrap();
    let run = |args: &[&str]| ckpt(scratch.path(), args);
    assert!(run(&["ls", "file", "--values", "2"]).ok().stdout.contains("1.5, 1.5"));
    run(&["ls", "file", "--sha256"]).says(&["only 4 stored bytes"]);
    run(&["stats", "file"]).fails(2, &["only 4 stored bytes"]);
    run(&["convert", "file", "out.safetensors"]).fails(2, &["too large"]);
}

#[test]
fn a_hash_sign_in_a_name_is_not_taken_for_a_number() {
    let entry = r#"{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#;
    let header = format!(r##"{{"1":{entry},"#":{entry}}}"##);
    assert!(tree_of(&safetensors_header(&header)).ok().stdout.contains('#'));
}

/// What each of `commands` does, with the file that holds `bytes` as its first argument.
fn run_each(bytes: &[u8], commands: &[&[&str]]) -> Vec<Run> {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("file"), bytes).unwrap();
    let run = |args: &&[&str]| ckpt(&scratch, &[&[args[0], "file"], &args[1..]].concat());
    commands.iter().map(run).collect()
}

/// A pickle's opcodes for a vector of 2^`log_len` floats, all one stored element.
fn blown_up(log_len: u32) -> Vec<u8> {
    let storage = nested(
        b"(\x8c\x07storagectorch\nFloatStorage\n\x8c\x010\x8c\x03cpuK\x01tQ.",
        b"(\x8c\x010l.\x01\0\0\0\0\0\0\0\0\0\xc0\x3f",
    );
    let len = (1u32 << log_len).to_le_bytes();
    [&b"ctorch._utils\n_rebuild_tensor\n("[..], &storage, b"K\0J", &len, b"\x85K\0\x85tR"].concat()
}

#[test]
fn a_long_key_is_not_spelled_out_for_all_that_is_under_it() {
    let key = "k".repeat(100_000);
    let start = [&b"\x80\x04}X"[..], &100_000u32.to_le_bytes(), key.as_bytes(), b"("].concat();
    let pickle = [&start[..], &blown_up(0), &b"2".repeat(50_000), b"ls."].concat();
    let json = format!(r#"{{"{key}": [{}]}}"#, "{},".repeat(50_000));
    for bytes in [&pickle, json.as_bytes()] {
        for run in run_each(bytes, &[&["info"], &["tree"], &["get", "*"]]) {
            run.fails(2, &["keys, spelled out", "limit"]);
        }
        assert!(run_each(bytes, &[&["check"]])[0].stdout.contains("limit"));
    }
}

#[test]
fn shared_lists_do_not_make_an_outline_of_a_million_lines() {
    tree_of(&[&b"\x80\x02N"[..], &b"2\x86".repeat(19), b"."].concat()).fails(2, &["limit", "keys"]);
    // A row of plain values that is shared a thousand times has only a thousand keys.
    let thousand = [&b"2".repeat(999)[..], b"l"].concat();
    tree_of(&[b"\x80\x02((K\0", &thousand[..], &thousand, b"."].concat()).ok();
}

#[test]
fn the_limit_on_blown_up_tensors_holds_for_all_of_them_together() {
    let apart = blown_up(29).repeat(200);
    let tied = [blown_up(29), b"2".repeat(199)].concat();
    let commands: [&[&str]; 4] =
        [&["ls", "--sha256"], &["get", "*", "--json"], &["stats"], &["diff", "file"]];
    for (tensors, commands) in [(&apart, &commands[..]), (&tied, &commands[..2])] {
        for run in run_each(&[b"\x80\x04(", &tensors[..], b"l."].concat(), commands) {
            run.says(&["only 4 stored bytes", "limit"]);
        }
    }
    let mixed = [b"\x80\x04(", &apart[..], &blown_up(1), b"l."].concat();
    let checked = run_each(&mixed, &[&["check"]]).remove(0);
    let checked = checked.fails(1, &[]).stdout;
    assert!(checked.contains("limit") && checked.contains("191 more"), "{checked}");
}

#[test]
fn a_tensor_of_no_values_is_not_printed_as_endless_brackets() {
    let get = |shape: &str| {
        let header = format!(r#"{{"w":{{"dtype":"F32","shape":{shape},"data_offsets":[0,0]}}}}"#);
        run_each(&safetensors_header(&header), &[&["get", "w", "--json"]]).remove(0)
    };
    get("[1099511627776,0]").fails(2, &["limit", "empty lists"]);
    assert_eq!(get("[2,0,1099511627776]").ok().stdout, "[[],[]]\n");
}

#[test]
fn a_tensor_of_too_many_axes_is_refused_and_hides_no_other() {
    let header = format!(
        r#"{{"w":{{"dtype":"U8","shape":[{}1],"data_offsets":[0,1]}},
            "v":{{"dtype":"U8","shape":[],"data_offsets":[1,2]}}}}"#,
        "1,".repeat(100_000)
    );
    let file = [safetensors_header(&header), vec![0, 7]].concat();
    for run in run_each(&file, &[&["get", "w"], &["get", "w", "--json"]]) {
        run.fails(2, &["100001 axes", "limit"]);
    }
    assert_eq!(run_each(&file, &[&["get", "v"]]).remove(0).ok().stdout, "7\n");
}

#[test]
fn megatrons_loader_of_storages_is_read_as_torchs() {
    let through_megatron = |call: Vec<u8>| {
        let rest = call.strip_prefix(b"ctorch.storage\n_load_from_bytes\n").unwrap();
        [b"cmegatron.core.safe_globals\nsafe_load_from_bytes\n", rest].concat()
    };
    let storage = through_megatron(nested(
        b"(\x8c\x07storagectorch\nFloatStorage\n\x8c\x010\x8c\x03cpuK\x01tQ.",
        b"(\x8c\x010l.\x01\0\0\0\0\0\0\0\0\0\xc0\x3f",
    ));
    let start = b"\x80\x04}\x8c\x01wctorch._utils\n_rebuild_tensor\n(";
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("w.pkl"), [start, &storage[..], b"K\0))tRs."].concat()).unwrap();
    assert_eq!(ckpt(&scratch, &["get", "w.pkl", "w", "--json"]).json(), 1.5);
    ckpt(&scratch, &["check", "w.pkl", "--strict"]).ok();

    let call = through_megatron(nested(b"cos\nsystem\n.", b"]."));
    fs::write(scratch.path().join("call.pkl"), [b"\x80\x04", &call[..], b"."].concat()).unwrap();
    let checked = ckpt(&scratch, &["check", "call.pkl"]);
    assert!(checked.code == 1 && checked.stdout.contains("os.system"), "{}", checked.stdout);
}
