//! Edits to the text of a JSON file.
#![no_main]

use std::io::Write;

use ckpt::{EditOptions, Engine, Matching, Patterns};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let Ok(checkpoint) = ckpt::open(&file) else { return };
    // With no target, the new text is made and parsed, and nothing is written.
    let mut requests = [(); 3].map(|()| EditOptions::default());
    requests[0].assignments.push("*e:json=[1, {}]".parse().unwrap());
    requests[1].assignments.push("new.key=1".parse().unwrap());
    requests[1].add = true;
    requests[2].delete = Patterns::new(["*s"], Matching::Strict);
    for request in requests {
        if let Err(error) = checkpoint.edit(&request, &Engine::default()) {
            assert!(!error.to_string().contains("no valid JSON"), "{error}");
        }
    }
});
