//! gpt-oss's MXFP4 experts as ggml's blocks. Only bits move, so nothing is lost.

use ckpt_numeric::DType;

use crate::error::{Error, Result};
use crate::model::{Computed, Tensor, with_scratch};

/// What follows a weight's name in those of its codes and of its scales.
pub const ENDS: [&str; 2] = ["_blocks", "_scales"];
/// The bytes of the 32 codes that share a scale.
const CODE_BYTES: usize = 16;
const BLOCK_BYTES: usize = 1 + CODE_BYTES;

/// `codes` are [experts, outputs, blocks, 16], and `scales` have a byte for each block. They stand for
/// a weight whose `shape` is [experts, inputs, outputs]. The result is [experts, outputs, inputs].
pub fn as_ggml_blocks(codes: &Tensor, scales: &Tensor, shape: &[u64]) -> Result<Tensor> {
    let are_bytes = codes.dtype() == DType::U8 && scales.byte_len() == scales.element_count();
    match *scales.shape() {
        [experts, outputs, blocks]
            if are_bytes
                && shape == [experts, blocks.saturating_mul(32), outputs]
                && codes.shape() == [experts, outputs, blocks, CODE_BYTES as u64] =>
        {
            let repacked = Repacked([codes.clone(), scales.clone()]);
            Tensor::computed(DType::MXFP4, &[experts, outputs, shape[1]], repacked)
        }
        _ => Err(Error::invalid(format!(
            "{codes} and {scales} are not MXFP4's codes and scales for the shape {shape:?}"
        ))),
    }
}

struct Repacked([Tensor; 2]);

impl Computed for Repacked {
    fn inputs(&self) -> &[Tensor] {
        &self.0
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let first = offset / BLOCK_BYTES as u64;
        with_scratch(out.len(), |source| {
            let (scales, codes) = source.split_at_mut(out.len() / BLOCK_BYTES);
            self.0[0].read(first * CODE_BYTES as u64, codes)?;
            self.0[1].read(first, scales)?;
            let blocks = out.as_chunks_mut().0.iter_mut();
            for ((block, codes), scale) in blocks.zip(codes.as_chunks().0).zip(scales.iter()) {
                *block = repacked(*scale, codes);
            }
            Ok(())
        })
    }
}

/// A byte of the source has two neighbouring codes. One of ggml's has a code of each half of the block.
fn repacked(scale: u8, codes: &[u8; CODE_BYTES]) -> [u8; BLOCK_BYTES] {
    let mut block = [scale; BLOCK_BYTES];
    let (early, late) = codes.split_at(CODE_BYTES / 2);
    for ((pair, early), late) in block[1..].as_chunks_mut().0.iter_mut().zip(early).zip(late) {
        *pair = [early & 0x0F | late << 4, early >> 4 | late & 0xF0];
    }
    block
}
