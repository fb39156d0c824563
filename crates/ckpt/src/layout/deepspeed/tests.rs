//! Random parameters, flattened and padded as ZeRO does it, come back whole.

use proptest::prelude::*;

use super::*;
use crate::model::Value;
use crate::testing::{self, check_every_slice, dict, list, sizes, tensor};

const PADDING: u32 = u32::MAX;

/// Each parameter's shape, and the gap that follows it.
type Parameters = Vec<(Vec<u64>, u64)>;

/// The elements of parameter `number` count up from a thousand times that.
fn values(number: usize, shape: &[u64]) -> Vec<u32> {
    (0..shape.iter().product::<u64>() as u32).map(|at| 1000 * number as u32 + at).collect()
}

fn flat_parts(
    parameters: &Parameters,
    ranks: usize,
    stage: i64,
    keeps_padding: bool,
) -> Vec<Vec<u32>> {
    let mut parts = vec![Vec::new(); ranks];
    let mut group = Vec::new();
    for (number, (shape, gap)) in parameters.iter().enumerate() {
        let mut values = values(number, shape);
        if stage == 3 {
            values.resize(values.len().next_multiple_of(ranks), PADDING);
            parts
                .iter_mut()
                .zip(values.chunks((values.len() / ranks).max(1)))
                .for_each(|(part, piece)| part.extend(piece));
        } else {
            group.extend(values.into_iter().chain((0..*gap).map(|_| PADDING)));
        }
    }
    let share = group.len().next_multiple_of(2 * ranks) / ranks;
    group.resize(if keeps_padding { share * ranks } else { group.len() }, PADDING);
    parts.iter_mut().zip(group.chunks(share.max(1))).for_each(|(part, piece)| part.extend(piece));
    parts
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn every_slice_of_every_parameter_is_right(
        parameters in prop::collection::vec((prop::collection::vec(0..6u64, 0..3), 0..4u64), 1..5),
        ranks in 1..13usize,
        stage in 1..=3i64,
        keeps_padding: bool,
    ) {
        let shapes = parameters.iter().enumerate().map(|(number, (shape, _))| (Value::text(&format!("p{number}")), sizes(shape)));
        let mut roots = vec![(FileKind::Model { mp: 0, dp: None }, dict([("module", dict([])), ("param_shapes", list([Value::map(shapes)]))]))];
        let gaps: Vec<u64> = parameters.iter().map(|(_, gap)| if stage == 3 { 0 } else { *gap }).collect();
        for (dp, part) in (0..).zip(flat_parts(&parameters, ranks, stage, keeps_padding)) {
            let masters = if stage == 3 { "fp32_flat_groups" } else { "single_partition_of_fp32_groups" };
            let fields = dict([
                ("zero_stage", Value::Int(stage)),
                ("partition_count", Value::Int(ranks as i64)),
                ("param_alignment_paddings", list([sizes(&gaps)])),
                (masters, list([Value::Tensor(tensor(&[part.len() as u64], &part))])),
            ]);
            roots.push((FileKind::Optimizer { mp: 0, dp }, dict([("optimizer_state_dict", fields)])));
        }
        let names = Names { folder: Location::local("run".as_ref()), files: roots.iter().map(|(kind, _)| (*kind, String::new())).collect() };
        let files = RankFiles { names: &names, opened: roots.into_iter().map(|(_, root)| Ok(testing::file("rank", root))).collect() };

        let state = ModelState::of(&files, 0).unwrap();
        let entries = part(&files, 0, &state, &Ok(()), None).unwrap().model.unwrap().entries;
        prop_assert_eq!(entries.len(), parameters.len());
        for (number, (entry, (shape, _))) in entries.iter().zip(&parameters).enumerate() {
            check_every_slice(&entry.tensor, shape, 1000 * number as u32)?;
        }
    }
}
