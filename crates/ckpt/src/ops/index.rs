//! Writing the index of a folder's shards from what they hold.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::convert::{Conversion, Written};
use crate::error::{Note, Result};
use crate::format;
use crate::layout::{OpenOptions, View, unfinished_conversion};
use crate::model::totals;
use crate::source::output::{self, Staging, WritePolicy};
use crate::source::{Location, ledger, url};
use crate::wording::{Setting, text};

impl OpenOptions {
    /// Writes the index of the shards in `folder`, whatever an index that is there says. Of that
    /// one's metadata, all but the totals carries over.
    pub fn write_index(&self, folder: impl AsRef<Path>, policy: WritePolicy) -> Result<Conversion> {
        self.index(folder.as_ref(), policy, false)
    }

    /// What [`Self::write_index`] would write. It writes nothing.
    #[doc(hidden)]
    pub fn plan_index(&self, folder: &Path, policy: WritePolicy) -> Result<Conversion> {
        self.index(folder, policy, true)
    }

    fn index(&self, folder: &Path, policy: WritePolicy, is_dry_run: bool) -> Result<Conversion> {
        let help = "download the folder, or write one that has an index with `ckpt convert`";
        url::require_local(folder, "an index is written into a local folder", help)?;
        let folder = Location::local(folder);
        // Some checksums are verified only at its end.
        if folder.join(ledger::NAME).is_folder() {
            let help = text!("run it again with {}, which writes the index", Setting::Resume);
            return Err(unfinished_conversion(&folder).with_help(help));
        }
        let (checkpoint, name) =
            self.open_shards(&folder).map_err(|error| error.in_file(&folder))?;
        checkpoint.require_no_problems()?;
        let entries = checkpoint.tensors(View::Model)?.entries;
        entries.iter().find_map(|entry| entry.fault()).map_or(Ok(()), Err)?;
        let weight_map: BTreeMap<&str, &str> = entries
            .iter()
            .filter_map(|entry| Some((&*entry.name, entry.file.as_deref()?)))
            .collect();
        let [bytes, parameters] = totals(entries.iter().map(|entry| &entry.tensor))
            .map(|total| u64::try_from(total).unwrap_or(u64::MAX));

        let target = folder.join(&name);
        let old = target.open().and_then(|file| format::json::parse(&file)).ok();
        let old = old.and_then(|old| serde_json::to_value(old).ok()).unwrap_or_default();
        let mut metadata = old["metadata"].as_object().cloned().unwrap_or_default();
        metadata.insert("total_size".to_owned(), bytes.into());
        metadata.entry("total_parameters").and_modify(|stated| *stated = parameters.into());
        let index = json!({"metadata": metadata, "weight_map": weight_map});
        let mut written = Conversion {
            complete: !is_dry_run,
            files: Vec::new(),
            lost: Vec::new(),
            notes: checkpoint.notes(),
        };
        if index == old {
            written.notes.push(Note::new(format!("{target} is true as it is")));
            return Ok(written);
        }
        let text = format!("{index:#}\n");
        output::require_vacant(target.path(), policy)?;
        if !is_dry_run {
            let mut staging = Staging::new(folder.path(), text.len() as u64, policy)?;
            staging.create(&name)?.write_at(0, text.as_bytes())?;
            staging.commit(&checkpoint.spans())?;
        }
        written.files.push(Written {
            path: target.to_string(),
            bytes: text.len() as u64,
            tensors: entries,
        });
        Ok(written)
    }
}
