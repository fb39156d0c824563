//! Folding adapters into the weights of their base model.

mod belongings;
mod diffusion;
mod factors;
mod head;
mod peft;
mod ties;
mod weights;

use std::path::{Path, PathBuf};

use self::belongings::Belongings;
use self::weights::BaseTensors;
use super::side_files::SideFiles;
use super::{Export, Fingerprint, Pass};
use crate::arch::diffusion::lora;
use crate::arch::peft::{CONFIG, PeftSettings};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::format::json;
use crate::format::safetensors::METADATA;
use crate::layout::{self, View};
use crate::model::{Entry, Value};
use crate::source::url::display_path;
use crate::source::{Location, Span};
use crate::wording::{Setting, text};

pub struct MergeAdapters<'a> {
    pub paths: &'a [PathBuf],
    /// What each adapter's update is multiplied by: none, one for all, or one for each.
    pub scales: &'a [f64],
    /// Whether a later pass casts. If not, each merged weight is rounded to the dtype that it had.
    pub is_cast_later: bool,
}

/// An adapter, opened.
struct OpenAdapter {
    entries: Vec<Entry>,
    side_files: SideFiles,
    /// The JSON that diffusers puts in the file's header, in place of a config beside it.
    header_settings: Option<String>,
    /// Whether its file has the name that PEFT gives it.
    is_named_by_peft: bool,
    scale: f64,
}

impl Pass for MergeAdapters<'_> {
    fn apply(&self, export: &mut Export, engine: &Engine) -> Result<()> {
        if self.scales.len() > 1 && self.scales.len() != self.paths.len() {
            let error = Error::invalid(format!(
                "there are {} scales for {} adapters",
                self.scales.len(),
                self.paths.len()
            ));
            return Err(error.with_help(text!(
                "give {} once, or once for each {}",
                Setting::LoraScale,
                Setting::MergeLora
            )));
        }
        let Export { models, items, notes, .. } = export;
        let mut weights = BaseTensors::of(std::mem::take(items))?;
        // A pipeline's own folder has no config or tokenizer that an adapter could change.
        let is_one_model = models.len() == 1;
        let mut config = if is_one_model { models[0].config.take() } else { None };
        let mut belongings = Belongings::default();
        for (at, path) in self.paths.iter().enumerate() {
            let scale = self.scales.get(at).or(self.scales.first()).copied().unwrap_or(1.0);
            let mut own = Vec::new();
            let mut merge = || {
                let notes = &mut own;
                let adapter = OpenAdapter::open(path, scale)?;
                let root = adapter.side_files.json(CONFIG)?;
                if adapter.is_for_diffusion(root.is_some(), &weights) {
                    return diffusion::merge(&adapter, &mut weights, notes);
                }
                let root = root.ok_or_else(|| {
                    Error::missing_file(format!(
                        "its {CONFIG} is missing, and only that has the adapter's scale"
                    ))
                    .with_help("name the folder that PEFT's save_pretrained wrote")
                })?;
                peft::merge(
                    &adapter,
                    &PeftSettings::of(root)?,
                    &mut weights,
                    &mut config,
                    notes,
                    engine,
                )?;
                match is_one_model {
                    true => belongings.take(&adapter.side_files, &mut models[0].side_files, notes),
                    false => Ok(()),
                }
            };
            merge().map_err(|error| error.in_file(display_path(path)))?;
            if self.paths.len() > 1 {
                own = own.into_iter().map(|note| note.about(display_path(path))).collect();
            }
            notes.extend(own);
        }
        if is_one_model {
            belongings.align(config.as_mut(), &mut models[0].side_files, notes)?;
            models[0].config = config;
        }
        *items = weights.into_items(self.is_cast_later)?;
        Ok(())
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        fingerprint.option(Setting::LoraScale, self.scales);
        for (at, path) in self.paths.iter().enumerate() {
            let adapter = Location::parse(path)?;
            let folder = if adapter.is_folder() { adapter.clone() } else { adapter.parent() };
            let listing = folder.list().unwrap_or_default();
            // Only PEFT's files have names that are known beforehand.
            let may_be_any = adapter.is_folder() && !listing.has_file(CONFIG);
            for name in listing.files {
                if may_be_any || name.starts_with("adapter_") || name == adapter.name() {
                    fingerprint.input(format!("adapter {}: {name}", at + 1), folder.join(&name));
                }
            }
        }
        Ok(())
    }
}

impl OpenAdapter {
    fn open(path: &Path, scale: f64) -> Result<Self> {
        let checkpoint = layout::open(path)?;
        checkpoint.problems().into_iter().next().map_or(Ok(()), Err)?;
        let folder = checkpoint.folder().unwrap_or_else(|| checkpoint.location.parent());
        let mut side_files = SideFiles::in_folder(&folder)?;
        // A plain web server lists only the names that it is asked for.
        if folder.unless_cut_off(|| Ok(folder.join(CONFIG).is_file()))? {
            side_files.copy(CONFIG, folder.join(CONFIG));
        }
        let files = checkpoint.files();
        let header_settings = files
            .iter()
            .find_map(|file| file.root().child(METADATA)?.child(lora::SETTINGS)?.as_str());
        Ok(Self {
            entries: checkpoint.tensors(View::Model)?.entries,
            side_files,
            header_settings: header_settings.map(str::to_owned),
            is_named_by_peft: files.iter().any(|file| file.name().starts_with("adapter_model")),
            scale,
        })
    }

    /// diffusers spells factors as PEFT does, but with no config their scale is 1 and not unknown.
    fn is_for_diffusion(&self, has_config: bool, base: &BaseTensors) -> bool {
        let is_of_peft =
            (has_config || self.is_named_by_peft) && lora::is_spelled_as_peft(&self.entries);
        self.header_settings.is_some()
            || !is_of_peft && lora::is_one(&self.entries, &base.entries())
    }

    fn settings_in_header(&self) -> Result<Option<Value>> {
        let parse = |text: &String| json::parse(&Span::new_bytes(text.clone().into_bytes()));
        let parsed = self.header_settings.as_ref().map(parse).transpose();
        parsed.map_err(|error| error.at_key(lora::SETTINGS))
    }
}
