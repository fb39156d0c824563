//! Tar archives, and the saves and YAML inside them.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.get(257..262) == Some(b"ustar") {
        ckpt_fuzz::exercise_archive(bytes);
    }
});
