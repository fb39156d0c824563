//! The `tensor_parallel` section of a family's file.

use serde::Deserialize;

use crate::model::key;
use crate::transform::merge::MergeRule;

/// How `tensor_parallel` 2.0 cuts a family, from its `slicing_configs.py`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sharding {
    /// Always cut along their width. The tokens' comes first.
    embeddings: Vec<String>,
    /// By the ends of names. What none of them names is replicated.
    cuts: Vec<(MergeRule, Vec<String>)>,
    /// The package has no rules for this family, whose names are those of one that it has rules for.
    #[serde(default)]
    pub is_borrowed: bool,
    /// Its rules wrap no whole blocks, so the names do not show whether they were used.
    #[serde(default)]
    pub wraps_only_layers: bool,
}

impl Sharding {
    pub fn rule(&self, name: &str) -> MergeRule {
        let names_it = |ends: &[String]| ends.iter().any(|end| key::ends_with(name, end));
        let row = self.cuts.iter().find(|(_, ends)| names_it(ends));
        row.map_or(MergeRule::Replicated, |(rule, _)| *rule)
    }

    pub fn is_embedding(&self, name: &str) -> bool {
        self.embeddings.iter().any(|module| is_weight_of(name, module))
    }

    pub fn is_token_embedding(&self, name: &str) -> bool {
        self.embeddings.first().is_some_and(|module| is_weight_of(name, module))
    }
}

fn is_weight_of(name: &str, module: &str) -> bool {
    name.strip_suffix(".weight").is_some_and(|name| key::ends_with(name, module))
}
