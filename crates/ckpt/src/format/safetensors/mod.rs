//! safetensors.
//!
//! ```text
//! u64 N (little-endian) | N bytes of JSON | data
//! {"__metadata__": {"key": "text"}, "NAME": {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]}}
//! ```
//! Offsets count from the start of the data, and must tile it exactly.

mod edit;
mod read;
mod write;

use ckpt_numeric::{Class, DType};

pub use self::read::{aliases, read};
use super::writer::{Aliasing, Writer};
use super::{Format, FormatRow, Likeness, PlainValues, Revision};
use crate::source::{MAX_HEADER_BYTES, Span};

pub static ROW: FormatRow = FormatRow {
    sniff,
    read,
    writer: Some(Writer {
        format: Format::Safetensors,
        extensions: &["safetensors"],
        aliasing: Aliasing::Recorded,
        can_hold,
        widens: false,
        model_stem: "model",
        plan: write::plan,
        plan_padded: Some(write::plan_padded),
    }),
    revise: |file, root, edits, _| edit::revise(file, root, edits).map(Revision::from),
    metadata_section: Some(METADATA),
    carries_over: |_, value| value.as_tensor().is_none(),
    plain_values: PlainValues::OnlyText,
    is_for_hugging_face: true,
    can_end_blank: true,
    ..FormatRow::new("safetensors", &["safetensors", "sft"])
};

pub const METADATA: &str = "__metadata__";

/// The metadata key under which `--dedup` records the names that it did not store.
pub const ALIASES: &str = "ckpt.aliases";
const ALIASES_VERSION: u32 = 1;

/// The JSON text under [`ALIASES`].
#[derive(serde::Serialize, serde::Deserialize)]
struct StoredAliases {
    version: u32,
    /// From each name that is not stored to the one that is.
    #[serde(default)]
    aliases: indexmap::IndexMap<String, String>,
}

impl StoredAliases {
    fn text(aliases: indexmap::IndexMap<String, String>) -> String {
        serde_json::json!(Self { version: ALIASES_VERSION, aliases }).to_string()
    }
}

/// A header's length can spell any other format's magic, so this row is the first in the table.
fn sniff(file: &Span, head: &[u8]) -> Option<Likeness> {
    let Some((len, [b'{', ..])) = head.split_first_chunk() else { return None };
    match u64::from_le_bytes(*len) {
        len if len <= MAX_HEADER_BYTES => Some(Likeness::Certain),
        // The reader says that the header is over the limit.
        len if len < file.len() => Some(Likeness::Faint),
        _ => None,
    }
}

/// Whether the format has a name for `dtype`.
pub fn can_hold(dtype: DType) -> bool {
    !matches!(dtype.class(), Class::Block | Class::Unknown)
        && !matches!(dtype, DType::C32 | DType::C128 | DType::F8_E5M3FNU | DType::I4 | DType::U4)
}
