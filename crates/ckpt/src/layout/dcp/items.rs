//! The pickles inside a checkpoint's data files, for those who ask whether it is safe.

use crate::error::{Error, Result};
use crate::format;
use crate::layout::{Checkpoint, File};
use crate::model::Value;
use crate::source::Span;

impl Checkpoint {
    /// The `torch.save` files that lie end to end in a distributed checkpoint's data files, each
    /// with the path of the one that it is in.
    pub(crate) fn embedded_files(&self) -> Vec<(String, Result<Span>)> {
        let by_name: foldhash::HashMap<&str, &File> =
            self.files().iter().map(|file| (file.name(), file)).collect();
        let item = |(_, info): &(Value, Value)| {
            let file = by_name.get(info.child("relative_path")?.as_str()?)?;
            let offset = info.child("offset")?.as_u64()?;
            let len = info.child("length")?.as_u64()?;
            let bytes = match info.at("transform_descriptors.0") {
                Some(transform) => Err(Error::unsupported(format!("it is behind {transform}"))),
                None => file.require_bytes().and_then(|bytes| bytes.slice(offset, len)),
            };
            Some((file.location.to_string(), bytes))
        };
        let catalogues = self.files().iter().filter(|file| file.describes_others);
        let catalogues = catalogues.filter_map(|file| format::read(file.bytes.as_ref()?).ok());
        let items = |contents: format::Contents| {
            let places = contents.root.child("storage_data").map(Value::entries);
            places.unwrap_or_default().iter().filter_map(item).collect::<Vec<_>>()
        };
        catalogues.flat_map(items).collect()
    }
}
