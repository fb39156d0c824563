//! A run's saves, as a table.

use std::io::{self, Write};
use std::path::Path;

use ckpt::{Fate, Pruned, Pruning, Run, RunSave};
use serde::Serialize;

use super::style;
use super::table::{self, Column};
use super::units::{brief, counted, figure, grouped, size};
use crate::console::Console;

/// `info` prints a run or a summary, and `kind` tells a script which.
#[derive(Serialize)]
struct Json<'a> {
    kind: &'static str,
    #[serde(flatten)]
    run: &'a Run,
}

/// The last part of a save's path.
pub fn name(path: &str) -> String {
    Path::new(path).file_name().map_or(path.into(), |name| name.to_string_lossy()).into_owned()
}

pub fn print(console: &mut Console, run: &Run) -> io::Result<()> {
    if console.json {
        return console.print_json(&Json { kind: "run", run });
    }
    let by = run.trainer.as_ref().map(|trainer| format!(" by {trainer}")).unwrap_or_default();
    let bytes = size(run.saves.iter().map(|save| save.bytes).sum());
    let title = console.paint(style::STRONG, &run.path);
    let totals = format!("{}{by}, {bytes}", counted(run.saves.len(), "save"));
    let totals = console.paint(style::PLAIN, &totals);
    writeln!(console.out(), "{title}: {totals}")?;

    let metric = run.metric.as_deref().unwrap_or_default();
    let head = ["  save", "step", "loss", metric, "lr", "size", "", "resumes"].map(str::to_owned);
    let mut rows: Vec<_> = [head].into_iter().chain(run.saves.iter().map(cells)).collect();
    for column in 0..rows[0].len() {
        if rows[1..].iter().all(|row| row[column].is_empty()) {
            rows[0][column].clear();
        }
    }
    let text = Column::Left(style::PLAIN);
    let number = Column::Right(style::PLAIN);
    let best = Column::Left(style::VALUE);
    table::print(console, [text, number, number, number, number, number, best, text], &rows)?;
    match &run.resume_from {
        Some(path) => {
            let path = console.paint(style::STRONG, path);
            writeln!(console.out(), "resume from {path}")
        }
        None => writeln!(console.out(), "no save resumes"),
    }
}

fn cells(save: &RunSave) -> [String; 8] {
    let measured = |number: Option<f64>| number.map(|it| figure(Some(it))).unwrap_or_default();
    [
        format!("  {}", name(&save.path)),
        save.step.map(grouped).unwrap_or_default(),
        measured(save.loss),
        measured(save.metric),
        save.learning_rate.map(brief).unwrap_or_default(),
        size(save.bytes),
        if save.best { "best" } else { "" }.to_owned(),
        match (&save.reason, &save.condition) {
            (Some(reason), _) => format!("no: {reason}"),
            (None, Some(condition)) => format!("if {condition}"),
            (None, None) => "yes".to_owned(),
        },
    ]
}

/// What `prune` would do to each save.
pub fn print_plan(console: &mut Console, plan: &Pruning) -> io::Result<()> {
    let row = |save: &Pruned| {
        let (fate, remark) = match save.fate {
            Fate::Remove => ("remove", None),
            Fate::Strip => ("strip", None),
            _ => ("keep", save.reason.clone()),
        };
        let remark = remark.unwrap_or_else(|| format!("frees {}", size(save.bytes_freed)));
        [fate.to_owned(), name(&save.path), size(save.bytes), remark]
    };
    let text = Column::Left(style::PLAIN);
    let faint = Column::Left(style::FAINT);
    let columns = [Column::Left(style::STRONG), text, Column::Right(style::PLAIN), faint];
    table::print(console, columns, &plan.saves.iter().map(row).collect::<Vec<_>>())
}
