//! Recipes against plain index arithmetic, on tensors whose elements are their own positions.

use std::sync::atomic::{AtomicU64, Ordering};

use proptest::prelude::*;

use super::*;
use crate::source::Source;
use crate::testing;

/// A source whose every four bytes hold their own index, and which counts what is read.
struct Counting {
    name: &'static str,
    len: u64,
    bytes_read: AtomicU64,
}

impl Source for Counting {
    fn file(&self) -> &str {
        self.name
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.bytes_read.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        let elements = buffer.as_chunks_mut().0.iter_mut();
        elements.zip(offset as u32 / 4..).for_each(|(bytes, index)| *bytes = index.to_le_bytes());
        Ok(())
    }
}

fn counting(name: &'static str, shape: &[u64]) -> (Tensor, Arc<Counting>) {
    let source =
        Arc::new(Counting { name, len: 4 * shape.iter().product::<u64>(), bytes_read: 0.into() });
    (Tensor::stored(DType::U32, shape, &Span::whole(source.clone()), 0).unwrap(), source)
}

fn elements(tensor: &Tensor, range: Range<u64>) -> Vec<i64> {
    let value =
        |scalar| if let Scalar::Int(value) = scalar { value as i64 } else { panic!("{scalar:?}") };
    tensor.values(range).unwrap().into_iter().map(value).collect()
}

fn positions(offset: i64, axes: &[(u64, i64)]) -> Vec<i64> {
    axes.iter().fold(vec![offset], |starts, &(size, stride)| {
        starts
            .iter()
            .flat_map(|start| (0..size as i64).map(move |at| start + at * stride))
            .collect()
    })
}

fn some_range(len: usize, (a, b): (usize, usize)) -> Range<usize> {
    let (a, b) = (a % (len + 1), b % (len + 1));
    a.min(b)..a.max(b)
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn any_range_of_any_view_is_right(
        axes in prop::collection::vec((0..7u64, prop_oneof![-9..40i64, -3000..3000i64]), 0..5),
        ends: (usize, usize),
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
        let view = counting("a", &[200_000]).0.strided(&shape, 100_000, &strides).unwrap();
        let expected = positions(100_000, &axes);
        let range = some_range(expected.len(), ends);
        prop_assert_eq!(elements(&view, range.start as u64..range.end as u64), &expected[range]);
    }

    #[test]
    fn any_range_of_any_grid_is_right(
        cuts in prop::collection::vec(prop::collection::vec(0..4u64, 1..4), 1..4),
        ends: (usize, usize),
    ) {
        let shape: Vec<u64> = cuts.iter().map(|sizes| sizes.iter().sum()).collect();
        let whole = counting("a", &shape).0;
        let mut boxes = vec![(Vec::new(), String::new())];
        for sizes in &cuts {
            let starts = sizes.iter().scan(0, |end, size| { *end += size; Some((*end - size, *end)) });
            boxes = starts.flat_map(|(start, end)| boxes.iter().map(move |(origin, slice)| {
                ([origin, &[start][..]].concat(), format!("{slice}{start}:{end},"))
            })).collect();
        }
        let cut = |(origin, slice): (_, String)| (origin, whole.select(&slice.parse().unwrap()).unwrap());
        let grid = Tensor::grid(DType::U32, &shape, boxes.into_iter().map(cut).collect()).unwrap();
        let range = some_range(whole.element_count() as usize, ends);
        let range = range.start as u64..range.end as u64;
        prop_assert_eq!(elements(&grid, range.clone()), elements(&whole, range));
    }
}

#[test]
fn a_large_transposition_is_right() {
    let view = counting("a", &[700, 900]).0.column_major().unwrap();
    assert_eq!(elements(&view, 0..630_000), positions(0, &[(700, 1), (900, 700)]));
}

#[test]
fn a_part_of_a_transposition_is_right_at_any_width() {
    // More rows than a band, and too far apart to be read as one.
    let (rows, columns) = (301, 1200);
    let bytes: Vec<u8> = (0..rows * columns * 8).map(|at| (at % 251) as u8).collect();
    for dtype in [DType::U8, DType::U16, DType::U32, DType::U64] {
        let width = dtype.block_bytes() as usize;
        let stored = bytes[..rows * columns * width].to_vec();
        let matrix = Tensor::from_bytes(dtype, &[rows as u64, columns as u64], stored).unwrap();
        let first = 5 * rows + 3;
        let mut found = vec![0; 70 * rows * width];
        matrix.permuted(&[1, 0]).unwrap().read((first * width) as u64, &mut found).unwrap();
        for (element, at) in found.chunks(width).zip(first..) {
            assert_eq!(element, &bytes[(at % rows * columns + at / rows) * width..][..width]);
        }
    }
}

#[test]
fn the_pieces_of_a_transposition_are_its_bytes() {
    let bytes: Vec<u8> = (0..700 * 900 * 16).map(|at| (at % 251) as u8).collect();
    for dtype in [DType::U8, DType::U16, DType::U32, DType::U64, DType::C128] {
        let width = dtype.block_bytes();
        let stored = bytes[..700 * 900 * width as usize].to_vec();
        let matrix = Tensor::from_bytes(dtype, &[700, 900], stored).unwrap();
        for (first, pitch) in [(0, 900), (699 * 900, -900)] {
            let view = matrix.strided(&[900, 700], first, &[1, pitch]).unwrap();
            let range = 3 * 700 * width..504 * 700 * width;
            let mut pieces = Vec::new();
            let mut take = |piece: &[u8]| {
                pieces.push(piece.to_vec());
                Ok(())
            };
            view.read_in_pieces(range.clone(), &mut take).unwrap();
            let mut expected = vec![0; (range.end - range.start) as usize];
            view.read(range.start, &mut expected).unwrap();
            assert!(pieces.len() > 1 && pieces.concat() == expected, "{dtype} by {pitch}");
        }
    }
}

#[test]
fn a_column_is_read_without_its_rows() {
    let (matrix, source) = counting("a", &[1000, 1000]);
    let column = matrix.select(&":, 7".parse().unwrap()).unwrap();
    assert_eq!(elements(&column, 0..1000), positions(7, &[(1000, 1000)]));
    assert_eq!(source.bytes_read.load(Ordering::Relaxed), 4000);
}

#[test]
fn a_window_on_a_chain_touches_only_its_parts() {
    let parts = ["a", "b", "c"].map(|name| counting(name, &[10]));
    let chain = Tensor::chain(&parts.each_ref().map(|part| part.0.clone())).unwrap();
    let window = chain.cut(18, &[2, 3]).unwrap();
    assert_eq!(elements(&window, 0..6), [8, 9, 0, 1, 2, 3]);
    assert_eq!(parts[0].1.bytes_read.load(Ordering::Relaxed), 0);
    assert_eq!(Vec::from_iter(window.bytes_by_file()), [("b", 8), ("c", 16)]);
}

#[test]
fn views_beyond_their_base_are_refused() {
    let base = counting("a", &[10]).0;
    assert!(base.strided(&[2, 2], 0, &[9, 1]).is_err());
    assert!(base.strided(&[2], 0, &[-1]).is_err());
    assert!(base.strided(&[3, 3], u64::MAX, &[i64::MAX, i64::MAX]).is_err());
    assert!(base.cut(8, &[3]).is_err());
    assert!(base.read(2, &mut [0; 4]).is_err());
}

#[test]
fn gaps_and_overlaps_are_refused() {
    let grid = |origins: &[u64]| {
        let boxes = origins.iter().map(|&at| (vec![0, at], counting("a", &[2, 2]).0)).collect();
        Tensor::grid(DType::U32, &[2, 4], boxes).map_err(|error| error.to_string())
    };
    assert!(grid(&[0, 2]).is_ok());
    assert!(grid(&[0, 1]).unwrap_err().contains("overlap"));
    assert!(grid(&[2]).unwrap_err().contains("gap"));
}
