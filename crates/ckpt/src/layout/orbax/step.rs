//! One save: a tree's folder, or a folder of items, each of which is a tree or a JSON document.

use crate::error::{Error, Result};
use crate::format::{Contents, Format, json, orbax};
use crate::layout::assembly::Assembly;
use crate::layout::optimizer::optax;
use crate::layout::{File, Layout, OpenOptions};
use crate::model::Value;
use crate::source::{Listing, Location};
use crate::text::some_of;

pub const METADATA: &str = "_CHECKPOINT_METADATA";
/// What a manager calls the item that was given no name.
pub const DEFAULT_ITEM: &str = "default";
/// What the file of a JSON item is called.
const DOCUMENTS: [&str; 3] = ["metadata", "metrics", "data.json"];
/// A folder with more subfolders than this is not searched for trees, unless it says that it is a save.
const MAX_UNSTATED_ITEMS: usize = 8;

pub fn has_a_tree(folder: &Location, listing: &Listing) -> bool {
    let is_a_tree = |name: &String| {
        let item = folder.join(name);
        item.list().is_ok_and(|listing| orbax::is_a_tree(&item, &listing))
    };
    listing.folders.len() <= MAX_UNSTATED_ITEMS && listing.folders.iter().any(is_a_tree)
}

/// In a bucket, a save is written under its final name, and only these files show that it ended.
pub fn is_committed(folder: &Location, listing: &Listing) -> bool {
    let has_no_time =
        |stated: Value| matches!(stated.child("commit_timestamp_nsecs"), Some(Value::None));
    listing.has_file("commit_success.txt") || !stated(folder, listing).is_some_and(has_no_time)
}

fn stated(folder: &Location, listing: &Listing) -> Option<Value> {
    listing.has_file(METADATA).then(|| json::parse(&folder.join(METADATA).open().ok()?).ok())?
}

pub fn open(folder: &Location, listing: &Listing, options: &OpenOptions) -> Result<Assembly> {
    if orbax::is_a_tree(folder, listing) {
        return assemble(folder, orbax::read(folder, &options.engine)?, "one tree".to_owned());
    }
    let mut items = Vec::new();
    let mut unread = Vec::new();
    for name in &listing.folders {
        let item = folder.join(name);
        let inside = item.list()?;
        if super::is_uncommitted(name) {
            return Err(super::never_committed(&item));
        } else if orbax::is_a_tree(&item, &inside) {
            items.push((name, orbax::read(&item, &options.engine)?));
        } else if let Some(document) = DOCUMENTS.iter().find(|name| inside.has_file(name)) {
            items.push((name, read_document(item.join(document))?));
        } else if !name.starts_with('.') {
            unread.push(name);
        }
    }
    let handlers = stated(folder, listing).and_then(|it| it.child("item_handlers").cloned());
    let lost = handlers.iter().flat_map(Value::entries).find_map(|(name, _)| {
        let error = Error::missing_file("this item of the save is missing");
        let name = name.as_key();
        (!listing.has_folder(&name)).then(|| error.in_file(format!("{folder}/{name}")))
    });
    // The file that stands for the save is then a tree's.
    items.sort_by_key(|(_, item)| item.format != Format::Orbax);
    if items.first().is_none_or(|(_, item)| item.format != Format::Orbax) {
        return Err(lost.unwrap_or_else(|| no_arrays(folder)));
    }
    let description = match &items[..] {
        [_] => "one tree".to_owned(),
        _ => format!("the items {}", some_of(items.iter().map(|(name, _)| name), 5)),
    };
    let mut whole = joined(items);
    whole.problem = lost.or(whole.problem);
    if !unread.is_empty() {
        let note = format!("neither a tree nor JSON, and so left out: {}", some_of(unread, 5));
        whole.notes.push(crate::Note::new(note));
    }
    assemble(folder, whole, description)
}

fn read_document(location: Location) -> Result<Contents> {
    let file = location.open()?;
    let root = json::parse(&file)?;
    Ok(Contents { data_files: vec![(location, file)], ..Contents::new(Format::Json, root) })
}

/// Each item under its name, but for a tree that is alone or was given none. The trees come first.
fn joined(items: Vec<(&String, Contents)>) -> Contents {
    let (first_name, first) = &items[0];
    let is_apart = |(name, item): &(&String, Contents)| {
        item.format != Format::Orbax && first.root.child(name).is_none()
    };
    let is_unnamed = *first_name == DEFAULT_ITEM && items[1..].iter().all(is_apart);
    let named = items.iter().map(|(name, item)| (Value::text(name), item.root.clone()));
    let root = match items.len() {
        1 => first.root.clone(),
        _ if is_unnamed => {
            let own = first.root.children().map(|(key, child)| (key.into_owned(), child.clone()));
            Value::map(own.chain(named.skip(1)))
        }
        _ => Value::map(named),
    };
    let mut whole = Contents { form: first.form.clone(), ..Contents::new(Format::Orbax, root) };
    for (_, item) in items {
        whole.problem = whole.problem.or(item.problem);
        whole.notes.extend(item.notes);
        whole.data_files.extend(item.data_files);
    }
    whole
}

/// One of the files, a `_METADATA` if there is one, stands for all.
fn assemble(folder: &Location, mut contents: Contents, description: String) -> Result<Assembly> {
    if contents.data_files.is_empty() {
        return Err(no_arrays(folder));
    }
    let metadata = contents.data_files.iter().position(|(at, _)| at.name() == orbax::METADATA);
    let (location, bytes) = contents.data_files.remove(metadata.unwrap_or(0));
    let name = location.relative_to(folder).unwrap_or_default();
    let file = File { describes_others: true, ..File::new(location, &name, Some(bytes), contents) };
    let stored = file.stored();
    let assembly = Assembly::single(file).in_layout(Layout::Orbax).described_as(description);
    let optimizer = optax::view(&stored, assembly.model());
    Ok(assembly.with_training_views(optimizer.map(Ok), None))
}

fn no_arrays(folder: &Location) -> Error {
    let error = Error::missing_file("Orbax began this save, but it has no arrays").in_file(folder);
    error.with_help("copy all of the folder, or use another save")
}
