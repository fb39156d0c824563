//! HDF5 files, and `.keras` archives. A build for fuzzing takes any checksum of HDF5's metadata.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"\x89HDF") || bytes.starts_with(b"PK") {
        ckpt_fuzz::exercise(bytes);
    }
});
