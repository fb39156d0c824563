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

pub use self::edit::revise;
pub use self::read::{aliases, read};
pub use self::write::plan;

pub const METADATA: &str = "__metadata__";

/// The metadata key under which `--dedup` records the names that it did not store.
pub const ALIASES: &str = "ckpt.aliases";
const ALIASES_VERSION: u32 = 1;

/// The JSON text under [`ALIASES`].
#[derive(serde::Serialize, serde::Deserialize)]
struct Aliases {
    version: u32,
    /// From each name that is not stored to the one that is.
    #[serde(default)]
    aliases: indexmap::IndexMap<String, String>,
}

impl Aliases {
    fn text(aliases: indexmap::IndexMap<String, String>) -> String {
        serde_json::json!(Self { version: ALIASES_VERSION, aliases }).to_string()
    }
}

/// Whether the format has a name for `dtype`.
pub fn can_hold(dtype: DType) -> bool {
    !matches!(dtype.class(), Class::Block | Class::Unknown)
        && !matches!(dtype, DType::C32 | DType::C128 | DType::F8_E5M3FNU)
}
