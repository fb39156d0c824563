//! The grid of values.

use ckpt::{Class, DType, Scalar, Tensor};

use ratatui::layout::Rect;
use ratatui::style::Style;

use super::canvas::{Canvas, style, take_left, take_rows, width};
use crate::browse::Browser;
use crate::browse::action::Action;
use crate::browse::grid::indices;
use crate::browse::state::{Focus, Subject};
use crate::browse::text::shortened;
use crate::render::array::word;
use crate::render::units::figure;

/// The most that [`figure`] takes for an `F32`, but for one such as `-1.234e-10`.
const FIGURE_WIDTH: u16 = 9;

pub fn draw(
    canvas: &mut Canvas<'_>,
    mut area: Rect,
    browser: &Browser,
    subject: &Subject,
    tensor: &Tensor,
) {
    let dtype = tensor.dtype();
    let shape = tensor.shape();
    let last = tensor.element_count() - 1;
    // A vector wraps, and each row has the number of its first element.
    let label = |first: u64| match shape {
        [outer @ .., across] if !outer.is_empty() => indices(first / across, outer),
        _ => first.to_string(),
    };
    let label_width = width(&label(last)).min(area.width / 3);
    let widest_head =
        if let [_, .., across] = shape { width(&(across - 1).to_string()) } else { 0 };
    let pitch = cell_width(dtype).max(widest_head) + 1;

    let mut head = take_rows(&mut area, 1);
    let height = area.height.saturating_sub(1);
    let body = take_rows(&mut area, height);
    let columns = ((body.width - label_width) / pitch).max(1);
    canvas.measures.grid.fit(tensor, height.max(1).into(), columns.into());
    let grid = canvas.measures.grid;
    if let Some(error) = browser.reader.page.error() {
        return canvas.error(&mut { body }, error);
    }
    // While the next page is read, the last still has most of what shows.
    let page = browser.reader.page.latest().filter(|((id, _), _)| *id == subject.id);
    let value = |element| page.and_then(|(_, page)| page.get(element));

    take_left(&mut head, label_width);
    for column in grid.left..grid.left + grid.columns {
        let text = format!("{}{column}", if shape.len() < 2 { "+" } else { "" });
        canvas.put_right(&mut take_left(&mut head, pitch), &text, style::FAINT);
    }
    for (mut row, number) in body.rows().zip(grid.top..grid.top + grid.rows) {
        let first = number * grid.width;
        let text = shortened(&label(first), label_width.into());
        canvas.put_right(&mut take_left(&mut row, label_width), &text, style::FAINT);
        for element in (first + grid.left..=last).take(grid.columns as usize) {
            let mut cell = take_left(&mut row, pitch);
            canvas.on_click(cell, Action::PickElement(element));
            let (text, style) =
                value(element).map_or(("·".to_owned(), style::FAINT), |it| brief(dtype, it));
            let style = match (element == grid.cursor, browser.focus) {
                (true, Focus::Detail) => style.patch(style::SELECTED).not_dim(),
                (true, Focus::Tree) => style.underlined(),
                (false, _) => style,
            };
            canvas.put_right(&mut cell, &text, style);
        }
    }
    canvas.put(&mut area, &format!("[{}] = ", indices(grid.cursor, shape)), style::FAINT);
    canvas.put(
        &mut area,
        &value(grid.cursor).map(|it| word(dtype, it)).unwrap_or_default(),
        style::STRONG,
    );
    if area.width > width(&tensor.to_string()) {
        canvas.put_right(&mut area, &tensor.to_string(), style::TENSOR);
    }
}

fn cell_width(dtype: DType) -> u16 {
    match (dtype.class(), dtype.block_bytes()) {
        (Class::Bool, _) => 5,
        (Class::Signed | Class::Unsigned, bytes @ ..=2) => 2 + 2 * bytes as u16,
        (Class::Complex, bytes) => 2 * (FIGURE_WIDTH + u16::from(bytes > 8)) + 3,
        (Class::Float, 8) => FIGURE_WIDTH + 2,
        _ => FIGURE_WIDTH,
    }
}

/// A value that fits its cell. The last row has the selected one's every digit.
fn brief(dtype: DType, value: Scalar) -> (String, Style) {
    let (text, number) = match value {
        Scalar::Float(float) => {
            let text = Some(figure(Some(float))).filter(|text| width(text) <= cell_width(dtype));
            (text.unwrap_or_else(|| format!("{float:.2e}")), float)
        }
        Scalar::Int(integer) if integer.abs() >= 100_000_000 => {
            (figure(Some(integer as f64)), integer as f64)
        }
        Scalar::Int(integer) => (integer.to_string(), integer as f64),
        Scalar::Complex(re, im) => {
            let sign = if im.is_sign_negative() { '-' } else { '+' };
            (format!("{}{sign}{}j", figure(Some(re)), figure(Some(im.abs()))), re.hypot(im))
        }
        other => (word(dtype, other), f64::from(other != Scalar::Bool(false))),
    };
    let style = match number {
        _ if !number.is_finite() => style::ERROR,
        0.0 => style::FAINT,
        ..0.0 => style::TENSOR,
        _ => style::PLAIN,
    };
    (text, style)
}
