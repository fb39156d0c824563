//! A row for each save of a run.

use ckpt::{Diff, History, Result, Save, Summary};

use super::{alarm, unit};
use crate::render::findings::verdict;
use crate::render::units::{brief, counted, figure, grouped, listed, size};
use crate::report::figure::{Column, Field, Table};
use crate::report::page::{Block, Section, short_name};
use crate::report::reader::{Contents, Reader};

/// What a save's headers say.
pub struct Headers {
    pub summary: Result<Summary>,
    /// How its names, shapes and dtypes differ from those of the last complete save.
    restructured: Option<String>,
}

/// Two saves are open at a time, however many there are.
pub fn read_headers(saves: &[Save], reader: &Reader<'_>) -> Result<Vec<Headers>> {
    let mut all = Vec::new();
    let mut before: Option<Contents> = None;
    for save in saves {
        let contents = reader.open(&save.source)?;
        let summary = contents.as_ref().map(|own| own.summary.clone()).map_err(Clone::clone);
        let mut restructured = None;
        if let Ok(contents) = contents
            && save.complete
        {
            if let Some(before) = &before {
                restructured = self::restructured(&reader.diff_headers([before, &contents])?);
            }
            before = Some(contents);
        }
        all.push(Headers { summary, restructured });
    }
    Ok(all)
}

fn restructured(diff: &Diff) -> Option<String> {
    let counts = [
        (diff.only_b.len(), "new"),
        (diff.only_a.len(), "gone"),
        (diff.changed.len(), "of another shape or dtype"),
    ];
    let words = |(count, what)| (count > 0).then(|| format!("{} {what}", counted(count, "tensor")));
    Some(listed(counts.map(words))).filter(|words| !words.is_empty())
}

pub fn section(history: &History, headers: &[Headers], quick: bool) -> Section {
    let columns = vec![
        Column::name(),
        Column::number(unit(history)),
        Column::text("check"),
        Column::number("on disk"),
        Column::number("learning rate"),
        Column::number("norm"),
        Column::number("update"),
        Column::remark("remarks"),
    ];
    let short = |save: &Save| short_name(&save.checked.path).to_owned();
    let are_told_apart = history.saves.windows(2).all(|pair| short(&pair[0]) != short(&pair[1]));
    let row = |(save, headers): (&Save, &Headers)| {
        let unread = match &headers.summary {
            Err(error) => Some(error.to_string()),
            Ok(_) => (!save.complete).then(|| "only partly readable".to_owned()),
        };
        let summary = headers.summary.as_ref().ok();
        let on_disk =
            summary.map(|own| Field::ordered(size(own.file_bytes), own.file_bytes as f64));
        let rate = summary.and_then(|own| own.training.learning_rate);
        let measured =
            |number: Option<f64>| number.map(|_| figure(number)).unwrap_or_default().into();
        vec![
            if are_told_apart { short(save) } else { save.checked.path.clone() }.into(),
            grouped(save.step).into(),
            verdict(&save.checked, quick).into(),
            on_disk.unwrap_or_default(),
            rate.map(brief).unwrap_or_default().into(),
            measured(save.norm),
            measured(save.update),
            listed([alarm::words(&save.alarms), headers.restructured.clone(), unread]).into(),
        ]
    };
    let caption = match quick {
        true => "With --quick no values are read, so there are no norms or updates.",
        false => "The norm and the update are of all the layers together.",
    };
    let table = Table::new(columns, history.saves.iter().zip(headers).map(row).collect());
    let others = history.others.iter();
    Section::new("steps", "Steps", caption)
        .with(Block::Table(table))
        .omitting(others.map(|other| format!("{} is not one of the numbered steps", other.path)))
}
