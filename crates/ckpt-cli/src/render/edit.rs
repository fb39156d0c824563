//! What an edit changed, and what recovering from one did.

use std::collections::HashMap;
use std::io::{self, Write};

use ckpt::{Change, ChangeKind, EditedFile, Method, Outcome, Recovery, Value};

use super::style;
use super::table::{self, Column};
use super::units::{counted, size};
use crate::console::Console;

/// Files that were treated alike are listed one by one up to this many.
const MAX_LISTED_FILES: usize = 6;

/// A change that is the same in several files takes one line.
pub fn print_changes(
    console: &mut Console,
    changes: &[Change],
    names_files: bool,
) -> io::Result<()> {
    let mut rows = Vec::<([String; 2], Vec<&str>)>::new();
    let mut seen = HashMap::new();
    for change in changes {
        let row = [change.key.clone(), describe(change)];
        let at = *seen.entry(row.clone()).or_insert(rows.len());
        if at == rows.len() {
            rows.push((row, Vec::new()));
        }
        rows[at].1.extend(change.file.as_deref());
    }
    let row = |([key, what], files): ([String; 2], Vec<&str>)| match files[..] {
        [only] if names_files => [key, what, format!("in {only}")],
        [] | [_] => [key, what, String::new()],
        _ => [key, what, format!("in {}", counted(files.len(), "file"))],
    };
    let columns = [style::PLAIN, style::VALUE, style::FAINT].map(Column::Left);
    table::print(console, columns, &rows.into_iter().map(row).collect::<Vec<_>>())
}

fn describe(change: &Change) -> String {
    let first_values = |side: usize| change.first_values.as_ref().map(|both| &both[side]);
    let old = spelled(change.old.as_ref(), first_values(0));
    let new = spelled(change.new.as_ref(), first_values(1));
    match change.kind {
        ChangeKind::Unchanged => format!("{old}, as it was"),
        ChangeKind::Add => format!("added → {new}"),
        ChangeKind::Delete => format!("{old} → deleted"),
        ChangeKind::Rename => {
            format!("renamed → {}", change.new.as_ref().and_then(Value::as_str).unwrap_or_default())
        }
        _ => format!("{old} → {new}"),
    }
}

/// A value, and the first of its elements if it is a tensor.
fn spelled(value: Option<&Value>, first: Option<&Value>) -> String {
    let value = value.unwrap_or(&Value::None);
    let Some(first) = first else { return value.to_string() };
    let lengths = value.as_tensor().zip(first.as_list());
    if lengths.is_some_and(|(all, some)| all.element_count() > some.len() as u64) {
        format!("{value} {}", first.to_string().replace(']', ", …]"))
    } else {
        format!("{value} {first}")
    }
}

pub fn print_files(
    console: &mut Console,
    files: &[EditedFile],
    is_dry_run: bool,
) -> io::Result<()> {
    let verbs = [
        (Method::Patched, "patched", "patch"),
        (Method::Rewritten, "rewrote", "rewrite"),
        (Method::Copied, "copied", "copy"),
    ];
    let mut rows = Vec::new();
    for (method, done, planned) in verbs {
        let verb = if is_dry_run { format!("would {planned}") } else { done.to_owned() };
        let alike: Vec<&EditedFile> = files.iter().filter(|file| file.method == method).collect();
        let is_folded =
            alike.len() > MAX_LISTED_FILES || method == Method::Copied && alike.len() > 1;
        for group in alike.chunks(if is_folded { alike.len() } else { 1 }) {
            let what = if is_folded { counted(group.len(), "file") } else { group[0].path.clone() };
            let detail = match &group[0].reason {
                Some(reason) => format!("because {reason}"),
                None if method == Method::Patched => {
                    format!("{} written", size(group.iter().map(|file| file.bytes_changed).sum()))
                }
                None => String::new(),
            };
            rows.push([
                format!("{verb} {what}"),
                size(group.iter().map(|file| file.bytes).sum()),
                detail,
            ]);
        }
    }
    table::print(
        console,
        [Column::Left(style::PLAIN), Column::Right(style::PLAIN), Column::Left(style::FAINT)],
        &rows,
    )
}

pub fn print_recoveries(
    console: &mut Console,
    recoveries: &[Recovery],
    is_dry_run: bool,
) -> io::Result<()> {
    if recoveries.is_empty() {
        writeln!(console.out(), "there is no unfinished edit")?;
    }
    for recovery in recoveries {
        let (done, planned, state) = match recovery.outcome {
            Outcome::Completed => ("finished", "finish", "new"),
            _ => ("rolled back", "roll back", "old"),
        };
        let change = format!("a change to {}", counted(recovery.files.len(), "file"));
        if is_dry_run {
            writeln!(console.out(), "would {planned} {change}")?;
        } else {
            writeln!(console.out(), "{done} {change}; the checkpoint is in its {state} state")?;
        }
    }
    Ok(())
}
