//! All that the rest of the library asks of a layout. Each layout's module fills in one row.

use super::assembly::Assembly;
use super::revise::{self, Draft};
use super::{Checkpoint, File, Layout, OpenOptions, Revised};
use crate::error::{Note, Result};
use crate::format::Flaw;
use crate::model::{Entry, Tensor};
use crate::source::{Listing, Location};

/// A file's name, with its text, or with none if it is to go.
type Pointer = (&'static str, Option<String>);

pub struct LayoutRow {
    /// Layouts are asked to claim a path from the lowest turn up.
    pub turn: u8,
    /// Assembles a folder, or gives `None` if it is not of this layout.
    pub open_folder: fn(&Location, &Listing, &OpenOptions) -> Result<Option<Assembly>>,
    /// Assembles what a file such as an index leads to, or gives `None` if it is no such file.
    pub open_file: fn(&File, &OpenOptions) -> Result<Option<Assembly>>,
    /// Fails for the name of a file that would be misread by itself.
    pub require_openable: fn(&str) -> Result<()>,
    /// Assembles ordinary weight files again, if their tensors show that they are of this layout.
    pub reassemble: fn(Assembly, &OpenOptions) -> Result<Assembly>,
    /// A warning for one rank's file that was opened by itself.
    pub note_if_alone: fn(&File) -> Option<Note>,
    /// What a file of this name is to the layout's loader.
    pub file_role: fn(&str) -> Option<FileRole>,
    /// Makes the drafts of the checkpoint's own files agree, and returns the revisions of any other
    /// files that must follow. The flag says whether the edit is in place.
    pub revise: fn(&Checkpoint, &mut [Draft<'_>], bool) -> Result<Vec<Revised>>,
    /// The tensors that hold a named weight's values, and that no view shows.
    pub hidden_copies: fn(&[File], &str, &Tensor) -> Result<Vec<Tensor>>,
    /// Finds what only a check looks for, given the stored tensors.
    pub audit: fn(&Checkpoint, &[Entry]) -> Result<Vec<Flaw>>,
    /// The files that make a run's folder lead to a save.
    pub pointers: fn(&str) -> Vec<Pointer>,

    /// The keys under which a save repeats one value. Setting any of them sets all.
    pub same_value: &'static [&'static str],
    /// The item whose keys are shown at the top. They answer to their keys within it too.
    pub lifted_item: Option<&'static str>,
    /// Whether no edit may touch it, whatever its format allows.
    pub is_read_only: bool,
    pub is_one_file: bool,
    /// Whether an index or a numbering leads to its files, even if there is only one.
    pub is_shards: bool,
    /// Whether its files are ordinary weight files, which loaders choose among by name and variant.
    pub has_ordinary_files: bool,
    /// Whether each file is what its format's own writer saves, and not items end to end.
    pub has_whole_files: bool,
    /// Whether a tensor of a view is simply one that a file stores.
    pub stores_tensors_whole: bool,
    /// Whether stored tensors may have padding, which can hold anything.
    pub may_store_padding: bool,
    pub has_several_models: bool,
    /// Whether a folder holds a run's saves, each under a tag.
    pub has_tags: bool,
    pub takes_merge_rules: bool,
    /// The start of the stored keys of the 16-bit weights, if training resumes from the masters instead.
    pub rounded_copy_prefix: Option<&'static str>,
    /// A check does not list the folders of files whose names start with this, since they are too many.
    pub bulk_prefix: Option<&'static str>,
}

impl LayoutRow {
    /// The row to start from: a layout that cuts tensors over files, and claims nothing yet.
    pub const fn new(turn: u8) -> Self {
        Self {
            turn,
            open_folder: |_, _, _| Ok(None),
            open_file: |_, _| Ok(None),
            require_openable: |_| Ok(()),
            reassemble: |assembly, _| Ok(assembly),
            note_if_alone: |_| None,
            file_role: |_| None,
            revise: revise::keep_shards_in_step,
            hidden_copies: |_, _, _| Ok(Vec::new()),
            audit: |_, _| Ok(Vec::new()),
            pointers: |_| Vec::new(),
            same_value: &[],
            lifted_item: None,
            is_read_only: false,
            is_one_file: false,
            is_shards: false,
            has_ordinary_files: false,
            has_whole_files: true,
            stores_tensors_whole: false,
            may_store_padding: true,
            has_several_models: false,
            has_tags: false,
            takes_merge_rules: false,
            rounded_copy_prefix: None,
            bulk_prefix: None,
        }
    }

    /// The row to start from for ordinary weight files, which hold each tensor whole.
    pub const fn ordinary(turn: u8) -> Self {
        Self {
            has_ordinary_files: true,
            stores_tensors_whole: true,
            may_store_padding: false,
            ..Self::new(turn)
        }
    }
}

/// What a layout's own file is to its loader.
#[derive(Clone, Copy, PartialEq)]
pub enum FileRole {
    /// It leads to whole folders.
    Pointer,
    /// It leads to the files beside it.
    Index,
    RankWeights,
    /// A rank's part of the optimizer's state.
    RankState,
    /// It holds pieces that only an index can place.
    Pieces,
    /// Code that every save has, and that no loader imports.
    Script,
}

impl FileRole {
    /// What some layout takes a file of this name for.
    pub fn of(name: &str) -> Option<Self> {
        Layout::all().find_map(|layout| (layout.row().file_role)(name))
    }
}

/// Whether `name` is that of one rank's file of a distributed save.
pub fn is_rank_file(name: &str) -> bool {
    matches!(FileRole::of(name), Some(FileRole::RankWeights | FileRole::RankState))
}

/// The rows in the order that they are asked to claim a path.
pub fn in_turn() -> impl Iterator<Item = &'static LayoutRow> {
    let mut rows: Vec<_> = Layout::all().map(Layout::row).collect();
    rows.sort_by_key(|row| row.turn);
    rows.into_iter()
}

/// Makes [`Layout`] from lines of `Variant => row`.
macro_rules! layouts {
    ($($(#[$attribute:meta])* $variant:ident => $row:path,)*) => {
        /// How a checkpoint is spread over files.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        #[serde(rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum Layout {
            $($(#[$attribute])* $variant,)*
        }

        impl Layout {
            fn all() -> impl Iterator<Item = Self> {
                [$(Self::$variant),*].into_iter()
            }

            pub(crate) fn row(self) -> &'static LayoutRow {
                match self {
                    $(Self::$variant => &$row,)*
                }
            }
        }
    };
}
pub(super) use layouts;
