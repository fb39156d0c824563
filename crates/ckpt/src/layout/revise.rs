//! From edits to some files, to revisions of all the files that have to change with them.

use foldhash::HashMap;

use super::{Checkpoint, File, reindex, split_gguf};
use crate::error::{Error, Result};
use crate::format::{self, Revision};
use crate::model::edit::{self, Action, Edit, Typing};
use crate::model::{Tensor, Value, key};
use crate::source::{Location, Overlay, Span, Write};

/// One file with all that is to be done to it.
pub struct Draft<'a> {
    pub file: &'a File,
    pub overlay: Overlay,
    /// Where the paths of `edits` start.
    pub root: Value,
    pub edits: Vec<Edit>,
}

pub struct Revised {
    pub location: Location,
    pub old: Span,
    pub revision: Revision,
}

/// A tensor of a file after its edits: the name that it had, its name, and itself.
pub type Renamed = (Option<String>, String, Tensor);

impl Checkpoint {
    /// `files` start with the checkpoint's own. Only those that change are returned.
    pub(crate) fn revise(
        &self,
        files: Vec<(&File, Vec<Edit>)>,
        writes: Vec<Write>,
        in_place: bool,
    ) -> Result<Vec<Revised>> {
        let overlays = Overlay::of_files(writes)?
            .into_iter()
            .map(|overlay| (overlay.base().file().to_owned(), overlay));
        let mut overlays: HashMap<String, Overlay> = overlays.collect();
        let mut drafts = Vec::new();
        for (file, edits) in files {
            let bytes = file.require_bytes()?;
            let overlay =
                overlays.remove(bytes.file()).unwrap_or_else(|| Overlay::new(bytes.clone()));
            drafts.push(Draft { file, overlay, root: file.root().clone(), edits });
        }
        if let Some(stray) = overlays.into_keys().next() {
            return Err(Error::invalid("it is no part of what was opened")
                .in_file(stray)
                .with_help("open its folder"));
        }

        let own = &mut drafts[..self.files().len()];
        let indexes = (self.layout_row().revise)(self, own, in_place)?;
        drafts.retain(|draft| !draft.edits.is_empty() || draft.overlay.patched_bytes() > 0);
        let revise = |Draft { file, overlay, root, edits }| {
            let old = Overlay::base(&overlay).clone();
            Ok(Revised {
                location: file.location.clone(),
                old,
                revision: format::revise(overlay, &root, &edits, in_place)?,
            })
        };
        drafts.into_iter().map(revise).chain(indexes.into_iter().map(Ok)).collect()
    }
}

impl Draft<'_> {
    pub fn moves_tensors(&self) -> bool {
        self.edits.iter().any(|edit| match &edit.action {
            Action::Insert(_, value, _) => value.holds_tensors(),
            _ => self.root.follow(&edit.path).is_some_and(Value::holds_tensors),
        })
    }
}

/// Where each tensor is in one file, an edit that moves tensors changes the indexes and the counts.
pub fn keep_shards_in_step(
    checkpoint: &Checkpoint,
    drafts: &mut [Draft<'_>],
    in_place: bool,
) -> Result<Vec<Revised>> {
    if checkpoint.assembly.files_apart() || !drafts.iter().any(Draft::moves_tensors) {
        return Ok(Vec::new());
    }
    let after: Vec<Vec<Renamed>> =
        drafts.iter().map(|draft| edit::tensors_after(&draft.root, &draft.edits)).collect();
    require_distinct(drafts, &after)?;
    keep_split_count(drafts, &after)?;
    if in_place || drafts.len() > 1 || checkpoint.folder().is_some() {
        return reindex::revise_indexes(drafts, &after);
    }
    Ok(Vec::new())
}

fn require_distinct(drafts: &[Draft<'_>], after: &[Vec<Renamed>]) -> Result<()> {
    let mut holders = HashMap::default();
    for (draft, tensors) in drafts.iter().zip(after) {
        for (old, name, _) in tensors {
            let is_new = old.as_ref() != Some(name);
            match holders.insert((&draft.file.prefix, name), (draft.file.name(), is_new)) {
                Some((other, was_new)) if other != draft.file.name() && (is_new || was_new) => {
                    return Err(Error::invalid(format!(
                        "names collide: {other} and {} would both hold {name}",
                        draft.file.name()
                    )));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Each part of a split GGUF states how many tensors all have together.
fn keep_split_count(drafts: &mut [Draft<'_>], after: &[Vec<Renamed>]) -> Result<()> {
    const KEY: &str = "split.tensors.count";
    let before: usize = drafts.iter().map(|draft| key::tensors(&draft.root).len()).sum();
    let count: usize = after.iter().map(Vec::len).sum();
    if !split_gguf::is_part(drafts[0].file) || count == before {
        return Ok(());
    }
    if drafts.len() == 1 {
        let error = Error::invalid(
            "this is one part of a split GGUF, and every part counts the tensors of all",
        );
        return Err(error.in_file(&drafts[0].file.location).with_help("open the first part"));
    }
    for draft in drafts {
        // The later parts' keys are left out of their roots.
        let entries = [draft.root.entries(), &[(Value::text(KEY), Value::None)]].concat();
        draft.edits.push(Edit::put(
            vec![entries.len() - 1],
            Value::Int(count as i64),
            Typing::Kept,
        ));
        draft.root = Value::map(entries);
    }
    Ok(())
}
