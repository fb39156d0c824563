//! TensorFlow's index. An input is tried as the whole file, and as its one block with a true CRC.
#![no_main]

const MAGIC: u64 = 0xdb47_7524_8b80_fb57;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for index in [bytes, &table_of(bytes)] {
        ckpt_fuzz::exercise_with_data("model.index", index, "model.data-00000-of-00001");
    }
});

/// `block` ends in the byte that says how it is compressed.
fn table_of(block: &[u8]) -> Vec<u8> {
    let mut table = Vec::new();
    let place = append(&mut table, block);
    let one_entry = [&[0, 0, place.len() as u8], &place[..], &[0; 5]].concat();
    let mut footer = append(&mut table, &one_entry).repeat(2);
    footer.resize(40, 0);
    [table, footer, MAGIC.to_le_bytes().to_vec()].concat()
}

/// Adds a block with its CRC, and returns its handle: two varints, padded to three bytes each.
fn append(table: &mut Vec<u8>, block: &[u8]) -> Vec<u8> {
    let varint = |n: usize| [n as u8 | 0x80, (n >> 7) as u8 | 0x80, (n >> 14) as u8];
    let handle = [table.len(), block.len().saturating_sub(1)].map(varint).concat();
    let crc = ckpt_fuzz::crc32c(block);
    table.extend(block);
    table.extend(crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes());
    handle
}
