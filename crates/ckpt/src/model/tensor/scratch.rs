use std::cell::RefCell;

thread_local! {
    /// A stack, since recipes nest and each level may need a buffer.
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Larger buffers are freed after use, so that one big read does not pin its memory.
const MAX_KEPT_BYTES: usize = 32 << 20;

/// Lends `len` bytes of no particular value. Reuse spares a page fault for every 4 KiB read.
pub fn with_scratch<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    if buffer.len() < len {
        buffer = vec![0; len];
    }
    let result = work(&mut buffer[..len]);
    if buffer.len() <= MAX_KEPT_BYTES {
        SPARE.with_borrow_mut(|spare| spare.push(buffer));
    }
    result
}
