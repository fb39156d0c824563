//! Finding the weights among everything else that one file holds.

use super::{File, Tensors};
use crate::error::{Error, Note, Result};
use crate::format::safetensors;
use crate::model::{Entry, Role, Value, key};
use crate::text::{count, some_of};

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
const ENVELOPES: &[&str] = &["app", "state", "checkpoint"];

/// The model view of one file.
pub fn of_file(file: &File) -> Result<Tensors> {
    let Tensors { entries, notes } = of(file.root());
    let mut entries = file.claim(entries);
    restore_aliases(file, &mut entries).map_err(|error| error.in_file(&file.location))?;
    Ok(Tensors { entries, notes })
}

/// The weights under `root`.
pub fn of(root: &Value) -> Tensors {
    let (mut inner, mut path) = (root, Vec::new());
    while let Some((name, child)) = wrapper(inner).or_else(|| envelope(inner)) {
        inner = child;
        path.push(name);
    }
    let entries = state_dict(inner);
    let note = (!path.is_empty() || is_module(inner)).then(|| left_out(root, &path, entries.len()));
    Tensors { entries, notes: note.flatten().into_iter().collect() }
}

/// The child that holds the weights, if one stands out.
fn wrapper(value: &Value) -> Option<(&'static str, &Value)> {
    let holds_weights = |child: &&Value| child.is_container() && child.holds_tensors();
    WRAPPERS.iter().find_map(|&name| Some((name, value.child(name).filter(holds_weights)?)))
}

fn envelope(value: &Value) -> Option<(&'static str, &Value)> {
    ENVELOPES
        .iter()
        .find_map(|&name| Some((name, value.child(name).filter(|child| wrapper(child).is_some())?)))
}

fn left_out(root: &Value, path: &[&str], kept: usize) -> Option<Note> {
    let left = key::tensors(root).len().checked_sub(kept).filter(|&left| left > 0)?;
    let left = count(left, "tensor");
    let others = root.children().filter(|(name, child)| {
        path.first().is_some_and(|taken| name.as_key() != *taken) && child.holds_tensors()
    });
    let others = some_of(others.map(|(name, _)| name.as_key().into_owned()), 4);
    Some(Note::new(match (path.join("."), others.is_empty()) {
        (path, _) if path.is_empty() => {
            format!("left out {left} not in the module's state dict; --view stored has all")
        }
        (path, true) => {
            format!("the model is under {path}; left out {left} (--view stored has all)")
        }
        (path, false) => format!(
            "the model is under {path}; left out {left} under {others} (--view stored has all, --root picks another)"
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
            let entry = stored
                .get(original.as_str())
                .ok_or_else(|| missing().at_key(alias).with_help("--view stored lists what is"))?;
            Ok(Entry { file: None, ..entry.renamed(alias) })
        },
    );
    let restored = restored.collect::<Result<Vec<_>>>()?;
    entries.extend(restored);
    Ok(())
}
