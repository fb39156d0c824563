//! Aligned columns.

use std::io::{self, Write};

use anstyle::Style;

use super::escape::width;
use crate::console::Console;

/// One absurd name must not push every row's other columns out of sight.
const MAX_PADDED_WIDTH: usize = 120;
const GAP: usize = 2;

#[derive(Clone, Copy)]
pub enum Column {
    Left(Style),
    Right(Style),
}

/// Prints `rows`, leaving out the columns that are empty in all of them.
pub fn print<Cell: AsRef<str>, const N: usize>(
    console: &mut Console,
    columns: [Column; N],
    rows: &[[Cell; N]],
) -> io::Result<()> {
    print_each(console, columns, rows.iter().map(|row| row.each_ref()))
}

/// As [`print`], for rows that are too many to hold. They are gone through twice.
pub fn print_each<Cell: AsRef<str>, const N: usize>(
    console: &mut Console,
    columns: [Column; N],
    rows: impl Iterator<Item = [Cell; N]> + Clone,
) -> io::Result<()> {
    let widen = |widths: [usize; N], row: [Cell; N]| {
        std::array::from_fn(|at| widths[at].max(width(row[at].as_ref())).min(MAX_PADDED_WIDTH))
    };
    let widths = rows.clone().fold([0; N], widen);
    let spaces = b" ".repeat(N * (MAX_PADDED_WIDTH + GAP));
    for row in rows {
        // Padding is owed until there is more to print, so that no line ends in spaces.
        let mut owed = 0;
        for ((cell, column), full) in
            row.iter().map(Cell::as_ref).zip(columns).zip(widths).filter(|(_, full)| *full > 0)
        {
            let padding = full.saturating_sub(width(cell));
            let (style, before, after) = match column {
                Column::Left(style) => (style, 0, padding),
                Column::Right(style) => (style, padding, 0),
            };
            owed += before;
            if !cell.is_empty() {
                let painted = console.paint(style, cell);
                console.out().write_all(&spaces[..std::mem::take(&mut owed)])?;
                painted.write_to(console.out())?;
            }
            owed += after + GAP;
        }
        console.out().write_all(b"\n")?;
    }
    Ok(())
}
