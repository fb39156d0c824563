//! Keeping an index true when its shards gain, lose or rename tensors.

use foldhash::{HashMap, HashSet};

use super::folder;
use super::index::Index;
use super::revise::{Draft, Renamed, Revised};
use crate::error::{Error, Note, Result};
use crate::format::writer::Image;
use crate::format::{self, Body, Revision};
use crate::model::{Tensor, Value, key, totals};
use crate::source::{Location, Span};

pub fn revise_indexes(drafts: &[Draft<'_>], after: &[Vec<Renamed>]) -> Result<Vec<Revised>> {
    let mut seen = HashSet::default();
    let mut revised = Vec::new();
    let changed = || drafts.iter().zip(after).filter(|(draft, _)| draft.moves_tensors());
    let folders = changed().flat_map(|(draft, _)| {
        // A shard's name in its index may lead through subfolders.
        std::iter::successors(Some(draft.file.location.parent()), |folder| Some(folder.parent()))
            .take(draft.file.name().split('/').count())
    });
    for folder in folders.filter(|folder| seen.insert(folder.to_string())) {
        for index in folder::indexes(&folder)? {
            let listed = |(draft, after): (&'_ Draft<'_>, &'_ Vec<Renamed>)| {
                let name = draft.file.location.relative_to(&folder)?;
                let shard =
                    index.shards.keys().find(|shard| shard.trim_start_matches("./") == name)?;
                Some((shard.to_string(), draft.root.clone(), after.clone()))
            };
            let shards: Vec<_> = changed().filter_map(listed).collect();
            if !shards.is_empty() {
                revised.extend(revise_index(&index, &folder.join(&index.name), &shards)?);
            }
        }
    }
    Ok(revised)
}

/// `shards` are the names that the index has for the changed files, with their roots and tensors.
fn revise_index(
    index: &Index,
    location: &Location,
    shards: &[(String, Value, Vec<Renamed>)],
) -> Result<Option<Revised>> {
    let old = location.open()?;
    let mut json = serde_json::json!(format::json::parse(&old)?);
    let unchanged = json.clone();
    let mut notes = Vec::new();
    let map = if json.get("weight_map").is_some() { &mut json["weight_map"] } else { &mut json };
    let mut rows: Vec<(String, serde_json::Value)> =
        map.as_object().cloned().unwrap_or_default().into_iter().collect();
    let mut growth = [0i128; 2];
    for (shard, root, after) in shards {
        let before: HashMap<String, Tensor> =
            key::tensors(root).into_iter().map(|entry| (entry.name, entry.tensor)).collect();
        if let Some(name) =
            index.shards[&**shard].iter().find(|name| !before.contains_key(&***name))
        {
            return Err(Error::unsupported(format!(
                "{shard} does not have {name} at its top, so the index cannot be kept true"
            ))
            .in_file(location));
        }
        let names: HashMap<&String, &String> =
            after.iter().filter_map(|(old, new, _)| Some((old.as_ref()?, new))).collect();
        rows.retain_mut(|(name, file)| {
            file != shard || names.get(name).map(|new| name.clone_from(new)).is_some()
        });
        rows.extend(
            after
                .iter()
                .filter(|(old, ..)| old.is_none())
                .map(|(_, name, _)| (name.clone(), shard.as_str().into())),
        );
        let now = totals(after.iter().map(|(.., tensor)| tensor));
        let then = totals(before.values());
        growth = [0, 1].map(|at| growth[at] + now[at] - then[at]);
        notes.extend(
            after
                .is_empty()
                .then(|| Note::new(format!("{shard} has no tensors left, and can be deleted"))),
        );
    }
    let count = rows.len();
    *map = rows.into_iter().collect();
    if map.as_object().is_some_and(|map| map.len() < count) {
        return Err(Error::invalid(
            "names collide: another shard already has a tensor of a new name",
        )
        .in_file(location));
    }
    for (field, growth) in
        ["/metadata/total_size", "/metadata/total_parameters"].into_iter().zip(growth)
    {
        if let Some((stated, total)) =
            json.pointer_mut(field).and_then(|total| Some((total.as_u64()?, total)))
        {
            *total = u64::try_from(i128::from(stated) + growth).unwrap_or(0).into();
        }
    }
    if json == unchanged {
        return Ok(None);
    }
    let image = Image::joined([Span::new_bytes(format!("{json:#}\n").into_bytes())])?;
    let revision =
        Revision { notes, ..Body::Rewritten(image, "it lists the tensors".to_owned()).into() };
    Ok(Some(Revised { location: location.clone(), old, revision }))
}
