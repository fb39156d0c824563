//! What `torch.save` and `pickle.dump` write.
//!
//! There are three containers: a zip (`archive`), five pickles in a row with the storages after
//! them (`legacy`), and a bare pickle. In each, the pickle is parsed to an inert graph and then
//! lowered to values (`lower`). Lowering recognises the calls that rebuild Python's own types,
//! NumPy's and torch's, and leaves every other call as an object with a class and fields.

mod archive;
mod audit;
mod build;
mod builtins;
pub mod dcp;
mod edit;
mod hollow;
mod legacy;
mod lower;
mod numpy;
mod ordinary;
mod pickled;
mod scan;
mod storage;
mod tensors;
mod write;

use std::io::BufReader;

use ckpt_pickle::{Graph, Node, Options, Survey};

pub use self::archive::read as read_records;
pub use self::hollow::Hollow;
pub use self::pickled::Pickled;
pub use self::scan::{Safety, Scan, Vetted, vet};
use self::storage::Storages;
pub use self::write::save;
use super::writer::{Aliasing, Writer};
use super::{Contents, Format, FormatRow, Likeness, Signature, ZipReader};
use crate::error::{Error, Result};
use crate::source::{Reader, Span};

pub static ROW: FormatRow = FormatRow {
    sniff,
    read: read_pickle,
    zip: Some(ZipReader {
        claims: |records| archive::TorchZip::of(records).is_some(),
        read: |_, records| archive::read(records),
    }),
    writer: Some(Writer {
        format: Format::PyTorch,
        extensions: &["bin", "pt", "pth"],
        aliasing: Aliasing::Shared,
        can_hold: |dtype| dtype.torch_name().is_some(),
        widens: false,
        model_stem: "pytorch_model",
        plan: write::plan,
        plan_padded: None,
    }),
    revise: |file, root, edits, _| edit::revise(file, root, edits),
    audit: Some(audit::unused_storage),
    shared_objects: Some(edit::shared_objects),
    is_unpickled: true,
    is_for_hugging_face: true,
    ..FormatRow::new("PyTorch", &["bin", "pt", "pth", "ckpt", "pkl"])
};

/// A file that starts with a pickle.
pub const PICKLE: Signature = Signature::Bare(Format::PyTorch);

/// Longer byte strings stay in the file, so that a pickled array costs no memory.
const MAX_INLINE_BYTES: u64 = 4 << 10;
/// A pickle may have this many opcodes and values, plus [`VALUES_PER_BYTE`] for each byte that stores it.
const VALUE_ALLOWANCE: u64 = 2 << 20;
const VALUES_PER_BYTE: u64 = 8;
/// The opcode of protocol 5 that stands for an out-of-band buffer.
const NEXT_BUFFER: u8 = 0x97;

/// A parsed pickle, and the bytes that it was parsed from.
pub struct Pickle {
    graph: Graph,
    bytes: Span,
}

impl Pickle {
    /// Parses the pickle at the start of `input`.
    fn parse(input: &Span) -> Result<Self> {
        let Survey { graph, outcome, opcodes, .. } = survey(input);
        let len = outcome.map_err(|error| match error {
            ckpt_pickle::Error::Io(error) => Error::io(error),
            _ if has_joblib_arrays(&graph) => {
                Error::unsupported("joblib wrote it, with arrays that this version cannot read")
                    .with_help("if you trust it, load it with joblib and save the arrays as .npz")
            }
            _ if opcodes.contains(&NEXT_BUFFER) => {
                Error::unsupported("the pickle's buffers were saved outside it")
                    .with_help("save it again with no `buffer_callback`")
            }
            _ => pickle_error(error, input),
        })?;
        Ok(Self { graph, bytes: input.slice(0, len)? })
    }
}

fn survey(input: &Span) -> Survey {
    let mut options = Options::default();
    (options.defer_over, options.shares_constants) = (MAX_INLINE_BYTES, true);
    options.max_bytes = input.metadata_limit();
    // Only a few large arrays could bring it within that, and they take few opcodes.
    options.max_opcodes = if inflates_too_far(input) { VALUE_ALLOWANCE } else { max_values(input) };
    ckpt_pickle::survey_with(Reader::buffered(input.clone()), input.len(), options)
}

/// joblib writes an array's raw bytes between two opcodes, where no plain unpickler can go on. See
/// `NumpyArrayWrapper.write_array` in `joblib/numpy_pickle.py`.
fn has_joblib_arrays(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| {
        matches!(node, Node::Global(global)
            if global.module.ends_with("joblib.numpy_pickle") && &*global.name == "NumpyArrayWrapper")
    })
}

fn inflates_too_far(input: &Span) -> bool {
    input.len() > input.metadata_limit() && input.stored_len() < input.len()
}

/// The most values that the pickles in `bytes` may make, with a shared one counted each time.
pub fn max_values(bytes: &Span) -> u64 {
    VALUE_ALLOWANCE + VALUES_PER_BYTE * bytes.stored_len().min(1 << 30)
}

fn pickle_error(error: ckpt_pickle::Error, input: &Span) -> Error {
    match error {
        ckpt_pickle::Error::Io(error) => Error::io(error),
        ckpt_pickle::Error::Truncated { .. } => Error::truncated(error),
        ckpt_pickle::Error::TooLarge { .. } => input.too_much_metadata(),
        ckpt_pickle::Error::TooManyOpcodes { .. } if inflates_too_far(input) => {
            input.too_much_metadata()
        }
        ckpt_pickle::Error::TooManyOpcodes { .. } => Error::unsupported(error.to_string())
            .with_help("if you trust the file, zip it again with no compression (`zip -0`)"),
        _ => Error::damaged(error.to_string()),
    }
}

fn sniff(file: &Span, head: &[u8]) -> Option<Likeness> {
    match head {
        [0x80, 2..=5, ..] => Some(Likeness::Certain),
        [first, ..] if b"(}])cL".contains(first) && is_text_pickle(file) => Some(Likeness::Likely),
        _ => None,
    }
}

/// Protocols 0 and 1 have no magic, so the only test is to start parsing.
fn is_text_pickle(file: &Span) -> bool {
    let len = file.len().min(4096);
    match ckpt_pickle::parse(BufReader::new(Reader::new(file.clone())), len, 0) {
        Err(ckpt_pickle::Error::Truncated { .. }) => len < file.len(),
        parsed => parsed.is_ok(),
    }
}

/// Reads a file that starts with a pickle: a legacy checkpoint, or a pickle and nothing else.
pub fn read_pickle(file: &Span) -> Result<Contents> {
    let first = Pickle::parse(file)?;
    if legacy::is_magic(&first.graph) {
        return legacy::read(file, &first, 0);
    }
    let mut contents = lower::contents(&first, &Storages::none(), 0)?.in_form("bare pickle");
    if let extra @ 1.. = file.len() - first.bytes.len() {
        contents.notes.push(crate::Note::warning(format!(
            "{extra} bytes follow the pickle, and are not shown"
        )));
    }
    Ok(contents)
}

fn contents_of(root: crate::Value) -> Contents {
    Contents::new(Format::PyTorch, root)
}
