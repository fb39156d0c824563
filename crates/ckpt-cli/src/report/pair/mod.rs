//! The page for two checkpoints. A run's page has its sections for two of the steps.

mod fate;
mod layers;

use std::path::Path;

use ckpt::{Diff, Severity, Statistics, TensorChange};

use self::fate::{Fate, State, fates};
use self::layers::Layers;
use super::figure::{Axis, Column, Field, Grid, HeatMap, Table};
use super::notice::{Level, Notice};
use super::page::{Block, Kind, Page, Section, Tile, short_name};
use super::reader::{Contents, Reader, Subject};
use super::{flags, sections};
use crate::render::diff::side;
use crate::render::units::{self, counted, figure, grouped, listed};
use crate::sides::open_both;

const MAX_VALUES: usize = 500;

pub fn page(paths: [&Path; 2], reader: &Reader<'_>) -> anyhow::Result<Page> {
    let [a, b] = &subjects(paths, reader)?;
    let names = match [a, b].map(|side| short_name(&side.checked.path)) {
        [a_name, b_name] if a_name == b_name => [&*a.checked.path, &*b.checked.path],
        names => names,
    };
    let subtitle = "The first is A, and the reference for relative figures. The second is B.";
    let mut page = Page::new(Kind::Comparison, names.join(" → "), subtitle.to_owned());
    let mut statistics = Vec::new();
    let mut notices = [Vec::new(), Vec::new()];
    for (side, notices) in [a, b].into_iter().zip(&mut notices) {
        let own = match &side.contents {
            Ok(contents) => reader.statistics(&contents.read.entries, 0)?,
            Err(_) => None,
        };
        let flagged = own.as_ref().map(|own| flags::flagged(own, &side.checked));
        *notices = page.judge(&side.checked, &flagged.unwrap_or_default(), reader.quick);
        statistics.extend(own);
    }
    page.notices = labelled(notices);
    page.notices.extend(reader.quick.then(Notice::of_quick));

    let mut notes = Vec::new();
    if let (Ok(a), Ok(b)) = (&a.contents, &b.contents) {
        notes = compare(&mut page, [a, b], &statistics, reader)?.notes;
    } else {
        let text = "Nothing was compared, since a side cannot be read.";
        page.notices.push(Notice::new(Level::Limit, text));
    }
    page.sections.push(sections::summary("Summary", &[("A", a), ("B", b)], &notes));
    page.sections.push(sections::findings(&[&a.checked, &b.checked], reader.quick));
    page.warnings = notes.into_iter().filter(|note| note.severity == Severity::Warning).collect();
    Ok(page)
}

/// What holds of both sides is said once.
fn labelled([of_a, mut of_b]: [Vec<Notice>; 2]) -> Vec<Notice> {
    let mut all = Vec::new();
    for notice in of_a {
        let is_shared = of_b.extract_if(.., |other| *other == notice).count() > 0;
        all.push(notice.about(if is_shared { "A and B" } else { "A" }));
    }
    all.extend(of_b.into_iter().map(|notice| notice.about("B")));
    all
}

/// Adds the tiles and the sections that are about both sides.
fn compare(
    page: &mut Page,
    sides: [&Contents; 2],
    statistics: &[Statistics],
    reader: &Reader<'_>,
) -> ckpt::Result<Diff> {
    let diff = reader.diff(sides)?;
    let fates = fates(sides, &diff);
    let non_finite = diff.changed.iter().filter(|change| change.non_finite > Some(0)).count();
    let has_problems = sides.iter().any(|side| !side.checkpoint.problems().is_empty());
    // The library's figure is of the values that are finite on both sides, and could be read.
    let is_known = non_finite == 0 && diff.uncompared.is_empty() && !has_problems;
    let is_of_all = diff.only_a.is_empty()
        && diff.only_b.is_empty()
        && diff.changed.iter().all(|change| change.rel_l2.is_some());
    let overall =
        if is_of_all { "relative L2 over all" } else { "relative L2 of those that pair up" };
    let some = |count: usize| (count > 0).then(|| grouped(count as u64));
    let same = if reader.quick { "same shape and dtype" } else { "tensors the same" };
    let changed = if reader.quick { "of another shape or dtype" } else { "tensors changed" };
    page.tiles = Tile::all([
        (changed, Some(grouped(diff.changed.len() as u64))),
        (same, Some(grouped(diff.same as u64))),
        ("only in A", some(diff.only_a.len())),
        ("only in B", some(diff.only_b.len())),
        ("differ by NaN or Inf", some(non_finite)),
        ("not compared", some(diff.uncompared.len())),
        (overall, if is_known { diff.rel_l2.map(|all| figure(Some(all))) } else { None }),
        ("metadata changes", some(diff.metadata.len())),
    ]);
    if !reader.quick {
        if !is_known {
            let why = if non_finite > 0 { "are NaN or Inf on one side" } else { "cannot be read" };
            let text = format!("There is no distance over all, since some values {why}.");
            page.notices.push(Notice::new(Level::Limit, text).see("differences"));
        }
        let layers = Layers::of(&fates, statistics, reader)?;
        page.tiles.extend(layers.tile());
        page.sections.extend(layers.section());
    }
    page.sections.extend(sections("Where they differ", sides, &diff, reader.quick));
    page.sections.extend(values(&diff));
    Ok(diff)
}

fn subjects(paths: [&Path; 2], reader: &Reader<'_>) -> anyhow::Result<[Subject; 2]> {
    let subjects = open_both(paths, &reader.options, |path, options| {
        Reader { options: options.clone(), ..reader.clone() }.subject(path)
    })?;
    subjects.iter().try_for_each(Subject::require_suited)?;
    Ok(subjects)
}

/// The map of the differences, and the table of them.
pub fn sections(title: &str, sides: [&Contents; 2], diff: &Diff, quick: bool) -> Vec<Section> {
    let fates = fates(sides, diff);
    let grid = Grid::of(&fates, |fate| fate.name, Fate::badness);
    let worst = |members: &[&Fate<'_>]| {
        (0..members.len()).max_by(|&a, &b| members[a].badness().total_cmp(&members[b].badness()))
    };
    let shown = grid.cells().filter_map(|members| members[worst(members)?].distance());
    let scale = Axis::logarithmic(shown);
    let mut map = HeatMap::by_layer(&grid, |members| {
        let mut cell = members[worst(members).unwrap_or(0)].cell(scale.as_ref(), quick);
        if members.len() > 1 {
            cell.tip += &format!(", the worst of {}", grouped(members.len() as u64));
        }
        cell
    });
    if let Some(scale) = &scale {
        map = map.scaled("relative L2", scale);
    }
    let caption = match quick {
        true => "Names, shapes and dtypes. With --quick no values are compared.",
        false => {
            "How far each tensor of B is from that of A, as a share of its own norm in A. A small \
            tensor can move far and leave its layer much as it was."
        }
    };
    let map = Section::new("differences", title, caption).with(Block::HeatMap(map));
    [map.omitting(grid.omitted("least changed"))].into_iter().chain(table(&fates, quick)).collect()
}

fn table(fates: &[Fate<'_>], quick: bool) -> Option<Section> {
    let mut rows: Vec<&Fate<'_>> =
        fates.iter().filter(|fate| !matches!(fate.state, State::Same(_))).collect();
    rows.sort_by(|a, b| b.badness().total_cmp(&a.badness()));
    let mut columns = vec![Column::name(), Column::text("tensor")];
    if !quick {
        columns.extend(["rel L2", "max abs", "cosine", "changed"].map(Column::number));
    }
    columns.push(Column::remark("remarks"));
    let row = |fate: &&Fate<'_>| {
        let mut fields = vec![Field::from(fate.name)];
        let mut new_name = None;
        if let State::Changed(change @ TensorChange { a, b, .. }) = fate.state {
            let is_alike = (a.dtype(), a.shape()) == (b.dtype(), b.shape());
            fields.push(if is_alike { a.to_string() } else { format!("{a} → {b}") }.into());
            // Beside a NaN, the figures of the other values would pass for those of the tensor.
            let [rel_l2, max_abs, cosine] = match fate.why_unknown() {
                Some(_) => [None; 3],
                None => [change.rel_l2, change.max_abs, change.cosine],
            };
            fields.extend([rel_l2, max_abs].map(|number| figure(number).into()));
            fields.push(units::cosine(cosine).into());
            fields.extend(change.share_changed.map(Field::share));
            new_name = change.name_b.as_ref().map(|name| format!("{name} in B"));
        }
        fields.resize_with(columns.len() - 1, Field::default);
        let remark = fate.distance().is_none().then(|| fate.cell(None, quick).tip);
        fields.push(listed([remark, new_name]).into());
        fields
    };
    let table =
        Table::of_layers(columns.clone(), rows.iter().take(Table::MAX_ROWS).map(row).collect());
    let more = rows.len().saturating_sub(Table::MAX_ROWS);
    let dropped = (more > 0).then(|| {
        format!("{}, the least changed; `ckpt diff` lists them all", counted(more, "tensor"))
    });
    let section = Section::new("tensors", "Tensors that differ", "The worst come first.");
    (!rows.is_empty()).then(|| section.with(Block::Table(table)).omitting(dropped))
}

fn values(diff: &Diff) -> Option<Section> {
    let rows = diff.metadata.iter().take(MAX_VALUES);
    let rows = rows
        .map(|change| vec![(&*change.key).into(), side(&change.a).into(), side(&change.b).into()]);
    let table =
        Table::new(vec![Column::name(), Column::text("A"), Column::text("B")], rows.collect());
    let more = diff.metadata.len().saturating_sub(MAX_VALUES);
    let dropped =
        (more > 0).then(|| format!("{}; `ckpt diff --all` lists them", counted(more, "value")));
    let section = Section::new("metadata", "Metadata that differs", "").with(Block::Table(table));
    (!diff.metadata.is_empty()).then(|| section.omitting(dropped))
}
