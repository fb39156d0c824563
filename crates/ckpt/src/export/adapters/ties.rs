//! Weights that the base model has as one, and that an adapter may change apart.

use indexmap::IndexMap;

use super::peft::Merger;
use super::weights::BaseTensor;
use crate::arch::peft::{self, AdapterTensors};
use crate::arch::transformers::Class;
use crate::arch::{Config, Tie, Tying, names};
use crate::error::{Note, Result};
use crate::transform::alike::{Equality, are_alike};

pub struct Ties {
    /// Those that the config allows.
    possible: Vec<Tie>,
    /// The names that the files lack, which stand in the model only while the adapter is merged.
    added: Vec<String>,
    /// For each original that has been looked at, the copies that had its values then.
    groups: IndexMap<String, Vec<String>>,
    /// What the adapter has changed by itself.
    touched: Vec<String>,
}

impl Ties {
    /// Gives every tied tensor all of its names.
    pub fn open(merger: &mut Merger<'_>, tensors: &AdapterTensors) -> Self {
        let Merger { anatomy, weights, settings, .. } = merger;
        let mut possible = anatomy.possible_ties(weights.loaded_names());
        if anatomy.class().is_none() {
            let modules =
                tensors.factors.iter().map(|factors| format!("{}.weight", factors.module));
            let mut own =
                modules.chain(tensors.shared.keys().chain(tensors.copies.keys()).cloned());
            let makes_logits = weights.by_loaded_name(names::HEAD).is_some()
                || own.any(|name| name == names::HEAD)
                || settings.task() == Some(Class::CAUSAL)
                || anatomy.config.get("auto_map.AutoModelForCausalLM").is_some();
            let has_another_head =
                weights.loaded_names().any(|name| name != names::HEAD && names::is_head(name));
            if !makes_logits || has_another_head {
                possible.clear();
            }
        }
        let mut added = Vec::new();
        let pairs = possible.iter().map(|tie| (&tie.original, &tie.copy));
        for (absent, present) in pairs.clone().chain(pairs.map(|(original, copy)| (copy, original)))
        {
            if let (None, Some(twin)) =
                (weights.by_loaded_name(absent), weights.by_loaded_name(present))
            {
                weights.add_twin(absent, &anatomy.naming.saved_name(absent), &twin);
                added.push(absent.clone());
            }
        }
        Self { possible, added, groups: IndexMap::new(), touched: Vec::new() }
    }

    /// A model's head may be tied to its part's embedding, which is tied to another in turn.
    fn original_of<'a>(&'a self, mut name: &'a str) -> &'a str {
        for _ in &self.possible {
            name =
                self.possible.iter().find(|tie| tie.copy == name).map_or(name, |tie| &tie.original);
        }
        name
    }

    pub fn is_an_original(&self, site: &BaseTensor) -> bool {
        self.original_of(site.name()) == site.name()
    }

    /// `site`, and then all that is one tensor with it. Copies whose values differ are not.
    pub fn group_of(&mut self, site: &BaseTensor, merger: &Merger<'_>) -> Result<Vec<BaseTensor>> {
        let original = self.original_of(site.name()).to_owned();
        let weights = &merger.weights;
        if !self.groups.contains_key(&original)
            && let Some(first) = weights.by_loaded_name(&original)
        {
            let mut members = vec![original.clone()];
            for tie in self.possible.iter().filter(|tie| self.original_of(&tie.copy) == original) {
                if let Some(copy) = weights.by_loaded_name(&tie.copy)
                    && !members.contains(&tie.copy)
                    && are_alike(
                        &weights.get(&copy)?,
                        &weights.get(&first)?,
                        Equality::Exact,
                        merger.engine,
                    )?
                {
                    members.push(tie.copy.clone());
                }
            }
            self.groups.insert(original.clone(), members);
        }
        let members =
            self.groups.get(&original).filter(|members| members.iter().any(|it| it == site.name()));
        let others = members.into_iter().flatten().filter(|name| *name != site.name());
        Ok([site.clone()]
            .into_iter()
            .chain(others.map(|name| BaseTensor::Loaded(name.clone())))
            .collect())
    }

    /// To be called before `site` is changed by itself.
    pub fn touch(&mut self, site: &BaseTensor, merger: &Merger<'_>) -> Result<()> {
        if self.possible.iter().any(|tie| tie.copy == site.name() || tie.original == site.name()) {
            self.group_of(site, merger)?;
            self.touched.push(site.name().to_owned());
        }
        Ok(())
    }

    /// Leaves what is still one tensor as the files had it, and has the config say what is not.
    pub fn close(self, merger: &mut Merger<'_>, mut config: Option<&mut Config>) -> Result<()> {
        let mut broken = Vec::new();
        for (original, members) in self.groups.iter().filter(|(_, members)| members.len() > 1) {
            let values = merger.weights.get(&BaseTensor::Loaded(original.clone()))?;
            for name in &members[1..] {
                let copy = BaseTensor::Loaded(name.clone());
                let own = merger.weights.get(&copy)?;
                // With `ensure_weight_tying`, PEFT saves the one change under both names, or under the first.
                let follows = match self.touched.contains(name) {
                    _ if !merger.settings.keeps_ties() => false,
                    true => are_alike(&own, &values, Equality::ButForRounding, merger.engine)?,
                    false => peft::is_known_as_an_embedding(original),
                };
                if follows {
                    merger.weights.put(&copy, values.clone())?;
                } else if !own.is_tied_to(&values) {
                    broken.extend(self.possible.iter().filter(|tie| tie.copy == *name));
                }
            }
        }
        for name in &self.added {
            let is_needed = |tie: &Tie| {
                (tie.copy == *name || tie.original == *name)
                    && broken.iter().any(|other| tie.goes_with(other))
            };
            if !self.possible.iter().any(is_needed) {
                merger.weights.remove(name);
            }
        }
        for tie in broken {
            if let Some(config) = &mut config {
                tie.undo(config);
            }
            merger.notes.push(match tie.tying {
                Tying::Always => Note::warning(format!(
                    "the adapter unties {} from {}, which no config of this class can say; transformers keeps them apart only from version 5",
                    tie.copy, tie.original
                )),
                _ => Note::new(format!(
                    "the adapter unties {} from {}; a config that is written with it says so",
                    tie.copy, tie.original
                )),
            });
        }
        Ok(())
    }
}
