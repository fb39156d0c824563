//! The tensors of a folded line side by side, by their root mean square.

use ckpt::Stats;
use ratatui::layout::Rect;
use ratatui::style::Style;

use super::canvas::{Canvas, style, take_left, take_right, take_rows, width};
use crate::browse::Browser;
use crate::browse::action::{Action, scrolled};
use crate::browse::state::Focus;
use crate::browse::text::shortened;
use crate::browse::tree::Tree;
use crate::render::flags::mark;
use crate::render::units::{figure, listed};

const FIGURE_WIDTH: u16 = 10;
const MAX_BAR_WIDTH: u16 = 6;

fn rms(stats: &Option<Stats>) -> Option<f64> {
    stats.as_ref()?.rms()
}

fn greatest(all: &[Option<Stats>]) -> f64 {
    all.iter().filter_map(rms).fold(0.0, f64::max)
}

/// How a tensor stands out, if it does, among others whose greatest RMS is `top`.
fn alarm(stats: &Option<Stats>, top: f64) -> Option<Style> {
    match stats {
        Some(stats) if mark(stats, top > 0.0).is_none() => None,
        Some(stats) if stats.nan + stats.inf == 0 => Some(style::WARNING),
        _ => Some(style::ERROR),
    }
}

/// Names each member by the part of its name that the others do not share: its layer, mostly.
fn labeller(tree: &Tree) -> impl Fn(usize) -> String {
    let name = |member: usize| tree.lines.listing.name(tree.members()[member]);
    let first = name(0);
    let last = name(tree.members().len() - 1);
    let is_shared = |(a, b): &(char, char)| a == b;
    let head: String =
        first.chars().zip(last.chars()).take_while(is_shared).map(|it| it.0).collect();
    let tail: Vec<char> =
        first.chars().rev().zip(last.chars().rev()).take_while(is_shared).map(|it| it.0).collect();
    let tail: String = tail.into_iter().rev().collect();
    move |member| {
        let name = name(member);
        let is_digit = |character: char| character.is_ascii_digit();
        let part = name.strip_prefix(head.trim_end_matches(is_digit));
        let part = part.and_then(|rest| rest.strip_suffix(tail.trim_start_matches(is_digit)));
        part.unwrap_or(&name).to_owned()
    }
}

/// A bar for each, or for the greatest of each few.
pub fn strip(canvas: &mut Canvas<'_>, mut area: Rect, browser: &Browser, tree: &Tree) {
    let mut rule = canvas.heading(&mut area, &format!("RMS by {}", tree.member_noun()));
    let Some(all) = canvas.awaiting(area, browser.reader.comparison.outcome()) else { return };
    let top = greatest(all);
    canvas.put_right(&mut rule, &format!(" up to {}", figure(Some(top))), style::FAINT);
    let in_a_bar = all.len().div_ceil(area.width.max(1).into());
    let pitch = (area.width / all.len().div_ceil(in_a_bar) as u16).min(MAX_BAR_WIDTH);
    let label = labeller(tree);
    let whole = area;
    let height = area.height.saturating_sub(1);
    let mut plot = take_rows(&mut area, height);
    let labelled_every =
        usize::from((width(&label(all.len() - 1)).saturating_add(1)).div_ceil(pitch.max(1)));
    // The labels, of which the first to claim a place keeps it.
    let mut labels = Vec::new();
    for (at, members) in all.chunks(in_a_bar).enumerate() {
        let first = at * in_a_bar;
        let column = take_left(&mut plot, pitch);
        canvas.on_click(Rect { height: whole.height, ..column }, Action::PickMember(first));
        let alarm = members.iter().find_map(|stats| alarm(stats, top));
        let is_selected = tree.member() / in_a_bar == at;
        let style = alarm.unwrap_or(if is_selected { style::STRONG } else { style::TENSOR });
        let bar = Rect { width: pitch.saturating_sub(1).max(1), ..column };
        canvas.rising_bar(bar.intersection(column), greatest(members) / top, style);
        match alarm {
            _ if is_selected => labels.push((0, column.x, label(tree.member()), style::SELECTED)),
            Some(alarm) => labels.push((1, column.x, "!".to_owned(), alarm)),
            None if at % labelled_every == 0 => {
                labels.push((2, column.x, label(first), style::FAINT))
            }
            None => {}
        }
    }
    labels.sort_by_key(|(precedence, ..)| *precedence);
    let mut taken = Vec::<Rect>::new();
    for (_, x, text, style) in labels {
        let width = width(&text).min(area.width);
        let mut place = Rect { x: x.min(area.right() - width), width, ..area };
        if !taken.iter().any(|other| other.x <= place.right() && place.x <= other.right()) {
            taken.push(canvas.put(&mut place, &text, style));
        }
    }
}

/// A row for each.
pub fn table(canvas: &mut Canvas<'_>, mut area: Rect, browser: &Browser, tree: &Tree) {
    let Some(all) = canvas.awaiting(area, browser.reader.comparison.outcome()) else { return };
    let mut head = take_rows(&mut area, 1);
    for title in ["abs max", "RMS"] {
        canvas.put_right(&mut take_right(&mut head, FIGURE_WIDTH), title, style::FAINT);
    }
    let height = area.height.saturating_sub(1);
    let list = take_rows(&mut area, height);
    let flags = match &all[tree.member()] {
        Some(stats) => listed(stats.flags.iter().map(|flag| Some(&flag.message))),
        None => "it cannot be read".to_owned(),
    };
    canvas.put(&mut area, &flags, style::WARNING);

    let [first, member, len] =
        [canvas.measures.detail_top, tree.member(), all.len()].map(|it| it as u64);
    let first = scrolled(first, height.into(), member, len) as usize;
    canvas.measures.detail_top = first;
    let label = labeller(tree);
    let top = greatest(all);
    let label_width = width(&label(all.len() - 1)).min(list.width / 3);
    for (mut row, (member, stats)) in list.rows().zip(all.iter().enumerate().skip(first)) {
        canvas.on_click(row, Action::PickMember(member));
        let style = match (member == tree.member(), browser.focus) {
            (true, Focus::Detail) => style::SELECTED,
            (true, Focus::Tree) => style::STRONG.underlined(),
            (false, _) => style::PLAIN,
        };
        let name = shortened(&label(member), label_width.into());
        canvas.put_right(&mut take_left(&mut row, label_width), &name, style);
        let (sign, colour) = alarm(stats, top).map_or((" ", style::TENSOR), |alarm| ("!", alarm));
        canvas.put(&mut row, sign, colour);
        for number in [stats.as_ref().and_then(Stats::max_abs), rms(stats)] {
            canvas.put_right(&mut take_right(&mut row, FIGURE_WIDTH), &figure(number), style);
        }
        canvas.level_bar(row, rms(stats).unwrap_or(0.0) / top, colour);
    }
}
