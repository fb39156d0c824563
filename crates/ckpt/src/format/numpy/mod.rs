//! NumPy's `.npy`, and `.npz`, which is a zip of them.
//!
//! ```text
//! "\x93NUMPY" | u8 major | u8 minor | u16 length (u32 from version 2) | header | data
//! {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
//! ```
//! An array of objects has a pickle for its data.

mod descr;
mod write;

pub use self::descr::Descr;
pub use self::write::{can_hold, header};
use super::writer::{Aliasing, Writer};
use super::{Contents, Format, FormatRow, Likeness, ZipReader, pytorch};
use crate::error::{Error, Note, Result};
use crate::model::{Tensor, Value};
use crate::source::Span;
use crate::source::zip::{self, Records};
use crate::text::some_of;

const MAGIC: &[u8] = b"\x93NUMPY";

pub static ARCHIVE_ROW: FormatRow = FormatRow {
    listed_as: Some(".npy, .npz"),
    zip: Some(ZipReader { claims: is_npz, read: read_npz }),
    writer: Some(Writer {
        format: Format::Npz,
        extensions: &["npz"],
        aliasing: Aliasing::Impossible,
        can_hold,
        widens: true,
        model_stem: "model",
        plan: write::plan,
        plan_padded: None,
    }),
    revise: |_, _, _, _| Err(only_overwritten()),
    ..FormatRow::new("NumPy archive", &["npz"])
};

pub static ARRAY_ROW: FormatRow = FormatRow {
    listed_as: None,
    sniff: |_, head| head.starts_with(MAGIC).then_some(Likeness::Certain),
    read: read_npy,
    revise: |_, _, _, _| Err(only_overwritten()),
    is_one_array: true,
    ..FormatRow::new("NumPy array", &["npy"])
};

pub(super) fn only_overwritten() -> Error {
    Error::unsupported("in a NumPy file, only the values of an uncompressed array can be set")
        .with_help("`ckpt convert` drops and renames arrays, and writes them uncompressed")
}

pub fn read_npy(file: &Span) -> Result<Contents> {
    let root = array(file)?;
    let fault = root.as_tensor().and_then(Tensor::fault);
    let problem = fault.filter(|fault| fault.kind() == crate::ErrorKind::Truncated).cloned();
    let end = root
        .as_tensor()
        .filter(|tensor| tensor.fault().is_none())
        .and_then(|tensor| Some(header_span(file).ok()?.1 + tensor.byte_len()));
    let extra = end.and_then(|end| file.len().checked_sub(end)).filter(|&extra| extra > 0);
    let notes = extra
        .map(|extra| Note::warning(format!("{extra} bytes follow the array, and are not shown")))
        .into_iter()
        .collect();
    Ok(Contents { problem, notes, ..Contents::new(Format::Npy, root) })
}

/// `numpy.savez` with no arrays writes an empty archive.
fn is_npz(records: &Records) -> bool {
    records.is_empty() || records.keys().any(|name| name.ends_with(".npy"))
}

fn read_npz(file: &Span, records: &Records) -> Result<Contents> {
    let (arrays, others): (Vec<_>, Vec<_>) =
        records.iter().partition(|(name, _)| name.ends_with(".npy"));
    // Each pickle has an allowance of its own, and an archive can hold very many.
    let limit = pytorch::max_values(file);
    let mut count = 0;
    zip::expect_heads(records);
    let entries = arrays.into_iter().map(|(name, record)| {
        let name = name.strip_suffix(".npy").unwrap_or(name);
        let value = array(record).map_err(|error| error.at_key(name))?;
        count += count_values(&value);
        if count > limit {
            return Err(Error::unsupported(format!(
                "its pickles unfold to more than {limit} values"
            )));
        }
        Ok((Value::text(name), value))
    });
    let skipped = some_of(others.iter().map(|(name, _)| name), 3);
    let notes =
        (!others.is_empty()).then(|| Note::new(format!("not arrays, and so left out: {skipped}")));
    entries.collect::<Result<Vec<_>>>().map(|entries| Contents {
        notes: notes.into_iter().collect(),
        ..Contents::new(Format::Npz, Value::map(entries))
    })
}

fn count_values(value: &Value) -> u64 {
    value.children().map(|(_, child)| count_values(child)).sum::<u64>() + 1
}

/// The header, and where the data starts.
fn header_span(file: &Span) -> Result<(Span, u64)> {
    file.require(0, 12)?;
    let (start, len) = match file.head(12)?.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]).into()),
        Some(&[2 | 3, _, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d]).into()),
        Some(&[version @ 4..=9, 0, ..]) => {
            return Err(Error::unsupported(format!("version {version} of .npy is not known")));
        }
        _ => return Err(Error::damaged("it is not a .npy of version 1, 2 or 3")),
    };
    Ok((file.slice(start, len)?, start + len))
}

/// The pickle of an array of objects, or of records with an object in them.
pub fn pickled_part(file: &Span) -> Result<Option<Span>> {
    if file.head(MAGIC.len())? != MAGIC {
        return Ok(None);
    }
    let (header, start) = header_span(file)?;
    let header = String::from_utf8_lossy(&header.metadata()?).into_owned();
    let is_plain = parse_header(&header).is_some_and(|(descr, ..)| match descr {
        "structured" => !header.contains(['O', '\\']) && !header.contains("object"),
        descr => {
            !matches!(Descr::parse(descr), Descr::Objects) && header.matches("descr").count() == 1
        }
    });
    let data = file.tail(start)?;
    Ok(Some(data).filter(|data| !is_plain && data.len() > 0))
}

fn array(file: &Span) -> Result<Value> {
    let (header, start) = header_span(file)?;
    let header = header.metadata()?;
    let header = String::from_utf8_lossy(&header);
    let (descr, fortran, shape) = parse_header(&header).ok_or_else(|| {
        Error::damaged(format!("the header is malformed: {:.200}", header.trim()))
    })?;
    match Descr::parse(descr) {
        Descr::Objects => Ok(pytorch::read_pickle(&file.tail(start)?)?.root),
        descr => descr.array(&shape, fortran, file, start),
    }
}

/// Picks the three fields out of the Python dict. Of a structured `descr`, only its start is taken.
fn parse_header(header: &str) -> Option<(&str, bool, Vec<u64>)> {
    let field = |name: &str| {
        let (_, rest) =
            ['\'', '"'].iter().find_map(|q| header.split_once(&format!("{q}{name}{q}")))?;
        Some(rest.trim_start().strip_prefix(':')?.trim_start())
    };
    let descr = field("descr")?;
    let descr = descr
        .strip_prefix(['\'', '"'])
        .map_or(Some("structured"), |rest| rest.split(['\'', '"']).next())?;
    let (sizes, _) = field("shape")?.strip_prefix('(')?.split_once(')')?;
    let sizes = sizes.split(',').map(str::trim).filter(|size| !size.is_empty());
    let shape = sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
    Some((descr, field("fortran_order")?.starts_with("True"), shape))
}
