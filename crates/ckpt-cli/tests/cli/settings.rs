//! `set` on JSON files, and its `--eos` and `--template`. `tests/interop` has transformers and
//! llama.cpp read the results.

use std::fs;

use serde_json::json;

use crate::support::{ckpt, contents, read_json, scratch_copy};

#[test]
fn an_edit_keeps_the_layout_of_a_json_file() {
    let scratch = tempfile::tempdir().unwrap();
    let cases: [(&str, &[&str], &str); 10] = [
        ("{\"a\":1e-05,  \"b\":NaN}", &["b=2.5"], "{\"a\":1e-05,  \"b\":2.5}"),
        (
            "{\"a\": \"}\\\"é\", \"b\": [1, 2]}\n",
            &["b.1=3"],
            "{\"a\": \"}\\\"é\", \"b\": [1, 3]}\n",
        ),
        ("{\n  \"a\": [1, 2]\n}", &["a=[3,4,5]"], "{\n  \"a\": [3, 4, 5]\n}"),
        (
            "\u{feff}{\r\n\t\"a\": 1\r\n}\r\n",
            &["--add", "b:json={\"c\": [true]}"],
            "\u{feff}{\r\n\t\"a\": 1,\r\n\t\"b\": {\r\n\t\t\"c\": [\r\n\t\t\ttrue\r\n\t\t]\r\n\t}\r\n}\r\n",
        ),
        (
            "{\n    \"a\": {}\n}",
            &["--add", "a.b=x"],
            "{\n    \"a\": {\n        \"b\": \"x\"\n    }\n}",
        ),
        (
            "{\n \"a\": 1,\n \"b\": 2,\n \"c\": 3\n}",
            &["--delete", "a", "--delete", "c"],
            "{\n \"b\": 2\n}",
        ),
        ("{\"a\": {\"b\": 1}}", &["--delete", "a.b"], "{\"a\": {}}"),
        (
            "{a: 1, /* , */ 'b': 2, // }\n}",
            &["--rename", "a=>c", "b=3"],
            "{\"c\": 1, /* , */ 'b': 3, // }\n}",
        ),
        (
            "{\"a\": 1, \"b\": 2, \"\\u0061\": 3, \"c\": 4}",
            &["a=5", "c=6"],
            "{\"a\": 1, \"b\": 2, \"\\u0061\": 5, \"c\": 6}",
        ),
        ("{\"a\": 1, \"b\": 2, \"a\": 3}", &["--delete", "a"], "{\"b\": 2}"),
    ];
    for (old, request, new) in cases {
        fs::write(scratch.path().join("a.json"), old).unwrap();
        ckpt(&scratch, &[&["set", "a.json", "--in-place"], request].concat()).ok();
        assert_eq!(fs::read_to_string(scratch.path().join("a.json")).unwrap(), new);
    }
    ckpt(&scratch, &["set", "a.json", "b:bytes=x", "--in-place"]).fails(2, &["JSON cannot hold"]);
}

#[test]
fn a_key_of_the_config_is_set_through_the_folder() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    ckpt(&scratch, &["set", "case/hf", "max_position_embeddings=77", "-o", "out"]).ok();
    assert_eq!(read_json(scratch.path().join("out/config.json"))["max_position_embeddings"], 77);
    assert_ne!(
        read_json(scratch.path().join("case/hf/config.json"))["max_position_embeddings"],
        77
    );
}

#[test]
fn the_eos_and_the_template_change_wherever_they_are_kept() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let write = |name: &str, text: &str| fs::write(scratch.path().join(name), text).unwrap();
    let request = ["--eos", "<s>", "--template", "chat.jinja", "--in-place"];
    let set = |path| ckpt(&scratch, &[&["set", path], &request[..]].concat());
    write("chat.jinja", "{{ messages }}\n");
    write("open.jinja", "{% for message in messages %}");
    let before = contents(&scratch);
    ckpt(&scratch, &["set", "case/f16.gguf", "--template", "open.jinja", "--in-place"])
        .fails(2, &["does not parse"]);
    set("case/hf").fails(2, &["tokenizer_config.json"]);
    ckpt(&scratch, &["set", "case/f16.gguf", "--eos", "<S>", "-n"]).fails(2, &["no token"]);
    ckpt(&scratch, &["set", "case/f16.gguf", "--template", "case/hf/config.json", "-n"])
        .fails(2, &["no chat template"]);
    assert_eq!(contents(&scratch), before);

    write("case/hf/tokenizer_config.json", r#"{"eos_token": {"content": "</s>"}}"#);
    write("case/hf/generation_config.json", r#"{"eos_token_id": [2, 99999999]}"#);
    write("case/hf/chat_template.jinja", "old");
    write("case/hf/chat_template.json", r#"{"chat_template": "old"}"#);
    set("case/hf").ok();
    let read = |name: &str| read_json(scratch.path().join("case/hf").join(name));
    assert_eq!(read("tokenizer_config.json"), json!({"eos_token": {"content": "<s>"}}));
    assert_eq!(read("generation_config.json")["eos_token_id"], json!([1, 2]));
    assert_eq!(read("config.json")["eos_token_id"], 1);
    assert_eq!(read("chat_template.json")["chat_template"], "{{ messages }}\n");
    assert_eq!(
        contents(scratch.path().join("case/hf"))["chat_template.jinja"],
        b"{{ messages }}\n"
    );

    set("case/f16.gguf").ok();
    let tokenizer = &ckpt(&scratch, &["info", "case/f16.gguf", "--json"]).json()["tokenizer"];
    assert_eq!(tokenizer["eos"], json!({"id": 1, "text": "<s>"}));
    assert_eq!(tokenizer["template"], "{{ messages }}\n");
}

#[test]
fn the_eos_is_found_among_the_pieces_of_a_unigram_model() {
    let scratch = scratch_copy("hf-and-gguf/llama/hf");
    let folder = scratch.path().join("case");
    // Two pieces, and no trainer's settings, so it is of the default kind.
    fs::write(folder.join("tokenizer.model"), b"\n\x05\n\x03<a>\n\x05\n\x03<b>").unwrap();
    fs::write(folder.join("tokenizer_config.json"), "{}").unwrap();
    ckpt(&scratch, &["set", "case", "--eos", "<b>", "--in-place"]).ok();
    assert_eq!(read_json(folder.join("config.json"))["eos_token_id"], 1);
}

#[test]
fn a_tokenizer_whose_eos_no_config_has_gets_a_warning() {
    let scratch = scratch_copy("hf-and-gguf/llama");
    let warns = |eos: &str| {
        let ids = json!({"1": {"content": "<s>"}, "2": {"content": "</s>"}});
        let config = json!({"eos_token": eos, "added_tokens_decoder": ids}).to_string();
        fs::write(scratch.path().join("case/hf/tokenizer_config.json"), config).unwrap();
        let args = ["convert", "case/hf", "out/", "--tokenizer", "case/hf", "--dry-run"];
        ckpt(&scratch, &args).ok().stderr.contains("no config has as an eos_token_id")
    };
    assert!(warns("<s>"));
    assert!(!warns("</s>"));
}
