//! Carrying out revisions: in the files themselves, or in a copy.

use std::path::Path;

use foldhash::HashMap;

use super::{EditOptions, EditedFile, Method};
use crate::engine::Engine;
use crate::error::{Error, Note, Result};
use crate::format::Body;
use crate::layout::{Checkpoint, File, Revised, ShardName};
use crate::ops::mirror::{FolderCopy, require_free};
use crate::ops::replace::{self, Replacement, path_in};
use crate::source::journal::{self, Site};
use crate::source::output::{self, Staging};
use crate::source::{Location, Overlay, Span};
use crate::wording::{Setting, text};

impl EditedFile {
    fn new(path: &Path, body: &Body) -> Self {
        let (method, bytes_changed, reason) = match body {
            Body::Patched(overlay) if overlay.is_unchanged() => (Method::Copied, 0, None),
            Body::Patched(overlay) => (Method::Patched, overlay.patched_bytes(), None),
            Body::Rewritten(_, reason) => (Method::Rewritten, body.len(), Some(reason.clone())),
        };
        Self { path: path.display().to_string(), bytes: body.len(), method, bytes_changed, reason }
    }
}

/// `inputs` are all the files that the revisions were worked out from.
pub fn in_place(
    inputs: &[&File],
    revised: &[Revised],
    dry_run: bool,
    engine: &Engine,
) -> Result<Vec<EditedFile>> {
    let revised: Vec<&Revised> = revised
        .iter()
        .filter(
            |file| !matches!(&file.revision.body, Body::Patched(overlay) if overlay.is_unchanged()),
        )
        .collect();
    let mut changes = Vec::<(Site, Option<&Overlay>)>::new();
    let mut files = Vec::new();
    for Revised { location, revision, .. } in &revised {
        let site = Site::of(location)?;
        let mut file = EditedFile::new(location.path(), &revision.body);
        let overlay = match &revision.body {
            Body::Patched(_) if site.has_other_links() => {
                let reason =
                    Some("it has other hard links, which keep the old contents".to_owned());
                file = EditedFile {
                    method: Method::Rewritten,
                    bytes_changed: file.bytes,
                    reason,
                    ..file
                };
                None
            }
            Body::Patched(overlay) => Some(overlay),
            Body::Rewritten(..) => None,
        };
        changes.push((site, overlay));
        files.push(file);
    }
    if !dry_run && !changes.is_empty() {
        let meter = engine.meter_of("writing", files.iter().map(|file| file.bytes_changed).sum());
        let inputs: Vec<&Span> = inputs
            .iter()
            .filter_map(|file| file.bytes.as_ref())
            .chain(revised.iter().map(|file| &file.old))
            .collect();
        let fill = |at: usize, sink: &_| {
            revised[at].revision.body.write(&revised[at].location, sink, engine, &meter)
        };
        journal::transact(&changes, &inputs, fill, &|bytes| engine.advance(&meter, bytes))?;
    }
    Ok(files)
}

pub fn to_copy(
    checkpoint: &Checkpoint,
    revised: Vec<Revised>,
    to: &Path,
    options: &EditOptions,
    notes: &mut Vec<Note>,
    engine: &Engine,
) -> Result<Vec<EditedFile>> {
    let is_a_folder =
        to.as_os_str().as_encoded_bytes().ends_with(b"/") || Location::local(to).is_folder();
    let named_format =
        if is_a_folder { None } else { ShardName::parse(&Location::local(to).name()).format };
    let (folder, sources): (&Path, Vec<_>) = match (checkpoint.files(), checkpoint.folder()) {
        ([only], None) if !checkpoint.layout_row().is_shards => {
            if named_format.is_some_and(|format| {
                format != only.format() && Some(format) != ShardName::parse(only.name()).format
            }) {
                let error = Error::invalid(format!(
                    "an edited copy is {} too, whatever its name",
                    only.format()
                ));
                return Err(error
                    .in_file(to.display())
                    .with_help("`ckpt convert` changes the format"));
            }
            let (folder, name) =
                if is_a_folder { (to, only.location.name()) } else { output::split(to)? };
            (folder, vec![(name, only.location.clone(), None)])
        }
        _ if named_format.is_some() || Location::local(to).is_file() => {
            let error =
                Error::invalid("the checkpoint is more than one file, so its copy is a folder");
            return Err(error.in_file(to.display()).with_help("name a folder"));
        }
        _ => {
            let FolderCopy { folder, files, notes: skipped } = FolderCopy::of(checkpoint, to)?;
            notes.extend(skipped);
            (
                to,
                files
                    .into_iter()
                    .map(|(name, bytes)| (name.clone(), folder.join(&name), bytes))
                    .collect(),
            )
        }
    };

    let mut bodies: HashMap<String, Body> =
        revised.into_iter().map(|file| (file.location.to_string(), file.revision.body)).collect();
    let path_of = |name: &str| path_in(folder, name);
    let is_a_set = is_a_folder || folder == to || sources.len() > 1;
    if is_a_set && !options.dry_run {
        replace::prepare(folder, engine)?;
    }
    let mut outputs = Vec::new();
    for (name, original, bytes) in sources {
        require_free(checkpoint, &path_of(&name), options.policy).map_err(
            |error| match checkpoint.is_input(&path_of(&name)) {
                true => error.with_help(text!("write somewhere else, or use {}", Setting::InPlace)),
                false => error,
            },
        )?;
        let body = bodies
            .remove(&original.to_string())
            .map_or_else(|| Body::copy_of(&original, bytes.as_ref()), Ok)?;
        outputs.push((name, original, body));
    }
    if let Some(outside) = bodies.into_keys().next() {
        return Err(Error::unsupported(
            "it would have to change too, and is outside what is copied",
        )
        .in_file(outside));
    }
    let files: Vec<EditedFile> =
        outputs.iter().map(|(name, _, body)| EditedFile::new(&path_of(name), body)).collect();
    let names: Vec<&str> = outputs.iter().map(|(name, ..)| &**name).collect();
    let replacement = Replacement { source: checkpoint, folder, names, policy: options.policy };
    if is_a_set {
        replacement.survey()?;
    }
    if !options.dry_run {
        // A copy may be a clone, which takes no room.
        let mut staging = Staging::new(
            folder,
            files.iter().map(|file| file.bytes_changed).sum(),
            options.policy,
        )?;
        let meter = engine.meter_of("writing", files.iter().map(|file| file.bytes).sum());
        for (name, original, body) in &outputs {
            body.write(original, &staging.create(name)?, engine, &meter)?;
        }
        match is_a_set {
            true => replacement.commit(staging, &checkpoint.spans(), engine)?,
            false => staging.commit(&checkpoint.spans())?,
        }
    }
    Ok(files)
}
