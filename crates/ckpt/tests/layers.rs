//! Holds the code to the rules in `ARCHITECTURE.md`.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 9] =
    ["source", "model", "engine", "transform", "arch", "format", "layout", "export", "ops"];

fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        if path.is_dir() {
            sources(&path)
        } else {
            vec![(path.clone(), String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned())]
        }
    };
    paths.flat_map(read).collect()
}

#[test]
fn each_layer_uses_only_those_before_it() {
    for (at, layer) in LAYERS.iter().enumerate() {
        for (path, text) in sources(&Path::new("src").join(layer)) {
            for later in &LAYERS[at + 1..] {
                assert!(
                    !text.contains(&format!("crate::{later}")),
                    "{} uses {later}",
                    path.display()
                );
            }
            assert!(
                at == 0 || !text.contains("std::fs"),
                "{} touches the file system",
                path.display()
            );
            assert!(!text.contains("println!"), "{} prints", path.display());
        }
    }
}

/// The words of the code itself, in lower case: not its comments, and not its tests.
fn words(text: &str) -> Vec<String> {
    let code = text.split("#[cfg(test)]\nmod ").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    // llama.cpp is a program.
    let code = Vec::from_iter(lines)
        .join("\n")
        .replace("llama.cpp", "")
        .replace("llama_cpp", "")
        .replace("LlamaCpp", "")
        .replace("LLAMA_CPP", "")
        .replace("llama-", "");
    let mut spaced = String::new();
    for (before, letter) in [' '].into_iter().chain(code.chars()).zip(code.chars()) {
        if letter.is_uppercase() && before.is_lowercase() {
            spaced.push(' ');
        }
        spaced.extend(letter.to_lowercase());
    }
    spaced.split(|letter: char| !letter.is_alphanumeric()).map(str::to_owned).collect()
}

#[test]
fn only_arch_names_a_family() {
    let families = sources(Path::new("src/arch/families"));
    let stems = families.iter().map(|(path, _)| words(path.file_stem().unwrap().to_str().unwrap()));
    let names: Vec<Vec<String>> =
        stems.chain(["lm_head", "embed_tokens", "q_proj"].map(words)).collect();
    for layer in LAYERS.iter().filter(|layer| **layer != "arch") {
        for (path, text) in sources(&Path::new("src").join(layer)) {
            let words = if path.ends_with("tests.rs") { Vec::new() } else { words(&text) };
            let named = names.iter().find(|name| words.windows(name.len()).any(|run| run == *name));
            assert_eq!(named, None, "{}", path.display());
        }
    }
}

/// The variants of the table in a layer's `mod.rs`, each with the module that has its row.
fn rows(layer: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(format!("src/{layer}/mod.rs")).unwrap();
    let row = |line: &str| {
        let (variant, row) = line.trim().strip_suffix("ROW,")?.split_once(" => ")?;
        Some((variant.to_owned(), row.split_once("::")?.0.to_owned()))
    };
    text.lines().filter_map(row).collect()
}

/// The code with no comments, tests or string literals, since messages may name anything.
fn without_text(text: &str) -> String {
    let code = text.split("#[cfg(test)]\nmod ").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = Vec::from_iter(lines).join("\n");
    let code = code.replace(r"\\", "").replace(r#"\""#, "").replace(r#"'"'"#, "");
    let pieces: Vec<&str> = code.split('"').collect();
    assert!(pieces.len() % 2 == 1, "a string does not end in {code}");
    Vec::from_iter(pieces.into_iter().step_by(2)).join(" ")
}

#[test]
fn ops_name_no_format_and_no_layout() {
    // JSON is also the syntax of configs and of typed values, and the others are plain English.
    // Megatron is also a naming that a model can be exported in.
    const ORDINARY_WORDS: [&str; 4] = ["json", "single", "sharded", "megatron"];
    let tables = [("Format", rows("format")), ("Layout", rows("layout"))];
    assert!(tables.iter().all(|(_, rows)| rows.len() >= 6), "a table was not found");
    for (path, text) in sources(Path::new("src/ops")) {
        // This public call is for one format, by its very name.
        if path.ends_with("save_npy.rs") || path.ends_with("tests.rs") {
            continue;
        }
        let code = without_text(&text).replace("save_npy", "");
        let used = words(&code);
        for (table, rows) in &tables {
            for (variant, module) in rows {
                let qualified = format!("{table}::{variant}");
                assert!(!code.contains(&qualified), "{} names {qualified}", path.display());
                for name in [variant, module] {
                    let is_ordinary = ORDINARY_WORDS.contains(&&*name.to_lowercase());
                    let wanted = words(name);
                    let is_named = used.windows(wanted.len()).any(|run| run == wanted);
                    assert!(is_ordinary || !is_named, "{} names {name}", path.display());
                }
            }
        }
    }
}

#[test]
fn only_sys_knows_the_operating_system() {
    let names = [
        "os::unix",
        "os::windows",
        "os::fd",
        "target_os",
        "target_family",
        "rustix",
        "signal_hook",
        "winapi",
        "libc::",
        "\"/proc",
    ];
    let mut signs = Vec::from(names.map(str::to_owned));
    for condition in ["cfg", "cfg!", "cfg_attr", "not", "any", "all"] {
        signs.extend([format!("{condition}(unix"), format!("{condition}(windows")]);
    }
    let files = sources(Path::new(".."));
    // A suite of tests may say at its top that it is only for Unix.
    let unix_suites = files.iter().filter(|(path, text)| {
        path.ends_with("main.rs")
            && !path.ends_with("src/main.rs")
            && text.contains("#![cfg(unix)]")
    });
    let mut allowed: Vec<&Path> = unix_suites.filter_map(|(path, _)| path.parent()).collect();
    let own =
        ["../ckpt/src/source/sys", "../ckpt-cli/tests/support/sys.rs", "../ckpt/tests/layers.rs"];
    allowed.extend(own.map(Path::new));
    for (path, text) in &files {
        let is_code = path.extension().is_some_and(|extension| extension == "rs");
        if is_code && !allowed.iter().any(|place| path.starts_with(place)) {
            let sign = signs.iter().find(|sign| text.contains(sign.as_str()));
            assert_eq!(sign, None, "{}", path.display());
        }
    }
}
