//! The top of a run's page: what went wrong, and which save to go back to.

use ckpt::{AlarmKind, Checked, History, Result, Save};

use super::{alarm, name};
use crate::render::units::{counted, grouped};
use crate::report::flags;
use crate::report::notice::{Level, Notice};
use crate::report::page::{Tile, short_name};
use crate::report::reader::Reader;

/// The rest of the damaged saves are only counted.
const MAX_DAMAGED: usize = 2;

fn first_alarmed(history: &History) -> Option<&Save> {
    history.saves.iter().find(|save| !save.alarms.is_empty())
}

/// The first save with NaN or Inf, if an earlier one has an alarm.
fn diverged_later(history: &History) -> Option<&Save> {
    let mut alarmed = history.saves.iter().filter(|save| !save.alarms.is_empty()).enumerate();
    let (earlier, save) = alarmed.find(|(_, save)| save.alarms[0].kind == AlarmKind::NonFinite)?;
    (earlier > 0).then_some(save)
}

fn last_sound(history: &History) -> Option<&Save> {
    history.saves.iter().find(|save| history.last_sound.as_ref() == Some(&save.checked.path))
}

pub fn banner(history: &History) -> Option<String> {
    let told = |save: &Save| Some((name(history, save), alarm::words(&save.alarms)?));
    let (step, what) = told(first_alarmed(history)?)?;
    let then = diverged_later(history).and_then(told);
    let then = then.map(|(step, what)| format!(" At {step}, {what}.")).unwrap_or_default();
    Some(format!("Look at {step}: {what}.{then}"))
}

pub fn tiles(history: &History, parameters: Option<u64>, quick: bool) -> Vec<Tile> {
    let step = |save: &Save| grouped(save.step);
    let alarmed = first_alarmed(history);
    let newest = history.saves.iter().rfind(|save| save.is_intact());
    let newest_label = match (quick, alarmed) {
        (true, _) => "newest with good headers, values unread",
        (false, Some(alarmed)) if newest.is_some_and(|newest| newest.step >= alarmed.step) => {
            "newest sound, but suspect after the alarm"
        }
        (false, _) => "newest sound",
    };
    Tile::all([
        ("saves", Some(grouped(history.saves.len() as u64))),
        ("parameters", parameters.map(Tile::count)),
        ("first to stand out", alarmed.map(step)),
        ("last sound before it", alarmed.and(last_sound(history)).map(step)),
        ("first with NaN or Inf", diverged_later(history).map(step)),
        (newest_label, newest.map(step)),
    ])
}

pub fn notices(history: &History, reader: &Reader<'_>) -> Result<Vec<Notice>> {
    let mut notices = damage(history);
    if reader.quick {
        notices.push(Notice::of_quick());
        return Ok(notices);
    }
    let offered = last_sound(history);
    if history.alarm.is_some() || !history.saves.last().is_some_and(Save::is_intact) {
        notices.insert(0, remedy(history, offered));
    }
    if let Some(save) = offered {
        let doubts = doubts(save, reader)?.into_iter();
        notices.extend(doubts.map(|notice| notice.about(&name(history, save))));
    }
    Ok(notices)
}

/// What speaks against a sound save. A weight that was ruined before the first save makes no jump.
fn doubts(save: &Save, reader: &Reader<'_>) -> Result<Vec<Notice>> {
    let mut doubts = Notice::of_check(&save.checked);
    if let Ok(contents) = reader.open(&save.source)?
        && let Some(statistics) = reader.statistics(&contents.read.entries, 0)?
    {
        doubts.extend(Notice::of_flags(&flags::flagged(&statistics, &save.checked)));
    }
    Ok(doubts)
}

fn remedy(history: &History, offered: Option<&Save>) -> Notice {
    let when = if history.alarm.is_some() { " before the alarm" } else { "" };
    let text = match offered {
        Some(save) => format!(
            "Go back to {}, the last sound save{when}: {}",
            name(history, save),
            save.checked.path
        ),
        None => format!("There is no sound save{when} to go back to."),
    };
    Notice::new(Level::Remedy, text)
}

/// What is not intact, of the saves and the files beside them. NaN and Inf are the banner's to tell of.
fn damage(history: &History) -> Vec<Notice> {
    let has_diverged = |save: &Save| save.alarms.iter().any(|it| it.kind == AlarmKind::NonFinite);
    let is_damaged = |save: &&Save| !save.complete || !save.checked.sound && !has_diverged(save);
    let saves = history.saves.iter().filter(is_damaged);
    let others = history.others.iter().filter(|other| !other.sound);
    let damaged: Vec<(String, &Checked)> = (saves.map(|save| (name(history, save), &save.checked)))
        .chain(others.map(|other| (short_name(&other.path).to_owned(), other)))
        .collect();
    let notice = |(name, checked): &(String, &Checked)| {
        let found = Notice::of_check(checked).into_iter().next();
        let unread = || Notice::new(Level::Warning, "not all of it could be read").see("steps");
        found.unwrap_or_else(unread).about(name)
    };
    let mut notices: Vec<Notice> = damaged.iter().take(MAX_DAMAGED).map(notice).collect();
    if damaged.len() > MAX_DAMAGED {
        let more = counted(damaged.len() - MAX_DAMAGED, "more checkpoint");
        notices.push(Notice::new(Level::Error, format!("Faults in {more}.")).see("findings"));
    }
    notices
}
