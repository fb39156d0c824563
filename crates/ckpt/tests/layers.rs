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
            vec![(path.clone(), fs::read_to_string(path).unwrap())]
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
