//! Editing a pickle: find the edges that the edits are about (`route`), make nodes for the new
//! values (`values`), change those edges (`splice`), and put the pickle back (`container`).

mod container;
mod module_versions;
mod route;
mod splice;
mod values;

use ckpt_pickle::{Graph, Payload};
use foldhash::HashSet;

use self::route::Router;
use self::values::{Container, Maker};
use super::archive::TorchZip;
use super::legacy::{self, Legacy};
use super::storage::Storages;
use super::{Pickle, lower};
use crate::error::{Note, Result};
use crate::format::numpy::only_overwritten;
use crate::format::{Body, Revision, Signature, detect};
use crate::model::edit::Edit;
use crate::model::{Tensor, Value};
use crate::source::{Span, zip};

/// A pickle after its edits.
struct EditedPickle {
    pickle: Pickle,
    /// The storages that are new, by key.
    storages: Vec<(String, Tensor)>,
    notes: Vec<Note>,
}

pub fn revise(file: &Span, root: &Value, edits: &[Edit]) -> Result<Revision> {
    let finish = |edited: EditedPickle, body: Body| {
        let dangers = lower::contents(&edited.pickle, &Storages::none(), 0)?.dangers;
        Ok(Revision { body, notes: edited.notes, dangers: Some(dangers) })
    };
    if detect(file)? == Signature::Zip {
        let records = zip::records(file)?;
        let archive = TorchZip::of(&records).ok_or_else(only_overwritten)?;
        let old = archive.pickle("data")?;
        let folder = archive.path("data/");
        let taken = records.keys().filter_map(|name| name.strip_prefix(&folder));
        let edited = edit(&old, root, edits, Container::Zip, taken)?;
        let body = container::zip(file, &archive, &old, &edited)?;
        return finish(edited, body);
    }
    let first = Pickle::parse(file)?;
    if legacy::is_magic(&first.graph) {
        let legacy = Legacy::parse(file, &first)?;
        let edited = edit(
            &legacy.object,
            root,
            edits,
            Container::Legacy,
            legacy.storages.keys().map(String::as_str),
        )?;
        let body = container::legacy(file, &legacy, &edited)?;
        return finish(edited, body);
    }
    let edited = edit(&first, root, edits, Container::Bare, std::iter::empty())?;
    let body = container::in_a_row(file, 0, &first, &edited)?;
    finish(edited, body)
}

/// Those of `paths` whose very objects other keys lead to. A state dict's tied weights are not one
/// object, but two on one storage.
pub fn shared_objects(file: &Span, paths: &[&[usize]]) -> Result<HashSet<Vec<usize>>> {
    let mut shared = HashSet::default();
    if paths.is_empty() {
        return Ok(shared);
    }
    let pickle = match detect(file)? {
        Signature::Zip => {
            TorchZip::of(&zip::records(file)?).ok_or_else(only_overwritten)?.pickle("data")?
        }
        _ => match Pickle::parse(file)? {
            first if legacy::is_magic(&first.graph) => Legacy::parse(file, &first)?.object,
            only => only,
        },
    };
    let (mut router, references, root) =
        (Router::new(&pickle)?, splice::references(&pickle.graph), pickle.graph.root());
    for path in paths {
        // What has no route cannot be given another storage.
        let route = router.find(root, path).map(|(_, member)| member.value).unwrap_or_default();
        let mut on_the_way = (1..=route.len()).filter_map(|len| router.follow(root, &route[..len]));
        shared.extend(on_the_way.any(|id| references[id.index()] > 1).then(|| path.to_vec()));
    }
    Ok(shared)
}

fn edit<'a>(
    old: &Pickle,
    root: &Value,
    edits: &[Edit],
    container: Container,
    taken_keys: impl Iterator<Item = &'a str>,
) -> Result<EditedPickle> {
    let mut maker =
        Maker::new(Router::new(old)?, container, taken_keys.map(str::to_owned).collect());
    let mut changes = Vec::new();
    for edit in edits {
        changes.extend(maker.changes(edit).map_err(|error| error.at_key(&edit.name(root)))?);
    }
    changes.extend(module_versions::follow(&mut maker, root, edits)?);
    let parted = splice::apply(&mut maker.builder.graph, &changes).then(|| {
        Note::warning("an object that was edited is under other keys too; those keep it as it was, and no longer share it")
    });
    Ok(EditedPickle {
        pickle: emit(&maker.builder.graph, &old.bytes)?,
        storages: maker.storages,
        notes: Vec::from_iter(parted),
    })
}

/// Emits `graph`, which was parsed from `source`, and parses that again.
fn emit(graph: &Graph, source: &Span) -> Result<Pickle> {
    let part = |part| match part {
        Payload::Deferred { offset, len } => source.slice(offset, len),
        Payload::Inline(bytes) => Ok(Span::new_bytes(bytes)),
        _ => Ok(Span::zeros(0)),
    };
    let parts = ckpt_pickle::emit_parts(graph).into_iter().map(part).collect::<Result<Vec<_>>>()?;
    Pickle::parse(&Span::concat(source.file(), parts))
}
