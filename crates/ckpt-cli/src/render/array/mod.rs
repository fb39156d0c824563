//! Tensors as `print` shows NumPy arrays. Of a large one, only the corners that show are read.

mod words;

use ckpt::{Scalar, Tensor};

pub use self::words::word;

const THRESHOLD: u64 = 1000;
const EDGE_ITEMS: u64 = 3;
const LINE_WIDTH: usize = 75;
/// Corners double with each axis, and a file can claim any number of axes.
const MAX_SHOWN: u64 = 1 << 20;

/// Whether some of the values are replaced by `...`.
pub fn is_abridged(tensor: &Tensor) -> bool {
    tensor.element_count() > THRESHOLD && tensor.shape().iter().any(|&size| size > 2 * EDGE_ITEMS)
}

pub fn format(tensor: &Tensor) -> anyhow::Result<String> {
    let abridged = is_abridged(tensor);
    // The positions that show along each axis, with `None` for the gap.
    let shown = |&size: &u64| -> Vec<Option<u64>> {
        match abridged && size > 2 * EDGE_ITEMS {
            true => (0..EDGE_ITEMS)
                .map(Some)
                .chain([None])
                .chain((size - EDGE_ITEMS..size).map(Some))
                .collect(),
            false => (0..size).map(Some).collect(),
        }
    };
    if tensor.element_count() == 0 || tensor.shape().is_empty() {
        let only = tensor.values(0..tensor.element_count())?;
        return Ok(only
            .first()
            .map_or_else(|| "[]".to_owned(), |&value| word(tensor.dtype(), value)));
    }
    let axes: Vec<Vec<Option<u64>>> = tensor.shape().iter().map(shown).collect();
    let count = axes.iter().fold(1u64, |count, axis| count.saturating_mul(axis.len() as u64));
    anyhow::ensure!(count <= MAX_SHOWN, "{tensor} has too many axes to print; take a slice");

    let values = if abridged {
        corners(tensor, &axes)?
    } else {
        tensor.values(0..tensor.element_count())?
    };
    let mut text = String::new();
    lay_out(&axes, 1, &mut words::aligned(tensor.dtype(), &values).into_iter(), &mut text);
    Ok(text)
}

fn corners(tensor: &Tensor, axes: &[Vec<Option<u64>>]) -> ckpt::Result<Vec<Scalar>> {
    let positions = axes.iter().zip(tensor.shape()).fold(vec![0], |starts, (axis, size)| {
        starts
            .iter()
            .flat_map(|start| axis.iter().flatten().map(move |at| start * size + at))
            .collect()
    });
    let runs = positions
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| tensor.values(run[0]..run[0] + run.len() as u64));
    Ok(runs.collect::<ckpt::Result<Vec<_>>>()?.concat())
}

/// `depth` is how many brackets are open, this one included.
fn lay_out(
    axes: &[Vec<Option<u64>>],
    depth: usize,
    words: &mut impl Iterator<Item = String>,
    text: &mut String,
) {
    let axis = &axes[0];
    let inner = &axes[1..];
    let new_line =
        |text: &mut String, breaks: usize| text.extend(["\n".repeat(breaks), " ".repeat(depth)]);
    text.push('[');
    let mut column = depth;
    for (at, position) in axis.iter().enumerate() {
        if !inner.is_empty() {
            if at > 0 {
                new_line(text, inner.len());
            }
            if position.is_some() {
                lay_out(inner, depth + 1, words, text)
            } else {
                text.push_str("...")
            }
            continue;
        }
        let word = position.and_then(|_| words.next()).unwrap_or_else(|| "...".to_owned());
        // Each bracket that may have to close on this line keeps a column free.
        if at > 0 && column + 1 + word.len() + depth > LINE_WIDTH {
            text.truncate(text.trim_end().len());
            new_line(text, 1);
            column = depth;
        } else if at > 0 {
            text.push(' ');
            column += 1;
        }
        text.push_str(&word);
        column += word.len();
    }
    text.push(']');
}
