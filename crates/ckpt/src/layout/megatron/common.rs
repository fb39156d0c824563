//! What a save holds once for all its ranks: `args`, counters and settings.
//!
//! Up to 0.18 that is `common.pt`. Later it is an item of the DCP, a list of one dict, whose keys
//! are lifted to the top so that `args.lr` means the same in both.

use crate::arch::megatron::{MegatronSettings, SettingsSource};
use crate::error::{Error, Result};
use crate::format::{Contents, Format, yaml};
use crate::layout::assembly::Assembly;
use crate::layout::revise::Draft;
use crate::layout::{Checkpoint, File, Revised, dcp};
use crate::model::Value;
use crate::model::edit::Action;
use crate::source::{Listing, Location};

pub const FILE: &str = "common.pt";
pub const NEMO_CONFIG: &str = "model_config.yaml";
const ITEM: &str = "common_state/shard_0_1";
/// The one dict in that item.
pub const LIFTED: &str = "common_state/shard_0_1.0";
const TRAIN_STATE: &str = "train_state.pt";
const RUN_CONFIG: &str = "run_config.yaml";
const YAML: &str = ".yaml";

/// Adds those of the save's small files that `folder` has.
pub fn add_files(assembly: &mut Assembly, folder: &Location, listing: &Listing) {
    for name in [FILE, TRAIN_STATE, RUN_CONFIG, NEMO_CONFIG] {
        if listing.has_file(name) {
            assembly.add_file(open(folder, name));
        }
    }
}

/// Whether `listing` has some of a save's small files, and nothing else.
pub fn is_all_there_is(listing: &Listing) -> bool {
    let is_small = |name: &String| {
        [FILE, TRAIN_STATE, RUN_CONFIG, super::torch_dist::BACKEND].contains(&&**name)
    };
    !listing.files.is_empty() && listing.files.iter().all(is_small)
}

/// The keys of `run_config.yaml` are put under `run_config`.
fn open(folder: &Location, name: &str) -> Result<File> {
    let Some(stem) = name.strip_suffix(YAML) else { return File::open_in(folder, name) };
    let location = folder.join(name);
    let bytes = location.open()?;
    let contents = Contents::new(Format::Json, yaml::parse(&bytes)?);
    Ok(File { prefix: stem.to_owned(), ..File::new(location, name, Some(bytes), contents) })
}

/// `args` comes first, since Megatron's own `run_config.yaml` has the vocabulary padded.
pub fn settings(files: &[File]) -> Option<MegatronSettings<'_>> {
    let args = files
        .iter()
        .find_map(|file| file.root().child("args").filter(|it| it.child("hidden_size").is_some()));
    let root_of = |name| files.iter().find(|file| file.name() == name).map(File::root);
    let stated = [
        (SettingsSource::Arguments, args),
        (SettingsSource::RunConfig, root_of(RUN_CONFIG)),
        (SettingsSource::Nemo, root_of(NEMO_CONFIG)),
    ];
    stated.into_iter().find_map(|(dialect, root)| Some(MegatronSettings::new(dialect, root?)))
}

/// Whether an entry at the top is one of the DCP's items, and not lifted out of one.
fn is_an_item((key, value): &(Value, Value)) -> bool {
    value.as_tensor().is_some() || key.as_key().contains("/shard_")
}

/// `root` with the keys of the common item after the other items, and in place of it.
pub fn lifted(root: &Value) -> Option<Value> {
    let [common] = root.child(ITEM)?.as_list()? else { return None };
    let items = root.entries().iter().filter(|(key, _)| key.as_key() != ITEM);
    let can_be_told_apart =
        items.clone().all(is_an_item) && !common.entries().iter().any(is_an_item);
    can_be_told_apart.then(|| Value::map(items.chain(common.entries()).cloned()))
}

/// Whether the DCP, whose root this is, has the common item, lifted or not.
pub fn is_in(root: &Value) -> bool {
    root.child(ITEM).is_some() || is_lifted(root)
}

fn is_lifted(root: &Value) -> bool {
    let entries = root.entries();
    entries.first().is_some_and(is_an_item)
        && entries.last().is_some_and(|last| !is_an_item(last))
        && entries.is_sorted_by_key(|entry| !is_an_item(entry))
        && root.child(ITEM).is_none()
}

pub fn revise(
    checkpoint: &Checkpoint,
    drafts: &mut [Draft<'_>],
    in_place: bool,
) -> Result<Vec<Revised>> {
    let is_edited_yaml =
        |draft: &&Draft<'_>| draft.file.name().ends_with(YAML) && !draft.edits.is_empty();
    if let Some(draft) = drafts.iter().find(is_edited_yaml) {
        let error = Error::unsupported("ckpt does not edit YAML").in_file(&draft.file.location);
        return Err(error.with_help("use a text editor"));
    }
    if let Some(first) = drafts.first_mut().filter(|first| first.file.describes_others) {
        put_back(first);
    }
    (dcp::ROW.revise)(checkpoint, drafts, in_place)
}

/// The other way round from [`lifted`], for the edits as well.
fn put_back(draft: &mut Draft<'_>) {
    if !is_lifted(&draft.root) {
        return;
    }
    let entries = draft.root.entries();
    let (items, common) = entries.split_at(entries.iter().take_while(|it| is_an_item(it)).count());
    for edit in &mut draft.edits {
        match (edit.path.first(), &edit.action) {
            (Some(&top), _) if top >= items.len() => {
                edit.path.splice(..1, [items.len(), 0, top - items.len()]);
            }
            (None, Action::Insert(..)) => edit.path = vec![items.len(), 0],
            _ => {}
        }
    }
    let item = (Value::text(ITEM), Value::List([Value::map(common.iter().cloned())].into()));
    draft.root = Value::map(items.iter().cloned().chain([item]));
}
