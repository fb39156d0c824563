//! `torch.distributed.checkpoint`.
//!
//! `.metadata` is a pickle that lists each tensor's chunks, which are boxes, and says where in
//! which `.distcp` file each is. Names are paths joined by dots, and `planner_data` has the paths.

mod chunk;
mod edit;
mod hugging_face;
mod items;

use std::sync::Arc;

use ckpt_numeric::DType;
use foldhash::HashMap;
use indexmap::IndexMap;

use self::chunk::{ChunkRange, DataFile};
use super::assembly::Assembly;
use super::newest::RunLayout;
use super::revise::Draft;
use super::{
    Checkpoint, File, FileRole, Layout, LayoutRow, OpenOptions, Revised, Tensors, shards, weights,
};
use crate::error::{Error, Result};
use crate::format::pytorch::dcp::{DATA_EXTENSION, METADATA};
use crate::model::{MAX_DEPTH, Tensor, Value};
use crate::source::{Listing, Location};
use crate::text::{count, skeleton};
use crate::transform::replicas;
use crate::wording::{Setting, text};

pub static ROW: LayoutRow = LayoutRow {
    open_folder: |folder, listing, options| TORCHTITAN.open(folder, listing, options),
    open_file,
    require_openable,
    file_role,
    revise,
    has_whole_files: false,
    may_store_padding: false,
    has_tags: true,
    ..LayoutRow::new(20)
};

/// torchtitan resumes from the newest step that has its metadata.
const TORCHTITAN: RunLayout = RunLayout {
    prefix: "step-",
    tracker: None,
    is_finished: |listing| listing.has_file(METADATA),
    open_step: open_folder,
};

fn file_role(name: &str) -> Option<FileRole> {
    match name {
        METADATA => Some(FileRole::Index),
        _ => name.ends_with(DATA_EXTENSION).then_some(FileRole::Pieces),
    }
}

fn open_folder(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    match open(folder, listing, options)? {
        None => hugging_face::open(folder, listing, options),
        assembly => Ok(assembly),
    }
}

fn open_file(file: &File, options: &OpenOptions) -> Result<Option<Assembly>> {
    if !is_metadata(file) {
        return Ok(None);
    }
    let folder = file.location.parent();
    TORCHTITAN.open(&folder, &folder.list()?, options)
}

/// A data file would pass for the last of the zip archives that it is a run of.
fn require_openable(name: &str) -> Result<()> {
    if name.ends_with(DATA_EXTENSION) {
        return Err(Error::invalid("this is one rank's part of a distributed checkpoint")
            .with_help("open its folder"));
    }
    Ok(())
}

/// Hugging Face's form has no metadata file, and each of its files is edited as it is.
fn revise(_: &Checkpoint, drafts: &mut [Draft<'_>], _: bool) -> Result<Vec<Revised>> {
    if drafts.first().is_some_and(|first| first.file.describes_others) {
        edit::redirect(drafts)?;
    }
    Ok(Vec::new())
}

pub fn is_metadata(file: &File) -> bool {
    file.root().class().is_some_and(|class| {
        class.starts_with("torch.distributed.") && class.ends_with(".Metadata")
    })
}

pub fn open(
    folder: &Location,
    listing: &Listing,
    options: &OpenOptions,
) -> Result<Option<Assembly>> {
    // Ranks that do not coordinate each write a `__RANK.metadata` of their own.
    let mut names: Vec<String> =
        listing.files.iter().filter(|name| skeleton(name).0 == "__#.metadata").cloned().collect();
    if listing.has_file(METADATA) {
        names = vec![METADATA.to_owned()];
    } else if !names.is_empty() {
        let rank =
            |name: &String| skeleton(name.strip_prefix("__")?).1.first()?.parse::<u32>().ok();
        let mut expected = (0..=listing.files.iter().filter_map(rank).max().unwrap_or(0))
            .map(|rank| format!("__{rank}.metadata"));
        if let Some(absent) = expected.find(|name| !names.contains(name)) {
            return Err(shards::missing(folder, &absent, "this rank's file"));
        }
    }
    let has_data = listing.files.iter().any(|name| name.ends_with(DATA_EXTENSION));
    match shards::open_all(folder, &names, options) {
        Ok(files) if !files.is_empty() && files.iter().all(is_metadata) => {
            assemble(folder, files, options).map(Some)
        }
        _ if !has_data => Ok(None),
        Err(error) => Err(error),
        Ok(_) => {
            let message = "it is missing, and without it the .distcp files cannot be placed";
            let help = "it is hidden, so `cp *` skips it; it is also written last, so the save may not have finished";
            Err(Error::missing_file(message).in_file(folder.join(METADATA)).with_help(help))
        }
    }
}

fn assemble(folder: &Location, mut files: Vec<File>, options: &OpenOptions) -> Result<Assembly> {
    let mut catalogue = Catalogue::default();
    for file in &files {
        catalogue.add(file, folder).map_err(|error| error.in_file(&file.location))?;
    }
    let items: Vec<_> = catalogue.items.iter().collect();
    let values = options
        .engine
        .map(&items, |(name, item)| Ok(item.value(name).map_err(|error| error.at_key(name))))?;
    let mut tree = NestedState::default();
    let mut problems = Vec::new();
    problems.extend(catalogue.data.values().filter_map(|data| data.problem()));
    for ((_, item), value) in items.iter().zip(values) {
        match value {
            Ok(value) => tree.insert(&item.path, value),
            // A file that is missing or short spoils many items, and has been named already.
            Err(error) if problems.iter().any(|known: &Error| known.file() == error.file()) => {}
            Err(error) => problems.push(error.in_file(&files[0].location)),
        }
    }

    let ranks = catalogue
        .data
        .keys()
        .filter_map(|name| skeleton(name).1.first()?.parse::<u64>().ok())
        .max()
        .map(|last| last + 1);
    let data_files: Vec<File> =
        catalogue.data.iter().map(|(name, data)| data.as_file(name)).collect();
    let root = tree.into_value();
    for (file, root) in
        files.iter_mut().zip(std::iter::once(root).chain(std::iter::repeat(Value::map([]))))
    {
        file.contents.root = root;
        file.contents.form = None;
        file.describes_others = true;
    }
    let model = model(files[0].root());
    let description =
        format!("torch.distributed.checkpoint, {}", count(data_files.len(), "data file"));
    files.extend(data_files);
    let assembly = Assembly::new(Layout::Dcp, description, files, Ok(model))
        .with_problems(problems)
        .over_ranks(ranks);
    Ok(assembly.at_home(folder, "model"))
}

/// torchtitan puts the weights at the top, beside the optimizer and the rest.
fn model(root: &Value) -> Tensors {
    let at_top = root.entries().iter().filter(|(_, value)| value.as_tensor().is_some()).cloned();
    let at_top = Value::map(at_top);
    if root.child("optimizer").is_none()
        || root.child("model").is_some()
        || at_top.entries().len() < 2
    {
        return weights::of(root);
    }
    let note = crate::Note::new(text!(
        "the model is the tensors at the top; left out the optimizer and the rest ({} has all)",
        Setting::View.to("stored")
    ));
    Tensors { notes: vec![note], ..weights::of(&at_top) }
}

#[derive(Default)]
struct Catalogue {
    items: IndexMap<String, SavedItem>,
    data: IndexMap<String, Arc<DataFile>>,
}

struct SavedItem {
    path: Vec<Value>,
    tensor: Description,
    /// Each chunk by its origin: its shape and its copies.
    chunks: IndexMap<Vec<u64>, (Vec<u64>, Vec<ChunkRange>)>,
}

impl Catalogue {
    fn add(&mut self, metadata: &File, folder: &Location) -> Result<()> {
        let entries = |field| metadata.root().child(field).map(Value::entries).unwrap_or_default();
        let malformed = |name: &str| Error::damaged("its entry is malformed").at_key(name);
        let mut places = HashMap::default();
        for (index, info) in entries("storage_data") {
            let name = index.child("fqn").map(Value::as_key).unwrap_or_default();
            let file = info
                .child("relative_path")
                .and_then(Value::as_str)
                .ok_or_else(|| malformed(&name))?;
            if !self.data.contains_key(file) {
                self.data.insert(
                    file.to_owned(),
                    Arc::new(DataFile::open(folder.join_untrusted(file)?)),
                );
            }
            let place = ChunkRange::new(&self.data[file], info).ok_or_else(|| malformed(&name))?;
            places.insert(
                (name, index.child("offset").and_then(Value::as_sizes).unwrap_or_default()),
                place,
            );
        }

        let paths: HashMap<_, _> = entries("planner_data")
            .iter()
            .filter_map(|(name, path)| Some((name.as_key(), path.as_list()?)))
            .collect();
        for (key, entry) in entries("state_dict_metadata") {
            let name = key.as_key();
            let path = paths
                .get(&name)
                .filter(|path| (1..MAX_DEPTH / 4).contains(&path.len()))
                .map_or_else(|| vec![key.clone()], |path| path.to_vec());
            let (tensor, boxes) = describe(entry).ok_or_else(|| malformed(&name))?;
            let item = self.items.entry(name.to_string()).or_insert(SavedItem {
                path,
                tensor,
                chunks: IndexMap::new(),
            });
            for (origin, shape) in boxes.into_iter().filter(|(_, shape)| !shape.contains(&0)) {
                let place = places.get(&(name.clone(), origin.clone()));
                // A rank that does not coordinate may list a chunk that only another rank wrote.
                item.chunks.entry(origin).or_insert((shape, Vec::new())).1.extend(place.cloned());
            }
        }
        Ok(())
    }
}

/// The dtype and the shape, unless the item is a pickled value.
type Description = Option<(DType, Vec<u64>)>;
/// The origin and the shape of each chunk.
type Boxes = Vec<(Vec<u64>, Vec<u64>)>;

fn describe(entry: &Value) -> Option<(Description, Boxes)> {
    let Some(properties) = entry.child("properties") else {
        return Some((None, vec![Default::default()]));
    };
    let dtype =
        DType::parse(&properties.child("dtype").or(properties.at("__state__.0"))?.as_key())?;
    let chunk = |chunk: &Value| {
        Some((chunk.child("offsets")?.as_sizes()?, chunk.child("sizes")?.as_sizes()?))
    };
    let boxes = entry.child("chunks")?.as_list()?.iter().map(chunk).collect::<Option<_>>()?;
    Some((Some((dtype, entry.child("size")?.as_sizes()?)), boxes))
}

impl SavedItem {
    fn value(&self, name: &str) -> Result<Value> {
        let nowhere = || Error::damaged("nothing says where it is stored");
        let Some((dtype, shape)) = &self.tensor else {
            return self
                .chunks
                .values()
                .flat_map(|(_, copies)| copies)
                .next()
                .ok_or_else(nowhere)?
                .value();
        };
        let piece = |(origin, (sizes, copies)): (&Vec<u64>, &(Vec<u64>, Vec<ChunkRange>))| {
            let copies = copies
                .iter()
                .map(|place| place.tensor(name, origin, *dtype, sizes))
                .collect::<Result<Vec<_>>>()?;
            Ok((origin.clone(), replicas::agreed(&copies).map_err(|_| nowhere())?))
        };
        Tensor::grid(*dtype, shape, self.chunks.iter().map(piece).collect::<Result<_>>()?)
            .map(Value::Tensor)
    }
}

/// The nested state that was saved, put back together from its paths.
#[derive(Default)]
struct NestedState {
    leaf: Option<Value>,
    children: IndexMap<String, (Value, NestedState)>,
}

impl NestedState {
    fn insert(&mut self, path: &[Value], value: Value) {
        let mut tree = self;
        for key in path {
            tree = &mut tree
                .children
                .entry(key.as_key().into_owned())
                .or_insert((key.clone(), Self::default()))
                .1;
        }
        tree.leaf = Some(value);
    }

    /// Integers in a path are positions in a list.
    fn into_value(self) -> Value {
        let is_list =
            self.children.values().zip(0..).all(|((key, _), at)| key.as_u64() == Some(at));
        let children = self.children.into_values().map(|(key, child)| (key, child.into_value()));
        match self.leaf {
            Some(leaf) => leaf,
            None if is_list && children.len() > 0 => {
                Value::List(children.map(|(_, child)| child).collect())
            }
            None => Value::map(children),
        }
    }
}
