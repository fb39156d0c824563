//! What `torch.save` wrote, after a browser or a file manager took it for a zip and unpacked it.

use super::assembly::Assembly;
use super::{File, Layout, LayoutRow, OpenOptions, ShardName};
use crate::error::{Note, Result};
use crate::format::pytorch;
use crate::source::zip::Records;
use crate::source::{Listing, Location};

const PICKLE: &str = "data.pkl";
const OTHER_RECORDS: [&str; 2] = ["byteorder", "constants.pkl"];
const STORAGE_FOLDERS: [&str; 2] = ["data", "constants"];

pub static ROW: LayoutRow =
    LayoutRow { open_folder, open_file, is_read_only: true, ..LayoutRow::ordinary(48) };

fn is_one(listing: &Listing) -> bool {
    let is_other_weights = |name: &String| {
        ShardName::parse(name).format.is_some()
            && name != PICKLE
            && !OTHER_RECORDS.contains(&&**name)
    };
    listing.has_file(PICKLE)
        && (listing.has_file("version") || listing.has_folder(".data"))
        && !listing.files.iter().any(is_other_weights)
}

/// The records are under one top folder, and unpacking often puts that in another.
fn open_folder(folder: &Location, listing: &Listing, _: &OpenOptions) -> Result<Option<Assembly>> {
    if is_one(listing) {
        return open(folder, folder, listing).map(Some);
    }
    let is_shown = |name: &&String| !name.starts_with('.') && *name != "__MACOSX";
    let folders = Vec::from_iter(listing.folders.iter().filter(is_shown));
    let ([only], None) = (&folders[..], listing.files.iter().find(is_shown)) else {
        return Ok(None);
    };
    let top = folder.join(only);
    top.list().ok().filter(is_one).map(|listing| open(folder, &top, &listing)).transpose()
}

fn open_file(file: &File, _: &OpenOptions) -> Result<Option<Assembly>> {
    if file.name() != PICKLE {
        return Ok(None);
    }
    let top = file.location.parent();
    top.list().ok().filter(is_one).map(|listing| open(&top, &top, &listing)).transpose()
}

fn open(folder: &Location, top: &Location, listing: &Listing) -> Result<Assembly> {
    let present = OTHER_RECORDS.into_iter().filter(|name| listing.has_file(name));
    let mut names = Vec::from_iter([PICKLE].into_iter().chain(present).map(str::to_owned));
    for storages in STORAGE_FOLDERS.into_iter().filter(|name| listing.has_folder(name)) {
        let keys = top.join(storages).list()?.files.into_iter().filter(|key| !key.starts_with('.'));
        names.extend(keys.map(|key| format!("{storages}/{key}")));
    }
    let record = |name: String| top.join(&name).open().map(|bytes| (name, bytes));
    let records: Records = names.into_iter().map(record).collect::<Result<_>>()?;

    let location = top.join(PICKLE);
    let mut contents = pytorch::read_records(&records).map_err(|it| it.in_file(&location))?;
    contents.form = Some("unzipped".to_owned());
    // A check scans the pickles that are not among these.
    let storages = records.iter().filter(|(name, _)| name.contains('/'));
    contents.data_files = storages.map(|(name, bytes)| (top.join(name), bytes.clone())).collect();
    let name = location.relative_to(folder).unwrap_or_default();
    let file = File::new(location, &name, records.get(PICKLE).cloned(), contents);
    let note = Note::warning(
        "this is a PyTorch file that was unzipped, which torch cannot load; `ckpt convert` makes one file of it again",
    );
    Ok(Assembly::single(File { describes_others: true, ..file })
        .in_layout(Layout::Unzipped)
        .described_as("one file, unzipped into a folder".to_owned())
        .with_notes([note]))
}
