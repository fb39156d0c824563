//! Statistics, as CSV with every digit.

use std::collections::BTreeSet;
use std::io::{self, Write};

use ckpt::{Flag, Stats};

use super::escape::escaped;

const HEAD: &str = "name,dtype,shape,count,min,max,mean,std,l2,zeros,nan,inf,flags";

pub fn write(out: &mut impl Write, rows: &[Stats], has_histograms: bool) -> io::Result<()> {
    writeln!(out, "{HEAD}{}", if has_histograms { ",histogram" } else { "" })?;
    for row in rows {
        let mut cells = cells(row);
        if has_histograms {
            let bins = row.histogram.as_ref().map(|histogram| format!("{:?}", histogram.bins));
            cells.push(bins.unwrap_or_default());
        }
        writeln!(out, "{}", Vec::from_iter(cells.into_iter().map(quoted)).join(","))?;
    }
    Ok(())
}

fn cells(row: &Stats) -> Vec<String> {
    let tensor = row.tensor.as_ref();
    let mut cells = vec![
        inert(&row.name),
        tensor.map(|tensor| tensor.dtype().to_string()).unwrap_or_default(),
        tensor.map(|tensor| format!("{:?}", tensor.shape())).unwrap_or_default(),
        row.count.to_string(),
    ];
    let exact = |figure: Option<f64>| figure.map(|it| format!("{it:?}")).unwrap_or_default();
    cells.extend([row.min, row.max, row.mean, row.std, Some(row.l2)].map(exact));
    cells.extend([row.zeros, row.nan, row.inf].map(|count| count.to_string()));
    cells.push(kinds(row));
    cells
}

/// As JSON names them, each once.
fn kinds(row: &Stats) -> String {
    let name = |flag: &Flag| Some(serde_json::to_value(flag.kind).ok()?.as_str()?.to_owned());
    Vec::from_iter(BTreeSet::from_iter(row.flags.iter().filter_map(name))).join(" ")
}

/// `name` on one line. A spreadsheet would run a cell that starts like a formula.
fn inert(name: &str) -> String {
    let guard = if name.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", escaped(name))
}

fn quoted(cell: String) -> String {
    if cell.contains([',', '"']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}
