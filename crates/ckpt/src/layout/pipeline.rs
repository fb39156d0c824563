//! A diffusers pipeline: `model_index.json` names subfolders, some of which hold a model each.

use super::assembly::Assembly;
use super::{File, FileRole, Layout, LayoutRow, OpenOptions, Tensors, folder};
use crate::error::{Error, Note, Result};
use crate::format::json;
use crate::model::Value;
use crate::source::{Listing, Location};
use crate::wording::{Setting, text};

const INDEX: &str = "model_index.json";

pub static ROW: LayoutRow = LayoutRow {
    open_folder: open,
    open_file: open_index,
    file_role: |name| (name == INDEX).then_some(FileRole::Pointer),
    has_several_models: true,
    ..LayoutRow::ordinary(60)
};

/// Opens the pipeline whose index was given by itself.
fn open_index(file: &File, options: &OpenOptions) -> Result<Option<Assembly>> {
    if file.name() != INDEX {
        return Ok(None);
    }
    let folder = file.location.parent();
    open(&folder, &folder.list()?, options)
}

pub fn open(root: &Location, listing: &Listing, options: &OpenOptions) -> Result<Option<Assembly>> {
    if !listing.has_file(INDEX) {
        return Ok(None);
    }
    let index = json::parse(&root.join(INDEX).open()?)?;
    let mut pipeline = Assembly::new(Layout::Diffusers, "", Vec::new(), Ok(Tensors::default()))
        .at_home(root, "model");
    let mut models = Vec::new();
    let mut variant_found = options.variant.is_none();
    // A component is `"unet": ["diffusers", "UNet2DModel"]`; one that is not used has nulls.
    let used = index
        .entries()
        .iter()
        .filter(|(_, class)| class.child("1").and_then(Value::as_str).is_some());
    for name in used.map(|(name, _)| name.as_key().into_owned()) {
        if !listing.has_folder(&name) {
            pipeline.add_note(Note::warning(format!(
                "{INDEX} lists {name}, but there is no such folder"
            )));
            continue;
        }
        let home = root.join(&name);
        let inside = home.list()?;
        let candidates = folder::candidates(&home, &inside, options)?;
        if candidates.is_empty() {
            if inside.has_file("config.json") {
                pipeline.add_note(Note::warning(format!("{name} has a config and no weights")));
            }
            pipeline.mount_folder(name, home);
            continue;
        }
        // As in diffusers, a component that lacks the variant is loaded without it.
        let has_variant =
            candidates.iter().any(|candidate| candidate.is_variant(options.variant.as_deref()));
        let variant = if has_variant { options.variant.clone() } else { None };
        if variant != options.variant {
            pipeline.add_note(Note::new(format!("{name} does not have that variant")));
        }
        variant_found |= has_variant;
        let model =
            folder::open_best(&home, candidates, &OpenOptions { variant, ..options.clone() });
        pipeline.mount(&name, model.map_err(|error| error.in_file(&home))?);
        models.push(name);
    }
    if models.is_empty() {
        return Ok(None);
    }
    if !variant_found {
        return Err(Error::missing_file("no model of the pipeline has that variant")
            .with_help(text!("leave out {} to see which there are", Setting::Variant)));
    }
    let loose = listing.files.iter().filter(|name| super::ShardName::parse(name).format.is_some());
    let notes = loose.map(|name| Note::new(format!("passed over {name}, which opens by itself")));
    let description = format!("a diffusers pipeline of {}", models.join(", "));
    Ok(Some(pipeline.described_as(description).with_notes(notes)))
}
