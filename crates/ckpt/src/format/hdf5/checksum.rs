//! HDF5's two checksums: one for metadata, and one for chunks.

/// Whether `saved` is the checksum of this metadata. A fuzzer could not get past a true answer.
#[allow(unexpected_cfgs)]
pub fn is_lookup3(saved: [u8; 4], bytes: &[u8]) -> bool {
    cfg!(fuzzing) || u32::from_le_bytes(saved) == lookup3(bytes)
}

/// Bob Jenkins' lookup3 (`hashlittle`), with a seed of zero.
fn lookup3(bytes: &[u8]) -> u32 {
    let mut state = [0xdead_beef_u32.wrapping_add(bytes.len() as u32); 3];
    let mut blocks = bytes.chunks(12).peekable();
    while let Some(block) = blocks.next() {
        for (at, &byte) in block.iter().enumerate() {
            state[at / 4] = state[at / 4].wrapping_add(u32::from(byte) << (8 * (at % 4)));
        }
        if blocks.peek().is_some() { mix(&mut state) } else { finish(&mut state) }
    }
    state[2]
}

fn mix(state: &mut [u32; 3]) {
    for (round, turn) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
        let [own, next, last] = [round % 3, (round + 1) % 3, (round + 2) % 3];
        state[own] = state[own].wrapping_sub(state[last]) ^ state[last].rotate_left(turn);
        state[last] = state[last].wrapping_add(state[next]);
    }
}

fn finish(state: &mut [u32; 3]) {
    for (round, turn) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [own, last] = [(round + 2) % 3, (round + 1) % 3];
        state[own] = (state[own] ^ state[last]).wrapping_sub(state[last].rotate_left(turn));
    }
}

/// Whether `saved` is the Fletcher-32 sum of `bytes`, taken as big-endian words.
pub fn is_fletcher32(saved: u32, bytes: &[u8]) -> bool {
    const MODULUS: u64 = 0xFFFF;
    let mut sum = 0;
    let mut sum_of_sums = 0;
    for block in bytes.chunks(1 << 16) {
        for word in block.chunks(2) {
            sum += u64::from(word[0]) << 8 | u64::from(*word.get(1).unwrap_or(&0));
            sum_of_sums += sum;
        }
        sum %= MODULUS;
        sum_of_sums %= MODULUS;
    }
    let saved = u64::from(saved);
    (saved & 0xFFFF) % MODULUS == sum && (saved >> 16) % MODULUS == sum_of_sums
}
