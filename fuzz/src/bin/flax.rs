//! Flax's MessagePack. An input is the value of a map's one key, so that it is always recognised.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ckpt_fuzz::exercise(&[b"\x81\xa6params", bytes].concat());
});
