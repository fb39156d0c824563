//! What headers show to be wrong with the files, and with the set of them.

use ckpt_numeric::DType;
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::Views;
use super::finding::{FindingKind, Findings};
use super::saves::step_number;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::format::{Format, gguf};
use crate::layout::{Checkpoint, File, Layout, ShardName, is_deepspeed_rank};
use crate::model::{Entry, Value, totals, untied};
use crate::source::{Location, zip};
use crate::text::{count, skeleton, some_of};

/// Less is not worth a line.
const MIN_UNUSED_BYTES: u64 = 64 << 10;

/// A file in a checkpoint's folder that is not one of those it was opened from.
pub struct Other {
    pub location: Location,
    /// Whether training needs it. The same weights in another format need not have been fetched.
    is_needed: bool,
}

pub fn others(location: &Location, opened: Option<&Checkpoint>) -> Result<Vec<Other>> {
    if !location.is_folder() {
        return Ok(Vec::new());
    }
    let files = opened.map_or(&[][..], Checkpoint::files);
    let own: HashSet<String> = files.iter().map(|file| file.location.to_string()).collect();
    let homes = files.iter().filter(|file| !file.name().starts_with("zero/"));
    // Steps and saves are checkpoints of their own.
    let tags = opened.map_or(&[][..], |own| &own.assembly.distribution.tags);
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
            let (parsed, location) = (ShardName::parse(&name), folder.join(&name));
            let is_data =
                parsed.format.is_some() && !name.ends_with(".json") && !name.starts_with('.');
            if is_data && !own.contains(&location.to_string()) {
                let is_needed =
                    opened.is_none() || parsed.is_training_state() || is_deepspeed_rank(&name);
                found.push(Other { location, is_needed });
            }
        }
    }
    Ok(found)
}

pub fn examine_other(
    other: &Other,
    quick: bool,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<()> {
    let before = findings.all.len();
    match Checkpoint::of_one_file(&other.location) {
        Ok(checkpoint) => super::examine(&checkpoint, false, quick, findings, engine)?,
        Err(error) => findings.error(error),
    }
    for finding in findings.all[before..].iter_mut().filter(|_| !other.is_needed) {
        finding.severity = finding.severity.min(Severity::Warning);
    }
    Ok(())
}

pub fn examine(checkpoint: &Checkpoint, views: &Views, findings: &mut Findings) -> Result<()> {
    faults(checkpoint, views, findings);
    for file in checkpoint.files().iter().filter(|file| file.contents.problem.is_none()) {
        match (file.format(), &file.bytes) {
            (Format::PyTorch, Some(_)) if checkpoint.layout() != Layout::Dcp => {
                unused_storage(file, findings)
            }
            (Format::Gguf, Some(_)) => gguf_gaps(file, findings),
            _ => {}
        }
    }
    if checkpoint.layout() == Layout::DeepSpeed {
        renamed_ranks(checkpoint.files(), findings);
    }
    if checkpoint.layout() == Layout::Sharded {
        index(checkpoint, &views.stored, findings)?;
    }
    Ok(())
}

/// One finding for each cause, with the tensors that it costs.
fn faults(checkpoint: &Checkpoint, views: &Views, findings: &mut Findings) {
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
        match fault.kind() {
            ErrorKind::Truncated => {
                let lost = format!("{} cut off: {names}", count(entries.len(), "tensor"));
                let error = Error::truncated("").with_message(lost);
                let error = error.in_file(fault.file().unwrap_or_default());
                findings.error(fault);
                findings.error(error.with_help("`ckpt convert --salvage` exports the others"));
            }
            _ if problems.contains(&fault) => {}
            ErrorKind::NoData | ErrorKind::Unsupported if is_known => {
                let message = format!(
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

/// torch saves all of a storage, however little of it the tensors show.
fn unused_storage(file: &File, findings: &mut Findings) {
    let stored = file.stored();
    let mut storages = HashMap::<usize, (u64, &str)>::default();
    for entry in untied(&stored) {
        // What is in the pickle itself is no storage.
        if let Some(span) = entry.tensor.span().filter(|span| span.is_writable()) {
            let left =
                &mut storages.entry(span.place().0).or_insert((span.source_len(), &entry.name)).0;
            *left = left.saturating_sub(entry.tensor.byte_len());
        }
    }
    // A legacy file is all one source, with its pickle, and a sparse tensor is several.
    let is_countable = file.contents.form.as_deref().is_some_and(|form| form.starts_with("zip"))
        && stored.iter().all(|entry| entry.tensor.encoding().is_none());
    let spare = storages.values().copied().filter(|_| is_countable);
    let (total, largest) = (spare.clone().map(|(bytes, _)| bytes).sum::<u64>(), spare.max());
    let mut report = |message: String| {
        let error = Error::invalid(message).in_file(&file.location);
        let help = "`ckpt convert` writes only what the tensors use";
        findings.add(Severity::Warning, FindingKind::UnusedBytes, error.with_help(help));
    };
    // A rank's weights are views of a flat group, of which it may own only a part.
    if let Some((_, name)) =
        largest.filter(|_| total >= MIN_UNUSED_BYTES && !is_deepspeed_rank(&file.location.name()))
    {
        report(format!(
            "{total} bytes of its storages are in no tensor, most of all behind {name}"
        ));
    }
    let orphans = &file.contents.unused_records;
    if !orphans.is_empty() {
        let bytes: u64 = orphans.iter().map(|(_, len)| len).sum();
        let names = some_of(orphans.iter().map(|(name, _)| name), 3);
        report(format!("its pickle never names {names}, of {bytes} bytes"));
    }
}

/// llama.cpp refuses a file unless each tensor starts where the one before it ends, aligned.
fn gguf_gaps(file: &File, findings: &mut Findings) {
    let alignment = file.root().child(gguf::ALIGNMENT).and_then(Value::as_u64);
    let alignment = alignment.unwrap_or(gguf::DEFAULT_ALIGNMENT);
    let stored = file.stored();
    let gap = |pair: &[Entry]| {
        let [(_, before), (_, own)] = [pair[0].tensor.hull()?, pair[1].tensor.hull()?];
        let expected = before.start + (before.end - before.start).next_multiple_of(alignment);
        (own.start != expected).then(|| {
            let message = format!(
                "it starts at byte {}, and llama.cpp expects it at {expected}, after {}",
                own.start, pair[0].name
            );
            Error::invalid(message).in_file(&file.location).at_key(&pair[1].name)
        })
    };
    if let Some(error) = stored.windows(2).find_map(gap) {
        let error = error.with_help("`ckpt convert` to a .gguf lays the tensors out anew");
        findings.add(Severity::Warning, FindingKind::UnusedBytes, error);
    }
    let ends: Option<Vec<u64>> =
        stored.iter().map(|entry| Some(entry.tensor.hull()?.1.end)).collect();
    let end = ends.into_iter().flatten().max().map(|end| end.next_multiple_of(alignment));
    let extra = end.zip(file.bytes.as_ref()).and_then(|(end, bytes)| bytes.len().checked_sub(end));
    if let Some(extra @ 1..) = extra {
        let error =
            Error::invalid(format!("{extra} bytes follow the last tensor")).in_file(&file.location);
        let help = "a resumed download does this, and may have spoiled the tensors; fetch it again";
        findings.add(Severity::Warning, FindingKind::UnusedBytes, error.with_help(help));
    }
}

/// Nothing in an optimizer file says whose part it is, but torch names the folder in a zip after
/// the file. Under stage 3 there is no other sign that ranks were swapped, or one copied over another.
fn renamed_ranks(files: &[File], findings: &mut Findings) {
    let mut by_model_part = IndexMap::<&str, Vec<(&File, String)>>::new();
    for file in files.iter().filter(|file| file.name().ends_with("optim_states.pt")) {
        if let Some(((_, part), saved_as)) = file.name().split_once("_mp_rank_").zip(saved_as(file))
        {
            by_model_part.entry(part).or_default().push((file, saved_as));
        }
    }
    // Resharding makes them all from one.
    by_model_part.retain(|_, ranks| ranks.iter().any(|(_, saved_as)| *saved_as != ranks[0].1));
    for (file, saved_as) in by_model_part.into_values().flatten() {
        if skeleton(&saved_as).1 != skeleton(&file.location.name()).1 {
            let error =
                Error::invalid(format!("it is another rank's file, which was saved as {saved_as}"));
            let help =
                "its part of each weight would be in the wrong place; gather the files again";
            findings.add(
                Severity::Error,
                FindingKind::Damaged,
                error.in_file(&file.location).with_help(help),
            );
        }
    }
}

/// The name that a rank's file was written under, if it shows.
fn saved_as(file: &File) -> Option<String> {
    let records = zip::records(file.bytes.as_ref()?).ok()?;
    let (folder, _) = records.first()?.0.split_once('/')?;
    Some(format!("{folder}.pt")).filter(|name| is_deepspeed_rank(name))
}

fn index(checkpoint: &Checkpoint, stored: &[Entry], findings: &mut Findings) -> Result<()> {
    let Some(first) = checkpoint.files().first() else { return Ok(()) };
    let folder = first.location.parent();
    let tensors = || stored.iter().map(|entry| &entry.tensor);
    let with_ties = tensors().map(|tensor| i128::from(tensor.byte_len())).sum();
    let sizes = [totals(tensors())[0], with_ties];
    if let Some((name, stated)) = &checkpoint.assembly.stated_size
        && !sizes.contains(&i128::from(*stated))
        && stored.iter().all(|entry| entry.tensor.has_shape())
    {
        let error = Error::invalid(format!(
            "its total_size is {stated}, and the tensors take {} bytes",
            sizes[0]
        ));
        let error =
            error.in_file(folder.join(name)).with_help("`ckpt index --force` writes a true one");
        findings.add(Severity::Warning, FindingKind::Index, error);
    }

    let own: HashSet<String> = checkpoint.files().iter().map(|file| file.location.name()).collect();
    let set = |name: &str| {
        let parsed = ShardName::parse(name);
        parsed.position.map(|_| (parsed.stem, parsed.variant, parsed.format))
    };
    let wanted = set(&first.location.name());
    // One of its own that did not open has been reported.
    let problems = checkpoint.problems();
    let has_failed = |name: &str| {
        problems.iter().any(|problem| problem.file() == Some(&folder.join(name).to_string()))
    };
    let mut strays = folder.list()?.files;
    strays.retain(|name| {
        wanted.is_some() && !own.contains(name) && set(name) == wanted && !has_failed(name)
    });
    if !strays.is_empty() {
        let error = Error::invalid(format!(
            "it also has {}, named as shards of this model",
            some_of(strays, 3)
        ));
        let error =
            error.in_file(&folder).with_help("if they are left from another save, delete them");
        findings.add(Severity::Warning, FindingKind::Index, error);
    }
    Ok(())
}
