//! The verdict on all the pickles that loading a checkpoint would run.

use std::collections::BTreeMap;

use foldhash::HashSet;
use indexmap::IndexMap;
use serde::Serialize;

use super::finding::{FindingKind, Findings};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result, Severity};
use crate::format::{Safety, Scan, Vetted, vet};
use crate::layout::{Checkpoint, ShardName};
use crate::source::{Location, Span};
use crate::text::count;

/// What a checkpoint's pickles would do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Pickles {
    /// The worst that can be said of any of them.
    pub verdict: Safety,
    /// Every name that they import, nested pickles included.
    pub globals: BTreeMap<String, Safety>,
    /// Whether `torch.load(weights_only=True)` accepts each of the files that are for `torch.load`.
    pub weights_only: Option<bool>,
    /// If not, one file that it refuses, and why.
    pub refusal: Option<String>,
}

/// `others` are the files that were checked beside `checkpoint`, and `further` is the rest of its folder.
pub fn examine(
    checkpoint: Option<&Checkpoint>,
    others: &[&Location],
    further: Vec<(String, Scan)>,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<Option<Pickles>> {
    let own = checkpoint.into_iter().flat_map(Checkpoint::files);
    // A distributed checkpoint's data files are scanned item by item.
    let items = checkpoint.map(Checkpoint::embedded_files).unwrap_or_default();
    let with_items: HashSet<&str> = items.iter().map(|(file, _)| &**file).collect();
    let own =
        own.filter(|file| !with_items.contains(&*file.location.to_string())).filter_map(|file| {
            Some((file.location.clone(), file.bytes.clone()?, file.describes_others))
        });
    let own: Vec<(Location, Span, bool)> = own.collect();
    let is_known_unsound = findings.all.iter().any(|it| it.severity == Severity::Error);
    // Each read of a member fails once the check of the values has found it corrupt.
    let is_reported = |error: &Error| is_known_unsound && error.kind() == ErrorKind::Damaged;
    let mut scans = engine.map(&own, |(location, bytes, describes_others)| {
        let mut scan = match Scan::of(bytes, ShardName::parse(&location.name()).is_unpickled()) {
            Err(error) if is_reported(&error) => Scan::unread(),
            scan => scan?,
        };
        if *describes_others {
            scan.weights_only = None;
        }
        Ok((location.to_string(), scan))
    })?;
    let vetted = engine.map(others, |other| match other.open() {
        Ok(bytes) => match vet(&bytes) {
            Err(error) if is_reported(&error) => Ok(Vetted::Pickles(Scan::unread())),
            vetted => vetted,
        },
        Err(error) if error.is_circumstantial() => Err(error),
        // It has been reported, and cannot be loaded either.
        Err(_) => Ok(Vetted::NoPickle),
    })?;
    for (other, vetted) in others.iter().zip(vetted) {
        if let Vetted::Pickles(scan) = vetted {
            scans.push((other.to_string(), scan));
        }
    }
    for (file, item) in items {
        engine.require_running()?;
        let scan = item.map_or_else(|_| Ok(Scan::unread()), |item| Scan::of(&item, true))?;
        scans.push((file, Scan { weights_only: None, ..scan }));
    }
    scans.extend(further);
    scans.retain(|(_, scan)| scan.has_pickles);

    let mut pickles = Pickles::default();
    let mut by_reason = IndexMap::<_, indexmap::IndexSet<&str>>::new();
    for (file, scan) in &scans {
        for reason in scan.reasons() {
            by_reason.entry(reason).or_default().insert(file);
        }
        pickles.verdict = pickles.verdict.max(scan.safety());
        for (name, safety) in &scan.imports {
            let known = pickles.globals.entry(name.clone()).or_default();
            *known = (*safety).max(*known);
        }
        if pickles.refusal.is_none()
            && let Some(outcome) = &scan.weights_only
        {
            pickles.weights_only = Some(outcome.is_ok());
            pickles.refusal = outcome.as_ref().err().map(|reason| format!("{file}: {reason}"));
        }
    }
    for ((safety, message), files) in by_reason {
        let more = Some(files.len() - 1)
            .filter(|more| *more > 0)
            .map(|more| format!(" (and so for {})", count(more, "more file")));
        let error = Error::invalid(message + &more.unwrap_or_default()).in_file(files[0]);
        let error = error
            .with_help("unless you trust its source, load only what `ckpt convert` exports of it");
        match safety {
            Safety::Unsafe => findings.add(Severity::Error, FindingKind::Unsafe, error),
            _ => findings.warning(FindingKind::NotShownSafe, error),
        }
    }
    Ok((!scans.is_empty()).then_some(pickles))
}
