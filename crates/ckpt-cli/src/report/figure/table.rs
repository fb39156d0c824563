//! Tables, which the page's script searches and sorts.

use ckpt::{Histogram, Place};
use serde::Serialize;

use super::snapped;
use crate::render::units::percent;

/// The height of a histogram, as in the template's `viewBox`.
const HEIGHT: f64 = 20.0;
/// The script puts the further rows away until they are asked for.
const FIRST_ROWS: usize = 20;

#[derive(Serialize)]
pub struct Table {
    columns: Vec<Column>,
    rows: Vec<Row>,
    first_rows: usize,
}

#[derive(Serialize)]
struct Row {
    /// What a search for `layer 3` goes by.
    layer: Option<u64>,
    fields: Vec<Field>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Column {
    title: &'static str,
    /// A class of the stylesheet, which also tells the script how to sort.
    class: &'static str,
}

#[derive(Default, Serialize)]
pub struct Field {
    text: String,
    /// What it sorts by, where the text does not say.
    order: Option<f64>,
    bars: Option<Bars>,
}

/// A histogram. All its text is made of numbers.
#[derive(Serialize)]
struct Bars {
    outline: String,
    bins: usize,
    /// For the script: the two ends of the range, and then each bin's count.
    figures: String,
    /// The labels of the two ends.
    ends: [String; 2],
    /// Where zero is, if it is inside the range.
    zero: Option<f64>,
}

impl Table {
    /// More would make the page slow to open, and too large to send.
    pub const MAX_ROWS: usize = 5000;

    /// A column that is empty in every row is left out.
    pub fn new(mut columns: Vec<Column>, mut rows: Vec<Vec<Field>>) -> Self {
        for at in (1..columns.len()).rev() {
            if rows.iter().all(|row| row[at].text.is_empty() && row[at].bars.is_none()) {
                columns.remove(at);
                rows.iter_mut().for_each(|row| drop(row.remove(at)));
            }
        }
        let rows = rows.into_iter().map(|fields| Row { layer: None, fields }).collect();
        Self { columns, rows, first_rows: FIRST_ROWS }
    }

    /// As [`Self::new`], where each row starts with the name of a tensor or a layer.
    pub fn of_layers(columns: Vec<Column>, rows: Vec<Vec<Field>>) -> Self {
        let mut table = Self::new(columns, rows);
        for row in &mut table.rows {
            row.layer = Place::of(&row.fields[0].text).map(|place| place.layer);
        }
        table
    }

    pub fn first_showing(self, first_rows: usize) -> Self {
        Self { first_rows, ..self }
    }
}

impl Column {
    pub fn name() -> Self {
        Self { title: "name", class: "name" }
    }

    pub fn text(title: &'static str) -> Self {
        Self { title, class: "text" }
    }

    pub fn number(title: &'static str) -> Self {
        Self { title, class: "num" }
    }

    pub fn picture(title: &'static str) -> Self {
        Self { title, class: "picture" }
    }

    pub fn remark(title: &'static str) -> Self {
        Self { title, class: "remark" }
    }
}

impl Field {
    pub fn ordered(text: String, order: f64) -> Self {
        Self { text, order: Some(order), bars: None }
    }

    pub fn share(share: f64) -> Self {
        Self::ordered(percent(share), format!("{share:.3e}").parse().unwrap_or(share))
    }

    /// On a log scale, a bin with one value in it shows, and outliers are what one looks for.
    pub fn histogram(&Histogram { low, high, ref bins, .. }: &Histogram) -> Self {
        let most = (bins.iter().copied().max().unwrap_or(0).max(1) as f64).ln_1p();
        let tops =
            bins.iter().map(|&count| HEIGHT - ((count as f64).ln_1p() / most * HEIGHT).ceil());
        let tops: Vec<f64> = tops.collect();
        let runs = tops.chunk_by(|a, b| a == b).map(|run| format!("V{}h{}", run[0], run.len()));
        let outline = format!("M0 {HEIGHT}{}V{HEIGHT}", runs.collect::<String>());
        let counts: String = bins.iter().map(|count| format!(" {count}")).collect();
        let bars = Bars {
            outline,
            bins: bins.len(),
            figures: format!("{low:.8e} {high:.8e}{counts}"),
            ends: labels([low, high]),
            zero: (low < 0.0 && high > 0.0).then(|| snapped(100.0 / (1.0 - high / low))),
        };
        Self { bars: Some(bars), ..Self::default() }
    }
}

/// As few digits as tell the ends apart, within the room that there is. The columns beside have more.
fn labels(ends: [f64; 2]) -> [String; 2] {
    let label = |value: f64, decimals: usize| {
        let scientific = format!("{value:.decimals$e}");
        let rounded: f64 = scientific.parse().unwrap_or(value);
        let is_plain = rounded == 0.0 || (0.01..1e5).contains(&rounded.abs());
        if is_plain { rounded.to_string() } else { scientific }
    };
    let with = |decimals| ends.map(|end| label(end, decimals));
    (1..=4).map(with).find(|[low, high]| low != high).unwrap_or_else(|| with(1))
}

impl From<String> for Field {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl From<&str> for Field {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}
