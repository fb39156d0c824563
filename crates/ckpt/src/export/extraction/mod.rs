//! What a fine-tune changed in its base, as a LoRA adapter that PEFT loads.

mod adapter;

use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use self::adapter::ExtractedAdapter;
use super::members::Members;
use super::passes::Filter;
use super::{Export, ExportSource, Fingerprint, Item, Origin, Pass};
use crate::arch::names;
use crate::arch::peft::extracted::Extracted;
use crate::arch::{Anatomy, peft, tokenizer};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::Checkpoint;
use crate::model::{Entry, Tensor};
use crate::transform::alike::{Equality, are_alike};
use crate::transform::combine::Crew;
use crate::transform::factored::Factored;
use crate::wording::Setting;

pub const BASE: usize = 0;
pub const TUNED: usize = 1;

pub struct Extract<'a> {
    /// The base and the fine-tune.
    pub members: Members,
    /// It goes by the models' names, so it cannot wait for the adapter's.
    pub filter: Filter<'a>,
    pub rank: u64,
    /// What the adapter's config calls the base.
    pub base_name: String,
    pub record: String,
    /// Once it has been read, each tensor that changed, and its factors unless it is saved whole.
    pub changes: OnceLock<Vec<(String, Option<Arc<Factored>>)>>,
}

/// One tensor of both models.
struct BaseAndTuned {
    /// As it is saved.
    name: String,
    /// In memory, the module that has it, and its name there.
    module: String,
    leaf: String,
    before: Tensor,
    after: Tensor,
    has_changed: bool,
}

impl Origin for Extract<'_> {
    fn lead(&self) -> &Checkpoint {
        self.members.lead()
    }

    fn others(&self) -> Vec<&Checkpoint> {
        self.members.others()
    }

    fn read(&self, source: &ExportSource<'_>, engine: &Engine) -> Result<Export> {
        let members = &self.members;
        let exports = members.read(&ExportSource { translates: true, ..*source }, true, engine)?;
        let mut export = members.blank(&exports);
        export.only_model()?;
        members.require_like_settings(&mut export, &exports, false)?;
        export.items = self.paired(&exports);
        self.filter.apply(&mut export, engine)?;

        // A module that is saved whole needs all of its tensors, so those left out are the base's.
        let mut entries = export.entries();
        let taken: HashSet<&str> = export.items.iter().map(|item| &*item.entry.name).collect();
        entries.extend(exports[BASE].entries().into_iter().filter(|it| !taken.contains(&*it.name)));
        let anatomy = export.models[0].config.as_ref().map(|it| Anatomy::for_entries(it, &entries));
        let pairs = pairs(&exports[BASE], entries, anatomy.as_ref(), &engine.alone())?;
        let mut adapter = ExtractedAdapter {
            rank: self.rank,
            anatomy: anatomy.as_ref(),
            crew: Crew::new(engine),
            settings: Extracted::new(self.rank, &self.base_name, anatomy.as_ref()),
            entries: Vec::new(),
            changes: Vec::new(),
        };
        adapter.fill(&pairs, &mut export.notes)?;

        let model = &mut export.models[0];
        model.stem = peft::STEM;
        model.config = None;
        model.side_files.remove_where(|name| !tokenizer::is_file_of_one(name));
        model.side_files.passed_over = Default::default();
        model.side_files.write(peft::CONFIG, &adapter.settings.config());
        export.set_entries(adapter.entries);
        self.changes.get_or_init(|| adapter.changes);
        Ok(export)
    }

    fn record(&self) -> Option<&str> {
        Some(&self.record)
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::Rank, self.rank);
        // The filter that follows in the export has no patterns, and would record that in their place.
        let Filter { include, exclude, .. } = self.filter;
        fingerprint.fact(
            "the choice of tensors",
            format!("{:?}", [include, exclude].map(|it| Vec::from_iter(it.each()))),
        );
        self.members.fingerprint(fingerprint)
    }
}

impl Extract<'_> {
    /// The fine-tune's tensors, and a refusal in place of each that the two do not have alike.
    fn paired(&self, exports: &[Export]) -> Vec<Item> {
        let mut both = IndexMap::<&str, [Option<&Item>; 2]>::new();
        for at in [TUNED, BASE] {
            for item in &exports[at].items {
                both.entry(&item.entry.name).or_default()[at] = Some(item);
            }
        }
        let checked = |name: &str, items: &[Option<&Item>; 2]| {
            let items = self.members.paired(&[BASE, TUNED], items)?;
            for (at, item) in items.iter().enumerate() {
                item.require_unquantized().map_err(|error| error.in_file(self.members.name(at)))?;
            }
            let [before, after] = [BASE, TUNED].map(|at| &items[at].entry.tensor);
            let may_grow = names::is_token_embedding(name) || names::is_head(name);
            match before.shape() == after.shape()
                || may_grow && before.shape().get(1..) == after.shape().get(1..)
            {
                true => Ok(items[TUNED].clone()),
                false => Err(Error::invalid(format!(
                    "it is {before} in the base, and {after} in the fine-tune"
                ))),
            }
        };
        let item = |(name, items): (&&str, &[Option<&Item>; 2])| {
            let either = items[TUNED].or(items[BASE])?;
            Some(checked(name, items).unwrap_or_else(|reason| either.refused(name, reason)))
        };
        both.iter().filter_map(item).collect()
    }
}

fn pairs(
    base: &Export,
    tuned: Vec<Entry>,
    anatomy: Option<&Anatomy>,
    engine: &Engine,
) -> Result<Vec<BaseAndTuned>> {
    let base: HashMap<&str, &Tensor> =
        base.items.iter().map(|it| (&*it.entry.name, &it.entry.tensor)).collect();
    let saved = Vec::from_iter(tuned.iter().map(|entry| &*entry.name));
    let loaded = match anatomy {
        Some(anatomy) => anatomy.naming.loaded_names(&saved)?,
        None => saved.iter().map(|name| Some((*name).to_owned())).collect(),
    };
    engine.map(&Vec::from_iter(tuned.iter().zip(loaded)), |(Entry { name, tensor, .. }, loaded)| {
        let before = base[&**name];
        let has_changed =
            !are_alike(before, tensor, Equality::Exact, engine).map_err(|it| it.at_key(name))?;
        // One that is joined with others in memory has no module of its own.
        let (module, leaf) =
            loaded.as_ref().and_then(|name| name.rsplit_once('.')).unwrap_or_default();
        Ok(BaseAndTuned {
            name: name.clone(),
            module: module.to_owned(),
            leaf: leaf.to_owned(),
            before: before.clone(),
            after: tensor.clone(),
            has_changed,
        })
    })
}
