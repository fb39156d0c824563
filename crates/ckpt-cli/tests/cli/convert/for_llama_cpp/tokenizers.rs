//! What `--as llama.cpp` refuses of a tokenizer, or warns of. `tests/interop` has llama.cpp cut texts.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Run, ckpt, scratch_copy};

const CONVERT: [&str; 5] = ["convert", "case", "m.gguf", "--as", "llama.cpp"];

fn byte_level() -> Value {
    json!({
        "added_tokens": [{"id": 3, "content": "<s>", "special": true}],
        "normalizer": null,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "post_processor": null,
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    })
}

fn word_piece() -> Value {
    json!({
        "added_tokens": [
            {"id": 2, "content": "[CLS]", "special": true},
            {"id": 3, "content": "[SEP]", "special": true},
        ],
        "normalizer": {"type": "BertNormalizer", "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordPiece", "vocab": {"a": 0, "##b": 1, "[CLS]": 2, "[SEP]": 3}},
    })
}

fn template(pieces: &[&str]) -> Value {
    let piece = |id: &&str| match *id {
        "A" => json!({"Sequence": {"id": id}}),
        _ => json!({"SpecialToken": {"id": id}}),
    };
    json!({"type": "TemplateProcessing", "single": Vec::from_iter(pieces.iter().map(piece))})
}

/// A tiny Llama with these files in place of its tokenizer.
fn model_with(files: &[(&str, &Value)]) -> tempfile::TempDir {
    let scratch = scratch_copy("hf-and-gguf/llama/hf");
    fs::remove_file(scratch.path().join("case/tokenizer.model")).unwrap();
    for (name, content) in files {
        fs::write(scratch.path().join("case").join(name), content.to_string()).unwrap();
    }
    scratch
}

/// Converts with `tokenizer`, whose field at `path` is `value`.
fn convert_with(mut tokenizer: Value, path: &str, value: Value) -> (tempfile::TempDir, Run) {
    *path.split('.').fold(&mut tokenizer, |section, name| &mut section[name]) = value;
    let scratch = model_with(&[("tokenizer.json", &tokenizer)]);
    let run = ckpt(&scratch, &CONVERT);
    (scratch, run)
}

#[test]
fn a_rule_that_llama_cpp_lacks_is_refused_by_name() {
    let split = json!({"type": "Split", "pattern": {"Regex": "x+"}, "behavior": "Isolated"});
    let own_cuts = json!({"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel"}]});
    let of_bytes = [
        ("normalizer", json!({"type": "Lowercase"}), "Lowercase"),
        ("pre_tokenizer.add_prefix_space", json!(true), "add_prefix_space"),
        ("pre_tokenizer", own_cuts, "x+"),
        ("pre_tokenizer", json!({"type": "Whitespace"}), "Whitespace"),
        ("pre_tokenizer", json!({"type": "Metaspace", "split": true}), "Metaspace"),
        ("model.type", json!("Unigram"), "Unigram"),
        ("model.end_of_word_suffix", json!("</w>"), "end_of_word_suffix"),
        ("model.vocab.far", json!(99999), "99999"),
        ("model.vocab.<s>", json!(4), "two ids"),
        ("post_processor", template(&["<s>", "<s>", "A"]), "only its bos_token"),
        ("post_processor", template(&["A", "<s>", "<s>"]), "only its eos_token"),
    ];
    let of_pieces = [
        ("normalizer", Value::Null, "WordPiece after"),
        ("normalizer.handle_chinese_chars", json!(false), "handle_chinese_chars"),
        ("model.continuing_subword_prefix", json!("@@"), "@@"),
        ("post_processor", Value::Null, "always does"),
    ];
    for (tokenizer, cases) in [(byte_level(), &of_bytes[..]), (word_piece(), &of_pieces)] {
        for (path, value, word) in cases {
            let (scratch, run) = convert_with(tokenizer.clone(), path, value.clone());
            run.fails(2, &[word]);
            assert!(!scratch.path().join("m.gguf").exists());
        }
    }
}

#[test]
fn files_that_are_no_tokenizer_for_llama_cpp_are_refused() {
    let (vocabulary, whole) = (json!({"a": 0}), byte_level());
    let spaced = json!({"add_prefix_space": true});
    let foreign = json!({"tokenizer_class": "CLIPTokenizer"});
    let older = [("vocab.json", &vocabulary), ("merges.txt", &Value::Null)];
    for (files, word) in [
        (&[][..], "--config"),
        (&[("tokenizer.model", &vocabulary)], "not SentencePiece's"),
        (&[("tokenizer.json", &whole), ("tokenizer_config.json", &spaced)], "add_prefix_space"),
        (&[older[0], older[1], ("tokenizer_config.json", &foreign)], "CLIPTokenizer"),
    ] {
        ckpt(model_with(files), &CONVERT).fails(2, &[word]);
    }
}

#[test]
fn a_rule_that_matters_for_only_some_texts_gets_a_warning() {
    let mut with_a_whole_word = byte_level();
    with_a_whole_word["model"]["vocab"]["ba"] = json!(4);
    let added = |id: u64| json!([{"id": id, "content": "<t>", "lstrip": true}]);
    for (tokenizer, path, value, words) in [
        (with_a_whole_word, "model.ignore_merges", json!(true), "otherwise: ba"),
        (byte_level(), "added_tokens", added(4), "lstrip"),
        (byte_level(), "added_tokens", added(99999), "no row"),
        (byte_level(), "pre_tokenizer", Value::Null, "single bytes"),
        (word_piece(), "normalizer.lowercase", json!(false), "capitals"),
    ] {
        convert_with(tokenizer, path, value).1.ok().says(&["warning", words]);
    }
}

#[test]
fn a_start_of_several_tokens_is_left_to_the_chat_template() {
    let mut tokenizer = byte_level();
    tokenizer["post_processor"] = template(&["<s>", "<s>", "A"]);
    let settings = json!({"chat_template": "<s><s>{{ messages }}"});
    let scratch =
        model_with(&[("tokenizer.json", &tokenizer), ("tokenizer_config.json", &settings)]);
    ckpt(&scratch, &CONVERT).ok().says(&["warning", "<s><s> only if"]);
    let adds = ckpt(&scratch, &["get", "m.gguf", "tokenizer.ggml.add_bos_token", "--json"]).json();
    assert_eq!(adds, false);
}

#[test]
fn the_token_that_ends_each_text_is_the_eos_and_the_old_one_still_stops() {
    let (scratch, run) = convert_with(byte_level(), "post_processor", template(&["A", "<s>"]));
    run.ok();
    let get =
        |name| ckpt(&scratch, &["get", "m.gguf", &format!("tokenizer.ggml.{name}"), "--json"]);
    assert_eq!([get("eos_token_id").json(), get("eot_token_id").json()], [3, 2]);
    assert_eq!(get("add_eos_token").json(), true);
}

#[test]
fn a_stage_of_sentence_transformers_that_llama_cpp_lacks_is_refused() {
    let both = json!({"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true});
    for (class, settings, word) in [
        ("Dense", json!({}), "Dense"),
        ("Pooling", json!({"pooling_mode": "max"}), "max"),
        ("Pooling", both, "pooling_mode_cls_token"),
    ] {
        let modules =
            json!([{"path": "1", "type": format!("sentence_transformers.models.{class}")}]);
        let scratch = model_with(&[("tokenizer.json", &byte_level()), ("modules.json", &modules)]);
        fs::create_dir(scratch.path().join("case/1")).unwrap();
        fs::write(scratch.path().join("case/1/config.json"), settings.to_string()).unwrap();
        ckpt(&scratch, &CONVERT).fails(2, &[word]);
    }
}
