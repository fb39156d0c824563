//! Comparing two checkpoints, whatever their formats, dtypes and layouts.

mod metadata;
mod pairs;

use ckpt_numeric::Difference;
use serde::Serialize;

pub use self::metadata::ValueChange;
use self::pairs::Pairs;
use crate::arch::llama_cpp;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::layout::{Checkpoint, Scope, Tensors};
use crate::model::{Entry, Patterns, Tensor, serialize_float};
use crate::text::{count, natural_order};
use crate::transform::rename::Rename;
use crate::wording::{Setting, text};

/// What to compare, and how closely.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DiffOptions {
    /// The view or subtree of both.
    pub scope: Scope,
    /// Compare only the tensors that these match, and no metadata.
    pub include: Patterns,
    /// Rules that make the names of one side those of the other.
    pub renames: Vec<Rename>,
    /// Values count as the same if `|a - b| <= atol + rtol * |a|`. With either set, dtypes may differ.
    pub atol: f64,
    /// See `atol`.
    pub rtol: f64,
    /// Compare names, shapes and dtypes, and read no tensor.
    pub structure_only: bool,
    /// Leave out plain values and configs.
    pub skip_metadata: bool,
}

/// How two checkpoints differ.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// Whether everything could be compared, and nothing differs.
    pub equal: bool,
    /// The tensors that only the first has.
    pub only_a: Vec<String>,
    /// The tensors that only the second has.
    pub only_b: Vec<String>,
    /// The tensors that differ, the worst first.
    pub changed: Vec<TensorChange>,
    /// How many do not.
    pub same: usize,
    /// `‖a - b‖ / ‖a‖` over all the tensors whose values were compared, if any were.
    #[serde(serialize_with = "serialize_float")]
    pub rel_l2: Option<f64>,
    /// The tensors of both whose values could not be read.
    pub uncompared: Vec<String>,
    /// The plain values that differ.
    pub metadata: Vec<ValueChange>,
    /// What was inferred, translated or left out.
    pub notes: Vec<Note>,
    /// Why some tensors could not be compared, and the patterns that match nothing.
    #[serde(skip)]
    pub errors: Vec<Error>,
}

/// A tensor that differs. The figures are `None` if the shapes do, or if no values were read.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorChange {
    /// Its name in the first checkpoint.
    pub name: String,
    /// Its name in the second, if that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_b: Option<String>,
    /// The tensor in the first.
    pub a: Tensor,
    /// The tensor in the second.
    pub b: Tensor,
    /// The greatest `|a - b|`. This and the next two are of the places where both are finite.
    #[serde(serialize_with = "serialize_float")]
    pub max_abs: Option<f64>,
    /// `‖a - b‖ / ‖a‖`.
    #[serde(serialize_with = "serialize_float")]
    pub rel_l2: Option<f64>,
    /// The cosine of the angle between them, unless one is all zero.
    pub cosine: Option<f64>,
    /// The share of values that differ by more than the tolerance, from 0 to 1.
    pub share_changed: Option<f64>,
    /// How many values are NaN or infinite on one side, and something else on the other.
    pub non_finite: Option<u64>,
}

impl TensorChange {
    fn new([a, b]: [&Entry; 2], values: Option<&Difference>) -> Self {
        Self {
            name: a.name.clone(),
            name_b: (a.name != b.name).then(|| b.name.clone()),
            a: a.tensor.clone(),
            b: b.tensor.clone(),
            max_abs: values.map(Difference::max_abs),
            rel_l2: values.map(Difference::rel_l2),
            cosine: values.and_then(Difference::cosine),
            share_changed: values
                .map(|values| values.beyond() as f64 / values.count().max(1) as f64),
            non_finite: values.map(Difference::non_finite),
        }
    }

    fn badness(&self) -> (bool, bool, f64) {
        (self.a.shape() != self.b.shape(), self.non_finite > Some(0), self.rel_l2.unwrap_or(0.0))
    }
}

impl Checkpoint {
    /// Compares this checkpoint, as A, with `other`, as B.
    pub fn diff(&self, other: &Self, options: &DiffOptions, engine: &Engine) -> Result<Diff> {
        let sides = [self, other];
        let (mut notes, mut errors) = (Vec::new(), [self.problems(), other.problems()].concat());
        let found = sides.map(|side| side.tensors(options.scope.clone()));
        let has_root = options.scope.root.is_some() && found.iter().any(Result::is_ok);
        let mut tensors = |side: &Self, found: Result<Tensors>, label: &str| {
            let Tensors { entries, notes: own } = match found {
                // An export is all that `ema` was in its source.
                Err(error) if has_root && error.kind() == ErrorKind::UnknownKey => {
                    notes.push(Note::new(format!("{label} has no such root, and is taken whole")));
                    side.tensors(Scope { root: None, ..options.scope.clone() })?
                }
                found => found?,
            };
            let all = side.notes().into_iter().chain(own).chain(
                side.quantization_note(&entries, &options.scope)
                    .filter(|_| !options.structure_only),
            );
            notes.extend(all.map(|note| note.about(label)));
            Ok::<_, Error>(entries)
        };
        let [a, b] = found;
        let mut entries = [tensors(self, a, "A")?, tensors(other, b, "B")?];
        let [a, b] = sides.map(|side| side.files().first().map(|file| file.location.canonical()));
        notes.extend((a == b).then(|| Note::warning("A and B are the same files")));
        notes.extend(translate(sides, &mut entries));
        let mut pairs = Pairs::of(&entries, &options.renames, &mut notes);
        errors.extend(pairs.keep(&options.include)?);
        notes.extend(pairs.prefix_note());

        let is_described = |pair: &[&Entry; 2]| pair.iter().all(|entry| entry.tensor.has_shape());
        let (described, unknown): (Vec<_>, Vec<_>) =
            pairs.both.iter().copied().partition(is_described);
        errors.extend(unknown.iter().flatten().filter_map(|entry| entry.fault()));
        let mut uncompared: Vec<String> = unknown.iter().map(|[a, _]| a.name.clone()).collect();
        let (alike, reshaped): (Vec<_>, Vec<_>) =
            described.into_iter().partition(|[a, b]| a.tensor.shape() == b.tensor.shape());
        let mut changed: Vec<TensorChange> =
            reshaped.into_iter().map(|pair| TensorChange::new(pair, None)).collect();
        let add = |_, sum: &mut Difference, [a, b]: [(_, &[u8]); 2]| {
            sum.add(a, b, options.atol, options.rtol)
        };
        let mut values = engine
            .fold(
                "comparing",
                if options.structure_only { &[] } else { &alike },
                add,
                Difference::merge,
            )?
            .into_iter();
        let mut total = Difference::default();
        values.as_slice().iter().flatten().for_each(|one| total.merge(one));
        let rel_l2 = (total.count() > 0).then(|| total.rel_l2());
        let (is_tolerant, mut same, mut recast) = (options.atol + options.rtol > 0.0, 0, 0);
        for pair @ [a, b] in alike {
            let is_recast = a.tensor.dtype() != b.tensor.dtype();
            match values.next().transpose() {
                Err(error) => {
                    uncompared.push(a.name.clone());
                    errors.push(error);
                }
                Ok(values)
                    if is_recast && !is_tolerant
                        || values.is_some_and(|values| values.beyond() > 0) =>
                {
                    changed.push(TensorChange::new(pair, values.as_ref()))
                }
                Ok(_) => (same, recast) = (same + 1, recast + usize::from(is_recast)),
            }
        }
        notes.extend((recast > 0).then(|| {
            Note::new(format!(
                "{} of another dtype, which the tolerance allows",
                count(recast, "tensor")
            ))
        }));
        changed.sort_by(|a, b| {
            b.badness()
                .partial_cmp(&a.badness())
                .unwrap_or(std::cmp::Ordering::Equal)
                .then_with(|| natural_order(&a.name, &b.name))
        });

        let has_metadata =
            !options.skip_metadata && options.include.is_empty() && options.scope.root.is_none();
        let metadata = if has_metadata {
            metadata::changes(sides, &entries, options, &mut notes)
        } else {
            Vec::new()
        };
        let [only_a, only_b] = pairs.only.map(|entries| {
            let mut names: Vec<String> = entries.iter().map(|entry| entry.name.clone()).collect();
            names.sort_by(|a, b| natural_order(a, b));
            names
        });
        let equal = only_a.is_empty()
            && only_b.is_empty()
            && changed.is_empty()
            && metadata.is_empty()
            && errors.is_empty();
        Ok(Diff {
            equal,
            only_a,
            only_b,
            changed,
            same,
            rel_l2,
            uncompared,
            metadata,
            notes,
            errors,
        })
    }
}

/// If one side is a llama.cpp model and the other has other names, gives it those.
fn translate(sides: [&Checkpoint; 2], entries: &mut [Vec<Entry>; 2]) -> Option<Note> {
    let is_the_only = |at: usize| {
        llama_cpp::is_naming_of(&entries[at]) && !llama_cpp::is_naming_of(&entries[1 - at])
    };
    let at = (0..2).find(|&at| is_the_only(at))?;
    let keys = sides[at].files().first()?.root();
    keys.child(llama_cpp::ARCHITECTURE)?;
    Some(match llama_cpp::as_hugging_face(&entries[at], keys, &entries[1 - at]) {
        Ok(translated) => {
            entries[at] = translated;
            Note::new(
                "the GGUF's tensors are compared under Hugging Face's names, and in its order of rows and experts, less any table of RoPE factors",
            )
        }
        Err(error) => {
            Note::warning(text!("{}; {} can pair tensors up", error.text(), Setting::Rename))
        }
    })
}
