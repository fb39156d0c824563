//! gzip, zstd and zip, and what is inside them.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if matches!(bytes, [0x1f, 0x8b, ..] | [0x28, 0xb5, ..] | [0x50, 0x2a | 0x4b, ..]) {
        ckpt_fuzz::exercise_archive(bytes);
    }
});
