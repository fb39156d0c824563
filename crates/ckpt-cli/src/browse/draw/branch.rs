//! The right pane for a branch: where its bytes are. For the root, also what `info` says.

use ckpt::{Severity, View};
use ratatui::layout::Rect;
use ratatui::style::Style;

use super::canvas::{Canvas, style, take_left, take_right, width};
use crate::browse::Browser;
use crate::browse::text::{shortened, with_keys, wrapped};
use crate::browse::tree::Tree;
use crate::render::summary::facts;
use crate::render::units::{counted, grouped, percent, size};

/// `architecture `.
const LABEL_WIDTH: u16 = 13;
const MAX_PARTS: usize = 50;
const MAX_PROBLEMS: usize = 10;

enum Row<'a> {
    Text { label: &'static str, text: String, style: Style },
    Heading(&'static str),
    Share { name: &'a str, bytes: u64, of: u64 },
}

struct Sheet<'a> {
    width: u16,
    rows: Vec<Row<'a>>,
}

pub fn draw(canvas: &mut Canvas<'_>, mut area: Rect, browser: &Browser, tree: &Tree) {
    let mut sheet = Sheet { width: area.width, rows: Vec::new() };
    let is_filtered = tree.lines.matches < tree.lines.listing.leaves.len();
    match tree.at() {
        0 if !is_filtered => sheet.root(browser, tree),
        0 if tree.lines.matches == 0 => sheet.text("Nothing matches.", style::WARNING),
        _ => sheet.branch(tree),
    }
    sheet.parts(tree);

    let names = sheet
        .rows
        .iter()
        .map(|row| if let Row::Share { name, .. } = row { width(name) } else { 0 });
    let name_width = names.max().unwrap_or(0).min(area.width * 2 / 5);
    let shown = canvas.scroll(&mut area, sheet.rows.len());
    for (mut place, row) in area.rows().zip(&sheet.rows[shown]) {
        match row {
            Row::Text { label, text, style } => {
                if !label.is_empty() {
                    canvas.put(&mut take_left(&mut place, LABEL_WIDTH), label, style::FAINT);
                }
                canvas.put(&mut place, text, *style);
            }
            Row::Heading(title) => _ = canvas.heading(&mut place, title),
            &Row::Share { name, bytes, of } => {
                let share = bytes as f64 / of as f64;
                let name = shortened(name, name_width.into());
                canvas.put(&mut take_left(&mut place, name_width + 1), &name, style::PLAIN);
                canvas.put_right(&mut take_right(&mut place, 7), &percent(share), style::FAINT);
                canvas.put_right(&mut take_right(&mut place, 9), &size(bytes), style::PLAIN);
                canvas.level_bar(place, share, style::TENSOR);
            }
        }
    }
}

impl<'a> Sheet<'a> {
    fn text(&mut self, text: &str, style: Style) {
        let rows = wrapped(text, self.width.into()).into_iter();
        self.rows.extend(rows.map(|text| Row::Text { label: "", text, style }));
    }

    fn heading(&mut self, title: &'static str) {
        if !self.rows.is_empty() {
            self.text("", style::PLAIN);
        }
        self.rows.push(Row::Heading(title));
    }

    fn branch(&mut self, tree: &Tree) {
        let outline = &tree.line().outline;
        let path = tree.lines.path(tree.at());
        self.text(if tree.at() == 0 { "What matches" } else { &path }, style::STRONG);
        let below = &tree.lines.all[tree.at()..tree.line().end];
        let leaves: usize = below.iter().map(|line| line.outline.leaves.len()).sum();
        let tensors = outline.tensor_count as usize;
        if tensors > 0 {
            let totals = format!("{}, {}", counted(tensors, "tensor"), size(outline.bytes));
            self.text(&totals, style::PLAIN);
        }
        if leaves > tensors {
            self.text(&counted(leaves - tensors, "plain value"), style::PLAIN);
        }
        if let Some(only) = &outline.only {
            self.text(&format!("only in {only}"), style::WARNING);
        }
    }

    fn root(&mut self, browser: &'a Browser, tree: &Tree) {
        let Some(checkpoint) = browser.checkpoint() else { return };
        let problems = checkpoint.problems();
        for error in problems.iter().take(MAX_PROBLEMS).chain(browser.reader.summary.error()) {
            self.text(&format!("error: {error}"), style::ERROR);
        }
        let summary = browser.reader.summary.ready();
        for (label, lines) in summary.map(facts).unwrap_or_default() {
            let room = self.width.saturating_sub(LABEL_WIDTH).into();
            let lines = lines.iter().filter(|line| !line.is_empty());
            let labels = std::iter::once(label).chain(std::iter::repeat(" "));
            let row = |(label, text)| Row::Text { label, text, style: style::PLAIN };
            self.rows.extend(labels.zip(lines.flat_map(|line| wrapped(line, room))).map(row));
        }

        let mut notes = summary.map_or_else(|| checkpoint.notes(), |it| it.notes.clone());
        for note in &tree.lines.listing.notes {
            if !notes.contains(note) {
                notes.push(note.clone());
            }
        }
        for note in notes {
            let message = with_keys(note.text());
            match note.severity {
                Severity::Note => self.text(&format!("note: {message}"), style::FAINT),
                _ => self.text(&format!("warning: {message}"), style::WARNING),
            }
        }
        if browser.scope.view != View::Stored {
            self.text("Plain values are in the stored view: press v.", style::FAINT);
        }

        let dtypes = summary.map_or(&[][..], |summary| &summary.dtypes);
        let of = dtypes.iter().map(|dtype| dtype.bytes).fold(0, u64::saturating_add);
        if of > 0 {
            self.heading("By dtype");
            self.rows.extend(dtypes.iter().map(|it| Row::Share {
                name: &it.name,
                bytes: it.bytes,
                of,
            }));
        }
    }

    /// The largest of the lines directly under the selected one.
    fn parts(&mut self, tree: &'a Tree) {
        let children = tree.lines.children(tree.at()).map(|line| &line.outline);
        let mut parts: Vec<_> = children.filter(|part| part.bytes > 0).collect();
        if parts.is_empty() {
            return;
        }
        parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
        self.heading("By part");
        let of = tree.line().outline.bytes;
        let shown = parts.iter().take(MAX_PARTS);
        self.rows.extend(shown.map(|part| Row::Share { name: &part.name, bytes: part.bytes, of }));
        if parts.len() > MAX_PARTS {
            self.text(
                &format!("and {} more", grouped((parts.len() - MAX_PARTS) as u64)),
                style::FAINT,
            );
        }
    }
}
