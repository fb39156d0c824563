//! Writing a ZeRO save for another number of ranks.

use std::num::NonZero;
use std::path::Path;

use super::convert::{Conversion, Written};
use super::mirror::{FolderCopy, require_free};
use super::replace::{self, Replacement, path_in};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::format::Body;
use crate::layout::{Checkpoint, Resharding, is_rank_file};
use crate::source::output::{Staging, WritePolicy};
use crate::source::{Location, name};

/// How a resharded save is written.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReshardOptions {
    /// Work everything out, and write nothing.
    pub dry_run: bool,
    /// Whether to replace and to sync.
    pub policy: WritePolicy,
}

impl Checkpoint {
    /// Writes this ZeRO save, with its optimizer's state, so that DeepSpeed resumes it on
    /// `world_size` data-parallel ranks.
    ///
    /// `to` becomes a run's folder, with the save in it and a `latest` that names it. If `to` has
    /// the name of the save, it becomes the save itself.
    pub fn reshard(
        &self,
        to: impl AsRef<Path>,
        world_size: NonZero<u32>,
        options: &ReshardOptions,
        engine: &Engine,
    ) -> Result<Conversion> {
        self.require_no_problems()?;
        let to = to.as_ref();
        let resharding = Resharding::new(self, world_size.get().into())
            .map_err(|error| error.in_file(&self.location))?;
        let save = resharding.folder();
        let mut mirror = FolderCopy::of(self, to)?;
        if save.canonical().is_some_and(|save| Location::local(to).canonical() == Some(save)) {
            let error = Error::invalid("it is the save that is being read");
            return Err(error.in_file(to.display()).with_help("write somewhere else"));
        }
        let tag = save.canonical().and_then(|path| Some(name::to_text(path.file_name()?)));
        let tag = self.distribution().tag.clone().or(tag).unwrap_or_default();
        let is_a_run = save.relative_to(&mirror.folder).is_some_and(|path| !path.is_empty());
        // What the new ranks' files go under, and what all the other files do.
        let (inside, rest) = match (is_a_run, to.ends_with(name::to_path(&tag))) {
            (true, _) => (format!("{tag}/"), String::new()),
            (false, true) => Default::default(),
            (false, false) => (format!("{tag}/"), format!("{tag}/")),
        };
        let (cut, mut kept): (Vec<_>, Vec<_>) = std::mem::take(&mut mirror.files)
            .into_iter()
            .partition(|(name, _)| is_rank_file(name.rsplit('/').next().unwrap_or(name)));
        kept.retain(|(name, _)| name != "latest");
        mirror.files =
            kept.iter().map(|(name, bytes)| (format!("{rest}{name}"), bytes.clone())).collect();
        if !inside.is_empty() {
            mirror.point_at(self, &tag);
        }

        let size = |name: &str| mirror.folder.join(name).open().map(|file| file.len());
        let total = cut.iter().chain(&kept).map(|(name, _)| size(name)).sum::<Result<u64>>()?;
        // The rest may be cloned, and then takes no room.
        let rewritten = cut
            .iter()
            .filter(|(name, _)| name.contains("optim"))
            .map(|(name, _)| size(name))
            .sum::<Result<u64>>()?;
        let mut staging = None;
        if !options.dry_run {
            replace::prepare(to, engine)?;
            staging = Some(Staging::new(to, rewritten, options.policy)?);
        }
        let meter = engine.meter_of("writing", total);
        let mut files = Vec::new();
        let mut names = Vec::new();
        let mut write = |name: String, original: &Location, body: Body| {
            require_free(self, &path_in(to, &name), options.policy)?;
            if let Some(staging) = &mut staging {
                body.write(original, &staging.create(&name)?, engine, &meter)?;
            }
            files.push(Written {
                path: to.join(name::to_path(&name)).display().to_string(),
                bytes: body.len(),
                tensors: Vec::new(),
            });
            names.push(name);
            Ok(())
        };
        let notes = resharding.run(engine, &mut |name, file, revision| {
            write(format!("{inside}{name}"), &file.location, revision.body)
        })?;
        for (name, bytes) in &mirror.files {
            let original = mirror.folder.join(name.strip_prefix(&rest).unwrap_or(name));
            write(name.clone(), &original, Body::copy_of(&original, bytes.as_ref())?)?;
        }

        let names = names.iter().map(String::as_str).collect();
        let replacement = Replacement { source: self, folder: to, names, policy: options.policy };
        match staging {
            Some(staging) => replacement.commit(staging, &self.spans(), engine)?,
            None => drop(replacement.survey()?),
        }

        let is_random_state =
            |name: &str| name.starts_with("rng_state") || name.starts_with("random_states");
        let has_rng = kept.iter().any(|(name, _)| is_random_state(name));
        let rng = has_rng.then(|| {
            Note::new("the ranks' random states are copied as they are, so new ranks have none")
        });
        Ok(Conversion {
            complete: !options.dry_run,
            files,
            lost: Vec::new(),
            notes: notes.into_iter().chain(mirror.notes).chain(rng).collect(),
        })
    }
}
