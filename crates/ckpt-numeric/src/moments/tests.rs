use super::*;
use crate::testing::{Random, bytes_of, doubles_of, on_every_level, stored_as};

fn moments_of(dtype: DType, bytes: &[u8]) -> Moments {
    let mut moments = Moments::default();
    moments.add(dtype, bytes);
    moments
}

/// Holds `found` against the definitions, worked out on values divided by the largest.
fn check(found: &Moments, values: &[f64], case: &str) {
    let count = |test: fn(f64) -> bool| values.iter().filter(|&&value| test(value)).count() as u64;
    assert_eq!(found.finite(), count(f64::is_finite), "{case}");
    assert_eq!(found.nan(), count(f64::is_nan), "{case}");
    assert_eq!(found.zeros(), count(|value| value == 0.0), "{case}");
    assert_eq!(found.positive_infinite(), count(|value| value == f64::INFINITY), "{case}");
    assert_eq!(found.negative_infinite(), count(|value| value == f64::NEG_INFINITY), "{case}");

    let finite = || values.iter().copied().filter(|value| value.is_finite());
    assert_eq!(found.min(), finite().reduce(f64::min), "{case}");
    assert_eq!(found.max(), finite().reduce(f64::max), "{case}");
    let Some(first) = finite().next() else {
        return assert_eq!((found.mean(), found.std(), found.l2()), (None, None, 0.0), "{case}");
    };
    let unit = spread::unit(found.min().unwrap(), found.max().unwrap());
    let average = |term: &dyn Fn(f64) -> f64| {
        finite().map(|value| term(value / unit)).sum::<f64>() / found.finite() as f64
    };
    let offset = average(&|value| value - first / unit);
    let std = average(&|value| (value - first / unit - offset).powi(2)).sqrt() * unit;
    let root_mean_square = average(&|value| value * value).sqrt() * unit;
    let l2 = root_mean_square * (found.finite() as f64).sqrt();
    for (name, found, expected, scale) in [
        ("mean", found.mean().unwrap(), (first / unit + offset) * unit, root_mean_square),
        ("std", found.std().unwrap(), std, std),
        ("l2", found.l2(), l2, l2),
    ] {
        let is_close = found == expected || (found - expected).abs() <= 3e-7 * scale;
        assert!(is_close, "{case}: {name} is {found:e}, not {expected:e}");
    }
}

fn check_whole_and_in_parts(dtype: DType, bytes: &[u8], case: &str) {
    let values = doubles_of(dtype, bytes);
    check(&on_every_level(|| moments_of(dtype, bytes)), &values, case);
    let mut merged = Moments::default();
    for part in bytes.chunks(dtype.block_bytes() as usize * 300) {
        merged.merge(&moments_of(dtype, part));
        merged.merge(&Moments::default());
    }
    check(&merged, &values, case);
}

#[test]
fn any_bytes_of_any_type_match_the_definitions() {
    let mut random = Random(8);
    for &dtype in DType::ALL {
        for blocks in [0, 1, 7, 9001 / dtype.block_elements()] {
            let bytes = random.elements(dtype, blocks * dtype.block_elements());
            check_whole_and_in_parts(dtype, &bytes, &format!("{blocks} blocks of {dtype}"));
        }
    }
}

#[test]
fn any_mean_and_spread_match_the_definitions() {
    let mut random = Random(9);
    let centers = [0.0, 1.0, -1e4, 3e38, 1e-19, 1e-40, 1e300, -1e-300, 1e-312];
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        for center in centers {
            for ratio in [0.0, 1e-15, 1e-7, 1e-3, 0.1, 1.5, 1e8] {
                let radius = ratio * if center == 0.0 { 0.02 } else { center };
                let bytes = stored_as(dtype, &random.around(center, radius, 9001));
                check_whole_and_in_parts(dtype, &bytes, &format!("{dtype} {center:e} {radius:e}"));
            }
        }
    }
}

#[test]
fn the_mean_may_jump_between_batches() {
    let mut random = Random(10);
    for _ in 0..50 {
        let mut values = Vec::new();
        for _ in 0..4 {
            let center = [0.0, -0.0, 1e-25, 0.1, 1e6, 1e18, f64::NAN][random.below(7)];
            let radius = center * [0.0, 1e-7, 2.0][random.below(3)];
            let count = random.below(9000);
            values.extend(random.around(center, radius, count));
        }
        check_whole_and_in_parts(DType::F32, &stored_as(DType::F32, &values), "runs");
    }
}

#[test]
fn constants_and_small_tensors_are_exact() {
    for (dtype, value) in [(DType::F32, 0.1f32.into()), (DType::F64, 0.1), (DType::F64, f64::MAX)] {
        let moments = moments_of(dtype, &stored_as(dtype, &[value; 10_001]));
        assert_eq!((moments.mean(), moments.std()), (Some(value), Some(0.0)));
    }
    let moments = moments_of(DType::I64, &bytes_of(&[2, 4, 4, 4, 5, 5, 7, 9], i64::to_le_bytes));
    assert_eq!((moments.mean(), moments.std()), (Some(5.0), Some(2.0)));
    let moments = moments_of(DType::C64, &stored_as(DType::F32, &[3.0, -4.0]));
    assert_eq!((moments.max(), moments.l2()), (Some(5.0), 5.0));
}

#[test]
fn unknown_types_and_partial_blocks_hold_no_values() {
    assert_eq!(moments_of(DType::Unknown, &[1; 9]).finite(), 0);
    assert_eq!(moments_of(DType::Q8_0, &[1; 67]).finite(), 32);
}
