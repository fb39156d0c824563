//! The page for one checkpoint.

mod norms;
mod storage;
mod tensors;

use std::path::Path;

use ckpt::{Entry, ErrorKind, Result, Statistics, Stats, Summary};

use super::figure::{Table, keep_heaviest};
use super::notice::Notice;
use super::page::{Kind, Page, Tile, short_name};
use super::reader::{Contents, Reader, Subject};
use super::{flags, sections};
use crate::render::flags::mark;
use crate::render::units::{grouped, listed, size};

const BINS: u16 = 32;

pub fn page(path: &Path, reader: &Reader<'_>) -> anyhow::Result<Page> {
    let subject = reader.subject(path)?;
    subject.require_suited()?;
    // Such a file is most likely a slip of the hand. In a folder, it is damage.
    if let Err(error) = &subject.contents
        && error.kind() == ErrorKind::NotACheckpoint
        && !path.is_dir()
    {
        return Err(error.clone().into());
    }
    let Subject { checked, contents } = &subject;
    let title = short_name(&checked.path).to_owned();
    let mut page = Page::new(Kind::Checkpoint, title, checked.path.clone());
    let statistics = match contents {
        Ok(contents) => statistics(&contents.read.entries, reader)?,
        Err(_) => None,
    };
    let flagged = statistics.as_ref().map(|own| flags::flagged(own, checked)).unwrap_or_default();
    page.notices = page.judge(checked, &flagged, reader.quick);
    page.notices.extend(reader.quick.then(Notice::of_quick));
    page.sections.push(sections::summary("Summary", &[("", &subject)], &[]));
    page.sections.push(sections::findings(&[checked], reader.quick));
    if let Ok(Contents { checkpoint, summary, stored, read, .. }) = contents {
        let Summary { format, layout_detail, architecture, .. } = summary;
        page.subtitle =
            listed([architecture.family.as_ref(), Some(&format.to_string()), Some(layout_detail)]);
        page.tiles = tiles(summary);
        let sections = [
            storage::bytes(stored),
            storage::dtypes(&stored.entries, &summary.dtypes),
            statistics.as_ref().and_then(norms::section),
            tensors::section(read, statistics.as_ref(), &flagged),
            sections::metadata(checkpoint),
        ];
        page.sections.extend(sections.into_iter().flatten());
    }
    Ok(page)
}

/// Only the tensors that the table has room for get the second pass that a histogram takes.
fn statistics(entries: &[Entry], reader: &Reader<'_>) -> Result<Option<Statistics>> {
    if entries.len() <= Table::MAX_ROWS {
        return reader.statistics(entries, BINS);
    }
    let Some(mut all) = reader.statistics(entries, 0)? else { return Ok(None) };
    let mut shown: Vec<&mut Stats> = all.tensors.iter_mut().collect();
    keep_heaviest(&mut shown, Table::MAX_ROWS, |stats| importance(stats));
    let entry = |stats: &&mut Stats| Some(Entry::new(&stats.name, stats.tensor.clone()?));
    let again = reader.statistics(&Vec::from_iter(shown.iter().filter_map(entry)), BINS)?;
    take_histograms(shown, again.map(|again| again.tensors).unwrap_or_default());
    Ok(Some(all))
}

/// `again` is in the same order, but lacks any tensor that could not be read a second time.
fn take_histograms(shown: Vec<&mut Stats>, again: Vec<Stats>) {
    let mut again = again.into_iter().peekable();
    for stats in shown {
        // The stored view has a name once for each rank.
        let own = again.next_if(|again| again.name == stats.name && again.l2 == stats.l2);
        stats.histogram = own.and_then(|own| own.histogram);
    }
}

fn tiles(summary: &Summary) -> Vec<Tile> {
    Tile::all([
        ("parameters", summary.parameters.map(Tile::count)),
        ("active for a token", summary.active_parameters.map(Tile::count)),
        ("size", summary.bytes.map(size)),
        ("bits per weight", summary.bits_per_weight.map(|bits| format!("{bits:.2}"))),
        ("tensors", Some(grouped(summary.tensor_count as u64))),
        ("layers", summary.architecture.layers.map(grouped)),
        ("step", summary.training.step.map(grouped)),
    ])
}

/// Flagged tensors are the last to be left out, and then large ones.
fn importance(stats: &Stats) -> f64 {
    mark(stats, false).map_or(stats.count as f64, |_| f64::INFINITY)
}

#[cfg(test)]
mod tests {
    use ckpt::{Engine, StatsOptions, View};

    use super::*;

    #[test]
    fn a_tensor_that_fails_the_second_pass_loses_only_its_own_histogram() {
        let run = ckpt::open("../../examples/tiny-llama-zero2").unwrap();
        let entries = &run.tensors(View::Model).unwrap().entries[..3];
        let read = |bins| {
            let mut options = StatsOptions::default();
            options.histogram = std::num::NonZero::new(bins);
            Engine::default().stats(entries, &options).unwrap().tensors
        };
        let mut first = read(0);
        let mut again = read(BINS);
        again.remove(1);
        take_histograms(first.iter_mut().collect(), again);
        let have = Vec::from_iter(first.iter().map(|stats| stats.histogram.is_some()));
        assert_eq!(have, [true, false, true]);
    }
}
