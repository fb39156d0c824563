//! All that the rest of the library asks of a format. Each format's module fills in one row.

use ckpt_numeric::DType;
use foldhash::HashSet;

use super::writer::Writer;
use super::{Contents, Revision};
use crate::error::{Error, Result};
use crate::model::edit::Edit;
use crate::model::{Entry, Value};
use crate::source::zip::Records;
use crate::source::{Location, Span};

pub struct FormatRow {
    pub name: &'static str,
    /// What the list of readable formats calls it, unless another row's words cover it.
    pub listed_as: Option<&'static str>,
    /// The extensions that suggest weights in this format. The content has the last word.
    pub extensions: &'static [&'static str],

    /// Takes a file and its first bytes. A format that is always a zip archive has only `zip`.
    pub sniff: fn(&Span, &[u8]) -> Option<Likeness>,
    /// Reads a file that `sniff` has recognised.
    pub read: Read,
    /// In place of `read`, where long lists are to be a [`Value::Packed`].
    pub read_packed: Option<Read>,
    /// In place of `read`, for a format whose tensors may be in the files beside it.
    pub read_in_folder: Option<ReadInFolder>,
    /// What users leave out when they name such a file.
    pub implied_suffix: Option<&'static str>,
    pub zip: Option<ZipReader>,
    /// Reads a JSON document that stands for a file of this format.
    pub read_json: fn(&Value) -> Option<Result<Contents>>,
    pub writer: Option<Writer>,
    /// Makes edits, whose paths start at the value given. The flag says whether they are in place.
    pub revise: fn(&Span, &Value, &[Edit], bool) -> Result<Revision>,
    /// Finds what only a check looks for, in a file that has opened with no problem.
    pub audit: Option<fn(&Audited<'_>) -> Vec<Flaw>>,

    /// The key of the map that has all the plain values, if they are not beside the tensors.
    pub metadata_section: Option<&'static str>,
    /// Whether an export carries over this key and value.
    pub carries_over: fn(&Value, &Value) -> bool,
    pub plain_values: PlainValues,
    /// The type that the format's consumer needs a key to have.
    pub needed_type: fn(&str) -> Option<NeededType>,
    /// What to tell a user who changes a key.
    pub warning_for_key: fn(&str) -> Option<&'static str>,
    /// Where tensors can share a storage: which of some paths lead to the very same object as another.
    pub shared_objects: Option<SharedObjects>,
    /// How a file's root says that it is quantized.
    pub stated_quantization: fn(&Value) -> Option<&'static str>,

    /// Where the tensors' names are flat paths, whether one is the optimizer's and not the model's.
    pub is_training_state: fn(&str) -> bool,

    /// Whether each module is a level of the tree, so that `model` may be one of several.
    pub nests_modules: bool,
    /// Whether not even the values of a tensor can be set.
    pub is_read_only: bool,
    /// Whether a file is one array and nothing else.
    pub is_one_array: bool,
    /// Whether loaders unpickle a file that is named as this format.
    pub is_unpickled: bool,
    /// Whether Hugging Face's libraries load it, as one file or as shards with an index.
    pub is_for_hugging_face: bool,
    /// Whether a model is split into parts that count themselves, with its keys in the first.
    pub has_own_split: bool,
    /// Whether a download that stopped can leave a file that opens, and ends in zeros.
    pub can_end_blank: bool,
}

type Read = fn(&Span) -> Result<Contents>;
type ReadInFolder = fn(&Span, &Location) -> Result<Contents>;
type SharedObjects = fn(&Span, &[&[usize]]) -> Result<HashSet<Vec<usize>>>;

impl FormatRow {
    /// The row to start from: a format that is not written or edited, and has no special traits.
    pub const fn new(name: &'static str, extensions: &'static [&'static str]) -> Self {
        Self {
            name,
            listed_as: Some(name),
            extensions,
            sniff: |_, _| None,
            read: |_| Err(Error::unsupported("this format is not read from here")),
            read_packed: None,
            read_in_folder: None,
            implied_suffix: None,
            zip: None,
            read_json: |_| None,
            writer: None,
            revise: |_, _, _, _| Err(Error::unsupported("this format is read, and not edited")),
            audit: None,
            metadata_section: None,
            carries_over: is_a_counter,
            plain_values: PlainValues::Any,
            needed_type: |_| None,
            warning_for_key: |_| None,
            shared_objects: None,
            stated_quantization: |_| None,
            is_training_state: |_| false,
            nests_modules: false,
            is_read_only: false,
            is_one_array: false,
            is_unpickled: false,
            is_for_hugging_face: false,
            has_own_split: false,
            can_end_blank: false,
        }
    }

    /// The row to start from for a format that no edit may touch.
    pub const fn read_only(name: &'static str, extensions: &'static [&'static str]) -> Self {
        Self { is_read_only: true, ..Self::new(name, extensions) }
    }
}

/// Numbers are safe to carry over from any file. Strings can be paths and keys, which do not belong
/// in a published model.
fn is_a_counter(key: &Value, value: &Value) -> bool {
    matches!(value, Value::Int(_) | Value::Float(_) | Value::Float32(_))
        && key.as_str().is_some_and(|key| key != "format")
}

/// How much a file looks like a format. The best wins, and among equals the earlier row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    /// Enough for the reader to say what is wrong with it.
    Faint,
    Likely,
    Certain,
}

pub struct ZipReader {
    pub claims: fn(&Records) -> bool,
    pub read: fn(&Span, &Records) -> Result<Contents>,
}

/// What a file can hold besides tensors.
#[derive(Clone, Copy, PartialEq)]
pub enum PlainValues {
    Any,
    OnlyText,
    /// Each number has a dtype, and so has each list of numbers.
    Typed,
}

pub struct NeededType {
    pub kind: KeyType,
    /// The program that refuses any other.
    pub by: &'static str,
}

#[derive(Clone, Copy)]
pub enum KeyType {
    Text,
    Number(DType),
}

/// A file that is being audited.
pub struct Audited<'a> {
    pub location: &'a Location,
    pub len: u64,
    pub contents: &'a Contents,
    /// Its tensors, under their keys in the checkpoint.
    pub stored: &'a [Entry],
    /// Whether it is one rank's file of a distributed save.
    pub is_of_a_rank: bool,
}

/// What the audit of a format or a layout can find.
pub enum Flaw {
    /// Stored bytes belong to no tensor.
    UnusedBytes(Error),
    /// An index and the files beside it disagree.
    StaleIndex(Error),
    /// The files open, and would give wrong values.
    Damage(Error),
    /// Its own library runs code in it as it loads it.
    RunsCode(Error),
    /// Its own library calls or loads something that it names.
    MayRunCode(Error),
}

/// Makes [`Format`](super::Format) from lines of `Variant => row`.
macro_rules! formats {
    ($($(#[$attribute:meta])* $variant:ident => $row:path,)*) => {
        /// A file format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$attribute])* $variant,)*
        }

        impl Format {
            pub(crate) fn all() -> impl Iterator<Item = Self> {
                [$(Self::$variant),*].into_iter()
            }

            pub(crate) fn row(self) -> &'static FormatRow {
                match self {
                    $(Self::$variant => &$row,)*
                }
            }
        }
    };
}
pub(super) use formats;
