//! NumPy's `.npy` and `.npz` files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"\x93NUMPY") || bytes.starts_with(b"PK") {
        ckpt_fuzz::exercise(bytes);
    }
});
