//! The geometry of figures. Positions are percentages, so a figure fits any screen and its text
//! keeps its size.

mod axis;
mod chart;
mod grid;
mod heat_map;
mod table;
mod treemap;

pub use self::axis::Axis;
pub use self::chart::{Chart, Line, Point};
pub use self::grid::{Grid, MAX_COLUMNS, span};
pub use self::heat_map::{Cell, HeatMap, Panel, Swatch};
pub use self::table::{Column, Field, Table};
pub use self::treemap::Treemap;

/// Keeps the `limit` heaviest items in their order, and returns the rest.
pub fn keep_heaviest<T>(items: &mut Vec<T>, limit: usize, weight: impl Fn(&T) -> f64) -> Vec<T> {
    if items.len() <= limit {
        return Vec::new();
    }
    let weights: Vec<f64> = items.iter().map(weight).collect();
    let mut order: Vec<usize> = (0..items.len()).collect();
    order.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
    let mut goes = vec![false; items.len()];
    order[limit..].iter().for_each(|&at| goes[at] = true);
    let mut goes = goes.into_iter();
    items.extract_if(.., |_| goes.next() == Some(true)).collect()
}

/// A position with no more digits than a screen can show.
fn snapped(percent: f64) -> f64 {
    (percent * 100.0).round() / 100.0
}
