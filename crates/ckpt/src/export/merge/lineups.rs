//! Which tensor of each model goes into each tensor of the result.

use indexmap::IndexMap;

use super::recipe::{Ingredient, MergeRecipe};
use crate::arch::layers::{self, Stack};
use crate::arch::{Config, names};
use crate::error::{Error, Result};
use crate::export::members::Members;
use crate::export::{Export, Item};

pub struct Lineup<'a> {
    /// The index of its slice.
    pub slice: usize,
    /// Its layer in the result, if the recipe tells layers apart.
    pub layer: Option<u64>,
    /// From 0 at the first layer of the slice to 1 at the last. Outside the layers it is 0, even
    /// for the head, as in mergekit 0.1.5.
    pub depth: f64,
    /// What each ingredient of the slice has for it.
    pub items: Vec<Option<&'a Item>>,
}

pub struct Lineups<'a> {
    recipe: &'a MergeRecipe,
    exports: &'a [Export],
    /// Each model's layers, if the recipe tells layers apart.
    stacks: Vec<Stack>,
}

impl<'a> Lineups<'a> {
    pub fn new(recipe: &'a MergeRecipe, members: &Members, exports: &'a [Export]) -> Result<Self> {
        let mut stacks = Vec::new();
        if recipe.has_slices() || recipe.all_parameters().any(|it| it.vary_by_layer()) {
            for (at, export) in exports.iter().enumerate() {
                let stack = Stack::of(export.models[0].config.as_ref(), &export.entries());
                stacks.push(stack.map_err(|error| error.in_file(members.name(at)))?);
            }
        }
        for Ingredient { model, layers, .. } in
            recipe.slices.iter().flat_map(|slice| &slice.ingredients)
        {
            if let Some(layers) = layers.as_ref().filter(|it| it.end > stacks[*model].count) {
                return Err(Error::invalid(format!(
                    "it has {} layers, and the recipe asks for [{}, {}]",
                    stacks[*model].count, layers.start, layers.end
                ))
                .in_file(members.name(*model)));
            }
        }
        Ok(Self { recipe, exports, stacks })
    }

    /// By their names in the result. What comes before the layers is taken from the first slice,
    /// and what comes after them from the last.
    pub fn all(&self) -> IndexMap<String, Lineup<'a>> {
        let mut lineups = IndexMap::<String, Lineup<'a>>::new();
        let mut start = 0;
        for (index, slice) in self.recipe.slices.iter().enumerate() {
            let is_last = index + 1 == self.recipe.slices.len();
            for (at, ingredient) in slice.ingredients.iter().enumerate() {
                for item in &self.exports[ingredient.model].items {
                    let name = &item.entry.name;
                    let (name, layer, depth) = match self
                        .stacks
                        .get(ingredient.model)
                        .zip(self.layer_of(ingredient, name))
                    {
                        Some((stack, layer)) => {
                            let Some((offset, depth)) = place(ingredient, stack, layer, is_last)
                            else {
                                continue;
                            };
                            (stack.renumbered(name, start + offset), Some(start + offset), depth)
                        }
                        None if names::is_before_the_layers(name) && index == 0 => {
                            (name.clone(), None, 0.0)
                        }
                        None if !names::is_before_the_layers(name) && is_last => {
                            (name.clone(), None, 0.0)
                        }
                        None => continue,
                    };
                    let new = || Lineup {
                        slice: index,
                        layer,
                        depth,
                        items: vec![None; slice.ingredients.len()],
                    };
                    lineups.entry(name).or_insert_with(new).items[at] = Some(item);
                }
            }
            start +=
                slice.ingredients[0].layers.as_ref().map_or(0, |layers| layers.end - layers.start);
        }
        lineups
    }

    fn layer_of(&self, ingredient: &Ingredient, name: &str) -> Option<u64> {
        self.stacks.get(ingredient.model)?.layer_of(name)
    }

    /// Makes `config` that of the stacked slices.
    pub fn follow(&self, config: &mut Config) -> Result<()> {
        let own = config.clone();
        let mut picks = Vec::new();
        for Ingredient { model, layers, .. } in
            self.recipe.slices.iter().map(|slice| &slice.ingredients[0])
        {
            let config = self.exports[*model].models[0].config.as_ref().unwrap_or(&own);
            picks.extend(layers.clone().unwrap_or_default().map(|layer| (config, layer)));
        }
        layers::follow(config, &picks)
    }
}

/// How far into its slice a model's `layer` is, as a count and as a share, if it is in it.
fn place(ingredient: &Ingredient, stack: &Stack, layer: u64, is_last: bool) -> Option<(u64, f64)> {
    let layers = ingredient.layers.clone().unwrap_or(0..stack.count);
    let len = layers.end - layers.start;
    if layer >= stack.count {
        // It predicts further tokens, and follows the last layer.
        return is_last.then_some((len + layer - stack.count, 1.0));
    }
    let offset = layers.contains(&layer).then(|| layer - layers.start)?;
    Some((offset, if len == 1 { 1.0 } else { offset as f64 / (len - 1) as f64 }))
}
