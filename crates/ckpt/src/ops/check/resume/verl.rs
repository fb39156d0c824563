//! A step of verl's FSDP backend. The layout has opened the actor, and a resume reads more than that.

use foldhash::HashSet;

use super::{Assessment, SaveFiles, own_loop};
use crate::layout::{ACTOR, Checkpoint, File};
use crate::source::{Listing, Location};

/// The folders of the models that are trained. Only some algorithms have a critic.
const MODELS: [&str; 2] = [ACTOR, "critic"];
/// Each rank of a model has a file of each kind. The last holds the schedule.
const KINDS: [&str; 3] = ["model", "optim", "extra_state"];
const DATA_LOADER: &str = "data.pt";

pub fn read(save: &SaveFiles<'_>) -> Option<Assessment> {
    let opened = save.checkpoint?.files();
    let actor = opened.first()?.location.parent();
    let ranks = opened.iter().find_map(|file| world_size(&file.location.name()))?;
    if actor.name() != ACTOR {
        return None;
    }
    let mut reading = own_loop::read(save)?;
    if reading.is_bare {
        return Some(reading);
    }
    let step = actor.parent();
    for model in MODELS.map(|name| step.join(name)).iter().filter(|model| model.is_folder()) {
        let listing = model.list().unwrap_or_default();
        let own = listing.files.iter().find_map(|name| world_size(name));
        require_ranks(save, model, &listing, own.unwrap_or(ranks), &mut reading);
    }
    if step.join(DATA_LOADER).is_file() {
        require_whole(&step, DATA_LOADER, &mut reading);
    }
    Some(reading)
}

/// The 8 of `model_world_size_8_rank_3.pt`.
fn world_size(name: &str) -> Option<u32> {
    name.split_once("_world_size_")?.1.split_once("_rank_")?.0.parse().ok()
}

fn require_ranks(
    save: &SaveFiles<'_>,
    model: &Location,
    listing: &Listing,
    ranks: u32,
    reading: &mut Assessment,
) {
    let opened = save.checkpoint.into_iter().flat_map(Checkpoint::files);
    let opened: HashSet<_> = opened.map(|file| file.location.path()).collect();
    for rank in 0..ranks {
        for name in KINDS.map(|kind| format!("{kind}_world_size_{ranks}_rank_{rank}.pt")) {
            if !listing.has_file(&name) {
                return reading.lacks(save, &format!("{}/{name}", model.name()), "verl would fail");
            }
            if !opened.contains(model.join(&name).path()) {
                require_whole(model, &name, reading);
            }
        }
    }
}

fn require_whole(folder: &Location, name: &str, reading: &mut Assessment) {
    if let Some(error) = File::open_in(folder, name).map_or_else(Some, |it| it.contents.problem) {
        reading.damaged(error);
    }
}
