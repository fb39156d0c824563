//! The adapter for the tensors that changed: factors for linear layers, and the others whole.

use std::sync::Arc;

use ckpt_numeric::{Class, DType};
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::BaseAndTuned;
use crate::arch::Anatomy;
use crate::arch::names::PEFT_WRAPPER;
use crate::arch::peft::extracted::{Extracted, Layer};
use crate::error::{Error, Note, Result};
use crate::model::{Entry, Tensor, key};
use crate::text::some_of;
use crate::transform::combine::Crew;
use crate::transform::factored::Factored;
use crate::wording::{Setting, text};

pub struct ExtractedAdapter<'a> {
    pub rank: u64,
    pub anatomy: Option<&'a Anatomy>,
    pub crew: Arc<Crew>,
    pub settings: Extracted,
    pub entries: Vec<Entry>,
    pub changes: Vec<(String, Option<Arc<Factored>>)>,
}

impl ExtractedAdapter<'_> {
    pub(super) fn fill(&mut self, pairs: &[BaseAndTuned], notes: &mut Vec<Note>) -> Result<()> {
        let mut modules = HashMap::<&str, Vec<&BaseAndTuned>>::default();
        pairs.iter().for_each(|pair| modules.entry(&pair.module).or_default().push(pair));
        let around = |module: &&'_ str| {
            Vec::from_iter(module.match_indices('.').map(|(at, _)| module[..at].to_owned()))
        };
        let parents: HashSet<String> =
            modules.keys().flat_map(around).chain([String::new()]).collect();
        let changed = || pairs.iter().filter(|pair| pair.has_changed);
        if let unfit @ [_, ..] =
            &Vec::from_iter(changed().filter(|it| parents.contains(&it.module)))[..]
        {
            return Err(Error::unsupported(format!(
                "an adapter has no place for a change to fused experts, or to a tensor that is in no layer of its own: {}",
                some_of(unfit.iter().map(|pair| &pair.name), 3)
            ))
            .with_help(text!("{} leaves them as the base has them", Setting::Exclude)));
        }
        let changed_modules: IndexSet<&str> = changed().map(|pair| &*pair.module).collect();
        let is_linear = |module: &str| {
            Layer::of(module, self.anatomy).is_some() && is_a_matrix_with_its_bias(&modules[module])
        };
        let (linear, whole): (Vec<&str>, Vec<&str>) =
            changed_modules.into_iter().partition(|it| is_linear(it));
        if linear.is_empty() {
            return Err(Error::invalid("no linear layer of the fine-tune differs from the base's"));
        }
        self.settings.has_biases =
            linear.iter().flat_map(|it| &modules[it]).any(|it| it.leaf == "bias" && it.has_changed);
        for module in linear {
            self.add_factors(module, &modules[module])?;
        }
        for module in &whole {
            self.add_whole(module, &modules[module], notes);
        }
        self.add_ties(pairs);
        if !whole.is_empty() {
            notes.push(Note::new(text!(
                "saved whole, since they are no linear layers: {}; {} leaves any out",
                some_of(whole, 3),
                Setting::Exclude
            )));
        }
        Ok(())
    }

    fn add_factors(&mut self, module: &str, own: &[&BaseAndTuned]) -> Result<()> {
        let is_transposed = Layer::of(module, self.anatomy) == Some(Layer::InputsFirst);
        self.settings.add_target(module, is_transposed);
        for pair in own {
            let factored = (pair.leaf == "weight").then(|| {
                let inputs = [pair.before.clone(), pair.after.clone()];
                Factored::new(inputs, is_transposed, self.rank, &self.crew)
            });
            match &factored {
                Some(factored) => {
                    let [up, down] = factored.tensors()?;
                    self.add(module, "lora_A.weight", down);
                    self.add(module, "lora_B.weight", up);
                }
                None if self.settings.has_biases => {
                    self.add(module, "base_layer.bias", pair.after.clone())
                }
                None => {}
            }
            if pair.has_changed {
                self.changes.push((pair.name.clone(), factored));
            }
        }
        Ok(())
    }

    fn add_whole(&mut self, module: &str, own: &[&BaseAndTuned], notes: &mut Vec<Note>) {
        self.settings.copies.insert(module.to_owned());
        for pair in own {
            self.add(module, &pair.leaf, pair.after.clone());
            if pair.has_changed {
                self.changes.push((pair.name.clone(), None));
            }
            if pair.before.shape() != pair.after.shape() {
                notes.push(Note::warning(format!(
                    "{} has {} rows in place of {}, so PEFT loads the adapter only after resize_token_embeddings",
                    pair.name,
                    pair.after.shape()[0],
                    pair.before.shape()[0]
                )));
            }
        }
    }

    /// A module that shares a tensor with one that is saved whole is saved too.
    fn add_ties(&mut self, pairs: &[BaseAndTuned]) {
        let Some(anatomy) = self.anatomy else { return };
        let loaded: HashMap<String, &BaseAndTuned> =
            pairs.iter().map(|it| (key::join(&it.module, &it.leaf), it)).collect();
        let mut ties = anatomy.possible_ties(loaded.keys().map(String::as_str));
        // A class and the model within it may both state a tie.
        let mut seen = HashSet::default();
        ties.retain(|tie| !loaded.contains_key(&tie.copy) && seen.insert(tie.copy.clone()));
        let shared = Vec::from_iter(
            ties.iter()
                .filter_map(|tie| Some((tie.copy.rsplit_once('.')?, *loaded.get(&tie.original)?))),
        );
        for &((module, _), original) in &shared {
            if !self.settings.copies.contains(&original.module) {
                continue;
            }
            let own = Vec::from_iter(pairs.iter().filter(|pair| pair.module == module));
            self.settings.tied.insert(module.to_owned());
            self.settings.has_a_tied_bias |= own.iter().any(|pair| pair.leaf == "bias");
            if self.settings.copies.insert(module.to_owned()) {
                own.iter().for_each(|pair| self.add(module, &pair.leaf, pair.after.clone()));
            }
        }
        for ((module, leaf), original) in shared {
            if self.settings.copies.contains(module) {
                self.add(module, leaf, original.after.clone());
            }
        }
    }

    fn add(&mut self, module: &str, part: &str, tensor: Tensor) {
        self.entries.push(Entry::new(format!("{PEFT_WRAPPER}{module}.{part}"), tensor));
    }
}

fn is_a_matrix_with_its_bias(own: &[&BaseAndTuned]) -> bool {
    let is_a_matrix = |pair: &&BaseAndTuned| {
        let BaseAndTuned { leaf, before, after, .. } = pair;
        let dtypes: [DType; 2] = [before.dtype(), after.dtype()];
        leaf == "weight"
            && after.shape().len() == 2
            && after.element_count() > 0
            && before.shape() == after.shape()
            && dtypes.iter().all(|dtype| dtype.class() == Class::Float)
    };
    own.iter().any(is_a_matrix) && own.iter().all(|pair| is_a_matrix(pair) || pair.leaf == "bias")
}
