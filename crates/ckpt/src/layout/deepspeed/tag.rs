//! Finding the save to open in a run's folder.

use super::names::FileKind;
use crate::error::{Error, Note, Result};
use crate::layout::newest::require_this_one;
use crate::layout::{ShardName, step_number};
use crate::source::{Listing, Location};
use crate::text::{skeleton, some_of};
use crate::wording::{Setting, text};

pub struct TaggedSave {
    /// The folder with the rank files.
    pub folder: Location,
    /// The run's folder, where a Trainer puts the config and the tokenizer.
    pub home: Location,
    pub tag: Option<String>,
    pub tags: Vec<String>,
    pub notes: Vec<Note>,
}

fn has_state_files(listing: &Listing) -> bool {
    listing.files.iter().any(|name| FileKind::of(name).is_some())
}

/// The save that `folder` is or points to, or `None` if DeepSpeed did not write it.
pub fn find(
    folder: &Location,
    listing: &Listing,
    wanted: Option<&str>,
) -> Result<Option<TaggedSave>> {
    if has_state_files(listing) {
        return this_save(folder, listing, wanted).map(Some);
    }
    let is_tag =
        |name: &&String| folder.join(name).list().is_ok_and(|inside| has_state_files(&inside));
    let tags: Vec<String> = listing.folders.iter().filter(is_tag).cloned().collect();
    let pointer = ["latest", "latest_universal"].into_iter().find(|name| listing.has_file(name));
    let loose: Vec<&String> = listing.files.iter().filter(|name| is_model_file(name)).collect();
    // Perhaps the ranks' files were deleted to save space, and the exported model kept.
    if tags.is_empty()
        && (pointer.is_none() || !loose.is_empty() || has_plain_steps(folder, listing))
    {
        return Ok(None);
    }

    let choose = || match tags.is_empty() {
        true => "copy that folder here".into(),
        false => text!("choose a save with {}: {}", Setting::Tag, some_of(tags.iter().rev(), 10)),
    };
    let tag = match (wanted, pointer, &tags[..]) {
        (Some(wanted), ..) => wanted.trim_end_matches('/').to_owned(),
        (None, Some(pointer), _) => folder.join(pointer).read_line()?,
        (None, None, [only]) => only.clone(),
        (None, None, _) => {
            return Err(
                Error::invalid("there are several saves, and no `latest` file").with_help(choose())
            );
        }
    };
    if !tags.contains(&tag) {
        if listing.has_folder(&tag) {
            // It may only be closed to this user.
            folder.join(&tag).list()?;
        }
        let error = match pointer {
            Some(pointer) if wanted.is_none() => {
                Error::missing_file(format!("it names {tag:?}, but there is no such save"))
                    .in_file(folder.join(pointer))
            }
            _ => Error::invalid(format!("there is no save {tag}")),
        };
        return Err(error.with_help(choose()));
    }

    let others = some_of(tags.iter().rev().filter(|other| **other != tag), 5);
    let other_saves = (tags.len() > 1 && wanted.is_none())
        .then(|| text!("opened {tag}, and passed over {others} ({} picks one)", Setting::Tag));
    let exports = (!loose.is_empty())
        .then(|| text!("opened the ranks' files, and passed over {}", some_of(loose, 2)));
    // A job that is killed after a save can leave `latest` behind it.
    let later = tags
        .iter()
        .skip_while(|other| **other != tag)
        .skip(1)
        .filter(|other| skeleton(other).0 == skeleton(&tag).0)
        .last();
    let passed_over = if wanted.is_none() { later } else { None };
    let stale = passed_over.map(|later| {
        Note::warning(format!(
            "`latest` names {tag}, but there is also {later}, which may be unfinished"
        ))
    });
    let notes = other_saves.into_iter().chain(exports).map(Note::choice).chain(stale).collect();
    Ok(Some(TaggedSave {
        folder: folder.join(&tag),
        home: folder.clone(),
        tag: Some(tag),
        notes,
        tags,
    }))
}

/// Whether its steps hold models that DeepSpeed did not write. Other scripts keep a `latest` too.
fn has_plain_steps(folder: &Location, listing: &Listing) -> bool {
    let steps = listing.folders.iter().filter(|name| step_number(name).is_some());
    let mut insides = steps.filter_map(|name| folder.join(name).list().ok());
    insides.any(|inside| inside.files.iter().any(|name| is_model_file(name)))
}

fn this_save(folder: &Location, listing: &Listing, wanted: Option<&str>) -> Result<TaggedSave> {
    require_this_one(folder, wanted)?;
    let tag = Some(folder.name()).filter(|name| !name.is_empty());
    let parent = folder.parent();
    let in_a_run = ["latest", "latest_universal", "trainer_state.json"]
        .iter()
        .any(|name| parent.join(name).is_file());
    let home = if in_a_run && !listing.has_file("config.json") { parent } else { folder.clone() };
    Ok(TaggedSave { folder: folder.clone(), home, tag, tags: Vec::new(), notes: Vec::new() })
}

fn is_model_file(name: &str) -> bool {
    let parsed = ShardName::parse(name);
    parsed.is_conventional() && parsed.format.is_some()
}
