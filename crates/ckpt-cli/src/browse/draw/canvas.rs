//! Putting text on the screen. All of it goes through [`Canvas::put`], which escapes it.

use ckpt::Error;
use ratatui::buffer::Buffer;
use ratatui::layout::{Position, Rect};
use ratatui::style::Style;

use crate::browse::action::Action;
use crate::browse::background::Answer;
use crate::browse::state::Measures;
use crate::browse::text::{with_keys, wrapped};
use crate::render::escape::{self, escaped};
use crate::render::units::grouped;

/// The styles of the other commands. Nothing depends on colour alone.
pub mod style {
    use ratatui::style::Style;

    pub const PLAIN: Style = Style::new();
    pub const STRONG: Style = Style::new().bold();
    pub const FAINT: Style = Style::new().dim();
    pub const SELECTED: Style = Style::new().reversed();
    pub const TENSOR: Style = Style::new().cyan();
    pub const VALUE: Style = Style::new().green();
    pub const WARNING: Style = Style::new().yellow().bold();
    pub const ERROR: Style = Style::new().red().bold();
}

pub struct Canvas<'a> {
    pub buffer: &'a mut Buffer,
    pub measures: &'a mut Measures,
    pub cursor: Option<Position>,
}

/// Takes up to `height` rows off the top of `area`.
pub fn take_rows(area: &mut Rect, height: u16) -> Rect {
    let taken = Rect { height: height.min(area.height), ..*area };
    area.y = taken.bottom();
    area.height -= taken.height;
    taken
}

/// Takes up to `width` columns off the left of `area`.
pub fn take_left(area: &mut Rect, width: u16) -> Rect {
    let taken = Rect { width: width.min(area.width), ..*area };
    area.x = taken.right();
    area.width -= taken.width;
    taken
}

/// Takes up to `width` columns off the right of `area`.
pub fn take_right(area: &mut Rect, width: u16) -> Rect {
    let width = width.min(area.width);
    area.width -= width;
    Rect { x: area.right(), width, ..*area }
}

pub fn width(text: &str) -> u16 {
    escape::width(text).try_into().unwrap_or(u16::MAX)
}

impl Canvas<'_> {
    /// Writes at the left of `row`, and takes that much off it. Returns where the text is.
    pub fn put(&mut self, row: &mut Rect, text: &str, style: Style) -> Rect {
        let place = take_left(row, width(text));
        if !place.is_empty() {
            self.buffer.set_stringn(place.x, place.y, escaped(text), place.width.into(), style);
            if place.width < width(text) {
                self.buffer[(place.right() - 1, place.y)].set_symbol("…");
            }
        }
        place
    }

    /// As [`Self::put`], at the right.
    pub fn put_right(&mut self, row: &mut Rect, text: &str, style: Style) -> Rect {
        self.put(&mut take_right(row, width(text)), text, style)
    }

    /// Writes at the top of `area`, on as many rows as it takes.
    pub fn paragraph(&mut self, area: &mut Rect, text: &str, style: Style) {
        for row in wrapped(text, area.width.into()) {
            self.put(&mut take_rows(area, 1), &row, style);
        }
    }

    /// A title, with a rule after it. Returns where the rule is.
    pub fn heading(&mut self, area: &mut Rect, title: &str) -> Rect {
        let mut row = take_rows(area, 1);
        self.put(&mut row, title, style::STRONG);
        take_left(&mut row, 1);
        self.put(&mut { row }, &"─".repeat(row.width.into()), style::FAINT);
        row
    }

    pub fn error(&mut self, area: &mut Rect, error: &Error) {
        self.paragraph(area, &format!("error: {error}"), style::ERROR);
        if let Some(help) = error.help_text() {
            self.paragraph(area, &format!("help: {}", with_keys(help)), style::PLAIN);
        }
    }

    /// The result if there is one. Otherwise `area` says why not.
    pub fn awaiting<'a, T>(&mut self, mut area: Rect, outcome: Answer<'a, T>) -> Option<&'a T> {
        match outcome {
            Answer::Ready(result) => return Some(result),
            Answer::Failed(error) => self.error(&mut area, error),
            Answer::Waiting { percent: 0 } => self.paragraph(&mut area, "reading…", style::FAINT),
            Answer::Waiting { percent } => {
                self.paragraph(&mut area, &format!("reading… {percent}%"), style::FAINT)
            }
        }
        None
    }

    pub fn on_click(&mut self, area: Rect, action: Action) {
        self.measures.targets.push((area, action));
    }

    /// Which of the right pane's `len` rows show in `area`. If not all do, its last row says so.
    pub fn scroll(&mut self, area: &mut Rect, len: usize) -> std::ops::Range<usize> {
        if len <= area.height.into() {
            self.measures.detail_top = 0;
            return 0..len;
        }
        let mut whole = *area;
        *area = take_rows(&mut whole, area.height.saturating_sub(1));
        let top = self.measures.detail_top.min(len - usize::from(area.height));
        let end = top + usize::from(area.height);
        self.measures.detail_top = top;
        let [first, last, all] = [top + 1, end, len].map(|number| grouped(number as u64));
        self.put_right(&mut whole, &format!("rows {first} to {last} of {all}"), style::FAINT);
        top..end
    }
}
