//! Orbax's JSON and zarr's chunks. An input is a document, a zero byte, and the first chunk.
#![no_main]

const ARRAY: &[u8] = br#"{"zarr_format": 2, "dtype": "<f4", "shape": [], "chunks": []}"#;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parts = bytes.splitn(2, |byte| *byte == 0);
    let [document, chunk] = [parts.next(), parts.next()].map(Option::unwrap_or_default);
    ckpt_fuzz::exercise_folder(&[("_METADATA", document), ("step/.zarray", ARRAY)]);
    let keys = ["w/0", "w/0.0", "w/c/0/0"].map(|key| (key, chunk));
    let others = [("_sharding", &b"{}"[..]), ("w/zarr.json", document)];
    ckpt_fuzz::exercise_folder(&[&keys[..], &others].concat());
});
