//! Floats to ggml's quantized blocks.
//!
//! In each of these types, a *run* of 16 or 32 values shares a scale, and in some an offset. A value
//! is stored as the code of a *level*, and decodes to `level * scale + offset`. Given the scale and
//! the offset, the nearest level is the best, so all the skill is in choosing those two.
//!
//! 1. [`tile`] turns 16 runs on their side, so that each has a lane of its own, and weighs them.
//! 2. [`scales`] fixes which scales and offsets the block can store.
//! 3. [`search`] tries those that the type's [`plan`] lists, and keeps the best for each run.
//! 4. [`codes`] gives each value the nearest of the [`levels`], and adds up the [`loss`].
//! 5. [`pack`] writes the blocks.
//!
//! ggml finds each run's scale first and rounds it afterwards. Here a scale is rounded before it is
//! judged, which is why fewer trials give less error. Every sum is taken in the order of the values, so `reference.rs`, which
//! takes one value at a time, gives the same result.

mod codes;
mod levels;
mod loss;
mod pack;
mod plan;
#[cfg(test)]
mod reference;
mod scales;
mod search;
#[cfg(test)]
mod tests;
mod tile;

pub use loss::Loss;

use crate::DType;
use codes::Quantized;
use plan::Plan;
use tile::{MAX_VALUES, RUNS, Tile};

/// Whether [`encode`] can write this type.
pub fn can_encode(dtype: DType) -> bool {
    Plan::of(dtype, false).is_some()
}

/// Quantizes `floats` to blocks of `dtype`, and says what that lost.
///
/// With `importance`, the error of `floats[i]` counts `importance[i % importance.len()]` times, so
/// one row of an importance matrix serves any number of rows. A weight that is negative or NaN
/// counts as zero.
///
/// The bytes of a block depend on its own values and weights alone: not on the blocks around it,
/// nor on the processor. They mean nothing if [`Loss::non_finite`] or [`Loss::overflow`] is set.
///
/// ```
/// use ckpt_numeric::{DType, encode};
///
/// let floats: Vec<f32> = (0..256).map(|at| (at as f32).sin()).collect();
/// let mut block = [0; 144];
/// let loss = encode(DType::Q4_K, &floats, None, &mut block);
/// assert!(loss.squared_error < 0.01 * loss.squared_values);
/// ```
///
/// # Panics
///
/// If [`can_encode`] is false, if `floats` and `out` are not the same whole number of blocks, or if
/// `importance` is not one or more whole blocks.
pub fn encode(dtype: DType, floats: &[f32], importance: Option<&[f32]>, out: &mut [u8]) -> Loss {
    let Some(plan) = Plan::of(dtype, importance.is_some()) else {
        panic!("there is no encoder for {dtype}");
    };
    assert_eq!(dtype.byte_len(floats.len() as u64), Some(out.len() as u64), "bytes of {dtype}");
    if let Some(importance) = importance {
        let bytes = dtype.byte_len(importance.len() as u64);
        assert!(bytes.is_some_and(|bytes| bytes > 0), "importance must fill blocks of {dtype}");
    }

    let tile_len = RUNS * plan.run;
    let mut tile = Tile::new(plan.run);
    let mut quantized = Quantized::new();
    let mut spare_values = [0.0; MAX_VALUES];
    let mut spare_weights = [0.0; MAX_VALUES];
    let mut loss = Loss::default();
    let tiles = floats.chunks(tile_len).zip(out.chunks_mut(dtype.byte_len_of(tile_len)));
    for (index, (floats, out)) in tiles.enumerate() {
        // A short last tile is filled with repeats, which are not written.
        let values = cycled(floats, 0, &mut spare_values[..tile_len]);
        let weights = importance.map(|importance| {
            cycled(importance, index * tile_len % importance.len(), &mut spare_weights[..tile_len])
        });
        tile.load(values, weights);
        quantized.fill(&plan, &mut tile, floats);
        pack::pack(dtype, &quantized, out);
        if quantized.is_finite() {
            loss.squared_error += f64::from(quantized.squared_error);
            loss.squared_values += f64::from(quantized.squared_values);
        } else {
            loss += Loss::by_decoding(dtype, floats, out);
        }
    }
    loss
}

/// As many values as `spare` holds, from `start` on and then from the beginning again.
fn cycled<'a>(values: &'a [f32], start: usize, spare: &'a mut [f32]) -> &'a [f32] {
    if let Some(unbroken) = values.get(start..start + spare.len()) {
        return unbroken;
    }
    let (head, rest) = spare.split_at_mut(values.len() - start);
    head.copy_from_slice(&values[start..]);
    for turn in rest.chunks_mut(values.len()) {
        turn.copy_from_slice(&values[..turn.len()]);
    }
    spare
}
