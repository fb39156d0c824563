//! PyTorch files: zips, legacy files and bare pickles.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A CRC of zero is not checked. Any other would keep every mutation from the pickle's reader.
    let mut bytes = bytes.to_vec();
    for at in 0..bytes.len().saturating_sub(20) {
        if bytes[at] == b'P' && bytes[at + 1..at + 4] == *b"K\x01\x02" {
            bytes[at + 16..at + 20].fill(0);
        }
    }
    ckpt_fuzz::exercise(&bytes);
});
