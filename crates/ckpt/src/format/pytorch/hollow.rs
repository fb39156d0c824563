//! Archives that say the same and hold no values, as each rank of ZeRO-3 saves one.
//!
//! Each lists every parameter of the model. Comparing a thousand of them with the first takes a
//! small part of the time that parsing them would.

use super::archive::TorchZip;
use crate::error::Result;
use crate::format::{Contents, Signature, detect};
use crate::model::Value;
use crate::source::Span;
use crate::source::zip::{self, Records};

/// An archive whose tensors are all empty, so that nothing read from it refers to its file.
pub struct Hollow<'a> {
    contents: &'a Contents,
    records: Records,
    pickle: Vec<u8>,
    is_big_endian: bool,
}

impl<'a> Hollow<'a> {
    /// `None` unless `file`, which was read as `contents`, is such an archive, and sound.
    pub fn of(file: &Span, contents: &'a Contents) -> Option<Self> {
        let is_plain = contents.has_storage_records && contents.unused_records.is_empty();
        if !is_hollow(&contents.root) || !is_plain || contents.problem.is_some() {
            return None;
        }
        let records = zip::records(file).ok()?;
        let archive = TorchZip::of(&records)?;
        let pickle = pickle(&archive).ok()?;
        let is_big_endian = archive.is_big_endian().ok()?;
        Some(Self { contents, records, pickle, is_big_endian })
    }

    /// The contents of `file`, if it has the same pickle and records of the same sizes.
    pub fn read_copy(&self, file: &Span) -> Option<Contents> {
        let records = zip::records(file).ok()?;
        let (own, other) = (TorchZip::of(&self.records)?, TorchZip::of(&records)?);
        let is_alike = detect(file) == Ok(Signature::Zip)
            && sizes(&own).eq(sizes(&other))
            && other.is_big_endian() == Ok(self.is_big_endian)
            && pickle(&other).ok()? == self.pickle;
        if !is_alike {
            return None;
        }
        let Contents { format, form, root, notes, dangers, .. } = self.contents;
        Some(Contents {
            form: form.clone(),
            notes: notes.clone(),
            dangers: dangers.clone(),
            has_storage_records: true,
            ..Contents::new(*format, root.clone())
        })
    }
}

fn is_hollow(value: &Value) -> bool {
    match value {
        Value::Tensor(tensor) => tensor.shape().contains(&0) && tensor.fault().is_none(),
        _ => value.children().all(|(key, child)| is_hollow(&key) && is_hollow(child)),
    }
}

fn pickle(archive: &TorchZip<'_>) -> Result<Vec<u8>> {
    archive.require("data.pkl")?.metadata()
}

/// torch names an archive's folder for its file, so names count from there.
fn sizes<'a>(archive: &TorchZip<'a>) -> impl Iterator<Item = (Option<&'a str>, u64)> {
    let folder = archive.folder;
    archive.records.iter().map(move |(path, record)| (path.strip_prefix(folder), record.len()))
}

#[cfg(test)]
mod tests {
    use ckpt_pickle::Graph;

    use super::super::build::{Builder, Storage};
    use super::super::write::{archive, emit};
    use super::*;
    use crate::testing::tensor;

    /// What `torch.save` writes for a tensor of `len` zeros.
    fn saved(device: &str, len: u64) -> Span {
        let tensor = tensor(&[len], &vec![0; len as usize]);
        let mut builder = Builder::new(Graph::new(2));
        let storage = Storage { key: "0", device, is_legacy: false };
        let root = builder.tensor(&tensor, &storage, false).unwrap();
        let blueprint = archive(emit(builder, root).unwrap(), &[tensor.byte_len()]);
        let mut file = vec![0; blueprint.len as usize];
        for (offset, bytes) in blueprint.frame.patches(&[0]) {
            file[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        Span::new_bytes(file)
    }

    #[test]
    fn only_the_same_pickle_with_no_values_is_a_copy() {
        let first = saved("cuda:0", 0);
        let contents = crate::format::read(&first).unwrap();
        let hollow = Hollow::of(&first, &contents).unwrap();
        let copy = hollow.read_copy(&saved("cuda:0", 0)).unwrap();
        assert_eq!(copy.root.to_string(), "U32 [0]");
        assert!(hollow.read_copy(&saved("cuda:1", 0)).is_none());

        let full = saved("cuda:0", 1);
        assert!(Hollow::of(&full, &crate::format::read(&full).unwrap()).is_none());
    }
}
