//! The page for the steps of a run. The library's `history` finds what happened, and this shows it.

mod alarm;
mod figures;
mod headline;
mod table;

use std::path::PathBuf;

use ckpt::{Checked, History, Result, Save};

pub use self::alarm::Alarms;
use super::page::{Kind, Page, Section, Verdict, short_name};
use super::reader::{Reader, Subject};
use super::{pair, sections};
use crate::render::units::counted;

/// `paths` is a folder of steps, or the steps. Whatever else is in a folder is only checked.
pub fn page(paths: &[PathBuf], reader: &Reader<'_>) -> anyhow::Result<Page> {
    let history = reader.history(paths)?;
    let saves = &history.saves;
    let headers = table::read_headers(saves, reader)?;
    let checked = saves.iter().map(|save| &save.checked);
    let checked: Vec<&Checked> = checked.chain(&history.others).collect();
    let opens = |at: &usize| headers[*at].summary.is_ok();
    let readable: Vec<&Save> = (0..saves.len()).filter(opens).map(|at| &saves[at]).collect();

    let mut sections = figures::sections(&history);
    sections.push(table::section(&history, &headers, reader.quick));
    sections.extend(closer_look(&history, &readable, reader)?);
    sections.push(sections::findings(&checked, reader.quick));
    if let Some(last) = latest(&readable) {
        let subject =
            Subject { checked: last.checked.clone(), contents: reader.open(&last.source)? };
        let title = format!("Summary of {}", name(&history, last));
        sections.push(sections::summary(&title, &[("", &subject)], &[]));
        sections
            .extend(subject.contents.iter().flat_map(|own| sections::metadata(&own.checkpoint)));
    }

    let ends = [0, saves.len() - 1].map(|at| short_name(&saves[at].checked.path));
    // The library's spelling of a URL has no secrets in it.
    let title = match (paths, saves[0].checked.path.rsplit_once('/')) {
        ([_], Some((folder, _))) => short_name(folder).to_owned(),
        _ => ends.join(" … "),
    };
    let parameters = headers.iter().rev().find_map(|own| own.summary.as_ref().ok()?.parameters);
    Ok(Page {
        kind: Kind::Run,
        title,
        subtitle: format!("{}, from {} to {}", counted(saves.len(), "save"), ends[0], ends[1]),
        verdicts: checked.iter().map(|checked| Verdict::of(checked, reader.quick)).collect(),
        banner: headline::banner(&history),
        notices: headline::notices(&history, reader)?,
        warnings: Vec::new(),
        alarms: Alarms { alarm: history.alarm.clone(), diverged: history.diverged.clone() },
        tiles: headline::tiles(&history, parameters, reader.quick),
        sections,
    })
}

/// What the saves' numbers are.
fn unit(history: &History) -> &'static str {
    if history.is_numbered { "step" } else { "checkpoint" }
}

fn name(history: &History, save: &Save) -> String {
    format!("{} {}", unit(history), save.step)
}

/// The last of `saves` that is complete, or failing that, the last.
fn latest<'a>(saves: &[&'a Save]) -> Option<&'a Save> {
    saves.iter().rfind(|save| save.complete).or(saves.last()).copied()
}

/// Two saves tensor by tensor: the first with an alarm, or else the latest, and the one before it.
fn closer_look(history: &History, saves: &[&Save], reader: &Reader<'_>) -> Result<Vec<Section>> {
    let alarmed = saves.iter().position(|save| !save.alarms.is_empty());
    let last_complete = saves.iter().rposition(|save| save.complete).filter(|at| *at > 0);
    let at = alarmed.or(last_complete).unwrap_or(saves.len().saturating_sub(1));
    let Some((earlier, later)) = latest(&saves[..at]).zip(saves.get(at)) else {
        return Ok(Vec::new());
    };
    let (Ok(a), Ok(b)) = (reader.open(&earlier.source)?, reader.open(&later.source)?) else {
        return Ok(Vec::new());
    };
    let title = format!("From {} (A) to {} (B)", name(history, earlier), name(history, later));
    Ok(pair::sections(&title, [&a, &b], &reader.diff([&a, &b])?, reader.quick))
}
