//! What to merge and how, in the terms of mergekit's YAML. Options are turned into the same.

use std::ops::Range;

use ckpt_numeric::{Class, DType};
use indexmap::IndexSet;

use super::fields::Fields;
use super::method::{BaseUse, MergeMethod};
use super::parameters::Parameters;
use crate::error::{Error, Result};
use crate::model::Value;

const KEYS: &[&str] = &[
    "merge_method",
    "models",
    "slices",
    "modules",
    "base_model",
    "parameters",
    "dtype",
    "out_dtype",
    "tokenizer",
    "tokenizer_source",
    "chat_template",
    "name",
    "random_seed",
];
const MAX_MODELS: usize = 1024;

pub struct MergeRecipe {
    pub method: MergeMethod,
    /// Every model that it names, once. The other fields have indices into it.
    pub models: IndexSet<Reference>,
    pub base: Option<usize>,
    pub(super) slices: Vec<LayerRange>,
    pub(super) parameters: Parameters,
    /// What the result is rounded to.
    pub dtype: Option<DType>,
    pub(super) tokens: Option<TokenizerChoice>,
    pub(super) chat_template: Option<String>,
    /// Whether it has `random_seed`, which many recipes do, and mergekit does not read.
    pub(super) has_seed: bool,
}

/// A model, as the recipe spells it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Reference {
    pub model: String,
    pub adapter: Option<String>,
}

/// A run of the output's layers, or all of a model.
pub(super) struct LayerRange {
    /// The base comes first, if there is one. To a mean it is only one more model.
    pub ingredients: Vec<Ingredient>,
    pub has_base: bool,
    pub parameters: Parameters,
}

/// What one model gives to a slice.
#[derive(Clone)]
pub(super) struct Ingredient {
    pub model: usize,
    pub layers: Option<Range<u64>>,
    pub parameters: Parameters,
}

/// Which tokenizer the output has.
pub(super) struct TokenizerChoice {
    /// The model whose it is, or `None` for all the models' tokens.
    pub source: Option<usize>,
    pub special: Vec<RecipeToken>,
    pub pad_to_multiple_of: Option<u64>,
}

pub(super) struct RecipeToken {
    pub text: String,
    pub row: Option<EmbeddingSource>,
    /// Whether the row also takes the place of one that a model has.
    pub is_forced: bool,
}

/// Where a token's embedding comes from.
pub(super) enum EmbeddingSource {
    Zero,
    Named { model: usize, token: String },
    Numbered { model: usize, id: u64 },
}

impl MergeRecipe {
    pub fn parse(root: &Value) -> Result<Self> {
        let fields = Fields::of(root, "", KEYS)?;
        fields.required("merge_method")?;
        let dtype = |name: &str| {
            let Some(text) = fields.text(name)? else { return Ok(None) };
            let dtype = DType::parse(text).filter(|dtype| dtype.class() == Class::Float);
            dtype.map(Some).ok_or_else(|| fields.refuse(name, &format!("{text} is no float type")))
        };
        let mut recipe = Self {
            method: fields.text("merge_method")?.unwrap_or_default().parse()?,
            models: IndexSet::new(),
            base: None,
            slices: Vec::new(),
            parameters: Parameters::parse(fields.get("parameters"), "parameters")?,
            dtype: dtype("out_dtype")?.or(dtype("dtype")?),
            tokens: None,
            chat_template: fields.text("chat_template")?.map(str::to_owned),
            has_seed: fields.get("random_seed").is_some(),
        };
        recipe.base = recipe.model_in(&fields, "base_model")?;
        let module = only_module(&fields)?;
        if let Some(module) = &module {
            let own = Parameters::parse(module.get("parameters"), &module.place_of("parameters"))?;
            recipe.parameters.overrule_with(own);
        }
        let listing = module.as_ref().unwrap_or(&fields);
        match (&listing.list("models")?[..], &listing.list("slices")?[..]) {
            (models @ [_, ..], []) => {
                let ingredients = recipe.ingredients(models, false)?;
                recipe.add_slice(ingredients, recipe.base, Parameters::default())?;
            }
            ([], slices @ [_, ..]) => {
                for (slice, place) in slices {
                    recipe.parse_slice(slice, place).map_err(|error| error.at_key(place))?;
                }
            }
            _ => return Err(Error::invalid("a recipe has either models or slices")),
        }
        recipe.tokens = recipe.parse_tokens(&fields)?;
        Ok(recipe)
    }

    pub(super) fn has_slices(&self) -> bool {
        self.slices[0].ingredients[0].layers.is_some()
    }

    pub(super) fn all_parameters(&self) -> impl Iterator<Item = &Parameters> {
        let own = self
            .slices
            .iter()
            .flat_map(|slice| &slice.ingredients)
            .map(|ingredient| &ingredient.parameters);
        own.chain(self.slices.iter().map(|slice| &slice.parameters)).chain([&self.parameters])
    }

    fn model_in(&mut self, fields: &Fields<'_>, name: &str) -> Result<Option<usize>> {
        fields.get(name).map(|value| self.model(value, &fields.place_of(name))).transpose()
    }

    fn required_model(&mut self, fields: &Fields<'_>) -> Result<usize> {
        self.model(fields.required("model")?, &fields.place_of("model"))
    }

    /// `path`, `path+adapter`, or a mapping with the two.
    fn model(&mut self, value: &Value, place: &str) -> Result<usize> {
        let path = |value: &Value| -> Result<String> {
            let Value::Map(_) = value else { return Ok(value.as_key().into_owned()) };
            let fields = Fields::of(value, place, &["path", "revision"])?;
            let revision = fields.text("revision")?.map(|it| format!("@{it}")).unwrap_or_default();
            Ok(format!("{}{revision}", fields.required("path")?.as_key()))
        };
        let reference = match value.as_str().map(|text| (text, text.split_once('+'))) {
            Some((_, Some((model, adapter)))) => {
                Reference { model: model.to_owned(), adapter: Some(adapter.to_owned()) }
            }
            Some((text, None)) => Reference { model: text.to_owned(), adapter: None },
            None => {
                let fields = Fields::of(value, place, &["model", "lora"])?;
                let adapter = fields.get("lora").map(path).transpose()?;
                Reference { model: path(fields.required("model")?)?, adapter }
            }
        };
        match self.models.insert_full(reference).0 {
            MAX_MODELS.. => {
                Err(Error::unsupported(format!("a merge has up to {MAX_MODELS} models")))
            }
            at => Ok(at),
        }
    }

    fn ingredients(
        &mut self,
        items: &[(&Value, String)],
        are_sliced: bool,
    ) -> Result<Vec<Ingredient>> {
        let keys = &["model", "parameters", "layer_range"][..if are_sliced { 3 } else { 2 }];
        let ingredient = |(item, place): &(&Value, String)| {
            let fields = Fields::of(item, place, keys)?;
            let range =
                || match fields.required("layer_range")?.as_sizes().as_deref() {
                    Some(&[start, end]) if start < end => Ok(start..end),
                    _ => Err(fields
                        .refuse("layer_range", "it is a first layer, and the one after the last")),
                };
            Ok(Ingredient {
                model: self.required_model(&fields)?,
                layers: are_sliced.then(range).transpose()?,
                parameters: Parameters::parse(
                    fields.get("parameters"),
                    &fields.place_of("parameters"),
                )?,
            })
        };
        items.iter().map(ingredient).collect()
    }

    fn parse_slice(&mut self, value: &Value, place: &str) -> Result<()> {
        let fields = Fields::of(value, place, &["sources", "base_model", "parameters"])?;
        let ingredients = self.ingredients(&fields.list("sources")?, true)?;
        let lengths = ingredients
            .iter()
            .filter_map(|ingredient| ingredient.layers.as_ref())
            .map(|it| it.end - it.start);
        if lengths.collect::<IndexSet<u64>>().len() != 1 {
            return Err(fields.refuse("sources", "a slice has sources with as many layers each"));
        }
        let base = self.model_in(&fields, "base_model")?.or(self.base);
        let parameters =
            Parameters::parse(fields.get("parameters"), &fields.place_of("parameters"))?;
        self.add_slice(ingredients, base, parameters)
    }

    fn add_slice(
        &mut self,
        mut ingredients: Vec<Ingredient>,
        base: Option<usize>,
        parameters: Parameters,
    ) -> Result<()> {
        let base = if self.method == MergeMethod::Passthrough { None } else { base };
        if let Some(model) = base {
            let ingredient =
                match ingredients.iter().position(|ingredient| ingredient.model == model) {
                    Some(at) => ingredients.remove(at),
                    None => Ingredient {
                        model,
                        parameters: Parameters::default(),
                        ..ingredients[0].clone()
                    },
                };
            ingredients.insert(0, ingredient);
        }
        let has_base = base.is_some() && self.method.base_use() != BaseUse::None;
        self.method.require_models(ingredients.len() - usize::from(has_base), has_base)?;
        self.slices.push(LayerRange { ingredients, has_base, parameters });
        Ok(())
    }

    fn parse_tokens(&mut self, recipe: &Fields<'_>) -> Result<Option<TokenizerChoice>> {
        let fields = match (recipe.get("tokenizer"), recipe.get("tokenizer_source")) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => {
                return Err(recipe.refuse("tokenizer_source", "the recipe also has tokenizer"));
            }
            (None, Some(_)) => {
                let source = self.tokenizer_source(recipe, "tokenizer_source")?;
                return Ok(Some(TokenizerChoice {
                    source,
                    special: Vec::new(),
                    pad_to_multiple_of: None,
                }));
            }
            (Some(value), None) => {
                Fields::of(value, "tokenizer", &["source", "tokens", "pad_to_multiple_of"])?
            }
        };
        let mut special = Vec::new();
        if let Some(tokens) = fields.get("tokens") {
            let tokens = Fields::any(tokens, "tokenizer.tokens")?;
            for (text, value) in tokens.all() {
                let token = Fields::of(value, &tokens.place_of(&text), &["source", "force"])?;
                let is_forced = matches!(token.get("force"), Some(Value::Bool(true)));
                special.push(RecipeToken { row: self.row(&token, &text)?, text, is_forced });
            }
        }
        let pad_to_multiple_of = fields.count("pad_to_multiple_of")?;
        if pad_to_multiple_of.is_some_and(|rows| !(1..=1 << 16).contains(&rows)) {
            return Err(fields.refuse("pad_to_multiple_of", "it is from 1 to 65536"));
        }
        Ok(Some(TokenizerChoice {
            source: self.tokenizer_source(&fields, "source")?,
            special,
            pad_to_multiple_of,
        }))
    }

    fn tokenizer_source(&mut self, fields: &Fields<'_>, name: &str) -> Result<Option<usize>> {
        match fields.get(name).and_then(Value::as_str) {
            Some("union") => Ok(None),
            Some("base") => Ok(Some(self.base.unwrap_or(0))),
            Some(text) if text.starts_with("model:") => {
                self.model(&Value::text(text["model:".len()..].trim()), name).map(Some)
            }
            _ => self.model_in(fields, name),
        }
    }

    fn row(&mut self, token: &Fields<'_>, text: &str) -> Result<Option<EmbeddingSource>> {
        let Some(source) = token.get("source") else { return Ok(None) };
        let place = token.place_of("source");
        if source.child("kind").is_none() {
            return Ok(Some(EmbeddingSource::Named {
                model: self.model(source, &place)?,
                token: text.to_owned(),
            }));
        }
        let fields = Fields::of(source, &place, &["kind", "model", "token", "token_id"])?;
        match (fields.text("kind")?, fields.text("token")?, fields.count("token_id")?) {
            (Some("zero"), ..) => Ok(Some(EmbeddingSource::Zero)),
            (Some("model_token"), Some(token), None) => Ok(Some(EmbeddingSource::Named {
                model: self.required_model(&fields)?,
                token: token.to_owned(),
            })),
            (Some("model_token"), None, Some(id)) => {
                Ok(Some(EmbeddingSource::Numbered { model: self.required_model(&fields)?, id }))
            }
            _ => {
                Err(fields.refuse("kind", "it is zero, or model_token with a token or a token_id"))
            }
        }
    }
}

/// In the recipes that mergekit itself writes into model cards, the slices are in `modules.default`.
fn only_module<'a>(recipe: &Fields<'a>) -> Result<Option<Fields<'a>>> {
    let Some(modules) = recipe.get("modules") else { return Ok(None) };
    if recipe.get("models").or(recipe.get("slices")).is_some() {
        return Err(recipe.refuse("modules", "the recipe also has models or slices"));
    }
    let module = Fields::of(modules, "modules", &["default"])?.required("default")?;
    Fields::of(module, "modules.default", &["models", "slices", "parameters"]).map(Some)
}
