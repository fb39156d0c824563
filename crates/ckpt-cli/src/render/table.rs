//! Aligned columns.

use std::io::{self, Write};

use anstyle::Style;

use super::escape::width;
use crate::console::Console;

/// One absurd name must not push every row's other columns out of sight.
const MAX_PADDED_WIDTH: usize = 120;

#[derive(Clone, Copy)]
pub enum Column {
    Left(Style),
    Right(Style),
}

/// Prints `rows`, leaving out the columns that are empty in all of them.
pub fn print<const N: usize>(
    console: &mut Console,
    columns: [Column; N],
    rows: &[[String; N]],
) -> io::Result<()> {
    let widest = |column: usize| {
        rows.iter().map(|row| width(&row[column])).max().unwrap_or(0).min(MAX_PADDED_WIDTH)
    };
    let widths: [usize; N] = std::array::from_fn(widest);
    for row in rows {
        // Padding is owed until there is more to print, so that no line ends in spaces.
        let mut owed = 0;
        for ((cell, column), full) in
            row.iter().zip(columns).zip(widths).filter(|(_, full)| *full > 0)
        {
            let padding = full.saturating_sub(width(cell));
            let (style, before, after) = match column {
                Column::Left(style) => (style, 0, padding),
                Column::Right(style) => (style, padding, 0),
            };
            owed += before;
            if !cell.is_empty() {
                let painted = console.paint(style, cell);
                write!(console.out(), "{:1$}{painted}", "", std::mem::take(&mut owed))?;
            }
            owed += after + 2;
        }
        writeln!(console.out())?;
    }
    Ok(())
}
