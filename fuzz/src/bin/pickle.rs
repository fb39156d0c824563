//! Whatever parses can be emitted, and what is emitted parses.
#![no_main]

use ckpt_pickle::{emit, parse_slice};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(graph) = parse_slice(bytes) {
        parse_slice(&emit(&graph).unwrap()).unwrap();
    }
});
