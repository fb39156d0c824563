//! The header of a `.npy`, and the layout of a `.npz`.

use ckpt_numeric::DType;

use super::{MAGIC, descr};
use crate::error::{Error, Result};
use crate::format::writer::{Blueprint, Frame, Manifest};
use crate::model::Entry;
use crate::source::zip::{self, ALIGNMENT, ZipLayout};
use crate::wording::{Setting, text};

pub fn can_hold(dtype: DType) -> bool {
    descr::code(dtype).is_some()
}

/// The bytes that go before the data of a `.npy`.
pub fn header(dtype: DType, shape: &[u64]) -> Result<Vec<u8>> {
    let code =
        descr::code(dtype).ok_or_else(|| Error::unsupported(format!("NumPy has no {dtype}")))?;
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let dict = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let len = (10 + dict.len() + 1).next_multiple_of(64) - 10;
    let count =
        u16::try_from(len).map_err(|_| Error::unsupported("it has too many axes for NumPy"))?;
    let padded = format!("{dict:width$}\n", width = len - 1);
    Ok([MAGIC, &[1, 0], &count.to_le_bytes(), padded.as_bytes()].concat())
}

pub fn plan(manifest: &Manifest) -> Result<Blueprint> {
    let describe = |Entry { name, tensor, .. }: &Entry| {
        if name.len() > usize::from(u16::MAX) - ".npy".len() || name.contains('\0') {
            return Err(Error::unsupported("a zip archive cannot hold this name")
                .at_key(name)
                .with_help(text!("use {}", Setting::Rename)));
        }
        let header = header(tensor.dtype(), tensor.shape()).map_err(|error| error.at_key(name))?;
        Ok((header, tensor.byte_len()))
    };
    let arrays = manifest.entries.iter().map(describe).collect::<Result<Vec<_>>>()?;
    let names = manifest.entries.iter().map(|entry| format!("{}.npy", entry.name));
    let zip = ZipLayout::new(
        names.zip(arrays.iter().map(|(header, len)| header.len() as u64 + len)),
        ALIGNMENT,
    );
    let data_offset =
        |(at, (header, _)): (usize, &(Vec<u8>, u64))| zip.data_offset(at) + header.len() as u64;
    let offsets = arrays.iter().enumerate().map(data_offset).collect();
    let len = zip.len();
    let frame = move |crcs: &[u32]| {
        let whole = |((header, len), &crc): (&(Vec<u8>, u64), &u32)| {
            zip::combine(crc32fast::hash(header), crc, *len)
        };
        let crcs: Vec<u32> = arrays.iter().zip(crcs).map(whole).collect();
        let headers = arrays
            .iter()
            .enumerate()
            .map(|(at, (header, _))| (zip.data_offset(at), header.clone()));
        headers.chain(zip.frame(&crcs)).collect()
    };
    Ok(Blueprint { offsets, len, frame: Frame::Checksummed(Box::new(frame)) })
}
