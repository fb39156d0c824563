//! Holds the code to the rules in `ARCHITECTURE.md`.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 7] = ["source", "model", "engine", "transform", "format", "layout", "ops"];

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
