use super::*;
use crate::testing::{Random, on_every_level};

fn noise(seed: u64, count: usize, mask: u32) -> Vec<f32> {
    let values = Random(seed).around(0.0, 1.0, count).into_iter();
    values.map(|value| f32::from_bits((value as f32).to_bits() & mask)).collect()
}

/// The cut, and how many passes it took.
fn cut(values: &[f32], k: u64, mut bracket: Bracket) -> (Cut, usize) {
    const PART: usize = 700;
    for passes in 1..=4 {
        let census = |part: &[f32]| {
            let mut census = Census::new(bracket);
            census.add(part);
            census
        };
        let parts = Vec::from_iter(values.chunks(PART).map(census));
        match bracket.find(&Vec::from_iter(&parts), k) {
            Finding::Within(narrower) => bracket = narrower,
            Finding::Exactly { magnitude, part, mut after } => {
                let at = Cut::locate(&values[part * PART..], magnitude, &mut after).unwrap();
                return (Cut { magnitude, end: (part * PART + at + 1) as u64 }, passes);
            }
        }
    }
    panic!("four passes must do");
}

#[test]
fn the_largest_are_those_of_a_stable_sort_whatever_the_sample_says() {
    for mask in [!0, !0xFFFF, !0x3F_FFFF, 0] {
        let mut values = noise(1, 5003, mask);
        values[7] = f32::INFINITY;
        let mut order = Vec::from_iter(0..values.len());
        order.sort_by(|&a, &b| values[b].abs().total_cmp(&values[a].abs()));
        for k in [1, 2, 1500, 5003] {
            let mut expected = values.clone();
            order[k..].iter().for_each(|&at| expected[at] = 0.0);
            for sample in [&values[..], &[1e-9; 99], &[1e9; 99], &[]] {
                let bracket = Bracket::around(sample, k as f64 / 5003.0);
                let kept = on_every_level(|| {
                    let (cut, _) = cut(&values, k as u64, bracket);
                    let mut kept = values.clone();
                    for (run, first) in kept.chunks_mut(999).zip((0..).step_by(999)) {
                        cut.apply(run, first, false);
                    }
                    kept
                });
                assert!(kept == expected, "{mask:x} {k}");
            }
        }
    }
}

#[test]
fn differences_of_halves_take_one_pass() {
    let mut values = noise(2, 20_000, !0xFFFF);
    subtract(&mut values, &noise(3, 20_000, !0xFFFF));
    assert_eq!(cut(&values, 6000, Bracket::around(&values[..4096], 0.3)).1, 1);
}

#[test]
fn an_election_is_that_of_the_paper() {
    let weights = [0.5, -0.25, 1.0];
    let mut changes = noise(4, 3 * 37, !0);
    changes.iter_mut().step_by(5).for_each(|change| *change = 0.0);
    let plain = |at: usize| {
        let terms =
            [0, 1, 2].map(|model| (weights[model] * changes[model * 37 + at], weights[model]));
        let sign = if terms.iter().map(|term| term.0).sum::<f32>() < 0.0 { -1.0 } else { 1.0 };
        let agreeing = terms.iter().filter(|term| term.0 * sign > 0.0);
        agreeing.clone().map(|term| term.0).sum::<f32>() / agreeing.map(|term| term.1).sum::<f32>()
    };
    let merged = on_every_level(|| {
        let mut merged = vec![0.0; 37];
        elect(&mut merged, &changes, &weights, true);
        merged
    });
    assert_eq!(merged, Vec::from_iter((0..37).map(plain)));

    let mut merged = [0.0; 2];
    elect(&mut merged, &[f32::NAN, 1.0, 1.0, -1.0], &[1.0, 1.0], true);
    assert!(merged[0].is_nan() && merged[1] == 1.0);
}

#[test]
fn sums_and_dice_are_the_same_on_every_instruction_set() {
    let values = noise(5, 100_001, !0);
    let (squares, absolute, kept) = on_every_level(|| {
        let mut kept = values.clone();
        Dice(6).keep(&mut kept, u64::from(u32::MAX) - 500, 0.3);
        (dot(&values, &values), absolute_sum(&values), kept)
    });
    let wide = || values.iter().map(|&value| f64::from(value));
    assert!((squares / wide().map(|value| value * value).sum::<f64>() - 1.0).abs() < 1e-6);
    assert!((absolute / wide().map(f64::abs).sum::<f64>() - 1.0).abs() < 1e-6);
    assert!((29_400..30_600).contains(&kept.iter().filter(|value| **value != 0.0).count()));
}
