//! Several models as one, by a recipe.

mod fields;
mod lexicon;
mod lineups;
mod method;
mod parameters;
mod recipe;
mod template;
mod tokens;

use std::sync::Arc;

use ckpt_numeric::combine::Dice;
use ckpt_numeric::{Class, DType};
use foldhash::HashMap;
use indexmap::IndexSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::lineups::{Lineup, Lineups};
pub use self::method::{BaseUse, MergeMethod};
use self::parameters::TensorParameters;
pub use self::recipe::MergeRecipe;
use self::tokens::Alignment;
use super::members::Members;
use super::{Export, ExportSource, Fingerprint, Item, Origin};
use crate::arch::names;
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::layout::Checkpoint;
use crate::model::Tensor;
use crate::text::{count, some_of};
use crate::transform::combine::{Combination, Crew, combined};
use crate::wording::{Setting, text};

pub struct Merge {
    pub recipe: MergeRecipe,
    /// One for each of the recipe's models.
    pub members: Members,
    pub seed: u64,
    pub record: String,
    /// What was chosen in making the recipe.
    pub notes: Vec<Note>,
}

impl Origin for Merge {
    fn lead(&self) -> &Checkpoint {
        self.members.lead()
    }

    fn others(&self) -> Vec<&Checkpoint> {
        self.members.others()
    }

    fn read(&self, source: &ExportSource<'_>, engine: &Engine) -> Result<Export> {
        let Self { recipe, members, .. } = self;
        let is_reshaped =
            recipe.has_slices() || recipe.tokens.is_some() || recipe.chat_template.is_some();
        if is_reshaped && members.stay_in_a_gguf(source) {
            return Err(Error::unsupported(
                "a GGUF's keys do not follow a recipe's slices, tokenizer or template",
            )
            .with_help(text!("write a folder with {}, and convert that", Setting::As.to("hf"))));
        }
        // A recipe's filters and layers are in the terms of Hugging Face's names and config.
        let has_filters = recipe.all_parameters().any(|it| it.filters().next().is_some());
        let translates =
            source.translates || (is_reshaped || has_filters) && !members.stay_in_a_gguf(source);
        // As it is saved, a model has no tied head, which would come from another slice than its embedding.
        let as_saved = recipe.slices.len() > 1;
        let exports = members.read(&ExportSource { translates, ..*source }, as_saved, engine)?;
        let mut export = members.blank(&exports);
        export.notes.extend(self.notes.iter().cloned());
        members.require_like_settings(&mut export, &exports, recipe.has_slices())?;

        let lineups = Lineups::new(recipe, members, &exports)?;
        if recipe.has_slices()
            && let Some(config) = &mut export.models[0].config
        {
            lineups.follow(config)?;
        }
        let alignment = Alignment::of(recipe, members, &exports, &mut export)?;
        if let Some(choice) = &recipe.chat_template {
            template::set(choice, &exports, &mut export.models[0].side_files)?;
        }
        let mut merging = Merging {
            merge: self,
            main: &exports[members.main].items,
            alignment,
            engine,
            crew: Crew::new(engine),
            copied: Vec::new(),
        };
        let lineups = Vec::from_iter(lineups.all());
        export.items = merging.items(&lineups);
        export.notes.extend(merging.notes(&export));
        Ok(export)
    }

    fn record(&self) -> Option<&str> {
        Some(&self.record)
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.fact("the way that the models are merged", &self.record);
        self.members.fingerprint(fingerprint)
    }
}

struct Merging<'a> {
    merge: &'a Merge,
    /// The tensors of the model whose config the result has.
    main: &'a [Item],
    alignment: Option<Alignment>,
    engine: &'a Engine,
    crew: Arc<Crew>,
    /// The tensors that are not floats, and so are the last model's.
    copied: Vec<String>,
}

impl Merging<'_> {
    fn items(&mut self, lineups: &[(String, Lineup<'_>)]) -> Vec<Item> {
        // Of two names for one tensor, the embedding's decides the parameters.
        let mut order = Vec::from_iter(0..lineups.len());
        order.sort_by_key(|&at| names::is_head(&lineups[at].0));
        let mut made = HashMap::<(Option<u64>, Vec<Option<usize>>), Item>::default();
        let mut items = vec![None; lineups.len()];
        for at in order {
            let (name, lineup) = &lineups[at];
            let Some(first) = lineup.items.iter().flatten().next() else { continue };
            let inputs = lineup.items.iter().map(|item| item.map(|it| it.entry.tensor.identity()));
            // A layer that a recipe repeats is no tie.
            let layer = if self.merge.recipe.has_slices() { lineup.layer } else { None };
            let item = made.entry((layer, inputs.collect())).or_insert_with(|| {
                self.item(name, lineup).unwrap_or_else(|reason| first.refused(name, reason))
            });
            items[at] = Some(Item { entry: item.entry.renamed(name), ..item.clone() });
        }
        items.into_iter().flatten().collect()
    }

    fn item(&mut self, name: &str, lineup: &Lineup<'_>) -> Result<Item> {
        let Merge { recipe, members, seed, .. } = self.merge;
        let slice = &recipe.slices[lineup.slice];
        let models = Vec::from_iter(slice.ingredients.iter().map(|ingredient| ingredient.model));
        let items = members.paired(&models, &lineup.items)?;
        let lookup = TensorParameters {
            tensor: name,
            depth: lineup.depth,
            shared: [&slice.parameters, &recipe.parameters],
            own: slice
                .ingredients
                .iter()
                .skip(slice.has_base.into())
                .map(|ingredient| &ingredient.parameters)
                .collect(),
            has_base: slice.has_base,
        };
        let dice =
            |model: usize| Dice(xxh3_64_with_seed(format!("{model} {name}").as_bytes(), *seed));
        let formula = recipe.method.formula(&lookup, &dice)?;

        let last = items[items.len() - 1];
        let mut item = last.with_entry(last.entry.renamed(name));
        let alignment = self.alignment.as_ref().filter(|it| it.applies_to(&last.entry));
        // That model may have no part in this slice, and its config must fit all the same.
        if recipe.has_slices()
            && lineup.layer.is_none()
            && alignment.is_none()
            && let Some(own) = self.main.iter().find(|it| it.entry.name == name)
        {
            let both = [own.entry.tensor.clone(), last.entry.tensor.clone()];
            self.require_alike(name, &[members.main, models[models.len() - 1]], &both)?;
        }
        if matches!(&formula, Combination::Sum(factors) if factors[..] == [1.0])
            && alignment.is_none()
        {
            item.entry.tensor = last.entry.tensor.untied()?;
            return Ok(item);
        }
        for (input, &model) in items.iter().zip(&models) {
            input.require_unquantized().map_err(|error| error.in_file(members.name(model)))?;
        }
        let inputs = match alignment {
            Some(alignment) => alignment.aligned(name, &models, &self.crew)?,
            None => Vec::from_iter(items.iter().map(|item| item.entry.tensor.clone())),
        };
        self.require_alike(name, &models, &inputs)?;
        if !is_float(&inputs[0]) {
            self.copied.push(name.to_owned());
            return Ok(item);
        }
        let dtypes = items.iter().map(|item| item.entry.tensor.dtype());
        let dtype = if members.is_cast_later { None } else { dtypes.reduce(holding_both) };
        let overflows = item.overflows.clone();
        let merged = combined(inputs, formula, dtype.unwrap_or(DType::F32), overflows, &self.crew)?;
        item.entry.tensor = match alignment {
            Some(alignment) => alignment.padded(&merged, self.engine)?,
            None => merged,
        };
        Ok(item)
    }

    fn require_alike(&self, name: &str, models: &[usize], inputs: &[Tensor]) -> Result<()> {
        let first = &inputs[0];
        let is_unlike =
            |it: &Tensor| it.shape() != first.shape() || is_float(it) != is_float(first);
        let Some(at) = inputs.iter().position(is_unlike) else { return Ok(()) };
        let [ours, theirs] = [0, at].map(|at| self.merge.members.name(models[at]));
        let error =
            Error::invalid(format!("it is {first} in {ours}, and {} in {theirs}", inputs[at]));
        Err(error.with_help(match names::is_token_embedding(name) || names::is_head(name) {
            true => {
                "a recipe with `tokenizer_source: union` lines up vocabularies that differ".into()
            }
            false => text!(
                "only models of one shape are merged; {} leaves a tensor out",
                Setting::Exclude
            ),
        }))
    }

    fn notes(&self, export: &Export) -> Vec<Note> {
        let Merge { recipe, members, .. } = self.merge;
        let mut notes = Vec::new();
        if !self.copied.is_empty() {
            notes.push(Note::new(format!(
                "took {} of integers or truth values from the last model: {}",
                count(self.copied.len(), "tensor"),
                some_of(&self.copied, 3)
            )));
        }
        let has_doubles = export.items.iter().any(|item| item.entry.tensor.dtype() == DType::F64);
        if has_doubles && recipe.method != MergeMethod::Passthrough {
            notes.push(Note::warning("its F64 tensors are merged with the precision of F32"));
        }
        if export.models[0].is_an_adapter() && members.all.len() > 1 {
            notes.push(Note::warning(
                "the adapters' factors are merged, and not their products, which is right only for saves of one run; a recipe merges models that are given as base+adapter",
            ));
        }
        let idle =
            recipe.all_parameters().flat_map(|it| it.names()).filter(|it| !recipe.method.takes(it));
        if let idle @ [_, ..] = &Vec::from_iter(idle.collect::<IndexSet<_>>())[..] {
            notes.push(Note::new(format!(
                "{} has no use for {}",
                recipe.method.name(),
                idle.join(", ")
            )));
        }
        let ingredients = recipe.slices.iter().flat_map(|slice| &slice.ingredients);
        let misplaced = ingredients
            .flat_map(|ingredient| ingredient.parameters.names())
            .filter(|name| recipe.method.takes(name) && !MergeMethod::is_for_each_model(name));
        for name in misplaced.collect::<IndexSet<_>>() {
            notes.push(Note::warning(format!(
                "{name} is for all models at once, so a model's own is passed over, as in mergekit"
            )));
        }
        if recipe.has_seed && recipe.method.is_random() {
            notes.push(Note::new(format!(
                "the recipe's random_seed is passed over, as in mergekit, and the seed is {}",
                self.merge.seed
            )));
        }
        for filter in recipe.all_parameters().flat_map(|it| it.filters()).collect::<IndexSet<_>>() {
            if !export.items.iter().any(|item| item.entry.name.contains(filter)) {
                notes
                    .push(Note::warning(format!("the recipe's filter {filter} matches no tensor")));
            }
        }
        notes
    }
}

fn is_float(tensor: &Tensor) -> bool {
    tensor.dtype().class() == Class::Float
}

fn holding_both(a: DType, b: DType) -> DType {
    match (a, b) {
        _ if a == b => a,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    }
}
