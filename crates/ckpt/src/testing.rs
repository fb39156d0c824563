//! Small tensors and values for unit tests.

use ckpt_numeric::{DType, Scalar};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestCaseResult};

use crate::format::{Contents, Format};
use crate::layout::File;
use crate::model::{Tensor, Value};
use crate::source::{Location, Span};

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn tensor(shape: &[u64], values: &[u32]) -> Tensor {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Tensor::stored(DType::U32, shape, &Span::memory(&"test".into(), bytes), 0).unwrap()
}

pub fn dict<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::map(entries.map(|(key, value)| (Value::text(key), value)))
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    Value::List(items.into_iter().collect())
}

pub fn sizes(sizes: &[u64]) -> Value {
    list(sizes.iter().map(|&size| Value::Int(size as i64)))
}

pub fn file(name: &str, root: Value) -> File {
    File::new(Location::local(name.as_ref()), name, None, Contents::new(Format::PyTorch, root))
}

/// The positions, in a row-major tensor of `shape`, of the elements at these indices of each axis.
pub fn positions(shape: &[u64], indices: &[Vec<u64>]) -> Vec<u32> {
    let add_axis = |starts: Vec<u32>, (size, along): (&u64, &Vec<u64>)| {
        starts
            .iter()
            .flat_map(|start| along.iter().map(move |at| start * *size as u32 + *at as u32))
            .collect()
    };
    shape.iter().zip(indices).fold(vec![0], add_axis)
}

/// Checks every box of `found`, whose elements should count up from `first`.
pub fn check_every_slice(found: &Tensor, shape: &[u64], first: u32) -> TestCaseResult {
    prop_assert_eq!(found.shape(), shape);
    let mut boxes: Vec<Vec<Vec<u64>>> = vec![Vec::new()];
    for &size in shape {
        let ranges = (0..size)
            .flat_map(|start| (start + 1..=size).map(move |end| Vec::from_iter(start..end)));
        boxes = ranges
            .flat_map(|range| boxes.iter().map(move |outer| [outer, &[range.clone()][..]].concat()))
            .collect();
    }
    for indices in boxes {
        let text: String = indices
            .iter()
            .map(|along| format!("{}:{},", along[0], along[0] + along.len() as u64))
            .collect();
        let part = found.slice(&format!("{text}...").parse().unwrap()).unwrap();
        let wanted: Vec<Scalar> = positions(shape, &indices)
            .into_iter()
            .map(|at| Scalar::Int((first + at).into()))
            .collect();
        prop_assert_eq!(part.values(0..part.element_count()).unwrap(), wanted, "[{}]", text);
    }
    Ok(())
}
