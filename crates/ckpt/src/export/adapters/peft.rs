//! Merging one PEFT adapter. The result computes what the base model does with the adapter loaded.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};

use super::ties::Ties;
use super::weights::{BaseTensor, BaseTensors};
use super::{OpenAdapter, factors, head};
use crate::arch::peft::{AdapterTensors, Factors, PeftSettings};
use crate::arch::{Anatomy, Config, Fit, Place, text_model};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::model::{Tensor, key};
use crate::text::{count, some_of};
use crate::transform::alike::{Equality, are_alike};
use crate::transform::elementwise::cast;
use crate::transform::rows;
use crate::wording::{Setting, text};

/// One adapter, and the model that it goes into.
pub struct Merger<'a> {
    pub settings: &'a PeftSettings,
    pub anatomy: &'a Anatomy,
    pub weights: &'a mut BaseTensors,
    pub notes: &'a mut Vec<Note>,
    pub engine: &'a Engine,
    /// The start of the adapter's names, and what the base model has in its place.
    shift: (String, String),
}

pub fn merge(
    adapter: &OpenAdapter,
    settings: &PeftSettings,
    weights: &mut BaseTensors,
    config: &mut Option<Config>,
    notes: &mut Vec<Note>,
    engine: &Engine,
) -> Result<()> {
    let mut tensors = AdapterTensors::of(&adapter.entries, settings)?;
    if tensors.is_empty() {
        return Err(Error::invalid("it has no lora_A and lora_B, as PEFT names them"));
    }
    let anatomy = head::adapted_model(&tensors, settings, weights, config, notes)?;
    let mut merger =
        Merger { settings, anatomy: &anatomy, weights, notes, engine, shift: Default::default() };
    let mut ties = Ties::open(&mut merger, &tensors);
    merger.choose_shift(&tensors)?;
    merger.pass_over_untargeted(&mut tensors.factors)?;

    let mut reshaped = IndexMap::new();
    let shared = merger.place_whole(&tensors.shared)?;
    let copies = merger.place_whole(&tensors.copies)?;
    for (site, tensor) in &shared {
        let tied = ties.group_of(site, &merger)?;
        merger.replace(&tied, tensor, &mut reshaped)?;
    }
    merger.set_rows(&tensors.rows, &mut ties, &mut reshaped)?;
    for (site, tensor) in &copies {
        ties.touch(site, &merger)?;
        merger.replace(std::slice::from_ref(site), tensor, &mut reshaped)?;
    }
    factors::fold_all(&mut merger, &tensors.factors, adapter.scale, &mut ties)?;
    ties.close(&mut merger, config.as_mut())?;
    head::follow(&mut merger, &reshaped, config.as_mut(), &adapter.side_files)?;
    merger.weights.end_adapter();

    let mut done =
        vec![format!("merged the adapter into {}", count(tensors.factors.len(), "weight"))];
    if !tensors.rows.is_empty() {
        done.push(format!("set rows of {}", some_of(tensors.rows.keys(), 3)));
    }
    let whole: IndexSet<&str> = copies.iter().chain(&shared).map(|(site, _)| site.name()).collect();
    if !whole.is_empty() {
        done.push(format!("took {} from it whole", some_of(whole, 3)));
    }
    merger.notes.push(Note::new(done.join(", and ")));
    Ok(())
}

impl Merger<'_> {
    /// The tensor that the adapter calls `name`. An adapter from an older transformers has the
    /// names that are now only on disk.
    pub fn find(&self, name: &str) -> Option<BaseTensor> {
        let (from, to) = &self.shift;
        let shifted = name.strip_prefix(from).map(|rest| format!("{to}{rest}"));
        shifted.and_then(|name| self.find_exactly(&name)).or_else(|| self.find_exactly(name))
    }

    fn find_exactly(&self, name: &str) -> Option<BaseTensor> {
        let weights = &self.weights;
        weights
            .by_loaded_name(name)
            .or_else(|| weights.by_loaded_name(&self.loaded_name(name)?))
            .or_else(|| weights.by_stored_name(name))
    }

    fn loaded_name(&self, name: &str) -> Option<String> {
        self.anatomy.naming.loaded_names(&[name]).ok()?.pop()?
    }

    /// The adapted model may have been a part of the base, or the base a part of it. One change of
    /// the start of the names must then place all the factors, and no other.
    fn choose_shift(&mut self, tensors: &AdapterTensors) -> Result<()> {
        let modules =
            tensors.factors.iter().map(|factors| &factors.module).chain(tensors.rows.keys());
        let modules: Vec<&String> = modules.collect();
        if modules.iter().all(|module| factors::any_weight_of(self, module).is_some()) {
            return Ok(());
        }
        let first_part = |name: &str| name.split_once('.').map(|(first, _)| format!("{first}."));
        let text_path = self.anatomy.text_model().map(|(path, _)| format!("{path}."));
        let own: HashSet<String> =
            self.weights.loaded_names().filter_map(first_part).chain(text_path.clone()).collect();
        let mut shifts: Vec<(String, String)> =
            own.into_iter().map(|start| (String::new(), start)).collect();
        for start in modules.iter().filter_map(|name| first_part(name)).collect::<HashSet<_>>() {
            shifts.extend(text_path.clone().map(|path| (start.clone(), path)));
            shifts.push((start, String::new()));
        }
        // The base may be the language model that was taken out of the adapted model.
        let inside =
            modules.iter().find_map(|module| module.split_once(&format!("{}.", text_model::ROOT)));
        if let (Some((before, _)), Some(class)) = (inside, self.anatomy.class()) {
            shifts.push((format!("{before}{}.", text_model::ROOT), format!("{}.", class.trunk)));
        }
        let mut placings = HashMap::default();
        for shift in shifts {
            self.shift = shift.clone();
            let sites = modules.iter().map(|module| factors::any_weight_of(self, module));
            if let Some(sites) = sites.collect::<Option<Vec<BaseTensor>>>() {
                placings.insert(sites, shift);
            }
        }
        if placings.len() > 1 {
            let mut places: Vec<&str> = placings.keys().map(|sites| sites[0].name()).collect();
            places.sort_unstable();
            let error = Error::invalid(format!("it could belong to any of {}", some_of(places, 4)));
            return Err(error
                .at_key(modules[0])
                .with_help(text!("pick the model that was adapted with {}", Setting::Root)));
        }
        self.shift = placings.into_values().next().unwrap_or_default();
        Ok(())
    }

    /// PEFT loads factors only for the modules that the config targets, and starts the rest at zero.
    fn pass_over_untargeted(&mut self, all: &mut Vec<Factors>) -> Result<()> {
        let settings = self.settings;
        let is_passed_over = |factors: &mut Factors| {
            let module = &factors.module;
            let is_tied = settings.keeps_ties() && Place::split(module).is_none();
            let has_parameters = !factors::targeted_parameters(self, module).is_empty();
            settings.targets(module) == Some(false)
                && !settings.wraps_around(module)
                && !is_tied
                && !has_parameters
        };
        let had_some = !all.is_empty();
        let passed: Vec<String> =
            all.extract_if(.., is_passed_over).map(|factors| factors.module).collect();
        if had_some && all.is_empty() {
            let error = Error::invalid(format!(
                "its target_modules match none of its tensors, such as {}",
                passed[0]
            ));
            return Err(error.with_help("mend adapter_config.json"));
        } else if !passed.is_empty() {
            self.notes.push(Note::warning(format!(
                "the adapter's target_modules leave out {} that it has factors for, which PEFT ignores and so are not merged: {}",
                count(passed.len(), "module"),
                some_of(passed, 3)
            )));
        }

        let adapted: HashSet<BaseTensor> =
            all.iter().filter_map(|it| self.find(&key::join(&it.module, "weight"))).collect();
        let is_bare = |module: &&str| {
            let name = key::join(module, "weight");
            settings.targets(module) == Some(true)
                && !settings.copies(&name)
                && !settings.targets_parameter(&name)
                && !adapted.contains(&BaseTensor::Loaded(name))
        };
        let modules = self.weights.loaded_names().filter_map(|name| name.strip_suffix(".weight"));
        let bare: Vec<&str> = modules.filter(is_bare).collect();
        if !bare.is_empty() && self.shift == Default::default() {
            self.notes.push(Note::warning(format!(
                "the adapter has no factors for {} that its target_modules name, which stay as they are: {}",
                count(bare.len(), "module"),
                some_of(&bare, 3)
            )));
        }
        Ok(())
    }

    /// Where each whole tensor goes. One is new only if the model needs it and the base lacks it.
    fn place_whole(
        &mut self,
        tensors: &IndexMap<String, Tensor>,
    ) -> Result<Vec<(BaseTensor, Tensor)>> {
        let first_part = |name: &str| name.split('.').next().unwrap_or(name).to_owned();
        let present: HashSet<String> = self.weights.loaded_names().map(first_part).collect();
        let mut placed = Vec::new();
        let lacks_one = tensors.keys().any(|name| self.find(name).is_none());
        let missing = if lacks_one {
            Fit::of(self.anatomy, &self.weights.entries())?.missing
        } else {
            Vec::new()
        };
        for (name, tensor) in tensors {
            let loaded = self.loaded_name(name).unwrap_or_else(|| name.clone());
            let saved = self.anatomy.naming.saved_name(&loaded);
            let is_of_a_new_head = !present.contains(&first_part(&loaded))
                && head::may_gain(self.anatomy, self.settings, &loaded);
            let site = match self.find(name) {
                Some(site) => site,
                None if is_of_a_new_head || missing.contains(&saved) => {
                    self.weights.add(&loaded, &saved, tensor.clone())
                }
                None => {
                    let module = key::split_leaf(name).0;
                    return Err(self.weights.lacks(module, name));
                }
            };
            placed.push((site, tensor.clone()));
        }
        Ok(placed)
    }

    /// Puts `new` at each of `sites`, which are one tensor, and records a shape that it no longer has.
    fn replace(
        &mut self,
        sites: &[BaseTensor],
        new: &Tensor,
        reshaped: &mut IndexMap<BaseTensor, Vec<u64>>,
    ) -> Result<()> {
        let site = &sites[0];
        let current = self.weights.get(site)?;
        let new = match self.weights.is_either_way(site) && new.shape() != current.shape() {
            true => new.permuted(&[0, 2, 1])?,
            false => new.clone(),
        };
        let new = match self.weights.before_earlier_adapters(site) {
            Some(original) => self
                .over_earlier(&new, &current, original)
                .map_err(|error| error.at_key(site.name()))?,
            None => new,
        };
        for site in sites {
            if new.shape() != current.shape() {
                reshaped.entry(site.clone()).or_insert_with(|| current.shape().to_vec());
            }
            self.weights.put(site, new.clone())?;
        }
        Ok(())
    }

    /// What a tensor that was changed before becomes, when an adapter has it whole. PEFT saves the
    /// frozen embedding with an adapter that targets or grows it, and that must not undo the change.
    fn over_earlier(&self, new: &Tensor, current: &Tensor, original: &Tensor) -> Result<Tensor> {
        if are_alike(current, original, Equality::Exact, self.engine)? {
            return Ok(new.clone());
        }

        let starts_as = |known: &Tensor| match new.row_count() > known.row_count() {
            true => are_alike(
                &new.narrow(0, 0, known.row_count())?,
                known,
                Equality::ButForRounding,
                self.engine,
            ),
            false => are_alike(new, known, Equality::ButForRounding, self.engine),
        };
        let have_both_grown =
            new.row_count() > original.row_count() && current.row_count() > original.row_count();
        if !(starts_as(current)? || !have_both_grown && starts_as(original)?) {
            let help = "if this adapter was trained on top of the earlier one, merge them with two commands";
            return Err(Error::invalid(
                "an earlier adapter has changed it, and this one would replace it",
            )
            .with_help(help));
        }
        match new.row_count().checked_sub(current.row_count()) {
            Some(added @ 1..) => {
                let parts = [current.clone(), new.narrow(0, current.row_count(), added)?];
                let parts = parts.iter().map(|part| cast(part, DType::F32));
                Tensor::concat(&parts.collect::<Result<Vec<_>>>()?, 0)
            }
            _ => Ok(current.clone()),
        }
    }

    /// A tied head follows the embedding's rows, unless it has rows of its own.
    fn set_rows(
        &mut self,
        all: &IndexMap<String, Tensor>,
        ties: &mut Ties,
        reshaped: &mut IndexMap<BaseTensor, Vec<u64>>,
    ) -> Result<()> {
        let place = |module: &String| {
            let name = key::join(module, "weight");
            self.find(&name).ok_or_else(|| self.weights.lacks(module, &name))
        };
        let sites: Vec<BaseTensor> = all.keys().map(place).collect::<Result<_>>()?;
        for ((module, trained), site) in all.iter().zip(&sites) {
            let indices = self.settings.trained_rows(module).ok_or_else(|| {
                Error::invalid(
                    "the config's trainable_token_indices do not say which rows these are",
                )
                .at_key(module)
            })?;
            let old = self.weights.get(site)?;
            let new =
                rows::replaced(&old, &indices, trained).map_err(|error| error.at_key(module))?;
            let mut group = ties.group_of(site, self)?;
            if !ties.is_an_original(site)
                || group.iter().any(|other| other != site && sites.contains(other))
            {
                group = vec![site.clone()];
            }
            for site in group {
                if new.shape() != old.shape() {
                    reshaped.entry(site.clone()).or_insert_with(|| old.shape().to_vec());
                }
                self.weights.put(&site, new.clone())?;
            }
        }
        Ok(())
    }
}
