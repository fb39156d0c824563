//! Finding the save to open in a run's folder.

use super::names::is_state_file;
use crate::error::{Error, Note, Result};
use crate::layout::ShardName;
use crate::source::{Listing, Location};
use crate::text::some_of;

pub struct Save {
    /// The folder with the rank files.
    pub folder: Location,
    /// The run's folder, where a Trainer puts the config and the tokenizer.
    pub home: Location,
    pub tag: Option<String>,
    pub tags: Vec<String>,
    pub notes: Vec<Note>,
}

fn has_state_files(listing: &Listing) -> bool {
    listing.files.iter().any(|name| is_state_file(name))
}

/// The save that `folder` is or points to, or `None` if DeepSpeed did not write it.
pub fn find(folder: &Location, listing: &Listing) -> Result<Option<Save>> {
    if has_state_files(listing) {
        let parent = folder.parent();
        let in_a_run =
            ["latest", "trainer_state.json"].iter().any(|name| parent.join(name).is_file());
        let home =
            if in_a_run && !listing.has_file("config.json") { parent } else { folder.clone() };
        let tag = Some(folder.name()).filter(|name| !name.is_empty());
        return Ok(Some(Save {
            folder: folder.clone(),
            home,
            tag,
            tags: Vec::new(),
            notes: Vec::new(),
        }));
    }
    let is_tag =
        |name: &&String| folder.join(name).list().is_ok_and(|inside| has_state_files(&inside));
    let tags: Vec<String> = listing.folders.iter().filter(is_tag).cloned().collect();
    let latest =
        listing.has_file("latest").then(|| folder.join("latest").read_line()).transpose()?;
    let loose: Vec<&String> = listing.files.iter().filter(|name| is_model_file(name)).collect();

    let open_one = || {
        format!(
            "open one of the saves that are there: {}",
            some_of(tags.iter().map(|tag| folder.join(tag)), 10)
        )
    };
    let tag = match (latest, &tags[..]) {
        // The ranks' files were deleted to save space, and the exported model kept.
        (_, []) if !loose.is_empty() => return Ok(None),
        (None, []) => return Ok(None),
        (Some(latest), _) if tags.contains(&latest) => latest,
        (Some(latest), _) => {
            let error =
                Error::missing_file(format!("it names {latest}, but there is no such save"))
                    .in_file(folder.join("latest"));
            return Err(error.with_help(if tags.is_empty() {
                "copy that folder here".to_owned()
            } else {
                open_one()
            }));
        }
        (None, [only]) => only.clone(),
        (None, _) => {
            return Err(Error::invalid("there are several saves, and no `latest` file")
                .with_help(open_one()));
        }
    };

    let others: Vec<&String> = tags.iter().filter(|other| **other != tag).chain(loose).collect();
    let note = (!others.is_empty())
        .then(|| Note::new(format!("opened {tag}, and passed over {}", some_of(others, 5))));
    Ok(Some(Save {
        folder: folder.join(&tag),
        home: folder.clone(),
        tag: Some(tag),
        notes: note.into_iter().collect(),
        tags,
    }))
}

fn is_model_file(name: &str) -> bool {
    let parsed = ShardName::parse(name);
    parsed.is_conventional() && parsed.format.is_some()
}
