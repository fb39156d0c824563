//! Finding the weights among everything else that one file holds.

use super::{File, Tensors, optimizer};
use crate::error::{Error, Note, Result};
use crate::format::{Format, safetensors};
use crate::model::{Entry, Role, Value, key};
use crate::text::{count, some_of};
use crate::wording::{Setting, text};

/// The keys under which training scripts save a state dict, likeliest first.
const WRAPPERS: &[&str] = &[
    "state_dict",
    "model_state_dict",
    "model",
    "module",
    "model_state",
    "net",
    "network",
    "weights",
    "params",
];

/// Keys that may stand around one of those, and that mean nothing by themselves.
const ENVELOPES: &[&str] = &["app", "state", "train_state", "checkpoint", "items"];

/// The model view of one file.
pub fn of_file(file: &File) -> Result<Tensors> {
    let found = bare_parameters(file).unwrap_or_else(|| of(file.root()));
    let Tensors { entries, notes } = without_training_state(file.format(), found);
    let mut entries = file.claim(entries);
    restore_aliases(file, &mut entries).map_err(|error| error.in_file(&file.location))?;
    Ok(Tensors { entries, notes })
}

/// Leaves out what `format` shows by its name to be training state, unless there is nothing else.
pub fn without_training_state(format: Format, tensors: Tensors) -> Tensors {
    let Tensors { mut entries, mut notes } = tensors;
    let is_state = |entry: &Entry| (format.row().is_training_state)(&entry.name);
    let left = entries.iter().filter(|entry| is_state(entry)).count();
    if left > 0 && left < entries.len() {
        entries.retain(|entry| !is_state(entry));
        notes.push(Note::new(text!(
            "left out {} of training state ({} has them)",
            count(left, "tensor"),
            Setting::View.to("optimizer")
        )));
    }
    Tensors { entries, notes }
}

/// All the tensors, if the file is a tree of modules with nothing of training around it.
fn bare_parameters(file: &File) -> Option<Tensors> {
    let row = file.format().row();
    let entries = row.nests_modules.then(|| key::tensors(file.root()))?;
    let shows_a_wrapper = |entry: &Entry| {
        (row.is_training_state)(&entry.name) || entry.name.split('.').any(|part| part == "params")
    };
    (!entries.iter().any(shows_a_wrapper)).then(|| entries.into())
}

/// The weights under `root`.
pub fn of(root: &Value) -> Tensors {
    let mut inner = root;
    let mut path = Vec::new();
    while let Some((name, child)) = towards_the_weights(inner) {
        inner = child;
        path.push(name);
    }
    let entries = state_dict(inner);
    let mut notes = Vec::from_iter(
        (!path.is_empty() || is_module(inner))
            .then(|| left_out(root, &path, entries.len()))
            .flatten(),
    );
    if !optimizer::is_one(inner) && inner.children().any(|(_, child)| optimizer::is_within(child)) {
        notes.push(Note::new(text!("no subtree stands out as the model, so the optimizer's tensors are in it too; {} picks one", Setting::Root)));
    }
    let extra = inner
        .entries()
        .iter()
        .filter(|(name, value)| name.as_key().ends_with("_extra_state") && !value.holds_tensors())
        .count();
    if extra > 0 {
        notes.push(Note::new(format!(
            "left out {} that no tensor holds (`ckpt tree` shows them)",
            count(extra, "_extra_state value")
        )));
    }
    Tensors { entries, notes }
}

type Child<'a> = (String, &'a Value);

fn towards_the_weights(value: &Value) -> Option<Child<'_>> {
    // Each name that is tried costs a search of all the keys, and a flat state dict has very many.
    value.children().find(|(_, child)| child.is_container() && child.holds_tensors())?;
    wrapper(value).or_else(|| envelope(value)).or_else(|| beside_an_optimizer(value))
}

/// The child that holds the weights under one of the usual names.
fn wrapper(value: &Value) -> Option<Child<'_>> {
    // A flat state dict can have a stray entry of such a name.
    let beside = value
        .entries()
        .iter()
        .filter(|(name, value)| value.as_tensor().is_some() && name.as_key().contains('.'))
        .count();
    let holds_weights = |child: &&Value| {
        matches!(child, Value::Map(_))
            && child.holds_tensors()
            && (beside == 0 || key::tensors(child).len() > beside)
    };
    WRAPPERS
        .iter()
        .find_map(|&name| Some((name.to_owned(), value.child(name).filter(holds_weights)?)))
}

fn envelope(value: &Value) -> Option<Child<'_>> {
    ENVELOPES.iter().find_map(|&name| {
        Some((name.to_owned(), value.child(name).filter(|child| wrapper(child).is_some())?))
    })
}

/// If `value` holds an optimizer and just one other container of tensors, that container.
fn beside_an_optimizer(value: &Value) -> Option<Child<'_>> {
    let holders =
        value.children().filter(|(_, child)| child.is_container() && child.holds_tensors());
    let (optimizers, others): (Vec<_>, Vec<_>) =
        holders.partition(|(_, child)| optimizer::is_within(child));
    let has_loose_weights = value
        .children()
        .any(|(name, child)| child.as_tensor().is_some() && name.as_key().contains('.'));
    match (&optimizers[..], &others[..]) {
        ([_, ..], [(name, only)]) if !has_loose_weights => Some((name.as_key().into_owned(), only)),
        _ => None,
    }
}

fn left_out(root: &Value, path: &[String], kept: usize) -> Option<Note> {
    let left = key::tensors(root).len().checked_sub(kept).filter(|&left| left > 0)?;
    let left = count(left, "tensor");
    let others = root.children().filter(|(name, child)| {
        path.first().is_some_and(|taken| name.as_key() != *taken) && child.holds_tensors()
    });
    let others = some_of(others.map(|(name, _)| name.as_key().into_owned()), 4);
    Some(Note::new(match (path.join("."), others.is_empty()) {
        (path, _) if path.is_empty() => {
            text!(
                "left out {left} not in the module's state dict; {} has all",
                Setting::View.to("stored")
            )
        }
        (path, true) => {
            text!(
                "the model is under {path}; left out {left} ({} has all)",
                Setting::View.to("stored")
            )
        }
        (path, false) => text!(
            "the model is under {path}; left out {left} under {others} ({} has all, {} picks another)",
            Setting::View.to("stored"),
            Setting::Root
        ),
    }))
}

/// What `state_dict()` would return for a pickled `nn.Module`; of anything else, every tensor.
pub fn state_dict(value: &Value) -> Vec<Entry> {
    if !is_module(value) {
        return key::tensors(value);
    }
    let mut entries = Vec::new();
    collect_module(value, "", &mut entries);
    entries
}

fn is_module(value: &Value) -> bool {
    value.class().is_some()
        && value.child("_parameters").is_some()
        && value.child("_modules").is_some()
}

fn collect_module(module: &Value, prefix: &str, entries: &mut Vec<Entry>) {
    let members = |field| module.child(field).map(Value::entries).unwrap_or_default();
    let transient =
        module.child("_non_persistent_buffers_set").and_then(Value::as_list).unwrap_or_default();
    let persistent = |(name, _): &&(Value, Value)| {
        !transient.iter().any(|other| other.as_key() == name.as_key())
    };
    let parameters = members("_parameters").iter().map(|member| (member, None));
    let buffers =
        members("_buffers").iter().filter(persistent).map(|member| (member, Some(Role::Buffer)));
    for ((name, value), role) in parameters.chain(buffers) {
        let name = key::join(prefix, &name.as_key());
        entries.extend(
            key::tensors(value)
                .iter()
                .map(|entry| Entry { role, ..entry.renamed(key::join(&name, &entry.name)) }),
        );
    }
    for (name, child) in members("_modules") {
        collect_module(child, &key::join(prefix, &name.as_key()), entries);
    }
}

/// Brings back the names that `convert --dedup` stored only in the metadata.
fn restore_aliases(file: &File, entries: &mut Vec<Entry>) -> Result<()> {
    let aliases = safetensors::aliases(file.root())?;
    if aliases.is_empty() {
        return Ok(());
    }
    let stored: foldhash::HashMap<&str, &Entry> =
        entries.iter().map(|entry| (&*entry.name, entry)).collect();
    // Another tool may have written the alias out and kept our metadata.
    let restored = aliases.iter().filter(|(alias, _)| !stored.contains_key(alias.as_str())).map(
        |(alias, original)| {
            let missing = || {
                Error::damaged(format!(
                    "it is recorded as equal to {original}, which is not in the file"
                ))
            };
            let entry = stored.get(original.as_str()).ok_or_else(|| {
                missing()
                    .at_key(alias)
                    .with_help(text!("{} lists what is", Setting::View.to("stored")))
            })?;
            Ok(Entry { file: None, ..entry.renamed(alias) })
        },
    );
    let restored = restored.collect::<Result<Vec<_>>>()?;
    entries.extend(restored);
    Ok(())
}
