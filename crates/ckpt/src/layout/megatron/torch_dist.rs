//! `torch_dist`: a DCP of whole tensors under flat names, whatever the parallelism was.

use super::{common, optimizer};
use crate::arch::megatron::is_extra_state;
use crate::error::{Error, Note, Result};
use crate::format::{Flaw, json};
use crate::layout::assembly::Assembly;
use crate::layout::{Checkpoint, Layout, OpenOptions, Tensors, dcp};
use crate::model::{Entry, Value};
use crate::source::{Listing, Location};
use crate::text::count;
use crate::wording::{Setting, text};

/// It names the form of the save, and is how Megatron knows one.
pub const BACKEND: &str = "metadata.json";
/// What NeMo has around the model.
const WRAPPERS: [&str; 2] = ["model.", "module."];

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    match backend(folder, listing).as_deref() {
        Some("torch_dist") => {}
        Some(other) => {
            return Err(Error::unsupported(format!(
                "it is a save of Megatron's in the form {other}"
            ))
            .with_help("load it with the Megatron that wrote it, and save it as torch_dist"));
        }
        None if listing.has_file(common::FILE) => {}
        None => return Ok(None),
    }
    let Some(mut assembly) = dcp::open(folder, listing, options)? else { return Ok(None) };
    if options.merge_rules.is_some() {
        let message =
            text!("its tensors are whole, so there is nothing for {} to do", Setting::MergeRules);
        return Err(Error::invalid(message));
    }
    let root = assembly.files()[0].root().clone();
    let (state, weights): (Vec<Entry>, Vec<Entry>) =
        tensors(&root).partition(|entry| optimizer::is_state(&entry.name));
    let notes = Vec::from_iter((!state.is_empty()).then(|| {
        Note::new(text!(
            "left out the optimizer's state ({} has it)",
            Setting::View.to("optimizer")
        ))
    }));
    if let Some(lifted) = common::lifted(&root) {
        assembly.files_mut()[0].contents.root = lifted;
    }
    let data_files = assembly.files().iter().filter(|file| !file.describes_others).count();
    let description = format!("Megatron's torch_dist, {}", count(data_files, "data file"));
    let assembly = assembly.in_layout(Layout::Megatron).described_as(description);
    Ok(Some(assembly.with_model(Ok(Tensors { entries: weights, notes }))))
}

fn backend(folder: &Location, listing: &Listing) -> Option<String> {
    let file = listing.has_file(BACKEND).then(|| folder.join(BACKEND))?;
    let root = json::parse(&file.open().ok()?).ok()?;
    Some(root.child("sharded_backend")?.as_str()?.to_owned())
}

/// The items that are tensors, but for those that hold pickled state.
pub fn tensors(root: &Value) -> impl Iterator<Item = Entry> {
    let entry =
        |(key, value): &(Value, Value)| Some(Entry::new(key.as_str()?, value.as_tensor()?.clone()));
    root.entries().iter().filter_map(entry).filter(|entry| !is_extra_state(&entry.name))
}

pub fn unwrapped(name: &str) -> &str {
    WRAPPERS.iter().fold(name, |name, wrapper| name.strip_prefix(wrapper).unwrap_or(name))
}

/// The tensors can be read without these files, but Megatron will not load them.
pub fn audit(checkpoint: &Checkpoint, _: &[Entry]) -> Result<Vec<Flaw>> {
    let Some(first) = checkpoint.files().first().filter(|file| file.describes_others) else {
        return Ok(Vec::new());
    };
    let folder = first.location.parent();
    let listing = folder.list()?;
    let has_common = listing.has_file(common::FILE) || common::is_in(first.root());
    let lacking = match (backend(&folder, &listing), has_common) {
        (None, true) => BACKEND,
        (Some(_), false) => common::FILE,
        _ => return Ok(Vec::new()),
    };
    let error = Error::missing_file("it is missing or cannot be read, and Megatron needs it");
    let help = "copy it into the folder; the save may also be unfinished";
    Ok(vec![Flaw::Damage(error.in_file(folder.join(lacking)).with_help(help))])
}
