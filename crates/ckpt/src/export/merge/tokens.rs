//! Models whose tokenizers differ: which row of each stands for each token of the result.

use std::sync::Arc;

use ckpt_numeric::DType;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::lexicon::{Lexicon, require_like_tokens};
use super::recipe::{EmbeddingSource, MergeRecipe, TokenizerChoice};
use crate::arch::file_names::GENERATION;
use crate::arch::tokenizer;
use crate::arch::vocabulary::Vocabulary;
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::export::members::Members;
use crate::export::{Export, Model};
use crate::model::{Entry, Tensor, Value};
use crate::text::some_of;
use crate::transform::combine::{Combination, Crew, combined};
use crate::transform::elementwise::cast;
use crate::transform::rows;

/// A model's index, and a row of its embedding.
type EmbeddingRow = (usize, u64);

pub struct Alignment {
    /// For each model, and each token of the result, its row for that token.
    own: Vec<Vec<Option<u64>>>,
    /// The tokens whose rows the recipe gives: from where, or else zeros, and whether for all models.
    given: HashMap<usize, (Option<EmbeddingRow>, bool)>,
    base: Option<usize>,
    /// Each model's tensors that have a row for each token.
    tensors: Vec<HashMap<String, Tensor>>,
    /// How many rows the result has, with its padding.
    rows: u64,
}

impl Alignment {
    /// Gives `export` the tokenizer that the recipe asks for. If it asks for none, the models' must agree.
    pub fn of(
        recipe: &MergeRecipe,
        members: &Members,
        exports: &[Export],
        export: &mut Export,
    ) -> Result<Option<Self>> {
        let Some(tokens) = &recipe.tokens else {
            return require_like_tokens(members, export, exports).map(|()| None);
        };
        let mut lexicons = Vec::new();
        let mut vocabularies = Vec::new();
        for (at, other) in exports.iter().enumerate() {
            let Model { config, side_files, .. } = &other.models[0];
            let files =
                if side_files.has_tokenizer() { side_files } else { &export.models[0].side_files };
            lexicons.push(Lexicon::of(files)?);
            let vocabulary = Vocabulary::of(config.as_ref(), &other.entries());
            vocabularies.push(vocabulary.map_err(|error| error.in_file(members.name(at)))?);
        }
        let chosen = tokens.source.unwrap_or(members.main);
        for (at, lexicon) in lexicons.iter().enumerate() {
            if lexicon.is_of_another_unlisted_kind(&lexicons[chosen]) {
                let error = Error::unsupported(
                    "its tokenizer.model differs, and no tokenizer.json lists the tokens",
                );
                return Err(error.in_file(members.name(at)));
            }
        }
        let Export { models, notes, .. } = export;
        let model = &mut models[0];
        if chosen != members.main {
            take_tokenizer(model, &exports[chosen].models[0]);
        }
        let mut lexicon = lexicons[chosen].clone();
        let size = lexicon.size(vocabularies[chosen].rows);
        let added = additions(tokens, &lexicon, &lexicons, members)?;
        let size = size + added.len() as u64;
        if !added.is_empty() {
            notes.push(Note::new(format!(
                "the tokenizer gains {}",
                some_of(added.iter().map(|it| &it.0), 5)
            )));
            lexicon.add(size - added.len() as u64, added, &mut model.side_files)?;
        }
        if size > 1 << 23 {
            return Err(Error::unsupported(format!("its tokens' ids go up to {size}"))
                .in_file(members.name(chosen)));
        }

        let rows_in = |at: usize| {
            let row = |id: u64| {
                lexicons[at].id_for(&lexicon, id).filter(|row| *row < vocabularies[at].rows)
            };
            Vec::from_iter((0..size).map(row))
        };
        let mut given = HashMap::default();
        for token in &tokens.special {
            let (Some(id), Some(row)) = (lexicon.id(&token.text), &token.row) else { continue };
            let cell = match row {
                EmbeddingSource::Zero => None,
                EmbeddingSource::Named { model, token } => {
                    Some((*model, lexicons[*model].id(token)))
                }
                EmbeddingSource::Numbered { model, id } => Some((*model, Some(*id))),
            };
            let checked = |(model, row): (usize, Option<u64>)| {
                let error = || Error::invalid(format!("it has no row to give {}", token.text));
                let row = row.filter(|row| *row < vocabularies[model].rows);
                row.map(|row| (model, row)).ok_or_else(|| error().in_file(members.name(model)))
            };
            given.insert(id as usize, (cell.map(checked).transpose()?, token.is_forced));
        }
        let rows = size.next_multiple_of(tokens.pad_to_multiple_of.unwrap_or(1));
        let old = vocabularies[members.main].rows;
        if rows < old {
            notes.push(Note::new(format!(
                "the vocabulary has {rows} rows in place of {old}, since rows with no token are dropped; a recipe's tokenizer.pad_to_multiple_of adds some"
            )));
        }
        if let Some(config) = &mut model.config {
            notes.extend(vocabularies[members.main].follow(config, rows)?);
        }
        let tensors_of = |(export, vocabulary): (&Export, &Vocabulary)| {
            let has_rows = |entry: &Entry| {
                vocabulary.owns(&entry.name)
                    && entry.tensor.shape().first() == Some(&vocabulary.rows)
            };
            export.entries().into_iter().filter(has_rows).map(|it| (it.name, it.tensor)).collect()
        };
        Ok(Some(Self {
            own: (0..exports.len()).map(rows_in).collect(),
            given,
            base: recipe.base,
            tensors: exports.iter().zip(&vocabularies).map(tensors_of).collect(),
            rows,
        }))
    }

    pub fn applies_to(&self, entry: &Entry) -> bool {
        self.tensors.iter().any(|tensors| tensors.contains_key(&entry.name))
    }

    /// The tensor `name` of each of `models`, with the result's tokens. For a token that a model
    /// lacks, it gets the row that the recipe gives, or the base's, or the mean of those there are.
    pub fn aligned(&self, name: &str, models: &[usize], crew: &Arc<Crew>) -> Result<Vec<Tensor>> {
        let tensor = |model: usize| {
            let missing =
                || Error::invalid(format!("model {} has no row of it for each token", model + 1));
            self.tensors[model].get(name).ok_or_else(missing)
        };
        let shape_of =
            |rows: u64| Ok::<_, Error>([&[rows], &tensor(models[0])?.shape()[1..]].concat());
        let rows_from = |(model, row): EmbeddingRow, count: u64| {
            let rows = cast(&tensor(model)?.narrow(0, row, count)?, DType::F32)?;
            match rows.shape() == shape_of(count)? {
                true => Ok(rows),
                false => Err(Error::invalid(format!(
                    "it is both {} and {}",
                    tensor(models[0])?,
                    tensor(model)?
                ))),
            }
        };
        let piece = |cells: &[EmbeddingRow], count: u64| match cells {
            [] => rows::zeros(&shape_of(count)?),
            [only] => rows_from(*only, count),
            _ => {
                let inputs =
                    cells.iter().map(|cell| rows_from(*cell, count)).collect::<Result<_>>()?;
                let mean = Combination::Sum(vec![1.0 / cells.len() as f32; cells.len()]);
                combined(inputs, mean, DType::F32, Arc::default(), crew)
            }
        };
        let of_model = |&model: &usize| {
            let pieces =
                self.runs(model, models).into_iter().map(|(cells, count)| piece(&cells, count));
            let shape = shape_of(self.own[model].len() as u64)?;
            Tensor::chain(&pieces.collect::<Result<Vec<_>>>()?)?.cut(0, &shape)
        };
        models.iter().map(of_model).collect()
    }

    /// Runs of tokens whose rows follow each other: the first token's cells, and how many there are.
    fn runs(&self, model: usize, models: &[usize]) -> Vec<(Vec<EmbeddingRow>, u64)> {
        let mut runs: Vec<(Vec<EmbeddingRow>, u64)> = Vec::new();
        for id in 0..self.own[model].len() {
            let own = |model: usize| Some((model, self.own[model][id]?));
            let cells = match (self.given.get(&id), own(model)) {
                (Some((cell, true)), _) | (Some((cell, false)), None) => Vec::from_iter(*cell),
                (_, Some(cell)) => vec![cell],
                (None, None) => match self.base.and_then(own) {
                    Some(cell) => vec![cell],
                    None => models.iter().copied().filter_map(own).collect(),
                },
            };
            let goes_on = |(first, count): &&mut (Vec<EmbeddingRow>, u64)| {
                first.iter().map(|(model, row)| (*model, row + *count)).eq(cells.iter().copied())
            };
            match runs.last_mut().filter(goes_on) {
                Some((_, count)) => *count += 1,
                None => runs.push((cells, 1)),
            }
        }
        runs
    }

    pub fn padded(&self, merged: &Tensor, engine: &Engine) -> Result<Tensor> {
        rows::resized(merged, self.rows, &engine.alone())
    }
}

/// The tokens that `own` gains, each as a tokenizer lists it.
fn additions(
    tokens: &TokenizerChoice,
    own: &Lexicon,
    all: &[Lexicon],
    members: &Members,
) -> Result<Vec<(String, Option<Value>)>> {
    let mut added = IndexMap::<String, Option<Value>>::new();
    for (at, other) in all.iter().enumerate() {
        for text in other.beyond(own) {
            let is_wanted =
                tokens.source.is_none() || tokens.special.iter().any(|it| it.text == text);
            match other.as_added(text) {
                Some(listed) if is_wanted => {
                    added.entry(text.to_owned()).or_insert(Some(listed.clone()));
                }
                None if tokens.source.is_none() && own.is_listed() => {
                    return Err(Error::unsupported(format!(
                        "its tokenizer differs by more than added tokens, as in {text:?}"
                    ))
                    .in_file(members.name(at))
                    .with_help("name one model as the tokenizer's source, in place of union"));
                }
                _ => {}
            }
        }
    }
    for token in tokens.special.iter().filter(|token| own.id(&token.text).is_none()) {
        added.entry(token.text.clone()).or_default();
    }
    Ok(added.into_iter().collect())
}

/// The ids of the special tokens go with a tokenizer.
fn take_tokenizer(model: &mut Model, from: &Model) {
    if !from.side_files.has_tokenizer() {
        return;
    }
    let goes_with_it = |name: &str| tokenizer::is_file_of_one(name) || name == GENERATION;
    model.side_files.remove_where(goes_with_it);
    model.side_files.take(&from.side_files, goes_with_it);
    let (Some(ours), Some(theirs)) = (&mut model.config, &from.config) else { return };
    for name in ["bos_token_id", "eos_token_id", "pad_token_id"] {
        if ours.get_for_text(name).or(theirs.get_for_text(name)).is_some() {
            ours.set_for_text(name, theirs.get_for_text(name).cloned().unwrap_or(Value::None));
        }
    }
}
