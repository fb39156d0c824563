//! A heat map of magnitudes: two pixels to a character in colour, and one shade without.

use std::ops::Range;

use ckpt::HeatMap;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};

use super::canvas::{Canvas, style, take_left, take_rows, width};
use crate::browse::Browser;
use crate::browse::action::Action;
use crate::render::units::figure;

/// Of the 256 colours that any terminal has, a path from dark to light that is close to inferno.
const RAMP: [u8; 14] = [233, 17, 54, 55, 91, 126, 162, 167, 203, 208, 214, 220, 227, 230];
const NOT_FINITE: Color = Color::Indexed(51);
const SHADES: [&str; 5] = [" ", "░", "▒", "▓", "█"];
/// The scale starts above this share of the pixels, so that a few tiny ones do not flatten it.
const DARKEST_SHARE: f64 = 0.02;
/// A row of a short matrix is no more characters high than this.
const MAX_STRETCH: usize = 3;

pub fn draw(canvas: &mut Canvas<'_>, mut area: Rect, browser: &Browser) {
    let rule = canvas.heading(&mut area, "Heat map");
    let Some(map) = canvas.awaiting(area, browser.reader.heat_map.outcome()) else { return };
    let last_row = map.matrix_rows.saturating_sub(1).to_string();
    let mut labels = take_left(&mut area, if map.rows > 1 { width(&last_row) + 1 } else { 0 });
    let height = area.height.saturating_sub(1).min((map.rows * MAX_STRETCH) as u16);
    let plot = take_rows(&mut area, height);
    if plot.is_empty() {
        return;
    }
    let mut axis = take_rows(&mut area, 1);
    canvas.put(&mut axis, "0", style::FAINT);
    canvas.put_right(&mut axis, &(map.matrix_columns - 1).to_string(), style::FAINT);
    labels.width = labels.width.saturating_sub(1);
    labels.height = height;
    for (row, text) in [(labels.rows().next(), "0"), (labels.rows().skip(1).last(), &last_row)] {
        row.map(|mut row| canvas.put_right(&mut row, text, style::FAINT));
    }

    let in_a_character = if browser.has_colour { 2 } else { 1 };
    let rows = usize::from(plot.height) * in_a_character;
    let columns = usize::from(plot.width);
    let peaks = resample(map, rows, columns);
    let pixels: Vec<f64> = peaks.iter().map(|&cell| magnitude(map, cell)).collect();
    let scale = Scale::of(&pixels);
    for place in plot.positions() {
        let row = usize::from(place.y - plot.y) * in_a_character;
        let column = usize::from(place.x - plot.x);
        let at = |below: usize| (row + below) * columns + column;
        let pixel = |below: usize| pixels[at(below)];
        let cell = &mut canvas.buffer[place];
        if browser.has_colour {
            let colour = |value| scale.pick(&RAMP, value).map_or(NOT_FINITE, Color::Indexed);
            cell.set_symbol("▀").set_fg(colour(pixel(0))).set_bg(colour(pixel(1)));
        } else {
            cell.set_symbol(scale.pick(&SHADES, pixel(0)).unwrap_or("!"));
        }
        let peak = greatest(map, (0..in_a_character).map(|below| peaks[at(below)]));
        canvas.on_click(Rect::new(place.x, place.y, 1, 1), Action::PickPeak(peak));
    }
    legend(canvas, rule, &scale, browser.has_colour);
    if pixels.iter().any(|pixel| !pixel.is_finite()) {
        take_left(&mut axis, 2);
        canvas.put(
            &mut axis,
            if browser.has_colour { "█" } else { "!" },
            Style::new().fg(NOT_FINITE),
        );
        canvas.put(&mut axis, " NaN or Inf", style::PLAIN);
    }
}

fn legend(canvas: &mut Canvas<'_>, mut row: Rect, scale: &Scale, has_colour: bool) {
    canvas.put_right(&mut row, &format!(" {}", figure(Some(scale.high))), style::FAINT);
    if has_colour {
        for pair in RAMP.as_chunks().0.iter().rev() {
            let [left, right] = pair.map(Color::Indexed);
            canvas.put_right(&mut row, "▌", Style::new().fg(left).bg(right).not_dim());
        }
    } else {
        canvas.put_right(&mut row, &SHADES[1..].concat(), style::PLAIN.not_dim());
    }
    canvas.put_right(&mut row, &format!(" {} ", figure(Some(scale.low))), style::FAINT);
    if let Some(unit) =
        [" abs max, log scale ", " abs max "].into_iter().find(|it| width(it) < row.width)
    {
        canvas.put_right(&mut row, unit, style::FAINT);
    }
}

/// It is infinite for whatever is not finite.
fn magnitude(map: &HeatMap, cell: usize) -> f64 {
    if map.cells[cell].is_nan() { f64::INFINITY } else { map.cells[cell].abs() }
}

/// The first of `cells` that has the greatest magnitude.
fn greatest(map: &HeatMap, cells: impl Iterator<Item = usize>) -> usize {
    cells.reduce(|a, b| if magnitude(map, b) > magnitude(map, a) { b } else { a }).unwrap_or(0)
}

/// The greatest of the map's cells under each pixel.
fn resample(map: &HeatMap, rows: usize, columns: usize) -> Vec<usize> {
    let under = |at: usize, pixels: usize, cells: usize| -> Range<usize> {
        let start = at * cells / pixels;
        start..((at + 1) * cells / pixels).max(start + 1)
    };
    let pixel = |at: usize| {
        let across = under(at % columns, columns, map.columns);
        let cells = under(at / columns, rows, map.rows)
            .flat_map(|row| across.clone().map(move |column| row * map.columns + column));
        greatest(map, cells)
    };
    (0..rows * columns).map(pixel).collect()
}

/// Logarithmic, so that one outlier does not turn the rest black. The first step is zero's alone.
struct Scale {
    low: f64,
    high: f64,
}

impl Scale {
    fn of(pixels: &[f64]) -> Self {
        let mut sorted: Vec<f64> =
            pixels.iter().copied().filter(|it| it.is_finite() && *it > 0.0).collect();
        sorted.sort_unstable_by(f64::total_cmp);
        let low = sorted.get((sorted.len() as f64 * DARKEST_SHARE) as usize);
        Self { low: low.copied().unwrap_or(0.0), high: sorted.last().copied().unwrap_or(0.0) }
    }

    fn pick<T: Copy>(&self, steps: &[T], value: f64) -> Option<T> {
        let share = (value.ln() - self.low.ln()) / (self.high.ln() - self.low.ln());
        let step = match value {
            0.0 => 0,
            _ if value >= self.high => steps.len() - 1,
            _ => 1 + (share * (steps.len() - 1) as f64) as usize,
        };
        value.is_finite().then(|| steps[step.min(steps.len() - 1)])
    }
}
