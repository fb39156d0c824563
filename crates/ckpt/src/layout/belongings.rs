//! What else belongs to a checkpoint, which an edit must reach or at least mention.

use foldhash::HashSet;

use super::open::note_if_alone;
use super::{Checkpoint, File, ShardName, shards};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::model::{Entry, Tensor};
use crate::source::Location;
use crate::text::skeleton;
use crate::wording::{Setting, text};

impl Checkpoint {
    /// Whether a tensor of a view is simply one that a file stores.
    pub(crate) fn stores_tensors_whole(&self) -> bool {
        self.layout_row().stores_tensors_whole
    }

    /// Whether it is one shard of several, opened by itself.
    pub(crate) fn is_one_shard(&self) -> bool {
        let [only] = self.files() else { return false };
        ShardName::parse(only.name()).position.is_some_and(|(_, total)| total > 1)
    }

    /// The folder that was opened, or its snapshot. The files of a model in a store have none.
    pub(crate) fn folder(&self) -> Option<Location> {
        let home = self.home().cloned();
        let folder = Some(self.location.clone()).filter(Location::is_folder);
        match folder {
            Some(folder)
                if folder.join("snapshots").is_folder()
                    || folder.join("manifests").is_folder() && home.is_none() =>
            {
                home
            }
            None if self.layout_row().has_several_models => home,
            folder => folder,
        }
    }

    /// The files of the opened folder that are no part of the model, by what their names say.
    fn bystanders(&self, wanted: impl Fn(&ShardName) -> bool) -> Result<Vec<String>> {
        let Some(folder) = self.folder() else { return Ok(Vec::new()) };
        let own: HashSet<String> =
            self.files().iter().filter_map(|file| file.location.relative_to(&folder)).collect();
        let mut names = folder.list()?.files;
        names.retain(|name| {
            !own.contains(name) && !name.ends_with(".json") && wanted(&ShardName::parse(name))
        });
        Ok(names)
    }

    /// What a training loop has saved beside the weights, such as `optimizer.pt`.
    pub(crate) fn training_files(&self, engine: &Engine) -> Result<Vec<File>> {
        let names = self.bystanders(|name| name.is_training_state() && name.is_unpickled())?;
        let folder = self.folder().unwrap_or_else(|| self.location.clone());
        engine.map(&names, |name| File::open_in(&folder, name).and_then(shards::require_whole))
    }

    /// The folder's pickles that are neither the model nor what a training loop saves with it.
    pub(crate) fn other_pickles(&self) -> Result<Vec<String>> {
        self.bystanders(|name| !name.is_training_state() && name.is_unpickled())
    }

    /// Weights in the folder that a loader may take in place of these.
    pub(crate) fn rival_weights(&self) -> Result<Vec<String>> {
        self.bystanders(|name| name.is_conventional() && name.format.is_some())
    }

    /// The other ranks' files, if one rank's was opened by itself.
    pub(crate) fn sibling_ranks(&self, engine: &Engine) -> Result<Vec<File>> {
        let ([file], false) = (self.files(), self.location.is_folder()) else {
            return Ok(Vec::new());
        };
        if note_if_alone(file).is_none() && !file.name().contains("rank") {
            return Ok(Vec::new());
        }
        let folder = file.location.parent();
        let kind = skeleton(file.name()).0;
        let mut names = folder.list()?.files;
        names.retain(|name| name != file.name() && skeleton(name).0 == kind);
        Ok(engine
            .map(&names, |name| Ok(File::open_in(&folder, name).ok()))?
            .into_iter()
            .flatten()
            .collect())
    }

    /// Every name that `weight` of the model view has, and every tensor that holds its values.
    pub(crate) fn copies_of(&self, weight: &Entry) -> Result<(Vec<String>, Vec<Tensor>)> {
        let unplaced = |error: &Error| {
            let message = format!(
                "the save has it in two precisions, and the other cannot be found: {error}"
            );
            Error::unsupported(message).with_help(error.help_text().cloned().unwrap_or_else(|| {
                text!("set the stored tensors, with {}", Setting::View.to("stored"))
            }))
        };
        let other =
            self.assembly.other_precision().map(Result::as_ref).transpose().map_err(unplaced)?;
        let views: Vec<&[Entry]> =
            self.assembly.model().iter().chain(other).map(|view| &view.entries[..]).collect();
        let mut names = vec![weight.name.clone()];
        let mut tensors = vec![weight.tensor.clone()];
        // A tie may show in only one of the views, and lead to further names in the other.
        for entry in (0..3).flat_map(|_| views.iter().copied().flatten()) {
            match (
                names.contains(&entry.name),
                tensors.iter().any(|known| known.is_tied_to(&entry.tensor)),
            ) {
                (true, false) => tensors.push(entry.tensor.clone()),
                (false, true) => names.push(entry.name.clone()),
                _ => {}
            }
        }
        for name in &names {
            tensors.extend((self.layout_row().hidden_copies)(self.files(), name, &weight.tensor)?);
        }
        let mut seen = HashSet::default();
        tensors.retain(|tensor| seen.insert(tensor.identity()));
        Ok((names, tensors))
    }
}
