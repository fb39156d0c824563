//! The screen: a header, the tree, the right pane and a footer.

mod bars;
mod branch;
mod canvas;
mod compare;
mod detail;
mod heat_map;
mod help;
mod margins;
mod overview;
mod tree;
mod values;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Color;

use self::canvas::{Canvas, style};
use super::Browser;

const MIN_WIDTH: u16 = 30;
const MIN_HEIGHT: u16 = 8;
const TREE_PERCENT: u32 = 42;
const MAX_TREE_WIDTH: u32 = 72;

pub fn frame(frame: &mut Frame<'_>, browser: &Browser) {
    let area = frame.area();
    let mut measures = browser.measures.borrow_mut();
    measures.targets.clear();
    let mut canvas = Canvas { buffer: frame.buffer_mut(), measures: &mut measures, cursor: None };
    if area.width < MIN_WIDTH || area.height < MIN_HEIGHT {
        canvas.paragraph(&mut { area }, "The window is too small.", style::PLAIN);
    } else {
        panes(&mut canvas, area, browser);
    }
    if !browser.has_colour {
        canvas
            .buffer
            .content
            .iter_mut()
            .for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
    }
    if let Some(cursor) = canvas.cursor {
        frame.set_cursor_position(cursor);
    }
}

fn panes(canvas: &mut Canvas<'_>, area: Rect, browser: &Browser) {
    use Constraint::{Fill, Length};
    let [header, body, footer] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(area);
    let tree_width = (u32::from(area.width) * TREE_PERCENT / 100).min(MAX_TREE_WIDTH) as u16;
    let (tree_width, gap) = if browser.is_zoomed { (0, 0) } else { (tree_width, 2) };
    let [left, divider, right] =
        Layout::horizontal([Length(tree_width), Length(gap), Fill(1)]).areas(body);
    canvas.measures.tree = left;
    canvas.measures.detail = right;

    margins::header(canvas, header, browser);
    margins::footer(canvas, footer, browser);
    match (browser.tree(), browser.reader.listing.error()) {
        (Some(lines), _) => {
            if !browser.is_zoomed {
                tree::draw(canvas, left, divider, browser, lines);
            }
            detail::draw(canvas, right, browser, lines);
        }
        (None, Some(error)) => canvas.error(&mut { body }, error),
        (None, None) => canvas.paragraph(&mut { body }, "opening…", style::FAINT),
    }
    if browser.shows_help {
        help::draw(canvas, area);
    }
}
