use super::*;
use crate::testing::{Random, bytes_of, on_every_level, stored_as};

fn compare(a: (DType, &[u8]), b: (DType, &[u8]), atol: f64, rtol: f64) -> Difference {
    on_every_level(|| {
        let mut difference = Difference::default();
        difference.add(a, b, atol, rtol);
        difference
    })
}

fn compare_doubles(a: &[f64], b: &[f64], atol: f64, rtol: f64) -> Difference {
    let [a, b] = [a, b].map(|values| stored_as(DType::F64, values));
    compare((DType::F64, &a), (DType::F64, &b), atol, rtol)
}

fn counts(found: &Difference) -> [u64; 4] {
    [found.count(), found.changed(), found.beyond(), found.non_finite()]
}

fn check_against_the_plain_comparison(a: (DType, &[u8]), b: (DType, &[u8]), atol: f64, rtol: f64) {
    let found = compare(a, b, atol, rtol);
    let case = format!("{} against {}", a.0, b.0);
    let expected = exact::compare(a, b, Tolerance { absolute: atol, relative: rtol });
    assert_eq!(counts(&found), counts(&expected), "{case}");
    assert_eq!(found.max_abs(), expected.max_abs(), "{case}");
    let rel_l2 = expected.rel_l2();
    let cosine = expected.cosine().unwrap_or(9.0);
    assert!(found.rel_l2() == rel_l2 || (found.rel_l2() / rel_l2 - 1.0).abs() < 1e-9, "{case}");
    assert!((found.cosine().unwrap_or(9.0) - cosine).abs() < 1e-9, "{case}");
}

#[test]
fn any_bytes_of_any_two_types_match_the_plain_comparison() {
    let mut random = Random(13);
    for &a_type in DType::ALL {
        let a = random.elements(a_type, 1280);
        check_against_the_plain_comparison((a_type, &a), (a_type, &a), 0.0, 0.0);
        for b_type in [a_type, DType::F32, DType::ALL[random.below(DType::ALL.len())]] {
            let b = random.elements(b_type, 1280);
            check_against_the_plain_comparison((a_type, &a), (b_type, &b), 0.5, 0.75);
        }
    }
}

#[test]
fn rounded_copies_match_the_plain_comparison() {
    let mut random = Random(14);
    for radius in [1e-300, 1e-150, 1e-40, 0.02, 1e5, 3e38, 1e300] {
        let count = 2000 + random.below(8);
        let values = random.around(0.0, radius, count);
        let a = stored_as(DType::F64, &values);
        for dtype in [DType::F16, DType::BF16, DType::F32] {
            let b = stored_as(dtype, &values);
            check_against_the_plain_comparison((DType::F64, &a), (dtype, &b), 0.0, 1e-3);
        }
    }
}

#[test]
fn the_measures_hold_at_any_scale() {
    for unit in [f64::from_bits(1), 2f64.powi(-600), 1.0, 2f64.powi(1021)] {
        let found = compare_doubles(&[3.0 * unit, 4.0 * unit], &[0.0, 4.0 * unit], 0.0, 0.0);
        assert_eq!((found.max_abs(), found.rel_l2()), (3.0 * unit, 0.6));
        assert_eq!(found.cosine(), Some(0.8));
    }
    let found = compare_doubles(&[f64::MAX], &[-f64::MAX], 0.0, 0.0);
    assert_eq!((found.max_abs(), found.rel_l2(), found.cosine()), (f64::INFINITY, 2.0, Some(-1.0)));
}

#[test]
fn the_tolerance_is_inclusive_and_relative_to_the_first_side() {
    let found = compare_doubles(&[4.0, 4.0, 1.0, 7.0], &[1.0, 0.5, 4.0, 7.0], 1.0, 0.5);
    assert_eq!(counts(&found), [4, 3, 2, 0]);
}

#[test]
fn only_unlike_non_finite_values_differ() {
    let nan = f64::NAN;
    let infinity = f64::INFINITY;
    let a = [nan, infinity, 0.0, 2.0, nan, infinity, 9.0];
    let b = [-nan, infinity, -0.0, 2.0, infinity, -infinity, nan];
    let found = compare_doubles(&a, &b, 100.0, 0.0);
    assert_eq!(counts(&found), [7, 3, 3, 3]);
    assert_eq!((found.max_abs(), found.rel_l2(), found.cosine()), (0.0, 0.0, Some(1.0)));
}

#[test]
fn zeros_have_no_direction() {
    let [same, from, to] = [(0.0, 0.0), (0.0, 2.0), (2.0, 0.0)]
        .map(|(a, b)| compare_doubles(&[a], &[b], 0.0, 0.0))
        .map(|found| (found.rel_l2(), found.cosine()));
    assert_eq!([same, from, to], [(0.0, None), (f64::INFINITY, None), (1.0, None)]);
}

#[test]
fn large_integers_are_compared_exactly() {
    let a = bytes_of(&[i64::MAX, (1 << 53) + 1, 1 << 60], i64::to_le_bytes);
    let b = bytes_of(&[1 << 63, (1 << 53) + 1, (1 << 60) + 3], u64::to_le_bytes);
    let found = compare((DType::I64, &a), (DType::U64, &b), 2.0, 0.0);
    assert_eq!((counts(&found), found.max_abs()), ([3, 2, 1, 0], 3.0));
    let rounded = stored_as(DType::F64, &[63, 53, 60].map(|power| 2f64.powi(power)));
    assert_eq!(compare((DType::I64, &a), (DType::F64, &rounded), 0.0, 0.0).changed(), 2);
}

#[test]
fn complex_numbers_differ_by_a_magnitude() {
    let (a, b) = (stored_as(DType::F32, &[3.0, 4.0]), stored_as(DType::F64, &[-3.0, -4.0]));
    let found = compare((DType::C64, &a), (DType::C128, &b), 0.0, 0.0);
    assert_eq!((found.max_abs(), found.rel_l2(), found.cosine()), (10.0, 2.0, Some(-1.0)));
    assert_eq!(compare((DType::C64, &a), (DType::U8, &[3]), 0.0, 0.0).max_abs(), 4.0);
}

#[test]
fn equal_parts_count_toward_the_norm() {
    let mut merged = compare_doubles(&[4.0, f64::NAN], &[4.0, f64::NAN], 0.0, 0.0);
    merged.merge(&compare_doubles(&[3.0], &[0.0], 0.0, 0.0));
    assert_eq!((counts(&merged), merged.rel_l2(), merged.cosine()), ([3, 1, 1, 0], 0.6, Some(0.8)));
}
