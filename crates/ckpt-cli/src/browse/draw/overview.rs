//! A tensor on one screen: what and where it is, its statistics, and small pictures.

use ckpt::{Class, Entry, Histogram, Piece, Stats};

use ratatui::layout::Rect;

use super::canvas::{Canvas, style, take_left, take_rows, width};
use super::{compare, heat_map};
use crate::browse::Browser;
use crate::browse::state::Subject;
use crate::browse::text::shortened;
use crate::browse::tree::Tree;
use crate::render::units::{counted, figure, grouped, listed, percent, size};

/// `zeros -1.234e-10 `.
const FIGURE_WIDTH: u16 = 15;
const FIGURES: u16 = 6;

pub fn draw(
    canvas: &mut Canvas<'_>,
    mut area: Rect,
    browser: &Browser,
    tree: &Tree,
    subject: &Subject,
    entry: &Entry,
) {
    let tensor = &entry.tensor;
    let mut row = take_rows(&mut area, 1);
    canvas.put(&mut row, &tensor.to_string(), style::TENSOR);
    if tensor.has_shape() {
        let values = counted(tensor.element_count() as usize, "value");
        let long = format!("  {values}, {}", size(tensor.byte_len()));
        let text =
            if width(&long) <= row.width { long } else { format!("  {}", size(tensor.byte_len())) };
        canvas.put(&mut row, &text, style::PLAIN);
    }
    if let Some(checkpoint) = browser.checkpoint() {
        pieces(canvas, &mut area, &checkpoint.pieces(tensor));
    }
    if let Some(fault) = tensor.fault() {
        return canvas.error(&mut area, fault);
    }
    if let Some(error) = browser.reader.stats.error() {
        return canvas.error(&mut area, error);
    }
    if tensor.element_count() == 0 {
        return;
    }

    let across = if area.width >= FIGURE_WIDTH * FIGURES + FIGURES {
        FIGURES
    } else if area.width >= 3 * FIGURE_WIDTH {
        3
    } else {
        2
    };
    let place = take_rows(&mut area, FIGURES / across);
    let stats = canvas.awaiting(place, browser.reader.stats.outcome());
    if let Some(stats) = stats {
        figures(canvas, place, stats, across);
    }
    // Only among its siblings can a tensor be an outlier.
    let compared =
        if subject.id.slice.is_empty() { browser.reader.comparison.ready() } else { None };
    let flagged = compared.and_then(|all| all[tree.member()].as_ref()).or(stats);
    let flags = flagged.iter().flat_map(|stats| &stats.flags).map(|flag| Some(&flag.message));
    let flags = Some(listed(flags)).filter(|flags| !flags.is_empty());
    // Its row is kept free, so that nothing jumps when a flag comes.
    let text = flags.map(|flags| format!("! {flags}")).unwrap_or_default();
    canvas.paragraph(&mut area, &text, style::WARNING);

    let bars = (area.height / 6).clamp(2, 7);
    let gap = u16::from(area.height > 24);
    if browser.compares() {
        compare::strip(canvas, take_rows(&mut area, bars + 2), browser, tree);
        take_rows(&mut area, gap);
    }
    let is_constant = |stats: &Stats| stats.min == stats.max && stats.nan + stats.inf == 0;
    // A complex tensor's figures are those of its magnitudes.
    if tensor.dtype().class() != Class::Complex && stats.is_some_and(is_constant) {
        let only = figure(stats.and_then(|stats| stats.min));
        let subject = if tensor.element_count() == 1 { "The" } else { "Every" };
        canvas.paragraph(&mut area, &format!("{subject} value is {only}."), style::PLAIN);
    } else if tensor.element_count() > 1 {
        let mut place = take_rows(&mut area, bars + 2);
        let mut rule = canvas.heading(&mut place, "Histogram");
        canvas.put_right(&mut rule, " log of count", style::FAINT);
        if let Some(counts) = stats.and_then(|stats| stats.histogram.as_ref()) {
            histogram(canvas, place, counts);
        }
        take_rows(&mut area, gap);
        heat_map::draw(canvas, area, browser);
    }
}

fn pieces(canvas: &mut Canvas<'_>, area: &mut Rect, pieces: &[Piece]) {
    let room = usize::from(area.height / 8).max(2);
    let shown = if pieces.len() > room { room - 1 } else { room };
    for (at, piece) in pieces.iter().take(shown).enumerate() {
        let mut row = take_rows(area, 1);
        canvas.put(&mut row, if at == 0 { "in " } else { " + " }, style::FAINT);
        let bytes =
            if pieces.len() > 1 { format!("  {}", size(piece.bytes)) } else { String::new() };
        let file = shortened(&piece.file, row.width.saturating_sub(width(&bytes)).into());
        canvas.put(&mut row, &(file + &bytes), style::FAINT);
    }
    if pieces.len() > shown {
        let more = format!(" + {} more files", grouped((pieces.len() - shown) as u64));
        canvas.put(&mut take_rows(area, 1), &more, style::FAINT);
    }
}

fn figures(canvas: &mut Canvas<'_>, area: Rect, stats: &Stats, across: u16) {
    let figures = [
        ("min", figure(stats.min)),
        ("max", figure(stats.max)),
        ("mean", figure(stats.mean)),
        ("std", figure(stats.std)),
        ("L2", figure(Some(stats.l2))),
        ("zeros", percent(stats.share_of_zeros())),
    ];
    for (mut row, figures) in area.rows().zip(figures.chunks(across.into())) {
        for (label, text) in figures {
            let mut cell = take_left(&mut row, (area.width / across).min(FIGURE_WIDTH + 3));
            canvas.put(&mut cell, &format!("{label:3} "), style::FAINT);
            canvas.put(&mut cell, text, style::PLAIN);
        }
    }
}

fn histogram(canvas: &mut Canvas<'_>, mut area: Rect, histogram: &Histogram) {
    // Bars of unequal numbers of bins would draw a comb.
    let bins = histogram.bins.len();
    let room = usize::from(area.width);
    let Some(bars) = (1..=room).rfind(|bars| bins.is_multiple_of(*bars)) else { return };
    let counts: Vec<u64> =
        histogram.bins.chunks(bins / bars).map(|bins| bins.iter().sum()).collect();
    let most = counts.iter().copied().max().unwrap_or(0);
    let height = area.height.saturating_sub(1);
    let plot = take_rows(&mut area, height);
    for (at, column) in plot.columns().enumerate() {
        let share = (counts[at * bars / room] as f64).ln_1p() / (most as f64).ln_1p();
        canvas.rising_bar(column, share, style::TENSOR);
    }
    let zero = -histogram.low / (histogram.high - histogram.low) * f64::from(area.width);
    let zero = area.x.saturating_add(zero as u16);
    canvas.put(&mut area, &figure(Some(histogram.low)), style::FAINT);
    canvas.put_right(&mut area, &figure(Some(histogram.high)), style::FAINT);
    if zero > area.x && zero < area.right().saturating_sub(1) {
        canvas.put(&mut Rect { x: zero, width: 1, ..area }, "0", style::FAINT);
    }
}
