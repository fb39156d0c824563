//! What headers show to be wrong with the files, and with the set of them.

use ckpt_numeric::DType;
use foldhash::HashSet;
use indexmap::IndexMap;

use super::finding::{FindingKind, Findings};
use super::{CheckedViews, Regard};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::format::Flaw;
use crate::layout::{Checkpoint, File, ShardName, is_data_file, is_rank_file, step_number};
use crate::model::{Entry, untied};
use crate::source::Location;
use crate::text::{count, some_of};
use crate::wording::text;

/// A file in a checkpoint's folder that is not one of those it was opened from.
pub struct Other {
    pub location: Location,
    /// Whether training needs it. The same weights in another format need not have been fetched.
    is_needed: bool,
}

/// The data files in and just below the folder at `location` that `opened` was not read from.
pub fn others(location: &Location, opened: Option<&Checkpoint>) -> Result<Vec<Other>> {
    if !location.is_folder() {
        return Ok(Vec::new());
    }
    let files = opened.map_or(&[][..], Checkpoint::files);
    let own: HashSet<String> =
        files.iter().flat_map(File::locations).map(Location::to_string).collect();
    let bulk = opened.and_then(|own| own.layout_row().bulk_prefix);
    let homes = files.iter().filter(|file| !bulk.is_some_and(|bulk| file.name().starts_with(bulk)));
    // Steps and saves are checkpoints of their own.
    let tags = opened.map_or(&[][..], |own| &own.distribution().tags);
    let is_a_part = |name: &String| {
        !name.starts_with('.') && step_number(name).is_none() && !tags.contains(name)
    };
    let home = opened.and_then(Checkpoint::folder);
    let parts = home.as_ref().map(Location::list).transpose()?.unwrap_or_default().folders;
    let parts =
        parts.into_iter().filter(is_a_part).filter_map(|name| Some(home.as_ref()?.join(&name)));
    let folders = [location.clone()].into_iter().chain(homes.map(|file| file.location.parent()));
    let folders = folders.chain(parts);
    let folders: IndexMap<_, Location> =
        folders.map(|folder| (folder.canonical(), folder)).collect();
    let mut found = Vec::new();
    for folder in folders.into_values().filter(Location::is_folder) {
        // The search of the rest of the folder reports one that cannot be listed.
        for name in folder.list().unwrap_or_default().files {
            let location = folder.join(&name);
            if is_data_file(&name) && !name.starts_with('.') && !own.contains(&location.to_string())
            {
                let is_needed = opened.is_none()
                    || ShardName::parse(&name).is_training_state()
                    || is_rank_file(&name);
                found.push(Other { location, is_needed });
            }
        }
    }
    Ok(found)
}

/// Returns the file if it is training state, which is about to be held against the weights.
pub fn examine_other(
    other: &Other,
    quick: bool,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<Option<File>> {
    let before = findings.all.len();
    let opened = Checkpoint::of_one_file(&other.location);
    match &opened {
        Ok(checkpoint) => super::examine(checkpoint, Regard::File, quick, findings, engine)?,
        Err(error) => findings.error(error.clone()),
    }
    if !other.is_needed {
        for finding in &mut findings.all[before..] {
            finding.severity = finding.severity.min(Severity::Warning);
        }
    }
    let file = opened.ok().and_then(Checkpoint::into_file);
    Ok(file.filter(|file| ShardName::parse(file.name()).is_training_state()))
}

pub fn examine(
    checkpoint: &Checkpoint,
    views: &CheckedViews,
    findings: &mut Findings,
) -> Result<()> {
    faults(checkpoint, views, findings);
    for flaw in checkpoint.audit(&views.stored)? {
        match flaw {
            Flaw::UnusedBytes(error) => {
                findings.warning(FindingKind::UnusedBytes, error);
            }
            Flaw::StaleIndex(error) => findings.warning(FindingKind::Index, error),
            Flaw::RunsCode(error) => findings.add(Severity::Error, FindingKind::Unsafe, error),
            Flaw::MayRunCode(error) => {
                findings.warning(FindingKind::NotShownSafe, error);
            }
            Flaw::Damage(error) => findings.add(Severity::Error, FindingKind::Damaged, error),
        }
    }
    Ok(())
}

/// One finding for each cause, with the tensors that it costs.
fn faults(checkpoint: &Checkpoint, views: &CheckedViews, findings: &mut Findings) {
    let entries = views.model.iter().flatten().chain(&views.optimizer).chain(&views.stored);
    let mut by_cause = IndexMap::<String, Vec<&Entry>>::new();
    for entry in untied(entries) {
        if let Some(fault) = entry.tensor.fault() {
            by_cause.entry(fault.to_string()).or_default().push(entry);
        }
    }
    let problems = checkpoint.problems();
    for entries in by_cause.into_values() {
        let Some(fault) = entries[0].tensor.fault().cloned() else { continue };
        let fault = fault.in_file(&checkpoint.location);
        let names = some_of(entries.iter().map(|entry| &entry.name), 3);
        let is_known =
            entries[0].tensor.dtype() != DType::Unknown || !entries[0].tensor.has_shape();
        // A problem may name the first tensor that it costs.
        let is_the_same = |it: &Error| it.file() == fault.file() && it.message() == fault.message();
        let is_reported = problems.iter().any(is_the_same);
        match fault.kind() {
            ErrorKind::Truncated => {
                let lost = format!("{} cut off: {names}", count(entries.len(), "tensor"));
                let error = Error::truncated("").with_message(lost);
                let error = error.in_file(fault.file().unwrap_or_default());
                if !is_reported {
                    findings.error(fault);
                }
                findings.error(error.with_help("`ckpt convert --salvage` exports the others"));
            }
            _ if is_reported => {}
            ErrorKind::NoData | ErrorKind::Unsupported if is_known => {
                let message = text!(
                    "{}, so {} cannot be checked: {names}",
                    fault.message(),
                    count(entries.len(), "tensor")
                );
                findings.failure(Severity::Warning, fault.with_message(message));
            }
            _ => findings.error(fault.at_key(&names)),
        }
    }
}
