//! Scales and offsets over F32 values. Each step is rounded by itself, as in torch and NumPy.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, u64x4};

use crate::simd::vectorized;

/// Sets each value `v` of run `g` to `(v - zeros[g]) * scales[g] + biases[g]`.
///
/// A run is `group` values, and the last may be short. An absent step is left out.
///
/// # Panics
/// If `group` is 0, or if `zeros`, `scales` or `biases` has fewer entries than there are runs.
pub fn rescale(
    values: &mut [f32],
    group: usize,
    zeros: Option<&[f32]>,
    scales: &[f32],
    biases: Option<&[f32]>,
) {
    let runs = values.len().div_ceil(group);
    let scales = &scales[..runs];
    let (zeros, biases) = (zeros.map(|zeros| &zeros[..runs]), biases.map(|biases| &biases[..runs]));
    if group == 1 {
        combine(values, zeros.unwrap_or_default(), |value, zero| value - zero);
        combine(values, scales, |value, scale| value * scale);
        return combine(values, biases.unwrap_or_default(), |value, bias| value + bias);
    }
    // Subtracting 0 and adding -0 change nothing, not even the sign of a zero.
    let zero = |run: usize| zeros.map_or(0.0, |zeros| zeros[run]);
    let bias = |run: usize| biases.map_or(-0.0, |biases| biases[run]);
    vectorized!(simd => for (run, values) in values.chunks_mut(group).enumerate() {
        rescale_run(simd, values, zero(run), scales[run], bias(run));
    })
}

/// The compiler's own loop takes up to 64 values at a time, which is more than many runs have.
#[inline(always)]
fn rescale_run<S: Simd>(simd: S, values: &mut [f32], zero: f32, scale: f32, bias: f32) {
    let (rows, rest) = values.as_chunks_mut();
    for row in rows {
        ((f32x8::load_array_ref(simd, row) - zero) * scale + bias).store_array(row);
    }
    for value in rest {
        *value = (*value - zero) * scale + bias;
    }
}

/// As [`rescale`], where value `i` belongs to run `runs[i]`.
///
/// # Panics
/// Unless there are as many runs as values, and `zeros`, `scales` and `biases` have each of them.
pub fn rescale_listed(
    values: &mut [f32],
    runs: &[u32],
    zeros: Option<&[f32]>,
    scales: &[f32],
    biases: Option<&[f32]>,
) {
    assert_eq!(values.len(), runs.len());
    let zero = |run: usize| zeros.map_or(0.0, |zeros| zeros[run]);
    // Side by side, a zero and its scale take one load.
    let pair = |run| {
        let ([a, b, c, d], [e, f, g, h]) = (zero(run).to_ne_bytes(), scales[run].to_ne_bytes());
        u64::from_ne_bytes([a, b, c, d, e, f, g, h])
    };
    let pairs: Vec<u64> = (0..scales.len()).map(pair).collect();
    let ((rows, rest), (row_runs, rest_runs)) = (values.as_chunks_mut(), runs.as_chunks());
    vectorized!(simd => rescale_rows(simd, rows, row_runs, &pairs));
    for (value, &run) in rest.iter_mut().zip(rest_runs) {
        *value = (*value - zero(run as usize)) * scales[run as usize];
    }
    if let Some(biases) = biases {
        values.iter_mut().zip(runs).for_each(|(value, &run)| *value += biases[run as usize]);
    }
}

#[inline(always)]
fn rescale_rows<S: Simd>(simd: S, rows: &mut [[f32; 8]], runs: &[[u32; 8]], pairs: &[u64]) {
    for (row, runs) in rows.iter_mut().zip(runs) {
        let [a, b, c, d, e, f, g, h] = *runs;
        let at = |run: u32| pairs[run as usize];
        let early: f32x8<S> = u64x4::load_array(simd, [at(a), at(b), at(c), at(d)]).bitcast();
        let late: f32x8<S> = u64x4::load_array(simd, [at(e), at(f), at(g), at(h)]).bitcast();
        let (zeros, scales) = early.deinterleave(late);
        ((f32x8::load_array_ref(simd, row) - zeros) * scales).store_array(row);
    }
}

/// Adds `factor * addends[i]` to each `sums[i]`.
///
/// # Panics
/// Unless both slices are as long.
pub fn add_scaled(sums: &mut [f32], factor: f32, addends: &[f32]) {
    assert_eq!(sums.len(), addends.len());
    combine(sums, addends, move |sum, addend| sum + factor * addend);
}

/// Updates as many values as there are operands.
fn combine(values: &mut [f32], operands: &[f32], operation: impl Fn(f32, f32) -> f32 + Copy) {
    vectorized!(_ => {
        // Behind a reference, what it captures might alias the values, and would be read for each.
        let local = operation;
        for (value, &operand) in values.iter_mut().zip(operands) {
            *value = local(*value, operand);
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, on_every_level};

    fn floats(random: &mut Random, count: usize) -> Vec<f32> {
        let values = random.around(0.0, 8.0, count).into_iter();
        values.map(|value| [0.0, -0.0, value as f32, value as f32][random.below(4)]).collect()
    }

    #[test]
    fn rescaling_takes_only_the_steps_that_are_present() {
        on_every_level(|| {
            let mut random = Random(4);
            for case in 0..400 {
                let count = random.below(300);
                let group = [1, 3, 16, 44, 128][case % 5];
                let [values, zeros, scales, biases] = [(); 4].map(|()| floats(&mut random, count));
                let zeros = (case & 1 == 0).then_some(&zeros[..]);
                let biases = (case & 2 == 0).then_some(&biases[..]);
                let mut found = values.clone();
                rescale(&mut found, group, zeros, &scales, biases);
                for (index, value) in values.into_iter().enumerate() {
                    let run = index / group;
                    let scaled = zeros.map_or(value, |zeros| value - zeros[run]) * scales[run];
                    let expected = biases.map_or(scaled, |biases| scaled + biases[run]);
                    assert_eq!(found[index].to_bits(), expected.to_bits());
                }
            }
        });
    }

    #[test]
    fn listed_runs_are_rescaled_as_neighbours_are() {
        on_every_level(|| {
            let mut random = Random(7);
            for case in 0..200 {
                let count = random.below(100);
                let cells = 1 + random.below(40);
                let runs: Vec<u32> = (0..count).map(|_| random.below(cells) as u32).collect();
                let numbers = [(); 3].map(|()| floats(&mut random, cells));
                let spread = numbers
                    .each_ref()
                    .map(|all| runs.iter().map(|&run| all[run as usize]).collect::<Vec<_>>());
                let [(zeros, scales, biases), each] = [&numbers, &spread].map(|[a, b, c]| {
                    ((case & 1 == 0).then_some(&a[..]), b, (case & 2 == 0).then_some(&c[..]))
                });
                let mut found = floats(&mut random, count);
                let mut expected = found.clone();
                rescale_listed(&mut found, &runs, zeros, scales, biases);
                rescale(&mut expected, 1, each.0, each.1, each.2);
                assert!(
                    found.into_iter().map(f32::to_bits).eq(expected.into_iter().map(f32::to_bits))
                );
            }
        });
    }

    #[test]
    fn products_are_rounded_before_they_are_added() {
        let [sums, addends] = [5, 6].map(|seed| floats(&mut Random(seed), 333));
        on_every_level(|| {
            let mut found = sums.clone();
            add_scaled(&mut found, 0.3, &addends);
            for (index, sum) in found.into_iter().enumerate() {
                assert_eq!(sum.to_bits(), (sums[index] + 0.3 * addends[index]).to_bits());
            }
        });
    }
}
