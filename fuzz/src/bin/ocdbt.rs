//! OCDBT. An input is tried as the body of the manifest, and as that of the root, with true CRCs.
#![no_main]

const MANIFEST: [u8; 4] = [0x0c, 0xdb, 0x3a, 0x2a];
const NODE: [u8; 4] = [0x0c, 0xdb, 0x20, 0xde];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let node = wrapped(NODE, bytes);
    let len = [node.len() as u8 | 0x80, (node.len() >> 7) as u8 | 0x80, (node.len() >> 14) as u8];
    let settings = [0; 21];
    let one_file = [1, 1, 0, b'd'];
    let one_version = [1, 1, bytes.first().copied().unwrap_or(0), 0, 0];
    let leading_to_it = [&settings[..], &one_file, &one_version, &len].concat();
    for body in [bytes, &leading_to_it] {
        ckpt_fuzz::exercise_folder(&[("manifest.ocdbt", &wrapped(MANIFEST, body)), ("d", &node)]);
    }
});

fn wrapped(magic: [u8; 4], body: &[u8]) -> Vec<u8> {
    let len = (body.len() as u64 + 18).to_le_bytes();
    let summed = [&magic[..], &len, &[0, 0], body].concat();
    [&summed[..], &ckpt_fuzz::crc32c(&summed).to_le_bytes()].concat()
}
