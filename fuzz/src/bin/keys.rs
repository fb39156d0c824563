//! What users type: keys, slices, patterns and assignments.
#![no_main]

use std::sync::LazyLock;

use ckpt::{Checkpoint, EditOptions, Engine, Matching, Patterns, Slice, Value, View};

const FILE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/corpus/pytorch/torch-1-1-checkpoint/model_best.pth.tar"
);
static CHECKPOINT: LazyLock<Checkpoint> = LazyLock::new(|| ckpt::open(FILE).unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = text.parse::<Slice>();
    for found in CHECKPOINT.get(text, View::Model).into_iter().flatten() {
        if let Value::Tensor(tensor) = found.value {
            tensor.values(0..tensor.element_count().min(64)).unwrap();
        }
    }
    for matching in [Matching::Strict, Matching::Substring, Matching::Regex] {
        let _ = CHECKPOINT.tensors(View::Stored).unwrap().keep(&Patterns::new([text], matching));
    }
    // `@` names a file to read, which could be any file of the machine.
    if let (Ok(assignment), false) = (text.parse(), text.contains('@')) {
        // With no target, an edit is planned and nothing is written.
        let mut options = EditOptions::default();
        options.assignments.push(assignment);
        options.add = true;
        let _ = CHECKPOINT.edit(&options, &Engine::default());
    }
});
