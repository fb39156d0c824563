//! Which files a folder or an index opens.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::{ckpt, corpus, files_in, safetensors_header, scratch_copy, write_floats};

const INDEX: &str = "case/model.safetensors.index.json";

#[test]
fn the_hub_cache_opens_through_its_links() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    let repository = scratch.path().join("models--org--name");
    for folder in ["blobs", "refs", "snapshots/old", "snapshots/new"] {
        fs::create_dir_all(repository.join(folder)).unwrap();
    }
    for (number, file) in files_in(scratch.path().join("case")).iter().enumerate() {
        fs::rename(
            scratch.path().join("case").join(file),
            repository.join(format!("blobs/{number}")),
        )
        .unwrap();
        symlink(format!("../../blobs/{number}"), repository.join("snapshots/new").join(file))
            .unwrap();
    }
    fs::write(repository.join("refs/main"), "new\n").unwrap();
    for path in [".", "snapshots/new", "snapshots/new/model.safetensors.index.json"] {
        let summary = ckpt(&repository, &[path, "--json"]).json();
        assert_eq!(
            (&summary["tensor_count"], &summary["architecture"]["heads"]),
            (&json!(20), &json!(4))
        );
    }
}

#[test]
fn an_index_cannot_lead_outside_its_folder() {
    let scratch = tempfile::tempdir().unwrap();
    let outside = scratch.path().join("secret.safetensors");
    write_floats(&outside, &[("w", &[1.0])]);
    fs::create_dir(scratch.path().join("case")).unwrap();
    for name in ["../secret.safetensors", "sub/../../secret.safetensors", outside.to_str().unwrap()]
    {
        fs::write(scratch.path().join(INDEX), json!({"weight_map": {"w": name}}).to_string())
            .unwrap();
        assert_eq!(
            ckpt(scratch.path(), &["get", "case", "w"]).fails(2, &["leads outside"]).stdout,
            ""
        );
    }
}

#[test]
fn an_index_alone_gives_names() {
    let scratch = tempfile::tempdir().unwrap();
    let index = corpus("tensor-parallel/llama-2-shards/pytorch_model.bin.index.json");
    fs::copy(index, scratch.path().join("listing")).unwrap();
    let summary =
        ckpt(scratch.path(), &["listing", "--json"]).says(&["no dtypes, shapes or values"]).json();
    assert_eq!((&summary["tensor_count"], &summary["parameters"]), (&json!(23), &json!(null)));
    assert_eq!(
        ckpt(scratch.path(), &["ls", "listing", "--json"]).json()["tensors"][0]["shape"],
        json!(null)
    );
    ckpt(scratch.path(), &["convert", "listing", "o.safetensors"])
        .fails(2, &["put its shards beside it"]);
}

#[test]
fn a_gguf_listing_has_its_sizes_worked_out() {
    let scratch = tempfile::tempdir().unwrap();
    let tensor = json!({"name": "w", "shape": [256, 2], "type": 12, "size": 1});
    let listing = json!({"metadata": {"general.architecture": "llama"}, "num_params": 600, "tensors": [tensor]});
    fs::write(scratch.path().join("l.json"), listing.to_string()).unwrap();
    let listed =
        ckpt(scratch.path(), &["ls", "l.json", "--json"]).says(&["88 are unaccounted for"]).json();
    assert_eq!(
        listed["tensors"][0],
        json!({"name": "w", "dtype": "Q4_K", "shape": [2, 256], "bytes": 288, "file": "l.json", "pieces": []})
    );
    ckpt(scratch.path(), &["get", "l.json", "w"]).fails(2, &["a listing has no values"]);
}

#[test]
fn shards_need_no_index_but_must_all_be_there() {
    let scratch = scratch_copy("safetensors/transformers-sharded");
    fs::remove_file(scratch.path().join(INDEX)).unwrap();
    assert_eq!(ckpt(scratch.path(), &["case", "--json"]).json()["tensor_count"], 20);
    fs::remove_file(scratch.path().join("case/model-00003-of-00003.safetensors")).unwrap();
    ckpt(scratch.path(), &["case"]).fails(2, &["model-00003-of-00003.safetensors", "missing"]);
}

#[test]
fn a_flat_map_is_found_under_any_name_and_is_not_needed() {
    let scratch = scratch_copy("weight-map/neox-reward-model");
    let at = scratch.path().join("case");
    fs::rename(at.join("weight_map.json"), at.join("where.txt")).unwrap();
    assert_eq!(
        ckpt(&at, &[".", "--json"]).json()["layout_detail"],
        "4 shards, listed in where.txt"
    );
    fs::remove_file(at.join("where.txt")).unwrap();
    assert_eq!(ckpt(&at, &[".", "--json"]).json()["tensor_count"], 60);
    fs::remove_file(at.join("hf_ckpt_2.pt")).unwrap();
    ckpt(&at, &["."]).fails(2, &["number 2 is missing"]);
}

#[test]
fn saves_from_different_steps_are_not_taken_for_shards() {
    let scratch = tempfile::tempdir().unwrap();
    for name in ["epoch1.safetensors", "epoch2.safetensors"] {
        write_floats(scratch.path().join(name), &[("w", &[1.0])]);
    }
    ckpt(scratch.path(), &["."])
        .fails(2, &["epoch1.safetensors and epoch2.safetensors", "name the one"]);
}

#[test]
fn safetensors_and_the_plain_variant_come_first() {
    let scratch = scratch_copy("pytorch/transformers-sharded-bin");
    let at = scratch.path().join("case");
    write_floats(at.join("model.fp16.safetensors"), &[("w", &[16.0])]);
    assert_eq!(
        ckpt(&at, &["get", ".", "w[0]"]).says(&["passed over pytorch_model.bin.index.json"]).stdout,
        "16\n"
    );
    write_floats(at.join("model.safetensors"), &[("w", &[32.0])]);
    assert_eq!(ckpt(&at, &["get", ".", "w[0]"]).stdout, "32\n");
    assert_eq!(ckpt(&at, &["get", ".", "w[0]", "--variant", "FP16"]).stdout, "16\n");
    ckpt(&at, &[".", "--variant", "bf16"]).fails(2, &["no variant bf16", "model.fp16.safetensors"]);
}

#[test]
fn only_the_first_part_of_a_split_gguf_opens_the_whole() {
    let part = |number| {
        ckpt(
            corpus("gguf/mixtral-split"),
            &[&format!("tiny-mixtral.Q3_K_L-0000{number}-of-00003.gguf"), "--json"],
        )
    };
    assert_eq!(part(1).json()["file_count"], 3);
    assert_eq!(part(2).says(&["part 2 of 3"]).json()["file_count"], 1);
}

#[test]
fn tensor_parallel_needs_no_config() {
    let scratch = scratch_copy("tensor-parallel/llama-gqa-3-shards");
    let hashes = || ckpt(scratch.path(), &["ls", "case", "--sha256"]).ok();
    let with_config = hashes().stdout;
    fs::remove_file(scratch.path().join("case/config.json")).unwrap();
    assert_eq!(hashes().says(&["merged as llama"]).stdout, with_config);
}

#[test]
fn text_files_may_come_from_windows() {
    let as_notepad_saves = |path: std::path::PathBuf| {
        let text = fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
        fs::write(path, format!("\u{feff}{text}\r\n")).unwrap();
    };
    for (case, files) in [
        ("safetensors/transformers-sharded", &["config.json", "model.safetensors.index.json"][..]),
        ("deepspeed/stage1-bf16-dp2-two-tags", &["latest"]),
    ] {
        let scratch = scratch_copy(case);
        let before = ckpt(scratch.path(), &["case"]).ok().stdout;
        files.iter().for_each(|file| as_notepad_saves(scratch.path().join("case").join(file)));
        assert_eq!(ckpt(scratch.path(), &["case"]).ok().stdout, before);
    }
}

#[test]
fn different_models_whose_names_differ_in_a_number_are_not_shards() {
    let (vae, lora) = ("decoder.conv_in.weight", "lora_unet_mid.lora_down.weight");
    let open = |files: [(&str, &str); 2]| {
        let scratch = tempfile::tempdir().unwrap();
        for (name, tensor) in files {
            write_floats(scratch.path().join(format!("{name}.safetensors")), &[(tensor, &[1.0])]);
        }
        ckpt(&scratch, &["convert", ".", "out/"])
    };
    for files in [
        [("style_v1", vae), ("style_v2", lora)],
        [("style_v1", "a.x"), ("style_v2", "a.y")],
        [("model_1", vae), ("model_2", lora)],
        [("sd15", vae), ("sd21", "text_model.weight")],
    ] {
        open(files).fails(2, &["several checkpoints", files[0].0, files[1].0]);
    }
    open([("part_0", "embed.weight"), ("part_1", "head.weight")]).ok();
    open([("llama_1", "layers.0.weight"), ("llama_2", "layers.1.weight")]).ok();
}

#[test]
fn each_quantization_in_a_folder_is_a_choice() {
    let scratch = tempfile::tempdir().unwrap();
    let names = ["m-3.1-Q4_0.gguf", "m-3.1-Q4_K_M.gguf", "m-3.1-Q8_0.gguf", "m-3.1-IQ4_0.gguf"];
    for name in names {
        fs::copy(corpus("gguf/types-k-quants/model.gguf"), scratch.path().join(name)).unwrap();
    }
    ckpt(&scratch, &["."]).fails(2, &names).says(&["--variant"]);
    for (variant, name) in ["Q4_0", "q4_k_m", "Q8_0"].into_iter().zip(names) {
        let listed = ckpt(&scratch, &["ls", ".", "--variant", variant, "--json"]).json();
        assert_eq!(listed["tensors"][0]["file"], name);
    }
    ckpt(&scratch, &[".", "--variant", "Q4_K"]).fails(2, &["no variant"]);
}

#[test]
fn a_rank_with_nothing_to_save_needs_no_file() {
    let list = |second_row: u8| {
        let scratch = tempfile::tempdir().unwrap();
        for (rank, row) in [(1, 0), (3, second_row)] {
            let origins = json!({"w": {"saved_offsets": [row, 0]}}).to_string();
            let header = json!({
                "__metadata__": {"DCP_SHARDING_INFO": origins},
                "w": {"dtype": "U8", "shape": [2, 4], "data_offsets": [0, 8]},
            });
            let name = format!("shard-0000{rank}-model-00001-of-00001.safetensors");
            let bytes = [safetensors_header(&header.to_string()), vec![rank; 8]].concat();
            fs::write(scratch.path().join(name), bytes).unwrap();
        }
        ckpt(&scratch, &["ls", ".", "--json"]).says(&["shard-00002"])
    };
    assert_eq!(list(2).json()["tensors"][0]["shape"], json!([4, 4]));
    list(4).fails(2, &["this rank's file is missing"]);
}
