//! Creating keys.

use super::ChangeKind;
use super::assignment::Type;
use super::find::{Finder, Referent, Spot};
use super::plan::{Plan, key_in};
use super::request::SetRequest;
use super::set::set_stored;
use crate::error::{Error, Result};
use crate::format::{KeyType, NeededType};
use crate::model::edit::{Action, Typing};
use crate::model::{Value, key};

/// Creates `text` in the deepest map that a start of it leads to, in every file that has that map.
pub fn add(plan: &mut Plan<'_>, text: &str, mut request: SetRequest<'_>) -> Result<()> {
    let finder = plan.finder;
    let is_a_word = |end: &&str| !end.is_empty() && end.chars().all(char::is_alphabetic);
    if let Some(word) = text.rsplit_once(':').map(|(_, end)| end).filter(is_a_word) {
        return Err(Error::invalid(format!("{word:?} is not a type")).with_help(
            "the types are int, float, bool, str, bytes, json and the dtypes; quote a key with a colon as [\"a:b\"]",
        ));
    }
    let (mut parents, mut name) = deepest_maps(finder, text)?;
    let format = finder.files[parents[0].file].format();
    let row = format.row();
    let tensor = request.new_tensor(format)?;
    let is_tensor = tensor.is_some();
    let is_at_top = parents[0].path.is_empty();
    // The files beside the model take a new key only under one of their own.
    parents.retain(|parent| !is_at_top || parent.file < finder.checkpoint.files().len());

    if is_tensor && parents.first().is_some_and(|parent| parent.key.is_empty()) {
        parents = home_of_weights(finder)?.map_or(parents, |home| vec![home]);
    } else if !is_tensor
        && !parents.is_empty()
        && let Some(section) = row.metadata_section
    {
        // Only some shards may have metadata, or this key in it.
        let own = key::under(&name, section).unwrap_or(&name);
        let prefix = &finder.files[parents[0].file].prefix;
        let existing = finder.stored_at(&key::join(prefix, &key::join(section, own)));
        existing.iter().try_for_each(|spot| set_stored(plan, spot, &request))?;
        name = key::join(section, own);
        parents = finder.stored_at(prefix);
        parents.retain(|root| {
            finder.files[root.file].format() == format
                && existing.iter().all(|spot| spot.file != root.file)
        });
    }
    // Shards hold each tensor once, and of a format's own split only the first part has keys.
    if !finder.checkpoint.assembly.files_apart() && (is_tensor || row.has_own_split) {
        parents.truncate(1);
    }

    let (value, typing) = match (tensor, (row.needed_type)(&name), request.kind) {
        (Some(tensor), ..) => (Value::Tensor(tensor), Typing::Usual),
        (None, Some(NeededType { kind, by }), None) => {
            let known = match kind {
                KeyType::Text => Type::Str,
                KeyType::Number(dtype) => Type::Number(dtype),
            };
            request.kind = Some(known);
            let help =
                format!("{by} needs it to be {known}; to store another type, write KEY:TYPE=VALUE");
            request.value(format, None).map_err(|error| error.with_help(help))?
        }
        (None, ..) => request.value(format, None)?,
    };
    let typing = if typing == Typing::Kept { Typing::Usual } else { typing };
    plan.notes.extend(request.given.line_ends_note(&value));
    for parent in &parents {
        plan.edit(parent, Action::Insert(key_in(&parent.value, &name), value.clone(), typing));
        plan.report(
            ChangeKind::Add,
            &key::join(&parent.key, &name),
            Some(parent.file),
            None,
            Some(&value),
        );
    }
    Ok(())
}

/// The maps, of which there is at least one, and the rest of the key.
fn deepest_maps(finder: &Finder<'_>, text: &str) -> Result<(Vec<Spot>, String)> {
    let cuts = text
        .rmatch_indices(['.', '['])
        .map(|(at, _)| (&text[..at], text[at..].trim_start_matches('.')));
    let maps = |(parent, name): (&str, &str)| {
        let mut maps = finder.stored_at(parent);
        maps.retain(|spot| matches!(spot.value, Value::Map(_)));
        let unquoted = key::unquote(name).filter(|(_, rest)| rest.is_empty());
        (!maps.is_empty() && !name.is_empty())
            .then(|| (maps, unquoted.map_or(name.to_owned(), |(name, _)| name)))
    };
    cuts.chain([("", text)])
        .find_map(maps)
        .ok_or_else(|| Error::invalid("there is no dict to add it to"))
}

/// The map that the last weight of the view has its name in.
fn home_of_weights(finder: &Finder<'_>) -> Result<Option<Spot>> {
    match finder.view().last().map(|entry| finder.target(entry)) {
        Some(Referent::Stored(last)) => {
            let home = |depth: usize| {
                let (path, rest) = last.path.split_at(depth);
                let value = finder.files[last.file].root().follow(path)?.clone();
                (key::at(&value, rest) == last.key).then(|| Spot {
                    file: last.file,
                    path: path.to_vec(),
                    key: String::new(),
                    value,
                })
            };
            Ok((0..last.path.len()).find_map(home))
        }
        Some(_) if !finder.checkpoint.stores_tensors_whole() => {
            Err(Error::unsupported("a weight cannot be added to a distributed checkpoint"))
        }
        _ => Ok(None),
    }
}
