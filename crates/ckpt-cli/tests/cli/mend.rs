//! `convert --salvage` and `index`.

use std::fs;

use serde_json::Value;

use crate::support::{ckpt, corpus, hashes, read_json, scratch_copy};

#[test]
fn what_is_salvaged_of_a_cut_file_is_exact_and_the_rest_is_listed() {
    for (file, out) in [
        ("pytorch/state-dict/model.pt", "out.safetensors"),
        ("pytorch/legacy-dtypes/model.pth", "out.pt"),
        ("safetensors/transformers-sharded/model-00001-of-00003.safetensors", "out.safetensors"),
        ("gguf/types-k-quants/model.gguf", "out.gguf"),
    ] {
        let (scratch, bytes) = (tempfile::tempdir().unwrap(), fs::read(corpus(file)).unwrap());
        let (whole, mut counts) = (hashes(".", &corpus(file), &[]), Vec::new());
        for len in (1..=12).map(|part| bytes.len() * part / 12 - 1) {
            fs::write(scratch.path().join("cut"), &bytes[..len]).unwrap();
            let run = ckpt(&scratch, &["convert", "cut", out, "--salvage", "--force", "--json"]);
            if run.code == 0 {
                let (kept, said) = (hashes(&scratch, out, &[]), run.json());
                assert!(kept.iter().all(|(name, tensor)| whole[name] == *tensor), "{file}");
                assert_eq!(kept.len() + said["lost"].as_array().map_or(0, Vec::len), whole.len());
                counts.push(kept.len());
            }
        }
        assert!(counts.is_sorted() && counts.first() < counts.last(), "{file}: {counts:?}");
        assert!(counts.last() >= Some(&(whole.len() - 1)), "{file}: {counts:?}");
    }
}

#[test]
fn a_tensor_that_fails_its_checksum_is_not_salvaged() {
    let scratch = tempfile::tempdir().unwrap();
    let flipped = corpus("damaged/flipped-storage-byte/model.pt");
    let said =
        ckpt(&scratch, &["convert", &flipped, "out.safetensors", "--salvage", "--json"]).json();
    assert_eq!(said["lost"], Value::from(["encoder.weight"]));
}

#[test]
fn the_index_that_is_written_is_the_one_that_transformers_wrote() {
    for (case, index) in [
        ("safetensors/transformers-sharded", "case/model.safetensors.index.json"),
        ("pytorch/transformers-sharded-bin", "case/pytorch_model.bin.index.json"),
    ] {
        let scratch = scratch_copy(case);
        let path = scratch.path().join(index);
        let original = read_json(&path);
        ckpt(&scratch, &["index", "case"]).ok().says(&["true as it is"]);
        fs::write(&path, "{").unwrap();
        ckpt(&scratch, &["index", "case"]).fails(2, &["--force"]);
        ckpt(&scratch, &["index", "case", "--force"]).ok();
        let written = read_json(&path);
        assert_eq!(written["weight_map"], original["weight_map"]);
        assert_eq!(written["metadata"]["total_size"], original["metadata"]["total_size"]);
    }
}

#[test]
fn no_index_is_written_without_every_shard() {
    let scratch = scratch_copy("damaged/missing-safetensors-shard");
    ckpt(&scratch, &["index", "case", "--force"]).fails(2, &["model-00002-of-00003"]);
}
