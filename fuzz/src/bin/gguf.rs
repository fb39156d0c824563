//! GGUF files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"GGUF") {
        ckpt_fuzz::exercise(bytes);
    }
});
