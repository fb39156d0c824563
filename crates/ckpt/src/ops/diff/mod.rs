//! Comparing two checkpoints, whatever their formats, dtypes and layouts.

mod candidates;
mod groups;
mod metadata;
mod namings;
mod pairs;
mod settings;
mod transpose;

use ckpt_numeric::Difference;
use serde::Serialize;

pub use self::candidates::Candidate;
pub use self::groups::GroupChange;
pub use self::metadata::ValueChange;
use self::namings::Side;
use self::pairs::Pairs;
pub use self::transpose::Transpose;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Note, Result};
use crate::layout::{Checkpoint, Scope, Tensors};
use crate::model::{Entry, Patterns, Tensor, serialize_float};
use crate::ops::stats::Grouping;
use crate::text::{count, natural_order};
use crate::transform::rename::Rename;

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
    /// Rules that put the axes of one side in the order of the other.
    pub transposes: Vec<Transpose>,
    /// Values count as the same if `|a - b| <= atol + rtol * |a|`. With either set, dtypes may differ.
    pub atol: f64,
    /// See `atol`.
    pub rtol: f64,
    /// Compare names, shapes and dtypes, and read no tensor.
    pub structure_only: bool,
    /// Leave out plain values and configs.
    pub skip_metadata: bool,
    /// Also sum the differences up in groups.
    pub group_by: Option<Grouping>,
    /// Also name the tensors whose values are the same.
    pub list_same: bool,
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
    /// If they were asked for, the tensors whose values are the same, whatever their dtypes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unchanged: Option<Vec<String>>,
    /// The groups, if any were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupChange>,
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
            share_changed: values.map(share_changed),
            non_finite: values.map(Difference::non_finite),
        }
    }

    fn badness(&self) -> (bool, bool, f64) {
        (self.a.shape() != self.b.shape(), self.non_finite > Some(0), self.rel_l2.unwrap_or(0.0))
    }
}

/// A tensor of both sides.
struct Compared<'a> {
    pair: [&'a Entry; 2],
    /// Absent if the shapes differ, or if no values were to be read.
    values: Option<Difference>,
    is_changed: bool,
}

impl Compared<'_> {
    fn is_recast(&self) -> bool {
        self.pair[0].tensor.dtype() != self.pair[1].tensor.dtype()
    }

    fn has_the_same_values(&self) -> bool {
        self.values.map_or(!self.is_changed, |values| values.beyond() == 0)
    }
}

fn share_changed(values: &Difference) -> f64 {
    values.beyond() as f64 / values.count().max(1) as f64
}

/// The comparison of all their values together, if any were compared.
fn total<'a>(compared: impl Iterator<Item = &'a Compared<'a>>) -> Option<Difference> {
    let mut total = Difference::default();
    compared.filter_map(|one| one.values.as_ref()).for_each(|values| total.merge(values));
    (total.count() > 0).then_some(total)
}

fn sorted_names<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<String> {
    let mut names = Vec::from_iter(entries.into_iter().map(|entry| entry.name.clone()));
    names.sort_by(|a, b| natural_order(a, b));
    names
}

impl Checkpoint {
    /// Compares this checkpoint, as A, with `other`, as B.
    pub fn diff(&self, other: &Self, options: &DiffOptions, engine: &Engine) -> Result<Diff> {
        let mut notes = Vec::new();
        let mut errors = [self.problems(), other.problems()].concat();
        let mut sides = sides([self, other], options, &mut notes)?;
        namings::reconcile(&mut sides, options.scope.view, &mut notes);
        let entries = sides.each_ref().map(|side| &side.entries[..]);
        let mut pairs = Pairs::of(entries, &options.renames, &mut notes);
        errors.extend(pairs.keep(&options.include)?);
        notes.extend(pairs.prefix_note());

        let both = transpose::apply(&pairs.both, &options.transposes, &mut notes);
        let both = Vec::from_iter(both.iter().map(<[_; 2]>::each_ref));
        let (compared, uncompared) = compare(&both, options, engine, &mut errors)?;
        let (changed, same): (Vec<_>, Vec<_>) = compared.iter().partition(|one| one.is_changed);
        if let recast @ 1.. = same.iter().filter(|one| one.is_recast()).count() {
            let tensors = count(recast, "tensor");
            notes
                .push(Note::new(format!("{tensors} of another dtype, which the tolerance allows")));
        }
        let mut changed: Vec<TensorChange> =
            changed.iter().map(|one| TensorChange::new(one.pair, one.values.as_ref())).collect();
        changed.sort_by(|a, b| {
            b.badness()
                .partial_cmp(&a.badness())
                .unwrap_or(std::cmp::Ordering::Equal)
                .then_with(|| natural_order(&a.name, &b.name))
        });

        let has_metadata =
            !options.skip_metadata && options.include.is_empty() && options.scope.root.is_none();
        let metadata =
            if has_metadata { metadata::changes(&sides, options, &mut notes) } else { Vec::new() };
        let [only_a, only_b] = pairs.only.map(sorted_names);
        let equal = only_a.is_empty()
            && only_b.is_empty()
            && changed.is_empty()
            && metadata.is_empty()
            && errors.is_empty();
        let unchanged = compared.iter().filter(|one| one.has_the_same_values());
        Ok(Diff {
            equal,
            only_a,
            only_b,
            changed,
            same: same.len(),
            unchanged: options.list_same.then(|| sorted_names(unchanged.map(|one| one.pair[0]))),
            groups: options.group_by.map(|by| groups::sum(&compared, by)).unwrap_or_default(),
            rel_l2: total(compared.iter()).map(|total| total.rel_l2()),
            uncompared,
            metadata,
            notes,
            errors,
        })
    }
}

fn sides<'a>(
    checkpoints: [&'a Checkpoint; 2],
    options: &DiffOptions,
    notes: &mut Vec<Note>,
) -> Result<[Side<'a>; 2]> {
    let found = checkpoints.map(|checkpoint| checkpoint.tensors(options.scope.clone()));
    let has_root = options.scope.root.is_some() && found.iter().any(Result::is_ok);
    let mut side = |checkpoint: &'a Checkpoint, found: Result<Tensors>, label: &str| {
        let Tensors { entries, notes: mut own } = match found {
            // An export is all that `ema` was in its source.
            Err(error) if has_root && error.kind() == ErrorKind::UnknownKey => {
                notes.push(Note::new(format!("{label} has no such root, and is taken whole")));
                checkpoint.tensors(Scope { root: None, ..options.scope.clone() })?
            }
            found => found?,
        };
        if !options.structure_only {
            own.extend(checkpoint.quantization_note(&entries, &options.scope));
        }
        notes.extend(checkpoint.notes().into_iter().chain(own).map(|note| note.about(label)));
        Ok::<_, Error>(Side::new(checkpoint, entries))
    };
    let [a, b] = found;
    let sides = [side(checkpoints[0], a, "A")?, side(checkpoints[1], b, "B")?];
    let [a, b] = checkpoints.map(|it| it.files().first().map(|file| file.location.canonical()));
    if a == b {
        notes.push(Note::warning("A and B are the same files"));
    }
    Ok(sides)
}

/// Returns the pairs that could be compared, and the names of the others.
fn compare<'a>(
    pairs: &[[&'a Entry; 2]],
    options: &DiffOptions,
    engine: &Engine,
    errors: &mut Vec<Error>,
) -> Result<(Vec<Compared<'a>>, Vec<String>)> {
    let is_described = |pair: &[&Entry; 2]| pair.iter().all(|entry| entry.tensor.has_shape());
    let (described, unknown): (Vec<_>, Vec<_>) = pairs.iter().copied().partition(is_described);
    errors.extend(unknown.iter().flatten().filter_map(|entry| entry.fault()));
    let mut uncompared: Vec<String> = unknown.iter().map(|[a, _]| a.name.clone()).collect();
    let (alike, reshaped): (Vec<_>, Vec<_>) =
        described.into_iter().partition(|[a, b]| a.tensor.shape() == b.tensor.shape());
    let mut compared: Vec<Compared<'_>> = reshaped
        .into_iter()
        .map(|pair| Compared { pair, values: None, is_changed: true })
        .collect();

    let add = |_, sum: &mut Difference, [a, b]: [(_, &[u8]); 2]| {
        sum.add(a, b, options.atol, options.rtol)
    };
    let read: &[_] = if options.structure_only { &[] } else { &alike };
    let mut values = engine.fold("comparing", read, add, Difference::merge)?.into_iter();
    let is_tolerant = options.atol + options.rtol > 0.0;
    for pair in alike {
        match values.next().transpose() {
            Err(error) => {
                uncompared.push(pair[0].name.clone());
                errors.push(error);
            }
            Ok(values) => {
                let mut one = Compared { pair, values, is_changed: false };
                one.is_changed = !one.has_the_same_values() || one.is_recast() && !is_tolerant;
                compared.push(one);
            }
        }
    }
    Ok((compared, uncompared))
}
