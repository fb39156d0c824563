//! The sections in words, which every kind of page has.

use std::collections::HashMap;

use ckpt::{Checked, Checkpoint, Finding, Note, Severity, Value};
use indexmap::{IndexMap, IndexSet};

use super::page::{Block, Facts, Section};
use super::reader::Subject;
use crate::render::findings::{abridge, label, of_pickles, verdict, within};
use crate::render::summary::facts;
use crate::render::units::counted;

/// Every step after a run has diverged has findings.
const MAX_LISTS: usize = 10;
/// A DeepSpeed save has several values for each parameter.
const MAX_VALUES_IN_A_GROUP: usize = 200;
const MAX_GROUPS: usize = 32;
/// A longer group of values starts out folded.
const MAX_UNFOLDED: usize = 50;

/// What `info` says of each subject, under its title, with `more` notes for all of them.
pub fn summary(title: &str, subjects: &[(&str, &Subject)], more: &[Note]) -> Section {
    let lists = subjects.iter().filter_map(|(title, subject)| {
        let rows = facts(&subject.contents.as_ref().ok()?.summary).into_iter();
        let rows = rows.map(|(label, lines)| (label.to_owned(), lines)).collect();
        Some(Facts { title: (*title).to_owned(), rows })
    });
    let mut section = Section::new("summary", title, "").with(Block::Facts(lists.collect()));
    let mut notes: IndexSet<String> = more.iter().map(|note| note.message.clone()).collect();
    for (title, Subject { checked, contents }) in subjects {
        let is_new = |note: &&Note| {
            !more.iter().any(|said| said.message.ends_with(&note.message))
                && !checked.findings.iter().any(|finding| finding.message == note.message)
        };
        let titled = |text: &str| [*title, text].join(": ").trim_start_matches(": ").to_owned();
        match contents {
            Ok(own) => {
                notes.extend(own.notes.iter().filter(is_new).map(|note| titled(&note.message)))
            }
            Err(error) => {
                let of = if title.is_empty() { String::new() } else { format!(" of {title}") };
                section.omitted.push(format!("the tensors{of}, which cannot be read ({error})"))
            }
        }
    }
    let rows: Vec<_> = notes.into_iter().map(|note| ("note".to_owned(), vec![note])).collect();
    section
        .blocks
        .extend((!rows.is_empty()).then(|| Block::Findings(Facts { rows, ..Facts::default() })));
    section
}

/// What `check` says. Of several checkpoints, those with nothing to say are not listed.
pub fn findings(all: &[&Checked], quick: bool) -> Section {
    let mut section = Section::new("findings", "Findings", "");
    let mut dropped = 0;
    let mut said = IndexSet::new();
    for checked in all {
        let mut shown: Vec<&Finding> = checked.findings.iter().collect();
        dropped += abridge(&mut shown);
        if section.blocks.len() == MAX_LISTS {
            dropped += shown.len();
            continue;
        }
        let row = |finding: &&Finding| {
            let label = label(finding.severity);
            let message = within(&finding.message, checked).to_owned();
            (label.to_owned(), [message].into_iter().chain(finding.help.clone()).collect())
        };
        let mut rows: Vec<(String, Vec<String>)> = shown.iter().map(row).collect();
        let pickles = checked.pickles.iter().flat_map(|pickles| of_pickles(checked, pickles));
        rows.extend(pickles.map(|(label, text)| (label.to_owned(), vec![text])));
        // Every step of a run has the same harmless things to say.
        let is_grave = shown.iter().any(|finding| finding.severity > Severity::Note);
        if !rows.is_empty() && (said.insert(rows.clone()) || is_grave || all.len() <= 2) {
            let title = match all {
                [_] => String::new(),
                _ => format!("{}: {}", checked.path, verdict(checked, quick)),
            };
            section.blocks.push(Block::Findings(Facts { title, rows }));
        }
    }
    let read = match quick {
        true => "only headers and pickles, so it would miss NaN",
        false => "every byte, and passes any finite value",
    };
    section.caption = match section.blocks.is_empty() {
        true => format!("The check found no damage. It read {read}."),
        false if all.len() > 2 => {
            format!("The check read {read}. A sound step with nothing new to say is not listed.")
        }
        false => format!("The check read {read}."),
    };
    section.omitting(
        (dropped > 0).then(|| {
            format!("{}; `ckpt check --all` lists them", counted(dropped, "more finding"))
        }),
    )
}

/// The plain values, grouped by the first part of their keys.
pub fn metadata(checkpoint: &Checkpoint) -> Option<Section> {
    let values = checkpoint.metadata();
    let mut sizes = HashMap::<&str, usize>::new();
    values.iter().for_each(|(key, _)| *sizes.entry(start(key, 2)).or_default() += 1);
    let mut groups = IndexMap::<&str, Vec<(&str, &Value)>>::new();
    for (key, value) in &values {
        // A thousand labels would crowd out the rest of a config.
        let group = Some(start(key, 2)).filter(|own| !own.is_empty() && sizes[own] > MAX_UNFOLDED);
        let group = group.unwrap_or_else(|| start(key, 1));
        let rest = if group.is_empty() { key } else { &key[group.len() + 1..] };
        groups.entry(group).or_default().push((rest, value));
    }
    let mut section = Section::new("metadata", "Metadata", "");
    let mut shown = 0;
    for (name, members) in groups.iter().take(MAX_GROUPS) {
        let row = |&(key, value): &(&str, &Value)| {
            (key.to_owned(), vec![value.as_str().map_or_else(|| value.to_string(), str::to_owned)])
        };
        let rows: Vec<_> = members.iter().take(MAX_VALUES_IN_A_GROUP).map(row).collect();
        shown += rows.len();
        let name = if name.is_empty() { "top level" } else { name };
        let title = format!("{name} · {}", counted(members.len(), "value"));
        let is_open = rows.len() <= MAX_UNFOLDED;
        section.blocks.push(Block::Fold { facts: Facts { title, rows }, is_open });
    }
    let rest = (shown < values.len()).then(|| {
        format!(
            "{}; `ckpt tree FILE` shows all that a file holds",
            counted(values.len() - shown, "value")
        )
    });
    (!values.is_empty()).then(|| section.omitting(rest))
}

/// The first `parts` parts of `key`, or nothing unless more follow them.
fn start(key: &str, parts: usize) -> &str {
    key.match_indices('.').nth(parts - 1).map_or("", |(end, _)| &key[..end])
}
