//! Safetensors files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.get(8) == Some(&b'{') {
        ckpt_fuzz::exercise(bytes);
    }
});
