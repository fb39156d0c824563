//! The tensors that llama.cpp asks for. It refuses a file that lacks one, or that has any other.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};
use serde::Deserialize;

use super::{ArchitectureRow, CONVERT_AGAIN, Demands, SIZES, Sizes, all_hold, lookup};
use crate::arch::fit::reason;
use crate::arch::formula::Formula;
use crate::arch::review::{Review, Topic, mending};
use crate::arch::{Misfit, Place};
use crate::error::{Error, Severity};
use crate::model::{Entry, key};
use crate::text::{count, some_of};

/// What any architecture takes beside a weight.
const SCALES: [&str; 4] = ["scale", "input_scale", "k_scale", "v_scale"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Wanted {
    name: String,
    /// Its axes' formulas, innermost first, with commas between.
    shape: String,
    when: Vec<String>,
    /// It is required only if this is absent or comes to 0.
    optional: Option<String>,
    /// The module of the same layer that takes its place.
    unless: Option<String>,
}

#[derive(Default)]
struct Shortcomings {
    missing: Vec<String>,
    misshapen: Vec<Misfit>,
    /// The names that llama.cpp may ask for.
    taken: HashSet<String>,
    /// Those of them whose shapes are known.
    certain: HashSet<String>,
}

impl Demands<'_> {
    pub(super) fn review_tensors(
        &self,
        row: &ArchitectureRow,
        entries: &[Entry],
        review: &mut Review,
    ) {
        let sizes = self.sizes(None);
        let mut fit = Shortcomings::of(row, &sizes, entries);
        let unsure = entries
            .iter()
            .filter(|it| fit.taken.contains(&it.name) && !fit.certain.contains(&it.name));
        let unsure: indexmap::IndexSet<String> =
            unsure.map(|entry| key::kind(&entry.name)).collect();
        let unsure: Vec<&String> =
            unsure.iter().filter(|name| !name.starts_with("rope_")).collect();
        review.checked.push(if unsure.is_empty() && row.is_complete {
            "tensors"
        } else {
            "the main tensors"
        });
        if !unsure.is_empty() || !row.is_complete {
            let names =
                if unsure.is_empty() { "the other tensors".to_owned() } else { some_of(unsure, 3) };
            review.leave_open(format!("{names}, for which ckpt does not know llama.cpp's rule"));
        }

        review.drop_absent_layers(&mut fit.missing, entries);
        if !fit.missing.is_empty() {
            let message = match fit.missing.len() {
                1 => "it is not there, and llama.cpp needs it",
                _ => "they are not there, and llama.cpp needs them",
            };
            let error = Error::invalid(message).at_key(&some_of(&fit.missing, 3));
            review.error(Topic::Missing, error.with_help(CONVERT_AGAIN));
        }
        if row.is_complete {
            self.extra(&fit, sizes["n_layer_all"], entries, review);
        }

        let fits = |size: &&str, value| {
            let sizes = self.sizes(Some((size, value)));
            let other = Shortcomings::of(row, &sizes, entries);
            let mut trial = Review::default();
            self.refusals(row, &sizes, &mut trial);
            other.misshapen.is_empty() && other.taken == fit.taken && trial.objections.is_empty()
        };
        let names = SIZES.iter().map(|row| row.0).chain(row.fields.keys().map(String::as_str));
        let candidates = names.filter_map(|size| Some((size, *sizes.get(size)?)));
        let mended = mending(&fit.misshapen, candidates, fits)
            .and_then(|(size, value)| Some((self.key_of(size)?, value)));
        let help = mended.map_or(CONVERT_AGAIN.to_owned(), |(key, value)| {
            format!(
                "{} makes the keys fit the tensors",
                self.file.set(&key, value, self.get(&key).is_none())
            )
        });
        review.misfits(&fit.misshapen, entries, Severity::Error, &help);
        self.narrow_vectors(entries, review);
    }

    fn extra(&self, fit: &Shortcomings, layers: u64, entries: &[Entry], review: &mut Review) {
        let is_a_scale = |name: &str| SCALES.iter().any(|end| key::ends_with(name, end));
        let names = entries.iter().map(|entry| &*entry.name);
        let extra = names.filter(|name| !fit.taken.contains(*name) && !is_a_scale(name));
        let layer_of = |name: &str| {
            Place::split(name).filter(|(stack, ..)| *stack == "blk").map(|(_, layer, _)| layer)
        };
        let (beyond, others): (Vec<&str>, Vec<&str>) =
            extra.partition(|name| layer_of(name) >= Some(layers));
        if let Some(last) = beyond.iter().filter_map(|name| layer_of(name)).max() {
            let key = self.spelled("*.block_count");
            let error = Error::invalid(format!(
                "it is {layers}, and llama.cpp refuses the tensors of further layers: {}",
                some_of(beyond, 2)
            ));
            let help =
                format!("{} has them loaded", self.file.set(&key, last.saturating_add(1), false));
            review.error(Topic::Extra, error.at_key(&key).with_help(help));
        }
        if let Some(first) = others.first() {
            let error = Error::invalid(format!(
                "llama.cpp refuses {} that a {} with these keys has no place for: {}",
                count(others.len(), "tensor"),
                self.architecture,
                some_of(&others, 3)
            ));
            let is_of_one_kind = others.iter().all(|name| key::kind(name) == key::kind(first));
            let command = self.file.delete(&if is_of_one_kind {
                key::kind(first)
            } else {
                "NAME".to_owned()
            });
            let help = format!(
                "a newer release may take them; if they are not needed, {command} drops them"
            );
            review.warning(Topic::Extra, error.with_help(help));
        }
    }

    /// ggml adds and multiplies by nothing but F32 on a CPU.
    fn narrow_vectors(&self, entries: &[Entry], review: &mut Review) {
        let is_narrow = |entry: &&Entry| {
            entry.tensor.shape().len() == 1
                && (entry.name.ends_with("_norm.weight") || entry.name.ends_with(".bias"))
                && !matches!(entry.tensor.dtype(), DType::F32 | DType::Unknown)
        };
        let narrow: Vec<&Entry> = entries.iter().filter(is_narrow).collect();
        if let Some(first) = narrow.first() {
            let error = Error::invalid(format!(
                "it is {}, and on a CPU llama.cpp takes norms and biases only as F32",
                first.tensor.dtype()
            ));
            let help = format!(
                "`ckpt convert {} OUT.gguf --dtype f16` gives each tensor a type that works",
                self.file
            );
            review.warning(
                Topic::Shape,
                error.at_key(&some_of(narrow.iter().map(|it| &it.name), 2)).with_help(help),
            );
        }
    }
}

impl Shortcomings {
    fn of(row: &ArchitectureRow, sizes: &Sizes<'_>, entries: &[Entry]) -> Self {
        let index: HashMap<&str, usize> =
            entries.iter().enumerate().map(|(at, entry)| (&*entry.name, at)).collect();
        let layers = sizes.get("n_layer_all").map_or(0, |all| (*all).min(super::MAX_LAYERS));
        let mut fit = Self::default();
        for wanted in &row.tensors {
            if wanted.when.iter().any(|condition| condition == "?") {
                let alike = entries.iter().filter(|entry| key::kind(&entry.name) == wanted.name);
                fit.taken.extend(alike.map(|entry| entry.name.clone()));
                continue;
            }
            for layer in 0..if wanted.name.contains('*') { layers } else { 1 } {
                let name = wanted.name.replace('*', &layer.to_string());
                let is_replaced =
                    |module: &String| index.contains_key(&*format!("blk.{layer}.{module}.weight"));
                let is_asked_for = all_hold(&wanted.when, sizes, layer);
                if is_asked_for == Some(false) || wanted.unless.iter().any(is_replaced) {
                    continue;
                }
                let is_required =
                    |flags: &String| Formula(flags).size(&lookup(sizes, layer)) == Some(0);
                match (index.get(&*name), is_asked_for) {
                    (Some(&at), Some(true)) => {
                        fit.misshapen.extend(wanted.misfit(at, &entries[at], sizes, layer));
                        fit.certain.insert(name.clone());
                    }
                    (None, Some(true))
                        if wanted.optional.iter().all(is_required)
                            && !fit.taken.contains(&name) =>
                    {
                        fit.missing.push(name.clone());
                    }
                    _ => {}
                }
                fit.taken.insert(name);
            }
        }
        fit
    }
}

impl Wanted {
    fn misfit(&self, at: usize, entry: &Entry, sizes: &Sizes<'_>, layer: u64) -> Option<Misfit> {
        let mut formulas: Vec<&str> = self.shape.split(',').collect();
        let mut found = entry.tensor.has_shape().then(|| entry.tensor.shape().to_vec())?;
        // To ggml, every further axis has the size 1.
        formulas.resize(formulas.len().max(found.len()), "1");
        found.splice(..0, vec![1; formulas.len() - found.len()]);
        formulas.reverse();
        let wanted: Vec<_> =
            formulas.iter().map(|axis| Formula(axis).size(&lookup(sizes, layer))).collect();
        let mut misfit = Misfit::between(at, &found, &wanted, "its shape is", "the keys imply")?;
        let (axis, stated) = (0..found.len())
            .find_map(|axis| Some((axis, wanted[axis].filter(|it| *it != found[axis])?)))?;
        let label = SIZES.iter().find(|row| row.0 == formulas[axis]).map(|row| row.2);
        if let Some(label) = label.or((formulas[axis] == "n_vocab").then_some("number of tokens")) {
            misfit.reason = reason(&entry.tensor, label, stated);
        }
        Some(misfit)
    }
}
