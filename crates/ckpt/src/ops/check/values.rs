//! What only the values show. Each byte is read once: checksums and replicas are verified by the
//! reads that pass, and what those leave of a record is read at the end.

use std::collections::BTreeMap;

use ckpt_numeric::{Class, DType, Difference, Moments};
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::CheckedViews;
use super::finding::{FindingKind, Findings};
use crate::arch::names;
use crate::engine::Engine;
use crate::error::{Error, Result, Severity};
use crate::layout::Checkpoint;
use crate::model::{Entry, Role, key};
use crate::text::{count, some_of};

/// How much a tensor's values matter.
#[derive(Clone, Copy, PartialEq)]
enum Importance {
    Trained,
    Incidental,
}

pub fn examine(
    checkpoint: &Checkpoint,
    views: &CheckedViews,
    findings: &mut Findings,
    engine: &Engine,
) -> Result<()> {
    let model = views.model.as_deref().unwrap_or_default();
    let mut seen = HashSet::default();
    let pairs = two_precisions(checkpoint, model);
    seen.extend(pairs.iter().flatten().map(|entry| entry.tensor.identity()));
    let mut unread = compare_precisions(checkpoint, &pairs, findings, engine)?;

    // Ranks' flat groups have been read as the views, and their padding may hold anything.
    let has_stored = !checkpoint.layout_row().may_store_padding || views.model.is_none();
    let stored = if has_stored { &views.stored[..] } else { &[] };
    let stored = stored.iter().map(|entry| match names::is_a_moment(&entry.name) {
        true => (entry, Importance::Trained),
        false => (entry, Importance::Incidental),
    });
    let (entries, ranks): (Vec<Entry>, Vec<Importance>) = (model.iter().chain(&views.optimizer))
        .map(|entry| (entry, Importance::Trained))
        .chain(stored)
        .filter(|(entry, _)| entry.tensor.fault().is_none() && seen.insert(entry.tensor.identity()))
        .map(|(entry, rank)| (entry.clone(), rank))
        .unzip();
    let moments = engine.moments(&entries)?;
    if checkpoint.format().row().can_end_blank {
        blank_ends(&entries, &moments, findings);
    }
    untrained(checkpoint, &entries, &moments, findings);
    unread.extend(moments.iter().filter_map(|moments| moments.as_ref().err().cloned()));
    let mut has_damage = !unread.is_empty();
    findings.unreadable(unread);
    for (entry, error) in views.stored.iter().zip(engine.verify(&views.stored)?) {
        has_damage |= error.is_some();
        if let Some(error) = error.filter(|error| !findings.knows(error)) {
            findings.unreadable([error.at_key(&entry.name)]);
        }
    }

    for ((entry, rank), moments) in entries.iter().zip(ranks).zip(moments) {
        let Ok(moments) = moments else { continue };
        // Corrupt bytes make NaN, and that says nothing of how training went.
        let is_corrupt = has_damage && moments.nan() > 0 && entry.tensor.verify_storage().is_err();
        if !is_corrupt {
            judge(entry, rank, &moments, findings);
        }
    }
    Ok(())
}

/// A downloader may make a file at its full size and then stop, and these formats have no checksum.
fn blank_ends(entries: &[Entry], moments: &[Result<Moments>], findings: &mut Findings) {
    let mut by_file = IndexMap::<&str, BTreeMap<u64, (&Entry, bool)>>::new();
    for (entry, moments) in entries.iter().zip(moments) {
        let count = entry.tensor.element_count();
        if count > 0
            && let Some(span) = entry.tensor.span()
        {
            let is_blank = moments.as_ref().is_ok_and(|moments| moments.zeros() == count);
            by_file.entry(span.file()).or_default().insert(span.place().1, (entry, is_blank));
        }
    }
    // Biases and half of each adapter start out as zeros.
    let is_never_blank = |entry: &&Entry| {
        entry.tensor.shape().len() > 1
            && entry.name.ends_with("weight")
            && !entry.name.contains("lora")
    };
    for (file, tensors) in by_file {
        let last = tensors.values().rev();
        let blank: Vec<&Entry> =
            last.map_while(|&(entry, is_blank)| is_blank.then_some(entry)).collect();
        if blank.iter().any(is_never_blank) {
            let names = some_of(blank.iter().rev().map(|entry| &entry.name), 3);
            let error = Error::invalid(format!(
                "it ends in {} of nothing but zeros: {names}",
                count(blank.len(), "tensor")
            ));
            let help = "a download or a copy may have been left unfinished; compare its hash with the source's";
            findings.warning(FindingKind::Truncated, error.in_file(file).with_help(help));
        }
    }
}

/// One factor of each pair starts as zeros, so that a new LoRA changes nothing.
fn untrained(
    checkpoint: &Checkpoint,
    entries: &[Entry],
    moments: &[Result<Moments>],
    findings: &mut Findings,
) {
    let mut blank_factors = IndexMap::<&str, Option<&str>>::new();
    for (entry, moments) in entries.iter().zip(moments) {
        let Some(module) = names::module_of_a_factor(&entry.name) else { continue };
        let count = entry.tensor.element_count();
        let is_blank = count > 0 && moments.as_ref().is_ok_and(|moments| moments.zeros() == count);
        let known = blank_factors.entry(module).or_default();
        *known = known.or(is_blank.then_some(&entry.name));
    }
    let blank: Option<Vec<&str>> = blank_factors.into_values().collect();
    if let Some(blank) = blank.filter(|blank| !blank.is_empty()) {
        let error = Error::invalid(format!(
            "the LoRA has no effect, since each pair of factors has one of only zeros: {}",
            some_of(blank, 2)
        ));
        let help =
            "it was saved before it was trained, or no gradient reached it; use a later save";
        findings.warning(FindingKind::Adapter, error.in_file(&checkpoint.location).with_help(help));
    }
}

fn judge(entry: &Entry, rank: Importance, moments: &Moments, findings: &mut Findings) {
    let error =
        |message: String| Error::invalid(message).in_file(entry.tensor.file()).at_key(&entry.name);
    let nan = moments.nan();
    let up = moments.positive_infinite();
    let down = moments.negative_infinite();
    if nan + up + down > 0 {
        let counts = [(nan, "NaN"), (up, "+Inf"), (down, "-Inf")]
            .into_iter()
            .filter(|(count, _)| *count > 0);
        let counts = some_of(counts.map(|(count, what)| format!("{count} {what}")), 3);
        let error =
            error(format!("{counts} in {}", count(entry.tensor.element_count() as usize, "value")));
        let is_square = matches!(entry.tensor.shape(), [.., _, rows, columns] if rows == columns);
        // Masks have -Inf, and a best loss or an observer's range starts out infinite.
        let is_a_mask = nan + up == 0
            && (entry.name.to_lowercase().contains("mask")
                || is_square && entry.name.ends_with("bias")
                || entry.role == Some(Role::Buffer));
        let is_a_bound = nan == 0
            && (entry.tensor.shape().is_empty()
                || entry.name.ends_with("_val")
                || entry.role == Some(Role::Buffer));
        match rank {
            _ if is_a_mask => findings.add(
                Severity::Note,
                FindingKind::NonFinite,
                error.with_help("a mask has these by design"),
            ),
            _ if is_a_bound => findings.add(Severity::Note, FindingKind::NonFinite, error),
            Importance::Trained => findings.add(
                Severity::Error,
                FindingKind::NonFinite,
                error.with_help("training diverged or a cast overflowed; use an earlier save"),
            ),
            Importance::Incidental => findings.warning(FindingKind::NonFinite, error),
        }
    }
    let is_a_square =
        key::ends_with(&entry.name, "exp_avg_sq") && entry.tensor.dtype().class() == Class::Float;
    if let Some(min) = moments.min().filter(|min| *min < 0.0 && is_a_square) {
        let error = error(format!("a second moment cannot be negative, and its least is {min:e}"));
        let help = "the next step would make the weight NaN; use another save";
        findings.add(Severity::Error, FindingKind::TrainingState, error.with_help(help));
    }
}

/// Each weight that training keeps twice: the master, and its rounded copy.
fn two_precisions<'a>(checkpoint: &'a Checkpoint, model: &'a [Entry]) -> Vec<[&'a Entry; 2]> {
    let others =
        checkpoint.assembly.other_precision().into_iter().flatten().flat_map(|view| &view.entries);
    let others: HashMap<&str, &Entry> = others.map(|entry| (&*entry.name, entry)).collect();
    let mut seen = HashSet::default();
    let pair = |own: &'a Entry| {
        let mut pair = [own, *others.get(&*own.name)?];
        pair.sort_by_key(|entry| std::cmp::Reverse(entry.tensor.byte_len()));
        let is_fit = |entry: &&Entry| {
            entry.tensor.dtype().class() == Class::Float
                && entry.tensor.fault().is_none()
                && entry.tensor.shape() == own.tensor.shape()
        };
        (pair.iter().all(is_fit)
            && !pair[0].tensor.is_tied_to(&pair[1].tensor)
            && seen.insert(own.tensor.identity()))
        .then_some(pair)
    };
    model.iter().filter_map(pair).collect()
}

/// Returns the errors of the pairs that could not be read.
fn compare_precisions(
    checkpoint: &Checkpoint,
    pairs: &[[&Entry; 2]],
    findings: &mut Findings,
    engine: &Engine,
) -> Result<Vec<Error>> {
    type Sums = ([Moments; 2], Difference);
    let add = |_, (moments, difference): &mut Sums, [master, half]: [(DType, &[u8]); 2]| {
        let mut rounded = vec![0; half.1.len()];
        ckpt_numeric::cast(master.0, master.1, half.0, &mut rounded);
        difference.add((half.0, &rounded), half, 0.0, 0.0);
        moments[0].add(master.0, master.1);
        moments[1].add(half.0, half.1);
    };
    let merge = |sums: &mut Sums, other: &Sums| {
        sums.0.iter_mut().zip(&other.0).for_each(|(sum, other)| sum.merge(other));
        sums.1.merge(&other.1);
    };
    let mut apart = Vec::new();
    let mut unread = Vec::new();
    let mut is_gross = false;
    for (pair, sums) in pairs.iter().zip(engine.fold("reading", pairs, add, merge)?) {
        match sums {
            Ok((moments, difference)) => {
                pair.iter().zip(&moments).for_each(|(entry, moments)| {
                    judge(entry, Importance::Trained, moments, findings)
                });
                let changed = difference.changed();
                let all = difference.count();
                apart.extend(
                    (changed > 0).then(|| format!("{} ({changed} of {all} values)", pair[0].name)),
                );
                is_gross |= changed > all / 8;
            }
            Err(error) => unread.push(error),
        }
    }
    if !apart.is_empty() {
        let error = Error::invalid(format!(
            "the master weights do not round to the 16-bit ones in {}",
            some_of(apart, 3)
        ));
        let help =
            "training resumes from the masters; the files may be mixed, or one copy was edited";
        let severity = if is_gross { Severity::Error } else { Severity::Warning };
        findings.add(
            severity,
            FindingKind::TrainingState,
            error.in_file(&checkpoint.location).with_help(help),
        );
    }
    Ok(unread)
}
