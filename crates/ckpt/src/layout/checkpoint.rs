//! An open checkpoint, and its views.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use foldhash::HashSet;

use super::assembly::Assembly;
use super::{File, Layout, LayoutRow, OpenOptions, Tensors, is_rank_file, weights};
use crate::error::{Error, Note, Result};
use crate::format::{Audited, Flaw, Format};
use crate::model::{Entry, Tensor, Value, key};
use crate::source::{Location, Span};
use crate::text::{count, skeleton};
use crate::transform::quantized::Int8;
use crate::wording::{Setting, text};

/// Which tensors of a checkpoint to look at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum View {
    /// The state dict: shards joined, ranks reassembled, wrappers such as `state_dict` taken off.
    #[default]
    Model,
    /// Optimizer state in the shape of its parameter: `NAME.exp_avg`.
    Optimizer,
    /// Every tensor in the files, as it is stored.
    Stored,
}

/// A view, or one subtree.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scope {
    /// The view.
    pub view: View,
    /// The key of a subtree to take as the whole, such as `ema`.
    pub root: Option<String>,
    /// Give each quantized weight as the F32 tensor that it stands for, without its scales.
    pub dequantize: bool,
    /// What `I8` weights are. By default the config decides, or else their values.
    pub int8_as: Option<Int8>,
}

impl From<View> for Scope {
    fn from(view: View) -> Self {
        Self { view, ..Self::default() }
    }
}

/// The part of a tensor that one file holds.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Piece {
    /// The file, named as [`File::name`] names it.
    pub file: String,
    /// How many of its bytes the tensor is made from. Each replica counts.
    pub bytes: u64,
}

/// An open checkpoint: a description of its files, from which nothing bulky has been read.
pub struct Checkpoint {
    pub(crate) location: Location,
    pub(crate) assembly: Assembly,
    pub(crate) opened_with: OpenOptions,
    pub(super) config: OnceLock<Result<Option<Value>>>,
}

impl Checkpoint {
    pub(super) fn new(location: Location, assembly: Assembly, options: &OpenOptions) -> Self {
        Self { location, assembly, opened_with: options.clone(), config: OnceLock::new() }
    }

    /// A file by itself, whatever it is a part of.
    pub(crate) fn of_one_file(location: &Location) -> Result<Self> {
        let file = File::open_in(&location.parent(), &location.name())?;
        Ok(Self::new(location.clone(), Assembly::single(file), &OpenOptions::default()))
    }

    /// One with no files, which tensors in memory can be said to come from.
    pub(crate) fn empty() -> Self {
        let assembly =
            Assembly::new(Layout::Single, "no files", Vec::new(), Ok(Tensors::default()));
        Self::new(Location::local(Path::new("<memory>")), assembly, &OpenOptions::default())
    }

    /// The first of its files.
    pub(crate) fn into_file(self) -> Option<File> {
        self.assembly.into_files().into_iter().next()
    }

    /// The format of the files with the tensors.
    pub fn format(&self) -> Format {
        self.files().first().map_or(Format::Json, File::format)
    }

    /// How it is spread over them.
    pub fn layout(&self) -> Layout {
        match self.assembly.layout() {
            // `torch_dist` is DCP, whatever else is known of it.
            Layout::Megatron if self.files().iter().any(|file| file.describes_others) => {
                Layout::Dcp
            }
            layout => layout,
        }
    }

    /// The row of the layout that put it together, which may know more than [`Self::layout`]'s.
    pub(crate) fn layout_row(&self) -> &'static LayoutRow {
        self.assembly.layout().row()
    }

    /// `key` less the name of an item whose keys the layout has lifted to the top.
    pub(crate) fn lifted_key<'k>(&self, key: &'k str) -> &'k str {
        let Some(item) = self.layout_row().lifted_item else { return key };
        match key::under(key, item) {
            Some(inner) if self.files().iter().all(|file| file.lookup(item).is_none()) => inner,
            _ => key,
        }
    }

    /// How training was spread over processes.
    pub fn distribution(&self) -> &super::Distribution {
        self.assembly.distribution()
    }

    /// For a repository on the Hub, its URL at the commit that was opened.
    pub fn pinned_url(&self) -> Option<String> {
        self.location.pinned_url()
    }

    /// The files.
    pub fn files(&self) -> &[File] {
        self.assembly.files()
    }

    /// What was chosen or passed over in opening it.
    pub fn notes(&self) -> Vec<Note> {
        let mut notes = self.assembly.notes().to_vec();
        for note in self.files().iter().flat_map(|file| &file.contents.notes) {
            if !notes.contains(note) {
                notes.push(note.clone());
            }
        }
        notes
    }

    /// Damage that leaves the rest readable, such as a truncated or missing shard.
    pub fn problems(&self) -> Vec<Error> {
        let of_files = self.files().iter().filter_map(|file| file.contents.problem.as_ref());
        self.assembly.problems().iter().chain(of_files).cloned().collect()
    }

    /// Fails with the first of [`Self::problems`].
    pub(crate) fn require_no_problems(&self) -> Result<()> {
        self.problems().into_iter().next().map_or(Ok(()), Err)
    }

    /// Its files, and the files that only hold their values, as they were when they were opened.
    pub(crate) fn spans(&self) -> Vec<&Span> {
        let own = self.files().iter().filter_map(|file| file.bytes.as_ref());
        let of_values = self.files().iter().flat_map(|file| &file.contents.data_files);
        own.chain(of_values.map(|(_, bytes)| bytes)).collect()
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.spans().into_iter().map(Span::len).sum()
    }

    /// The first of each set of files whose names differ only in numbers, as the ranks' do.
    pub(crate) fn one_file_of_each_kind(&self) -> impl Iterator<Item = &File> {
        let mut kinds = HashSet::default();
        self.files().iter().filter(move |file| kinds.insert(skeleton(file.name()).0))
    }

    /// What the formats and the layout find that opening has no need to look for.
    pub(crate) fn audit(&self, stored: &[Entry]) -> Result<Vec<Flaw>> {
        let row = self.layout_row();
        let mut flaws = Vec::new();
        for file in self.files() {
            if row.has_whole_files
                && file.contents.problem.is_none()
                && let (Some(audit), Some(bytes)) = (file.format().row().audit, &file.bytes)
            {
                flaws.extend(audit(&Audited {
                    location: &file.location,
                    len: bytes.len(),
                    contents: &file.contents,
                    stored: &file.stored(),
                    is_of_a_rank: is_rank_file(&file.location.name()),
                }));
            }
        }
        flaws.extend((row.audit)(self, stored)?);
        Ok(flaws)
    }

    /// The tensors of a view or a subtree.
    pub fn tensors(&self, scope: impl Into<Scope>) -> Result<Tensors> {
        let scope = scope.into();
        let tensors = match &scope.root {
            Some(root) => self.subtree(scope.view, root.trim_end_matches('.')),
            None => self.view(scope.view),
        }?;
        if scope.dequantize { self.dequantized(tensors, &scope) } else { Ok(tensors) }
    }

    /// As [`Self::tensors`], for a caller that asks only once. It may be given the checkpoint's own
    /// list in place of a copy, and then the model view is empty.
    #[doc(hidden)]
    pub fn take_tensors(&mut self, scope: Scope) -> Result<Tensors> {
        let is_the_model = scope.view == View::Model && scope.root.is_none() && !scope.dequantize;
        let taken = if is_the_model { self.assembly.take_model() } else { None };
        taken.map_or_else(|| self.tensors(scope), Ok)
    }

    fn view(&self, view: View) -> Result<Tensors> {
        match view {
            View::Model => self.assembly.model().clone(),
            View::Stored => {
                Ok(self.files().iter().flat_map(File::stored).collect::<Vec<_>>().into())
            }
            View::Optimizer => {
                self.assembly.optimizer().cloned().unwrap_or_else(|| self.plain_optimizer())
            }
        }
        .map_err(|error| error.in_file(&self.location))
    }

    /// `root` is looked for in the view and in what is stored. In a lone file what is stored comes
    /// first, since there the point is to pick another subtree than the view's.
    fn subtree(&self, view: View, root: &str) -> Result<Tensors> {
        let in_view = || {
            let Tensors { entries, notes } = self.view(view).ok()?;
            let inside =
                |entry: &Entry| key::under(&entry.name, root).map(|name| entry.renamed(name));
            let inside: Vec<Entry> = entries.iter().filter_map(inside).collect();
            let outside = entries.len() - inside.len();
            (!inside.is_empty()).then_some((Tensors { entries: inside, notes }, outside))
        };
        let in_files = || {
            let take = if view == View::Stored { key::tensors } else { weights::state_dict };
            let of_file = |file: &File| file.lookup(root).map(|value| file.claim(take(&value)));
            let inside: Vec<Entry> = self.files().iter().filter_map(of_file).flatten().collect();
            let outside = self
                .files()
                .iter()
                .map(|file| file.stored().len())
                .sum::<usize>()
                .saturating_sub(inside.len());
            (!inside.is_empty()).then(|| (inside.into(), outside))
        };
        let in_joined = || {
            let whole = self.assembly.joined()?;
            let inside = Some(weights::state_dict(&key::lookup(whole, root)?))
                .filter(|inside| !inside.is_empty())?;
            let outside = key::tensors(whole).len() - inside.len();
            Some((inside.into(), outside))
        };
        let found = match (self.files().len(), view) {
            (_, View::Optimizer) => in_view(),
            (1, _) => in_files().or_else(in_view),
            (_, View::Model) => in_view().or_else(in_joined).or_else(|| {
                let (mut tensors, outside): (Tensors, _) = in_files()?;
                let warning = Note::warning(format!(
                    "{root} is taken as the files have it, and not as their ranks make it up"
                ));
                tensors.notes.extend(self.assembly.files_apart().then_some(warning));
                Some((tensors, outside))
            }),
            _ => in_view().or_else(in_files),
        };
        let Some((mut tensors, outside)) = found else {
            let names = [self.view(view)?.entries, self.view(View::Stored)?.entries].concat();
            let prefixes = names
                .iter()
                .flat_map(|entry| entry.name.match_indices('.').map(|(at, _)| &entry.name[..at]));
            return Err(key::unknown(
                format!("there are no tensors under {root:?}"),
                root,
                prefixes,
            )
            .in_file(&self.location));
        };
        if outside > 0 {
            tensors.notes.push(Note::new(text!(
                "{} leaves out {} outside {root}",
                Setting::Root,
                count(outside, "tensor")
            )));
        }
        Ok(tensors)
    }

    /// The files that one of its tensors is made from, in the order that they are first needed.
    pub fn pieces(&self, tensor: &Tensor) -> Vec<Piece> {
        let first = self.files().first().map(|file| (file.location.to_string(), file.name()));
        let folder = first.as_ref().and_then(|(path, name)| path.strip_suffix(name)).unwrap_or("");
        let within = |(path, bytes): (&str, u64)| Piece {
            file: path.strip_prefix(folder).unwrap_or(path).to_owned(),
            bytes,
        };
        tensor.bytes_by_file().into_iter().map(within).collect()
    }

    /// Whether `path` is one of the files that this checkpoint is read from.
    pub(crate) fn is_input(&self, path: &Path) -> bool {
        let Ok(location) = Location::parse(path) else { return false };
        let Some(path) = location.canonical() else { return false };
        // What is under a file is inside an archive.
        let is_a_file = location.is_file();
        let is_at_it = |input: PathBuf| input == path || is_a_file && input.starts_with(&path);
        let mut inputs = self.files().iter().flat_map(File::locations).chain([&self.location]);
        inputs.any(|input| input.canonical().is_some_and(is_at_it))
    }

    pub(crate) fn require_not_input(&self, path: &Path) -> Result<()> {
        match self.is_input(path) {
            true => Err(Error::replaces_input(path)),
            false => Ok(()),
        }
    }
}
