//! How two checkpoints differ, or several from one.

use std::collections::HashMap;
use std::io::{self, Write};

use ckpt::{Candidate, Diff, GroupChange, TensorChange, Value};

use super::style;
use super::table::{self, Column};
use super::units::{self, counted, figure, grouped, listed, percent, size};
use crate::console::Console;

const NAME: Column = Column::Left(style::PLAIN);
const KIND: Column = Column::Left(style::TENSOR);
const NUMBER: Column = Column::Right(style::PLAIN);
const FLAG: Column = Column::Left(style::EXCEPTION);

/// Names and plain values beyond `limit` are only counted.
pub fn print(
    console: &mut Console,
    diff: &Diff,
    limit: usize,
    is_structure: bool,
) -> io::Result<()> {
    match (&diff.unchanged, &diff.groups[..]) {
        (Some(names), []) => print_unchanged(console, diff, names)?,
        (Some(_), groups) => print_unchanged_groups(console, groups)?,
        (None, []) => print_figures(console, diff.changed.iter().map(of_tensor).collect())?,
        (None, groups) => print_figures(console, groups.iter().map(of_group).collect())?,
    }
    if diff.unchanged.is_none() {
        print_the_rest(console, diff, limit)?;
    }
    let same = format!(
        "{} the same{}",
        counted(diff.same, "tensor"),
        if is_structure { " in shape and dtype" } else { "" }
    );
    let totals =
        listed([Some(same), some(diff.changed.len(), "changed")].into_iter().chain(rest(diff)));
    let overall = diff.rel_l2.filter(|error| *error > 0.0);
    let overall = overall.map(|error| format!("; rel L2 {} over all", figure(Some(error))));
    writeln!(console.out(), "{totals}{}", overall.unwrap_or_default())
}

pub fn print_candidates(console: &mut Console, candidates: &[Candidate]) -> io::Result<()> {
    let row = |Candidate { path, bytes, bits_per_weight, rel_l2, diff, .. }: &Candidate| {
        let worst = diff.changed.iter().find(|change| change.rel_l2 > Some(0.0));
        let having = |is: fn(&&TensorChange) -> bool| diff.changed.iter().filter(is).count();
        let faults = [
            some(having(|change| change.a.shape() != change.b.shape()), "of another shape"),
            some(having(|change| change.non_finite > Some(0)), "with NaN or Inf"),
        ];
        [
            ckpt::display_path(path),
            size(*bytes),
            bits_per_weight.map(|bits| format!("{bits:.2}")).unwrap_or_default(),
            figure(*rel_l2),
            figure(worst.and_then(|change| change.rel_l2)),
            worst.map(|change| change.name.clone()).unwrap_or_default(),
            listed(faults.into_iter().chain(rest(diff))),
        ]
    };
    let head = ["file", "size", "bits", "rel L2", "worst", "", ""].map(str::to_owned);
    let rows = Vec::from_iter([head].into_iter().chain(candidates.iter().map(row)));
    table::print(console, [NAME, NUMBER, NUMBER, NUMBER, NUMBER, KIND, FLAG], &rows)
}

fn some(count: usize, what: &str) -> Option<String> {
    (count > 0).then(|| format!("{} {what}", grouped(count as u64)))
}

/// The counts of all that differs but the tensors of both sides.
fn rest(diff: &Diff) -> [Option<String>; 4] {
    [
        some(diff.only_a.len(), "only in A"),
        some(diff.only_b.len(), "only in B"),
        some(diff.uncompared.len(), "not compared"),
        (!diff.metadata.is_empty()).then(|| counted(diff.metadata.len(), "metadata change")),
    ]
}

fn print_unchanged(console: &mut Console, diff: &Diff, names: &[String]) -> io::Result<()> {
    let recast: HashMap<&str, &TensorChange> =
        diff.changed.iter().map(|change| (&*change.name, change)).collect();
    let row = |name: &String| {
        [name.clone(), recast.get(&**name).map(|change| kinds(change)).unwrap_or_default()]
    };
    table::print(console, [NAME, KIND], &Vec::from_iter(names.iter().map(row)))
}

fn print_unchanged_groups(console: &mut Console, groups: &[GroupChange]) -> io::Result<()> {
    let unchanged = groups.iter().filter(|group| group.unchanged == group.tensor_count);
    let rows = unchanged.map(|group| [group.name.clone(), counted(group.tensor_count, "tensor")]);
    table::print(console, [NAME, KIND], &Vec::from_iter(rows))
}

fn print_figures(console: &mut Console, mut rows: Vec<[String; 7]>) -> io::Result<()> {
    if rows.iter().any(|[_, _, max_abs, ..]| !max_abs.is_empty()) {
        let head = ["name", "", "max abs", "rel L2", "cosine", "changed", ""];
        rows.insert(0, head.map(str::to_owned));
    }
    table::print(console, [NAME, KIND, NUMBER, NUMBER, NUMBER, NUMBER, FLAG], &rows)
}

/// What one side has under a key.
pub fn side(value: &Option<Value>) -> String {
    value.as_ref().map_or("absent".to_owned(), Value::to_string)
}

fn print_the_rest(console: &mut Console, diff: &Diff, limit: usize) -> io::Result<()> {
    let names = |names: &[String]| {
        names.iter().map(|name| [name.clone(), String::new()]).collect::<Vec<_>>()
    };
    let values = diff
        .metadata
        .iter()
        .map(|change| [change.key.clone(), format!("{} → {}", side(&change.a), side(&change.b))]);
    let mut rows = Vec::new();
    for (label, mut lines) in [
        ("only in A", names(&diff.only_a)),
        ("only in B", names(&diff.only_b)),
        ("metadata", values.collect()),
    ] {
        if let more @ 1.. = lines.len().saturating_sub(limit) {
            lines.truncate(limit);
            lines.push([format!("… and {more} more (--all lists them)"), String::new()]);
        }
        rows.extend(lines.into_iter().map(|[key, change]| [label.to_owned(), key, change]));
    }
    table::print(console, [FLAG, NAME, Column::Left(style::VALUE)], &rows)
}

fn kinds(TensorChange { a, b, .. }: &TensorChange) -> String {
    match (a.dtype() == b.dtype(), a.shape() == b.shape()) {
        (_, false) => format!("{a} → {b}"),
        (false, true) => format!("{} → {}", a.dtype(), b.dtype()),
        (true, true) => String::new(),
    }
}

fn of_tensor(change: &TensorChange) -> [String; 7] {
    let TensorChange { name, max_abs, rel_l2, cosine, share_changed, non_finite, .. } = change;
    let name = change.name_b.as_ref().map_or(name.clone(), |b| format!("{name} → {b}"));
    cells(name, kinds(change), [*max_abs, *rel_l2, *cosine, *share_changed], *non_finite)
}

fn of_group(group: &GroupChange) -> [String; 7] {
    let GroupChange { name, max_abs, rel_l2, cosine, share_changed, non_finite, .. } = group;
    let tensors =
        format!("{} of {}", grouped(group.changed as u64), grouped(group.tensor_count as u64));
    cells(name.clone(), tensors, [*max_abs, *rel_l2, *cosine, *share_changed], *non_finite)
}

fn cells(
    name: String,
    remark: String,
    [max_abs, rel_l2, cosine, share_changed]: [Option<f64>; 4],
    non_finite: Option<u64>,
) -> [String; 7] {
    let measured = |text: String| if max_abs.is_some() { text } else { String::new() };
    [
        name,
        remark,
        measured(figure(max_abs)),
        measured(figure(rel_l2)),
        measured(units::cosine(cosine)),
        share_changed.map(percent).unwrap_or_default(),
        non_finite
            .filter(|&count| count > 0)
            .map(|count| format!("{} NaN or Inf that differ", grouped(count)))
            .unwrap_or_default(),
    ]
}
