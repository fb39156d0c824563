//! Editing a header. Its order stays, and so do fields that we do not know.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde_json::{Map, Value as Json, json};

use super::{ALIASES, METADATA, StoredAliases, aliases, can_hold, read, write};
use crate::error::{Error, Result};
use crate::format::Body;
use crate::format::writer::Image;
use crate::model::edit::{Action, Edit};
use crate::model::{Tensor, Value};
use crate::source::{Overlay, Span};

/// The edits to one JSON object, by the keys that it had.
#[derive(Default)]
struct Section {
    renamed: HashMap<String, Option<String>>,
    put: Map<String, Json>,
}

impl Section {
    fn apply(&mut self, mut object: Map<String, Json>) -> Map<String, Json> {
        object.append(&mut self.put);
        let rename =
            |(key, value)| Some((self.renamed.get(&key).cloned().unwrap_or(Some(key))?, value));
        object.into_iter().filter_map(rename).collect()
    }
}

pub fn revise(file: &Span, root: &Value, edits: &[Edit]) -> Result<Body> {
    let mut len = [0; 8];
    file.read_at(0, &mut len)?;
    let len = u64::from_le_bytes(len);
    let start = 8 + len;
    let mut header: Map<String, Json> = serde_json::from_slice(&file.slice(8, len)?.to_vec()?)
        .map_err(|error| Error::damaged(error.to_string()))?;

    let (mut top, mut metadata, mut new_tensors) =
        (Section::default(), Section::default(), HashMap::default());
    for edit in edits {
        let refuse = |message: &str| Err(Error::invalid(message).at_key(&edit.name(root)));
        let mut keys = edit.keys(root);
        if let Action::Insert(key, value, _) = &edit.action {
            // With no metadata yet, there is no map to insert into.
            let key = key.as_key();
            match key.strip_prefix("__metadata__.") {
                Some(inner) if keys.is_empty() && value.as_tensor().is_none() => {
                    keys = vec![METADATA.to_owned(), inner.to_owned()];
                }
                _ => keys.push(key.into_owned()),
            }
        }
        let (section, key) = match &keys[..] {
            [key] => (&mut top, key.clone()),
            [_, key] => (&mut metadata, key.clone()),
            _ => return refuse("the whole file cannot be set"),
        };
        match (&edit.action, keys[0] == METADATA, keys.len()) {
            (Action::Remove, ..) => drop(section.renamed.insert(key, None)),
            (Action::Rename(name), is_metadata, depth)
                if (is_metadata || name.as_key() == METADATA) && depth == 1 =>
            {
                return refuse("safetensors reserves the name __metadata__");
            }
            (Action::Rename(name), ..) => {
                drop(section.renamed.insert(key, Some(name.as_key().into_owned())))
            }
            (Action::Put(value, _) | Action::Insert(_, value, _), is_metadata, depth) => {
                match (value, is_metadata, depth) {
                    (Value::Tensor(tensor), false, _) if can_hold(tensor.dtype()) => {
                        let entry = json!({"dtype": tensor.dtype().name(), "shape": tensor.shape(), "data_offsets": null});
                        section.put.insert(key.clone(), entry);
                        new_tensors.insert(key, tensor.clone());
                    }
                    (Value::Str(text), true, 2) => drop(section.put.insert(key, (**text).into())),
                    _ => {
                        return refuse(
                            "safetensors holds only tensors of its own dtypes, and text under __metadata__",
                        );
                    }
                }
            }
        }
    }

    keep_aliases_true(root, &top, &mut metadata)?;
    if !metadata.put.is_empty() || !metadata.renamed.is_empty() {
        let old = header.get(METADATA).and_then(Json::as_object).cloned().unwrap_or_default();
        let position = header.keys().position(|key| key == METADATA).unwrap_or(0);
        header.shift_insert(position, METADATA.to_owned(), metadata.apply(old).into());
    }
    let loses_tensors = top.renamed.iter().any(|(key, name)| key != METADATA && name.is_none());
    if loses_tensors || !new_tensors.is_empty() {
        // Read again, since `file` may show values that `root` does not have yet.
        return rearranged(&read(file)?.root, header, top, new_tensors);
    }
    let new = Span::new_bytes(write::header(&top.apply(header), len as usize)?);
    if new.len() == start {
        return Ok(Body::Patched(Overlay::after(
            file,
            Overlay::difference(&file.slice(0, start)?, &new)?,
        )?));
    }
    let why = format!(
        "its header takes {} bytes and not {start}, so the tensors have to move",
        new.len()
    );
    Ok(Body::Rewritten(Image::joined([new, file.tail(start)?])?, why))
}

fn rearranged(
    root: &Value,
    mut header: Map<String, Json>,
    mut top: Section,
    new: HashMap<String, Tensor>,
) -> Result<Body> {
    let old = root
        .entries()
        .iter()
        .filter_map(|(key, value)| Some((key.as_key().into_owned(), value.as_tensor()?.clone())));
    let tensors: HashMap<String, Tensor> = old.chain(new).collect();
    header.append(&mut top.put);
    let is_kept = |name: &String| top.renamed.get(name) != Some(&None);
    let mut kept: Vec<_> = header
        .iter_mut()
        .filter(|(name, _)| is_kept(name))
        .filter_map(|(name, entry)| Some((tensors.get(name)?, name, entry)))
        .collect();
    // Wider types first keeps every tensor aligned.
    kept.sort_by_key(|(tensor, _, entry)| {
        (
            Reverse(tensor.dtype().block_bytes().trailing_zeros()),
            entry["data_offsets"][0].as_u64().unwrap_or(u64::MAX),
        )
    });
    let mut parts = Vec::new();
    let mut end = 0;
    for (tensor, name, entry) in kept {
        tensor.require_data().map_err(|error| error.at_key(name))?;
        entry["data_offsets"] = json!([end, end + tensor.byte_len()]);
        end += tensor.byte_len();
        parts.push(tensor.bytes());
    }
    let header = Span::new_bytes(write::header(&top.apply(header), 0)?);
    Ok(Body::Rewritten(
        Image::joined([header].into_iter().chain(parts))?,
        "its tensors have to move".to_owned(),
    ))
}

/// `--dedup` records names that stand for stored ones.
fn keep_aliases_true(root: &Value, top: &Section, metadata: &mut Section) -> Result<()> {
    let mut aliases = aliases(root)?;
    let is_touched = aliases.values().any(|stored| top.renamed.contains_key(stored));
    if !is_touched || metadata.renamed.contains_key(ALIASES) || top.renamed.contains_key(METADATA) {
        return Ok(());
    }
    for (alias, stored) in &mut aliases {
        let lost = || {
            Error::invalid(format!("{alias} is stored only as an alias of it"))
                .at_key(stored)
                .with_help("`ckpt convert` writes the aliases out")
        };
        *stored =
            top.renamed.get(stored).cloned().unwrap_or(Some(stored.clone())).ok_or_else(lost)?;
    }
    metadata.put.insert(ALIASES.to_owned(), StoredAliases::text(aliases).into());
    Ok(())
}
