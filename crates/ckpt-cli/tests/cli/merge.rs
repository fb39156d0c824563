//! `merge` and `extract-lora`. `tests/interop` holds the methods against mergekit.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::support::*;

const LLAMA: &str = "hf-and-gguf/llama/hf";

fn line(folder: impl AsRef<Path>, words: &str) -> Run {
    ckpt(folder, &Vec::from_iter(words.split(' ')))
}

/// Files `NAME.safetensors`, each with the vector `w`.
fn vectors(models: &[(&str, &[f32])]) -> TempDir {
    let folder = tempdir().unwrap();
    for (name, values) in models {
        let path = folder.path().join(format!("{name}.safetensors"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        write_floats(path, &[("w", values)]);
    }
    folder
}

#[track_caller]
fn merged(folder: &TempDir, words: &str) -> Vec<f32> {
    line(folder, &format!("merge {words} -o out.safetensors --force")).ok();
    read_floats(folder.path().join("out.safetensors")).remove("w").unwrap().1
}

/// Copies of a model's folder, under these names.
fn copies(case: &str, names: &[&str]) -> TempDir {
    let folder = tempdir().unwrap();
    for name in names {
        fs::create_dir_all(folder.path().join(name)).unwrap();
        for file in files_in(corpus(case)) {
            let to = folder.path().join(name).join(&file);
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            fs::write(to, fs::read(Path::new(&corpus(case)).join(file)).unwrap()).unwrap();
        }
    }
    folder
}

fn noise(seed: u32, len: usize) -> Vec<f32> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(seed), next).skip(9);
    states.take(len).map(|state| (state >> 20) as f32 / 2048.0 - 1.0).collect()
}

#[test]
fn the_mean_is_weighted_by_ratios_or_by_age() {
    let folder = vectors(&[
        ("run/step-9/model", &[8.0, 0.0]),
        ("run/step-10/model", &[16.0, 4.0]),
        ("run/step-11/model", &[0.0, 8.0]),
    ]);
    assert_eq!(merged(&folder, "run/step-9 run/step-10"), [12.0, 2.0]);
    assert_eq!(merged(&folder, "run/step-9 run/step-10 --ratio 3,1"), [10.0, 1.0]);
    assert_eq!(merged(&folder, "run/step-9 run/step-10 --ratio -1,2"), [24.0, 8.0]);
    assert_eq!(merged(&folder, "run --last 2"), [8.0, 6.0]);
    assert_eq!(merged(&folder, "run --ema 0.5"), [6.0, 5.0]);
    assert_eq!(merged(&folder, "run --ema 0.75 --last 2"), [12.0, 5.0]);
    line(&folder, "merge run --last 4 -o x").fails(2, &["--last 4", "3 saves"]);
    line(&folder, "merge run -o x").fails(2, &["two models", "--last"]);
}

#[test]
fn ties_trims_elects_and_averages() {
    let folder = vectors(&[
        ("base", &[1.0, 1.0, 1.0, 1.0]),
        ("a", &[5.0, -2.0, 1.5, 1.0]),
        ("b", &[3.0, 2.0, 1.0, 1.25]),
    ]);
    let ties = "a.safetensors b.safetensors --base base.safetensors --method ties --density 0.5";
    assert_eq!(merged(&folder, ties), [4.0, -2.0, 1.0, 1.0]);
}

#[test]
fn a_threshold_is_exact_across_parts_and_among_equals() {
    const LEN: usize = 600_000;
    let change = noise(1, LEN);
    let folder = vectors(&[("base", &vec![0.0; LEN]), ("a", &change)]);
    let mut order = Vec::from_iter(0..LEN);
    order.sort_by_cached_key(|&at| !change[at].abs().to_bits());
    let mut wanted = vec![0.0; LEN];
    order[LEN / 8..LEN / 8 + LEN / 4].iter().for_each(|&at| wanted[at] = change[at]);
    let recipe = "merge_method: breadcrumbs\nbase_model: base.safetensors\nmodels: [{model: a.safetensors}]\n\
        parameters: {weight: 1, density: 0.25, gamma: 0.125}";
    fs::write(folder.path().join("recipe.yaml"), recipe).unwrap();
    assert!(merged(&folder, "--recipe recipe.yaml") == wanted);
}

#[test]
fn a_seed_gives_the_same_bytes_on_any_threads() {
    let models = [1, 2, 3].map(|seed| noise(seed, 540_000));
    let folder = vectors(&[("base", &models[0]), ("a", &models[1]), ("b", &models[2])]);
    let dare =
        "a.safetensors b.safetensors --base base.safetensors --method dare_ties --density 0.4";
    let first = merged(&folder, &format!("{dare} --seed 7 --threads 1"));
    let written = hashes(&folder, "out.safetensors", &[]);
    assert!(merged(&folder, &format!("{dare} --seed 7 --threads 5")) == first);
    assert!(merged(&folder, &format!("{dare} --seed 8")) != first);
    // People publish seeds, so this must hold on every machine and in every release.
    assert_eq!(
        written["w"]["sha256"],
        "6e44fd1c955d59616cca9ccb50047bf138d453c742c2983374953a3f87fc64ad"
    );
}

#[test]
fn three_zero_saves_become_one_quantized_gguf() {
    let folder = copies(
        "../../examples/tiny-llama-zero2/global_step20",
        &["run/global_step10", "run/global_step20", "run/global_step30"],
    );
    let config = folder.path().join("config");
    fs::create_dir(&config).unwrap();
    fs::copy(
        repository().join("examples/tiny-llama-zero2/config.json"),
        config.join("config.json"),
    )
    .unwrap();
    let vocabulary = serde_json::Map::from_iter((0..64).map(|id| (format!("t{id}"), json!(id))));
    let split = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": true});
    let tokenizer = json!({"pre_tokenizer": split, "decoder": split, "model": {"type": "BPE", "vocab": vocabulary, "merges": ["t1 t2"]}});
    fs::write(config.join("tokenizer.json"), tokenizer.to_string()).unwrap();

    line(
        &folder,
        "merge run --last 3 --ratio 1,1,2 -o merged.gguf --config config --quantize Q8_0",
    )
    .ok();
    line(&folder, "convert run/global_step30 one.gguf --config config --quantize Q8_0").ok();
    assert_eq!(hashes(&folder, "merged.gguf", &[]), hashes(&folder, "one.gguf", &[]));
    assert!(line(&folder, "get merged.gguf ckpt.origin").ok().stdout.contains("run/global_step10"));
}

#[test]
fn another_naming_pairs_by_slot() {
    let folder = copies("hf-and-gguf/llama3/hf", &["hf"]);
    line(&folder, "convert hf titan --as torchtitan").ok();
    line(&folder, "merge titan hf -o mean").ok();
    assert_eq!(hashes(&folder, "mean", &[]), hashes(&folder, "hf", &[]));
}

#[test]
fn a_special_token_among_sentencepieces_own_is_not_taken_for_an_added_one() {
    let folder = copies("hf-and-gguf/qwen3", &["."]);
    let merged = line(&folder, "merge hf f16.gguf -o mean").ok();
    assert!(!merged.stderr.contains("tokenizer lacks"), "{}", merged.stderr);
}

#[test]
fn ties_stay_tied_and_integers_are_the_last_models() {
    let folder = tempdir().unwrap();
    let tied = corpus("deepspeed/stage2-fp16-dp3-frozen-tied");
    ckpt(&folder, &["convert", &tied, "one.pt"]).ok();
    line(&folder, "merge one.pt one.pt -o two.pt").ok().says(&["no place for the record"]);
    let len = |name: &str| fs::metadata(folder.path().join(name)).unwrap().len();
    assert_eq!(len("two.pt"), len("one.pt"));

    for (name, step) in [("a", 3i64), ("b", 5)] {
        let header = r#"{"step":{"dtype":"I64","shape":[],"data_offsets":[0,8]}}"#;
        let bytes = [safetensors_header(header), step.to_le_bytes().into()].concat();
        fs::write(folder.path().join(format!("{name}.safetensors")), bytes).unwrap();
    }
    line(&folder, "merge a.safetensors b.safetensors -o c.safetensors")
        .ok()
        .says(&["last model: step"]);
    assert_eq!(hashes(&folder, "c.safetensors", &[]), hashes(&folder, "b.safetensors", &[]));
}

#[test]
fn models_that_do_not_fit_are_refused_with_the_difference() {
    let folder = vectors(&[("a", &[1.0, 2.0]), ("long", &[1.0, 2.0, 3.0])]);
    write_floats(folder.path().join("more.safetensors"), &[("w", &[3.0, 4.0]), ("v", &[0.0])]);
    line(&folder, "merge a.safetensors long.safetensors -o x").fails(2, &["w", "[2]", "[3]"]);
    line(&folder, "merge a.safetensors more.safetensors -o x --dry-run")
        .fails(2, &["v", "more.safetensors has it"]);
    assert_eq!(merged(&folder, "a.safetensors more.safetensors --exclude v"), [2.0, 3.0]);

    let folder = copies("hf-and-gguf/qwen3/hf", &["a", "b", "c"]);
    let mut config = read_json(folder.path().join("b/config.json"));
    config["rope_parameters"] = Value::Null;
    config["rope_theta"] = json!(77.0);
    fs::write(folder.path().join("b/config.json"), config.to_string()).unwrap();
    line(&folder, "merge a b -o x").fails(2, &["rope_theta is 77", "--config"]);
    line(&folder, "merge a b -o x --config a").ok();
    for (model, token) in [("a", "<one>"), ("c", "<other>")] {
        fs::write(
            folder.path().join(model).join("added_tokens.json"),
            json!({token: 9}).to_string(),
        )
        .unwrap();
    }
    line(&folder, "merge a c -o y").fails(2, &["tokenizer differs", "<other>"]);
    line(&folder, "merge a a -o a --force").fails(2, &["input"]);
    line(&folder, "merge a b/model.safetensors --config a -o b/model.safetensors --force")
        .fails(2, &["input"]);
}

#[test]
fn what_a_recipe_or_a_method_cannot_have_is_refused_by_name() {
    let folder = copies(LLAMA, &["a", "b"]);
    let models = "models: [{model: a}, {model: b}]";
    for (recipe, words) in [
        (format!("merge_method: sce\n{models}"), &["sce", "model_stock"][..]),
        (format!("merge_method: linear\nmodules: {{}}\n{models}"), &["modules"]),
        (
            format!("merge_method: linear\nparameters: {{wieght: 1}}\n{models}"),
            &["parameters.wieght"],
        ),
        (
            format!("merge_method: linear\nparameters: {{weight: []}}\n{models}"),
            &["parameters.weight"],
        ),
        (format!("merge_method: linear\n{models}"), &["no weight"]),
        (format!("merge_method: ties\n{models}"), &["ties takes a base"]),
        (
            "merge_method: passthrough\nslices: [{sources: [{model: a, layer_range: [0, 99]}]}]"
                .into(),
            &["[0, 99]"],
        ),
        ("merge_method: passthrough\nslices: [{sources: []}]".into(), &["slices.0"]),
        ("[1, 2]".into(), &["mapping"]),
        (format!("merge_method: linear\nmodules: {{vision: {{{models}}}}}"), &["modules.vision"]),
        (format!("merge_method: linear\nparameters: {{weight: 1e300}}\n{models}"), &["F32"]),
        (
            format!("merge_method: linear\nchat_template: '{{% if x %}}'\n{models}"),
            &["chat_template", "does not parse"],
        ),
    ] {
        fs::write(folder.path().join("recipe.yaml"), recipe).unwrap();
        line(&folder, "merge --recipe recipe.yaml -o x").fails(2, words);
    }
    line(&folder, "merge a b -o x --density 0.5").fails(2, &["linear has no use for --density"]);
    line(&folder, "merge a b -o x --method ties").fails(2, &["--base"]);
    line(&folder, "merge a b -o x --ratio 1").fails(2, &["1 number for 2 models"]);
    line(&folder, "merge a b -o x --ratio 1,-1").fails(2, &["add up to 0"]);
    line(&folder, "merge a b -o x --ratio 1,-1 --method slerp").fails(2, &["adds up to 0"]);
    assert!(!folder.path().join("x").exists());
}

#[test]
fn a_recipe_runs_as_model_cards_have_it() {
    let folder = vectors(&[("base", &[1.0]), ("a", &[3.0])]);
    let recipe = "merge_method: dare_linear\nbase_model: base.safetensors\nrandom_seed: 0\n\
        parameters: {weight: 9, lambda: 0.5, embed_slerp: true}\n\
        modules: {default: {parameters: {weight: 3}, models: [{model: a.safetensors, parameters: {lambda: 7}}]}}";
    fs::write(folder.path().join("recipe.yaml"), recipe).unwrap();
    assert_eq!(merged(&folder, "--recipe recipe.yaml"), [4.0]);
    line(&folder, "merge --recipe recipe.yaml -o x --dry-run").ok().says(&[
        "no use for embed_slerp",
        "lambda is for all models",
        "random_seed is passed over",
    ]);
}

fn stack(folder: &TempDir, first: &str, last: &str) -> Run {
    let slice = |model| format!("{{sources: [{{model: {model}, layer_range: [0, 1]}}]}}");
    let recipe = format!("merge_method: passthrough\nslices: [{}, {}]", slice(first), slice(last));
    fs::write(folder.path().join("recipe.yaml"), recipe).unwrap();
    line(folder, "merge --recipe recipe.yaml -o stacked")
}

#[test]
fn slices_whose_embedding_and_head_do_not_fit_are_refused() {
    let folder = copies(LLAMA, &["a"]);
    line(&folder, "convert a roomy --vocab-size 40").ok();
    stack(&folder, "a", "roomy").fails(2, &["lm_head.weight", "tokenizer_source"]);
}

#[test]
fn a_tied_head_does_not_come_from_the_last_slice() {
    let folder = tempdir().unwrap();
    let config =
        json!({"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": true});
    for (name, value) in [("a", [1.0f32]), ("b", [2.0])] {
        let model = folder.path().join(name);
        fs::create_dir(&model).unwrap();
        fs::write(model.join("config.json"), config.to_string()).unwrap();
        let names = [
            "model.embed_tokens.weight",
            "model.layers.0.input_layernorm.weight",
            "lm_head.weight",
        ];
        write_floats(model.join("model.safetensors"), &names.map(|name| (name, &value[..])));
    }
    stack(&folder, "a", "b").ok();
    let tensors = read_floats(folder.path().join("stacked/model.safetensors"));
    assert_eq!(tensors["model.embed_tokens.weight"].1, [1.0]);
    assert_eq!(tensors["model.layers.1.input_layernorm.weight"].1, [2.0]);
    assert!(!tensors.contains_key("lm_head.weight"));
}

#[test]
fn a_tied_models_embedding_is_its_head_where_another_model_has_its_own() {
    let embedding = "model.embed_tokens.weight";
    let folder = tempdir().unwrap();
    let tied: &[(&str, &[f32])] = &[(embedding, &[2.0])];
    for (name, tensors) in
        [("tied", tied), ("apart", &[(embedding, &[4.0]), ("lm_head.weight", &[8.0])])]
    {
        let model = folder.path().join(name);
        let config = json!({
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "tie_word_embeddings": name == "tied",
        });
        fs::create_dir(&model).unwrap();
        fs::write(model.join("config.json"), config.to_string()).unwrap();
        write_floats(model.join("model.safetensors"), tensors);
    }
    for models in ["tied apart", "apart tied"] {
        line(&folder, &format!("merge {models} -o out --force")).ok().says(&["is untied from"]);
        let tensors = read_floats(folder.path().join("out/model.safetensors"));
        assert_eq!([tensors[embedding].1[0], tensors["lm_head.weight"].1[0]], [3.0, 5.0]);
        assert_eq!(read_json(folder.path().join("out/config.json"))["tie_word_embeddings"], false);
    }
}

#[test]
fn parts_make_what_one_run_does_and_refuse_another_merge() {
    let folder = copies(LLAMA, &["base", "a"]);
    line(&folder, "merge base a -o b --ratio 1,1 --dtype bf16").ok();
    let merge = "merge a b --base base --method della --max-shard-size 20kB --density";
    let planned = line(&folder, &format!("{merge} 0.5 -o whole --dry-run --json")).json();
    assert!(planned["complete"] == false && !folder.path().join("whole").exists());
    line(&folder, &format!("{merge} 0.5 -o whole")).ok();
    line(&folder, &format!("{merge} 0.5 -o parts --part 1/2")).ok();
    line(&folder, &format!("{merge} 0.6 -o parts --resume")).fails(2, &["are merged has changed"]);
    line(&folder, &format!("{merge} 0.5 -o parts --resume")).ok().says(&["from an earlier run"]);
    assert!(contents(folder.path().join("parts")) == contents(folder.path().join("whole")));
}

/// These are version 1, as files in the wild have them.
#[test]
fn the_record_of_how_an_output_was_made_stays_as_it_is() {
    let folder = vectors(&[("base", &[0.0]), ("a", &[1.0])]);
    let base = folder.path().join("base.safetensors").display().to_string();
    let sample = read_json(repository().join("crates/ckpt-cli/tests/cli/origin-1.json"));
    let record = |path: &str| -> Value {
        serde_json::from_str(
            &line(&folder, &format!("get {path} __metadata__.ckpt.origin")).ok().stdout,
        )
        .unwrap()
    };
    let flags = "--method dare_ties --density 0.5 --seed 3 -o out.safetensors";
    line(&folder, &format!("merge a.safetensors --base base.safetensors {flags}")).ok();
    assert_eq!(record("out.safetensors"), sample["merge"]);

    // The recipe in it makes the same again.
    fs::write(folder.path().join("again.yaml"), sample["merge"]["recipe"].to_string()).unwrap();
    line(&folder, "merge --recipe again.yaml --seed 3 -o again.safetensors").ok();
    let bytes = |name: &str| fs::read(folder.path().join(name)).unwrap();
    assert_eq!(bytes("again.safetensors"), bytes("out.safetensors"));

    ckpt(&folder, &["merge", "a.safetensors", &base, "-o", "far.safetensors"]).ok();
    assert!(!record("far.safetensors").to_string().contains(&base));

    let case = corpus("safetensors/peft-lora");
    let [base, tuned] =
        ["base", "merged-reference.safetensors"].map(|name| format!("{case}/{name}"));
    ckpt(&folder, &["extract-lora", &base, &tuned, "-o", "lora", "--rank", "8"]).ok();
    assert_eq!(record("lora/adapter_model.safetensors"), sample["extract-lora"]);
}

#[test]
fn an_adapter_is_extracted_again_from_the_model_that_it_was_folded_into() {
    let folder = copies("safetensors/peft-lora", &["."]);
    line(&folder, "convert base tuned --merge-lora adapter --dtype f32").ok();
    let planned =
        line(&folder, "extract-lora base tuned -o lora --rank 16 --dry-run --json").json();
    assert_eq!(planned["changes"][0]["kept"], Value::Null);
    let result = line(&folder, "extract-lora base tuned -o lora --rank 16 --json").json();
    let changes = result["changes"].as_array().unwrap();
    assert!(changes.len() > 1 && changes.iter().all(|it| it["kept"].as_f64().unwrap() > 0.9999));
    line(&folder, "convert base again --merge-lora lora --dtype f32").ok();
    line(&folder, "diff tuned/model.safetensors again/model.safetensors --atol 1e-5 --no-metadata")
        .ok();

    line(&folder, "extract-lora base tuned -o resumed --rank 16 --resume --threads 3").ok();
    assert!(contents(folder.path().join("resumed")) == contents(folder.path().join("lora")));
    let thin = line(&folder, "extract-lora base tuned -o thin --rank 1 --json").json();
    assert!((0.1..0.9).contains(&thin["changes"][0]["kept"].as_f64().unwrap()));
    line(&folder, "extract-lora base base -o x --rank 4").fails(2, &["no linear layer"]);
    line(&folder, "extract-lora base tuned -o x.safetensors --rank 4").fails(2, &["folder"]);
}
