//! Tensors, a row for each.

use std::borrow::Cow;
use std::rc::Rc;

use ckpt::{Checkpoint, DType, Entry, Piece, Scalar, Tensor, Value};
use foldhash::HashMap;
use serde::Serialize;

use super::table::{self, Column};
use super::units::{counted, listed, size};
use super::{array, style};
use crate::console::Console;

/// What is shown of one tensor. `Some(None)` was asked for and could not be read.
#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    entry: &'a Entry,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    pieces: Vec<Piece>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tied_to: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_values")]
    values: Option<Option<&'a [Scalar]>>,
}

/// The tensors, and what has been read of them. Rows are made as they are printed, since a few
/// hundred thousand of them would take more memory than the checkpoint's description.
pub struct Listing<'a> {
    pub entries: &'a [Entry],
    pub ties: Vec<Option<usize>>,
    /// The checkpoint, if its tensors' pieces are shown.
    pub pieces_of: Option<&'a Checkpoint>,
    /// One for each tensor, or none if they were not asked for. The same goes for `values`.
    pub hashes: Vec<ckpt::Result<String>>,
    pub values: Vec<ckpt::Result<Vec<Scalar>>>,
}

impl Listing<'_> {
    fn rows(&self) -> impl Iterator<Item = Row<'_>> + Clone {
        self.entries.iter().enumerate().map(|(at, entry)| Row {
            entry,
            file: entry.file.as_deref(),
            pieces: self.pieces_of.map(|whole| whole.pieces(&entry.tensor)).unwrap_or_default(),
            tied_to: self.ties[at].map(|first| &*self.entries[first].name),
            sha256: self.hashes.get(at).map(|hash| hash.as_deref().ok()),
            values: self.values.get(at).map(|values| values.as_deref().ok()),
        })
    }

    /// The errors that came to light in reading. What was known beforehand is reported as a fault.
    pub fn errors(&self) -> impl Iterator<Item = &ckpt::Error> {
        (0..self.hashes.len().max(self.values.len())).filter_map(|at| {
            let of_hash = self.hashes.get(at).and_then(|hash| hash.as_ref().err());
            let of_values = self.values.get(at).and_then(|values| values.as_ref().err());
            let is_readable = self.entries[at].tensor.fault().is_none();
            if is_readable { of_hash.or(of_values) } else { None }
        })
    }

    pub fn total(&self) -> String {
        let untied = self.entries.iter().zip(&self.ties).filter(|(_, tie)| tie.is_none());
        let untied = untied.map(|(entry, _)| &entry.tensor);
        let sum = |of: fn(&Tensor) -> u64| untied.clone().map(of).fold(0, u64::saturating_add);
        let knows_shapes = untied.clone().all(Tensor::has_shape);
        let knows_dtypes = untied.clone().all(|tensor| tensor.dtype() != DType::Unknown);
        listed([
            Some(counted(self.entries.len(), "tensor")),
            knows_shapes.then(|| counted(sum(Tensor::element_count) as usize, "parameter")),
            knows_dtypes.then(|| size(sum(Tensor::byte_len))),
        ])
    }
}

impl Serialize for Listing<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.rows())
    }
}

fn as_values<S: serde::Serializer>(
    values: &Option<Option<&[Scalar]>>,
    out: S,
) -> Result<S::Ok, S::Error> {
    values
        .flatten()
        .map(|values| values.iter().copied().map(Value::from).collect::<Vec<_>>())
        .serialize(out)
}

pub fn print(
    console: &mut Console,
    listing: &Listing<'_>,
    shows_files: bool,
) -> std::io::Result<()> {
    // Even a huge model has only a few kinds of tensor.
    let mut of_kind = HashMap::default();
    let tensors = listing.entries.iter().map(|entry| &entry.tensor);
    let descriptions: Vec<Rc<[String; 3]>> = tensors
        .map(|it| of_kind.entry(kind(it)).or_insert_with(|| Rc::new(describe(it))).clone())
        .collect();
    let cells = listing.rows().zip(&descriptions).map(|(row, description)| {
        let tensor = &row.entry.tensor;
        let [dtype, shape, size] = &**description;
        let values = |values: &[Scalar]| {
            let more = ((values.len() as u64) < tensor.element_count()).then(|| "…".to_owned());
            format!(
                "[{}]",
                listed(
                    values
                        .iter()
                        .map(|&value| Some(array::word(tensor.dtype(), value)))
                        .chain([more])
                )
            )
        };
        [
            Cow::from(if row.entry.name.is_empty() { "\"\"" } else { &row.entry.name }),
            dtype.into(),
            shape.into(),
            size.into(),
            if shows_files { files(&row).into() } else { Cow::default() },
            row.sha256.map_or("", |hash| hash.unwrap_or("?")).into(),
            row.values.map(|read| or_unknown(read.map(values))).unwrap_or_default().into(),
            row.tied_to.map(|first| format!("tied to {first}")).unwrap_or_default().into(),
        ]
    });
    let [plain, tensor, faint] = [style::PLAIN, style::TENSOR, style::FAINT].map(Column::Left);
    let columns = [
        plain,
        tensor,
        tensor,
        Column::Right(style::PLAIN),
        faint,
        faint,
        Column::Left(style::VALUE),
        faint,
    ];
    table::print_each(console, columns, cells)
}

fn kind(tensor: &Tensor) -> (DType, Option<&[u64]>) {
    (tensor.dtype(), tensor.has_shape().then(|| tensor.shape()))
}

/// The dtype, the shape and the size.
fn describe(tensor: &Tensor) -> [String; 3] {
    [
        tensor.dtype().to_string(),
        or_unknown(tensor.has_shape().then(|| format!("{:?}", tensor.shape()))),
        or_unknown((tensor.dtype() != DType::Unknown).then(|| size(tensor.byte_len()))),
    ]
}

fn or_unknown(text: Option<String>) -> String {
    text.unwrap_or_else(|| "?".to_owned())
}

fn files(row: &Row<'_>) -> String {
    let piece = |piece: &Piece| format!("{} ({})", piece.file, size(piece.bytes));
    match &row.pieces[..] {
        [] => row.file.unwrap_or_default().to_owned(),
        [only] => only.file.clone(),
        [first, _, _, _, .., last] => {
            format!("{} files: {}, …, {}", row.pieces.len(), piece(first), piece(last))
        }
        few => listed(few.iter().map(|one| Some(piece(one)))),
    }
}
