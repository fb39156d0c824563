//! The first row and the last.

use ratatui::layout::Rect;

use super::canvas::{Canvas, style, take_left, take_right, width};
use crate::browse::Browser;
use crate::browse::action::Action;
use crate::browse::lines::Sort;
use crate::browse::pause;
use crate::browse::state::{Focus, Panel, Prompt, Question, VIEWS};
use crate::browse::text::shortened;
use crate::browse::tree::Tree;
use crate::render::units::{counted, grouped};

pub fn header(canvas: &mut Canvas<'_>, mut row: Rect, browser: &Browser) {
    for (view, name) in VIEWS.into_iter().rev() {
        let style = if view == browser.scope.view { style::SELECTED } else { style::FAINT };
        let place = canvas.put_right(&mut row, &format!(" {name} "), style);
        canvas.on_click(place, Action::SetView(view));
    }
    let sort = match browser.arrangement.sort {
        Sort::Stored => "",
        Sort::Name => "by name  ",
        Sort::Size => "by size  ",
    };
    canvas.put_right(&mut row, sort, style::FAINT);
    let problems = browser.checkpoint().map_or(0, |checkpoint| checkpoint.problems().len());
    if problems > 0 {
        let text = format!("{}  ", counted(problems, "problem"));
        let place = canvas.put_right(&mut row, &text, style::ERROR);
        canvas.on_click(place, Action::PickRow(0));
    }
    take_right(&mut row, 2);
    let path = shortened(&ckpt::display_path(&browser.input.path), row.width.into());
    canvas.put(&mut row, &path, style::STRONG);
}

pub fn footer(canvas: &mut Canvas<'_>, mut row: Rect, browser: &Browser) {
    let trouble =
        browser.complaint.clone().or_else(|| browser.reader.lines.error().map(ToString::to_string));
    match &browser.prompt {
        Some(Prompt { question, text }) => {
            let label = if *question == Question::Filter { "/" } else { "slice: " };
            canvas.put(&mut row, label, style::STRONG);
            let text = shortened(text, row.width.saturating_sub(1).into());
            canvas.put(&mut row, &text, style::PLAIN);
            canvas.cursor = Some(take_left(&mut row, 2).as_position());
        }
        None if browser.arrangement.filter.is_empty() => {}
        None => {
            _ = canvas.put(&mut row, &format!("/{}  ", browser.arrangement.filter), style::STRONG)
        }
    }
    if let Some(trouble) = trouble.or_else(pause::current) {
        canvas.put(&mut row, &trouble, style::ERROR);
        return;
    }
    if !browser.arrangement.filter.is_empty()
        && let Some(tree) = browser.tree()
    {
        let [some, all] =
            [tree.lines.matches, tree.lines.listing.leaves.len()].map(|it| grouped(it as u64));
        canvas.put(&mut row, &format!("{some} of {all}  "), style::VALUE);
    }
    if browser.prompt.is_none() {
        for (key, meaning, action) in [("q", "quit", Action::Quit), ("?", "keys", Action::Help)] {
            let place = take_right(&mut row, width(key) + 1 + width(meaning));
            hint(canvas, &mut { place }, (key, meaning));
            canvas.on_click(place, action);
            take_right(&mut row, 2);
        }
    }
    hints(browser).into_iter().for_each(|it| hint(canvas, &mut row, it));
}

/// It is left out unless it fits.
fn hint(canvas: &mut Canvas<'_>, row: &mut Rect, (key, meaning): (&str, &str)) {
    if width(key) + width(meaning) < row.width {
        canvas.put(row, key, style::STRONG);
        canvas.put(row, &format!(" {meaning}"), style::FAINT);
        take_left(row, 2);
    }
}

/// The keys that matter now, the most useful first.
fn hints(browser: &Browser) -> Vec<(&'static str, &'static str)> {
    match browser.prompt.as_ref().map(|prompt| prompt.question) {
        Some(Question::Filter) => return vec![("Enter", "keep"), ("Esc", "clear")],
        Some(Question::Slice) => return vec![("as in NumPy:", "0, 2:8"), ("Esc", "cancel")],
        None => {}
    }
    let folded = browser.tree().filter(|tree| tree.members().len() > 1);
    let rank = browser
        .subject
        .as_ref()
        .and_then(|it| it.value.as_tensor())
        .map_or(0, |it| it.shape().len());
    let in_tree = browser.focus == Focus::Tree;
    let has_more = !matches!(browser.shown_panel(), Some(Panel::Overview | Panel::Map));
    let hints = [
        (!in_tree, "Esc", "back"),
        (in_tree && has_more && browser.subject.is_some(), "Tab", "scroll"),
        (folded.is_some(), "[ ]", folded.map_or("", Tree::member_noun)),
        (rank > 2, "< >", "plane"),
        (true, "/", "filter"),
        (rank > 0, ":", "slice"),
        (true, "v", "view"),
        (true, "s", "sort"),
        (true, "f", if browser.arrangement.fold { "unfold" } else { "fold" }),
        (true, "z", if browser.is_zoomed { "tree" } else { "zoom" }),
    ];
    hints.into_iter().filter(|hint| hint.0).map(|(_, key, meaning)| (key, meaning)).collect()
}
