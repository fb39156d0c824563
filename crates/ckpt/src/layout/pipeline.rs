//! A diffusers pipeline: `model_index.json` names subfolders, some of which hold a model each.

use super::assembly::Assembly;
use super::{Component, File, Layout, OpenOptions, Tensors, folder};
use crate::error::{Error, Note, Result};
use crate::format::json;
use crate::model::{Value, key};
use crate::source::{Listing, Location};

const INDEX: &str = "model_index.json";

/// Opens the pipeline whose index was given by itself.
pub fn open_index(file: &File, options: &OpenOptions) -> Option<Result<Assembly>> {
    let folder = (file.name() == INDEX).then(|| file.location.parent())?;
    folder.list().and_then(|listing| open(&folder, &listing, options)).transpose()
}

pub fn open(root: &Location, listing: &Listing, options: &OpenOptions) -> Result<Option<Assembly>> {
    if !listing.has_file(INDEX) {
        return Ok(None);
    }
    let index = json::parse(&root.join(INDEX).open()?)?;
    let mut pipeline = Assembly::new(Layout::Diffusers, "", Vec::new(), Ok(Tensors::default()));
    pipeline.components[0].home = Some(root.clone());
    let (mut models, mut variant_found) = (Vec::new(), options.variant.is_none());
    // A component is `"unet": ["diffusers", "UNet2DModel"]`; one that is not used has nulls.
    let used = index
        .entries()
        .iter()
        .filter(|(_, class)| class.child("1").and_then(Value::as_str).is_some());
    for name in used.map(|(name, _)| name.as_key().into_owned()) {
        if !listing.has_folder(&name) {
            pipeline
                .notes
                .push(Note::warning(format!("{INDEX} lists {name}, but there is no such folder")));
            continue;
        }
        let home = root.join(&name);
        let inside = home.list()?;
        let candidates = folder::candidates(&home, &inside, options)?;
        if candidates.is_empty() {
            let lacks_weights = inside.has_file("config.json");
            pipeline.notes.extend(
                lacks_weights.then(|| Note::warning(format!("{name} has a config and no weights"))),
            );
            pipeline.components.push(Component { prefix: name, home: Some(home), stem: "model" });
            continue;
        }
        // As in diffusers, a component that lacks the variant is loaded without it.
        let has_variant =
            candidates.iter().any(|candidate| candidate.is_variant(options.variant.as_deref()));
        let variant = options.variant.clone().filter(|_| has_variant);
        if variant != options.variant {
            pipeline.notes.push(Note::new(format!("{name} does not have that variant")));
        }
        variant_found |= has_variant;
        let model =
            folder::open_best(&home, candidates, &OpenOptions { variant, ..options.clone() });
        mount(&mut pipeline, &name, model.map_err(|error| error.in_file(&home))?);
        models.push(name);
    }
    if models.is_empty() {
        return Ok(None);
    }
    if !variant_found {
        return Err(Error::missing_file("no model of the pipeline has that variant")
            .with_help("leave out --variant to see which there are"));
    }
    let loose = listing.files.iter().filter(|name| super::ShardName::parse(name).format.is_some());
    pipeline
        .notes
        .extend(loose.map(|name| Note::new(format!("passed over {name}, which opens by itself"))));
    pipeline.description = format!("a diffusers pipeline of {}", models.join(", "));
    Ok(Some(pipeline))
}

/// Puts everything of `model` under `name`.
fn mount(pipeline: &mut Assembly, name: &str, model: Assembly) {
    let path = |file: &str| std::sync::Arc::from(format!("{name}/{file}"));
    match (&mut pipeline.model, model.model) {
        (Ok(all), Ok(Tensors { entries, notes })) => {
            all.notes.extend(notes);
            all.entries.extend(entries.iter().map(|entry| crate::Entry {
                file: entry.file.as_deref().map(path),
                ..entry.renamed(key::join(name, &entry.name))
            }));
        }
        (all, Err(error)) => *all = Err(error),
        (Err(_), Ok(_)) => {}
    }
    let prefix = || name.to_owned();
    pipeline.files.extend(model.files.into_iter().map(|file| File {
        name: path(&file.name),
        prefix: prefix(),
        ..file
    }));
    pipeline.components.extend(
        model.components.into_iter().map(|component| Component { prefix: prefix(), ..component }),
    );
    pipeline.problems.extend(model.problems);
    pipeline.notes.extend(
        model
            .notes
            .into_iter()
            .map(|note| Note { message: format!("{name}: {}", note.message), ..note }),
    );
}
