//! Editing the plain values of a checkpoint, each of which is a `torch.save` inside a data file.
//!
//! An item that keeps its length is overwritten. Any other goes to the end of its file, and the
//! metadata is pointed there.

use foldhash::HashMap;
use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::format::{self, Body, Format, Signature};
use crate::layout::revise::Draft;
use crate::model::Value;
use crate::model::edit::{Action, Edit, Typing};
use crate::source::{Overlay, Span};

/// Turns the edits to the saved tree, which the first of `drafts` shows, into edits to the files.
pub fn redirect(drafts: &mut [Draft<'_>]) -> Result<()> {
    let edits = std::mem::take(&mut drafts[0].edits);
    let tree = drafts[0].root.clone();
    if edits.is_empty() {
        return Ok(());
    }
    let mut placed = vec![false; edits.len()];
    let catalogues =
        Vec::from_iter((0..drafts.len()).filter(|&at| drafts[at].file.describes_others));
    for at in catalogues {
        let metadata = format::read(drafts[at].overlay.base())?.root;
        let stores = metadata.child("storage_data").map(Value::entries).unwrap_or_default();
        let is_a_value = |(_, (index, _)): &(usize, &(Value, Value))| {
            index.child("offset").and_then(Value::as_list).is_none()
        };
        let items = stores.iter().enumerate().filter(is_a_value);
        let items: HashMap<&str, usize> = items
            .filter_map(|(at, (index, _))| Some((index.child("fqn")?.as_str()?, at)))
            .collect();

        let mut by_item = IndexMap::<usize, Vec<Edit>>::new();
        for (edit, placed) in edits.iter().zip(&mut placed) {
            let keys = edit.keys(&tree);
            let inside = usize::from(matches!(edit.action, Action::Remove | Action::Rename(_)));
            let item = |depth: usize| Some((depth, *items.get(&*keys[..depth].join("."))?));
            if let Some((depth, item)) = (1..=keys.len().saturating_sub(inside)).find_map(item) {
                by_item
                    .entry(item)
                    .or_default()
                    .push(Edit { path: edit.path[depth..].to_vec(), ..edit.clone() });
                *placed = true;
            }
        }
        for (item, edits) in by_item {
            for (field, number) in revise_item(drafts, stores, &stores[item].1, &edits)? {
                let position = |value: &Value, name: &str| {
                    value.entries().iter().position(|(key, _)| key.as_key() == name)
                };
                let path =
                    position(&metadata, "storage_data").zip(position(&stores[item].1, field));
                let (section, field) = path.ok_or_else(malformed)?;
                drafts[at].edits.push(Edit::put(
                    vec![section, item, field],
                    Value::integer(number.into()),
                    Typing::Kept,
                ));
            }
        }
        drafts[at].root = metadata;
    }
    match edits.iter().zip(placed).find(|(_, placed)| !placed) {
        Some((edit, _)) => {
            let message = "the items of a distributed checkpoint can be set, but not added, deleted, renamed or resized";
            let error = Error::unsupported(message).at_key(&edit.name(&tree));
            Err(error.with_help("`ckpt convert` drops and renames tensors"))
        }
        None => Ok(()),
    }
}

/// Edits the item that `info`, one of `stores`, places. Returns the fields of `info` that change.
fn revise_item(
    drafts: &mut [Draft<'_>],
    stores: &[(Value, Value)],
    info: &Value,
    edits: &[Edit],
) -> Result<Vec<(&'static str, u64)>> {
    let place = |info: &Value| {
        Some((
            info.child("relative_path")?.as_key().into_owned(),
            info.child("offset")?.as_u64()?,
            info.child("length")?.as_u64()?,
        ))
    };
    let (name, offset, len) = place(info).ok_or_else(malformed)?;
    let file = &mut drafts
        .iter_mut()
        .find(|draft| draft.file.name() == name)
        .ok_or_else(malformed)?
        .overlay;
    let old = file.span()?.slice(offset, len)?;
    let Body::Patched(new) =
        format::revise(Overlay::new(old.clone()), &format::read(&old)?.root, edits, true)?.body
    else {
        return Err(Error::unsupported("a tensor inside one of its values cannot be replaced"));
    };
    let new = Span::new_bytes(new.span()?.to_vec()?);
    if new.len() == len {
        file.write(offset, new);
        return Ok(Vec::new());
    }
    let last = stores
        .iter()
        .filter_map(|(_, info)| place(info))
        .filter(|place| place.0 == name)
        .map(|place| place.1)
        .max();
    if format::detect(&file.base().tail(last.unwrap_or(0))?)
        == Ok(Signature::Bare(Format::Safetensors))
    {
        let message = "the new value takes more or less room, and nothing can follow the safetensors in this file";
        return Err(Error::unsupported(message).in_file(old.file()));
    }
    let fields = vec![("offset", file.len()), ("length", new.len())];
    file.write(offset, Span::zeros(len));
    file.write(file.len(), new);
    Ok(fields)
}

fn malformed() -> Error {
    Error::damaged("the metadata does not say where a value is")
}
