use super::{Loss, can_encode, encode, reference};
use crate::DType;
use crate::testing::{Random, floats_of, on_every_level};

fn types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|&dtype| can_encode(dtype))
}

fn encoded(dtype: DType, floats: &[f32], importance: Option<&[f32]>) -> (Vec<u8>, Loss) {
    // Not zeros, so that a byte that is left as it was shows.
    let mut bytes = vec![0xA5; dtype.byte_len_of(floats.len())];
    let loss = encode(dtype, floats, importance, &mut bytes);
    (bytes, loss)
}

/// Nearly normal, with a deviation of 1.
fn bell(random: &mut Random, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.around(0.0, 0.5, 12).iter().sum::<f64>() as f32).collect()
}

fn times(values: &[f32], factor: f32) -> Vec<f32> {
    values.iter().map(|value| value * factor).collect()
}

fn uneven_importance(random: &mut Random, count: usize) -> Vec<f32> {
    bell(random, count).iter().map(|value| value.powi(4)).collect()
}

/// Rows of 256 that every type can hold, each awkward in its own way.
fn awkward_rows(random: &mut Random) -> Vec<f32> {
    let normal = bell(random, 256);
    let mut rows = [0.0, -0.0, 0.37, -0.37, 1e-42].map(|constant| vec![constant; 256]).to_vec();
    rows.extend([1e-42, 1e-30, 1e-7, 1e-4, 0.02, 1.0, 1e4].map(|factor| times(&normal, factor)));
    for (factor, outlier) in [(0.0, 1.0), (0.0, -1.0), (0.01, 100.0), (0.01, -100.0)] {
        let mut row = times(&normal, factor);
        row[random.below(256)] = outlier;
        rows.push(row);
    }
    rows.push(normal.iter().map(|value| 1.0 + value / 1000.0).collect());
    rows.push(normal.iter().map(|value| value.abs()).collect());
    rows.push(normal.iter().map(|value| -value.abs()).collect());
    // Some runs lie wholly above zero, and some wholly below.
    rows.push((0..256).map(|at| normal[at] + (at / 32) as f32 * 4.0 - 10.0).collect());
    rows.push(normal.iter().map(|value| value.signum()).collect());
    rows.push(normal.iter().map(|value| value.powi(5)).collect());
    // Halves of small integers, which make ties.
    rows.push((0..256).map(|_| random.below(33) as f32 / 2.0 - 8.0).collect());
    rows.concat()
}

fn awkward_importance(random: &mut Random) -> Vec<f32> {
    let mut weights = uneven_importance(random, 768);
    weights[..32].fill(0.0);
    weights[32..64].fill(1e-42);
    for odd in [0.0, -1.0, f32::NAN, f32::INFINITY, f32::MAX, 1e9] {
        weights[64 + random.below(704)] = odd;
    }
    weights
}

fn squared_error(floats: &[f32], decoded: &[f32], importance: &[f32]) -> f64 {
    let errors = floats.iter().zip(decoded).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2));
    errors.zip(importance.iter().cycle()).map(|(error, &weight)| error * f64::from(weight)).sum()
}

#[test]
fn every_instruction_set_writes_the_same_bytes_and_they_decode_to_the_reference() {
    let mut random = Random(1);
    let floats = [awkward_rows(&mut random), times(&bell(&mut random, 4096), 0.02)].concat();
    let weights = awkward_importance(&mut random);
    for dtype in types() {
        for importance in [None, Some(weights.as_slice())] {
            let (bytes, loss) = on_every_level(|| encoded(dtype, &floats, importance));
            let expected = reference::quantize(dtype, &floats, importance);
            let decoded = floats_of(dtype, &bytes);
            let first_difference = decoded.iter().zip(&expected).position(|(a, b)| a != b);
            assert_eq!(first_difference, None, "{dtype}, importance: {}", importance.is_some());
            assert!(!loss.non_finite && !loss.overflow, "{dtype}");
        }
    }
}

#[test]
fn a_block_does_not_depend_on_its_neighbours() {
    let mut random = Random(2);
    let floats = awkward_rows(&mut random);
    for dtype in types() {
        let block = dtype.block_elements() as usize;
        for columns in [0, block, 3 * block, 768] {
            let weights = uneven_importance(&mut random, columns);
            let importance = (columns > 0).then_some(weights.as_slice());
            let mut singly = Vec::new();
            for (index, floats) in floats.chunks(block).enumerate() {
                let own = importance.map(|all| &all[index * block % columns..][..block]);
                singly.extend(encoded(dtype, floats, own).0);
            }
            assert!(singly == encoded(dtype, &floats, importance).0, "{dtype}, {columns} columns");
        }
        assert_eq!(encoded(dtype, &[], None), (Vec::new(), Loss::default()));
    }
}

#[test]
fn normal_values_lose_what_the_bits_allow_and_the_loss_says_so() {
    let limits = [
        (DType::Q4_0, 0.088),
        (DType::Q4_1, 0.080),
        (DType::Q5_0, 0.044),
        (DType::Q5_1, 0.039),
        (DType::Q8_0, 0.0054),
        (DType::Q2_K, 0.28),
        (DType::Q3_K, 0.151),
        (DType::Q4_K, 0.072),
        (DType::Q5_K, 0.036),
        (DType::Q6_K, 0.0177),
        (DType::IQ4_NL, 0.077),
        (DType::IQ4_XS, 0.078),
        (DType::MXFP4, 0.115),
    ];
    assert!(types().eq(limits.map(|(dtype, _)| dtype)));
    let floats = times(&bell(&mut Random(3), 1 << 14), 0.02);
    let squares = squared_error(&floats, &vec![0.0; floats.len()], &[1.0]);
    for (dtype, limit) in limits {
        let (bytes, loss) = encoded(dtype, &floats, None);
        let error = squared_error(&floats, &floats_of(dtype, &bytes), &[1.0]);
        assert!((error / squares).sqrt() < limit, "{dtype}: {}", (error / squares).sqrt());
        assert!((loss.squared_error / error - 1.0).abs() < 1e-5, "{dtype}");
        assert!((loss.squared_values / squares - 1.0).abs() < 1e-5, "{dtype}");
    }
}

#[test]
fn importance_lowers_the_weighted_error() {
    let mut random = Random(4);
    let floats = bell(&mut random, 4096);
    let weights = uneven_importance(&mut random, 1024);
    for dtype in types() {
        let [without, with] = [None, Some(weights.as_slice())].map(|importance| {
            let decoded = floats_of(dtype, &encoded(dtype, &floats, importance).0);
            squared_error(&floats, &decoded, &weights)
        });
        assert!(with < without, "{dtype}: {with} against {without}");
    }
}

/// A few inputs of a trained model are a thousand times as large as the rest.
#[test]
fn a_loud_column_is_kept_almost_exactly_by_types_with_an_offset() {
    let floats = bell(&mut Random(9), 1 << 14);
    let mut importance = [1.0; 256];
    importance[100] = 1e6;
    let mut only_loud = [0.0; 256];
    only_loud[100] = 1.0;
    for dtype in [DType::Q4_1, DType::Q5_1, DType::Q4_K, DType::Q5_K] {
        let decoded = floats_of(dtype, &encoded(dtype, &floats, Some(&importance)).0);
        let loud = squared_error(&floats, &decoded, &only_loud);
        let usual = squared_error(&floats, &decoded, &[1.0]) / 256.0;
        assert!(loud < usual / 1000.0, "{dtype}: {loud} against {usual}");
    }
}

#[test]
fn zeros_constants_and_lone_values_come_back() {
    let mut lone = [0.0; 256];
    lone[77] = -0.75;
    for dtype in types() {
        for importance in [None, Some([1.0; 256].as_slice()), Some([0.0; 256].as_slice())] {
            let round_trip = |floats| floats_of(dtype, &encoded(dtype, floats, importance).0);
            assert_eq!(round_trip(&[0.0; 256]), [0.0; 256], "{dtype}");
            for floats in [&[0.75; 256], &[-0.75; 256], &lone] {
                for (value, decoded) in floats.iter().zip(round_trip(floats)) {
                    assert!((value - decoded).abs() < 0.01, "{dtype}: {value} became {decoded}");
                }
            }
        }
    }
}

#[test]
fn awkward_rows_keep_most_of_their_signal() {
    // The least step of an F16 scale, at the gap between IQ4's levels.
    const NOISE: f64 = 1e-6;
    let rows = awkward_rows(&mut Random(5));
    for dtype in types() {
        for (index, row) in rows.chunks(256).enumerate() {
            let error = squared_error(row, &floats_of(dtype, &encoded(dtype, row, None).0), &[1.0]);
            let signal = squared_error(row, &[0.0; 256], &[1.0]);
            assert!(error <= 0.12 * signal + 256.0 * NOISE * NOISE, "{dtype}, row {index}");
        }
    }
}

#[test]
fn a_nan_or_an_infinity_is_reported_wherever_it_is() {
    let mut random = Random(6);
    let normal = bell(&mut random, 768);
    for dtype in types() {
        for odd in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for importance in [None, Some([1.0; 256].as_slice())] {
                let mut floats = normal.clone();
                floats[random.below(768)] = odd;
                on_every_level(|| {
                    let loss = encoded(dtype, &floats, importance).1;
                    assert!(loss.non_finite && !loss.overflow, "{dtype}, {odd}");
                });
            }
        }
    }
}

#[test]
fn a_huge_value_is_kept_or_reported() {
    let mut random = Random(7);
    let normal = bell(&mut random, 256);
    for dtype in types() {
        for exponent in 10..128 {
            let huge = 1.99 * 2f32.powi(exponent);
            let mut floats = times(&normal, [1.0, huge / 8.0][random.below(2)]);
            floats[random.below(256)] = [huge, -huge][random.below(2)];
            for importance in [None, Some([1.0; 256].as_slice())] {
                let (bytes, loss) = encoded(dtype, &floats, importance);
                let decoded = floats_of(dtype, &bytes);
                assert!(!loss.non_finite);
                assert_eq!(loss.overflow, decoded.iter().any(|value| !value.is_finite()));
                if loss.overflow {
                    assert!(huge > 65504.0 && dtype != DType::MXFP4, "{dtype}, {huge}");
                } else {
                    assert!(loss.squared_error < 0.2 * loss.squared_values, "{dtype}, {huge}");
                }
            }
        }
    }
}

#[test]
fn mxfp4_that_was_decoded_encodes_to_the_same_values() {
    let mut random = Random(8);
    let mut bytes = random.elements(DType::MXFP4, 8192);
    for block in bytes.chunks_mut(17) {
        block[0] = 4 + random.below(248) as u8;
    }
    let floats = floats_of(DType::MXFP4, &bytes);
    assert!(floats_of(DType::MXFP4, &encoded(DType::MXFP4, &floats, None).0) == floats);
}
