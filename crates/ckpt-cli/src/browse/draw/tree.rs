//! The left pane.

use ratatui::layout::Rect;
use ratatui::style::{Color, Modifier, Style};

use super::canvas::{Canvas, style, take_left, take_right, width};
use crate::browse::Browser;
use crate::browse::action::{Action, scrolled};
use crate::browse::lines::Line;
use crate::browse::state::Focus;
use crate::browse::text::shortened;
use crate::browse::tree::Tree;
use crate::render::units::size;

/// ` 999.9 MB`.
const SIZE_WIDTH: u16 = 9;
/// In a narrower pane, each level is indented by one column and not two.
const ROOMY_WIDTH: u16 = 44;
/// Deep names get this much room, however they would be indented.
const MIN_NAME_WIDTH: u16 = 10;
const MARKER_WIDTH: u16 = 2;

pub fn draw(
    canvas: &mut Canvas<'_>,
    mut area: Rect,
    divider: Rect,
    browser: &Browser,
    tree: &Tree,
) {
    let height = u64::from(area.height);
    let len = tree.rows.len() as u64;
    let top = scrolled(canvas.measures.tree_top as u64, height, tree.row as u64, len);
    canvas.measures.tree_top = top as usize;
    let thumb = top * height / len..((top + height) * height).div_ceil(len);
    for (at, mut row) in (0..).zip(divider.rows()) {
        match len > height && thumb.contains(&at) {
            true => canvas.put(&mut row, "┃", style::PLAIN),
            false => canvas.put(&mut row, "│", style::FAINT),
        };
    }
    take_right(&mut area, 1);

    let step = if area.width < ROOMY_WIDTH { 1 } else { 2 };
    let deepest = area.width.saturating_sub(MARKER_WIDTH + MIN_NAME_WIDTH + SIZE_WIDTH);
    let indent = |line: &Line| (line.depth.saturating_sub(1) as u16 * step).min(deepest);
    let shown = &tree.rows[top as usize..(top + height).min(len) as usize];
    let has_room = |line: &Line| {
        let needed = usize::from(width(&line.outline.name)) + usize::from(width(&shape(line)?));
        Some(needed < area.width.saturating_sub(indent(line) + MARKER_WIDTH + SIZE_WIDTH).into())
    };
    // A shape cuts no name short, and none shows unless most can.
    let rooms: Vec<bool> = shown.iter().filter_map(|&at| has_room(&tree.lines.all[at])).collect();
    let shows_shapes = 3 * rooms.iter().filter(|&&has_room| has_room).count() >= 2 * rooms.len();

    for ((number, whole), &at) in (top as usize..).zip(area.rows()).zip(shown) {
        let mut row = whole;
        take_left(&mut row, indent(&tree.lines.all[at]));
        line(canvas, row, tree, at, shows_shapes && has_room(&tree.lines.all[at]) == Some(true));
        canvas.on_click(whole, Action::PickRow(number));
        if number == tree.row {
            let mark = if browser.focus == Focus::Tree {
                style::SELECTED
            } else {
                style::STRONG.underlined()
            };
            canvas.buffer.set_style(whole, mark.fg(Color::Reset).remove_modifier(Modifier::DIM));
        }
    }
}

/// The commonest dtype and shape of a line of tensors, with a mark if there are others.
fn shape(line: &Line) -> Option<String> {
    let (first, others) = line.outline.values.split_first()?;
    first.is_tensor.then(|| format!("{}{}", first.text, if others.is_empty() { "" } else { "*" }))
}

fn line(canvas: &mut Canvas<'_>, mut row: Rect, tree: &Tree, at: usize, with_shape: bool) {
    let line = &tree.lines.all[at];
    let is_branch = tree.lines.is_branch(at);
    let outline = &line.outline;
    if at > 0 {
        let marker = if tree.is_open(at) {
            "▾"
        } else if is_branch {
            "▸"
        } else {
            ""
        };
        canvas.put(&mut take_left(&mut row, MARKER_WIDTH), marker, style::FAINT);
    }
    if outline.tensor_count > 0 {
        canvas.put_right(&mut take_right(&mut row, SIZE_WIDTH), &size(outline.bytes), style::FAINT);
    }
    if with_shape && let Some(shape) = shape(line) {
        canvas.put_right(&mut row, &format!(" {shape}"), style::TENSOR);
    }
    let name = match &*outline.name {
        _ if at == 0 => "(all)",
        "" => "\"\"",
        name => name,
    };
    let style = if is_branch { style::STRONG } else { style::PLAIN };
    let fault = fault_style(tree, line);
    let name = format!("{}{name}", if fault.is_some() { "!" } else { "" });
    let name = shortened(&name, row.width.into());
    canvas.put(&mut row, &name, fault.unwrap_or(style));
    if let Some(value) = outline.values.first().filter(|value| !value.is_tensor) {
        take_left(&mut row, 1);
        let more = if outline.values.len() > 1 { ", …" } else { "" };
        canvas.put_right(&mut row, &format!("{}{more}", value.text), style::VALUE);
    }
}

/// For a line with a tensor that cannot be read.
fn fault_style(tree: &Tree, line: &Line) -> Option<Style> {
    let leaves = &tree.lines.listing.leaves;
    let mut tensors = line.outline.leaves.iter().filter_map(|&leaf| leaves[leaf].value.as_tensor());
    tensors.any(|tensor| tensor.fault().is_some()).then_some(style::ERROR)
}
