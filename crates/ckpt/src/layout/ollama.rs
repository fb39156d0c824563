//! An Ollama store: `manifests/HOST/NAMESPACE/MODEL/TAG` names a GGUF among `blobs/sha256-HEX`.

use super::assembly::Assembly;
use super::{File, OpenOptions};
use crate::error::{Error, Note, Result};
use crate::model::Value;
use crate::source::{Listing, Location};
use crate::text::some_of;
use crate::wording::{Setting, text};

const MANIFEST_DEPTH: usize = 4;

/// The manifest of each model, or `None` if the folder is no store.
pub fn manifests(store: &Location, listing: &Listing) -> Result<Option<Vec<Location>>> {
    if !listing.has_folder("manifests") || !listing.has_folder("blobs") {
        return Ok(None);
    }
    let mut manifests = vec![store.join("manifests")];
    for depth in 1..=MANIFEST_DEPTH {
        let inside = |folder: &Location| {
            let Listing { files, folders } = folder.list()?;
            let names = if depth == MANIFEST_DEPTH { files } else { folders };
            Ok(names
                .iter()
                .filter(|name| !name.starts_with('.'))
                .map(|name| folder.join(name))
                .collect::<Vec<_>>())
        };
        manifests = manifests.iter().map(inside).collect::<Result<Vec<_>>>()?.concat();
    }
    Ok(Some(manifests))
}

/// Opens the store's only model, or the one that `--variant` names as `MODEL:TAG`.
pub fn open_store(
    store: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    let Some(manifests) = manifests(store, listing)? else { return Ok(None) };
    let is_wanted = |manifest: &&Location| {
        let name = model_name(manifest);
        options
            .variant
            .as_ref()
            .is_none_or(|wanted| name == *wanted || name == format!("{wanted}:latest"))
    };
    let [manifest] = manifests.iter().filter(is_wanted).collect::<Vec<_>>()[..] else {
        let names = some_of(manifests.iter().map(model_name), 20);
        let error =
            Error::invalid(format!("this Ollama store has {} models: {names}", manifests.len()));
        return Err(error.with_help(text!(
            "choose one with {}, or open its file under manifests/",
            Setting::Variant.to("MODEL:TAG")
        )));
    };
    let file = File::open(manifest, &manifest.name())?;
    open_manifest(&file)
        .unwrap_or_else(|| {
            Err(Error::unsupported("the manifest names no GGUF").in_file(&file.location))
        })
        .map(Some)
}

/// The model of a manifest, or `None` if the file is not one.
pub fn open_manifest(manifest: &File) -> Option<Result<Assembly>> {
    let layers = manifest.root().child("layers")?.as_list()?;
    let of_kind = |kind: &str| {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        let layer = layers
            .iter()
            .find(|layer| layer.child("mediaType").and_then(Value::as_str) == Some(&media_type))?;
        Some(format!("blobs/{}", layer.child("digest")?.as_str()?.replace(':', "-")))
    };
    let blob = of_kind("model")?;
    let store = (0..=MANIFEST_DEPTH).fold(manifest.location.clone(), |inner, _| inner.parent());
    let passed_over = ["projector", "adapter"].into_iter().filter_map(|kind| {
        Some(Note::new(format!(
            "the model's {kind} is a file of its own: {}",
            store.join(&of_kind(kind)?)
        )))
    });
    Some(store.join_untrusted(&blob).and_then(|location| File::open(&location, &blob)).map(
        |file| {
            let description = format!("the Ollama model {}", model_name(&manifest.location));
            Assembly::single(file).described_as(description).with_notes(passed_over)
        },
    ))
}

fn model_name(manifest: &Location) -> String {
    format!("{}:{}", manifest.parent().name(), manifest.name())
}
