//! What is read in the background, and when it is wanted.

use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use ckpt::{Checkpoint, Engine, Entry, HeatMap, Result, Scope, Stats, StatsOptions, Summary, View};

use super::background::{Background, Job};
use super::grid::Page;
use super::lines::{Arrangement, Lines, Listing};
use super::patch::Patch;
use super::state::{Panel, SubjectId};
use super::tree::Tree;
use super::{Browser, text};

/// Pictures are read once, finer than any pane, so that a resize reads nothing.
const MAP_SIDE: usize = 512;
/// It has a divisor near any width.
const BINS: u16 = 2520;
/// The overview compares a line's tensors unasked if they are no larger and no more than this.
const MAX_UNASKED_BYTES: u64 = 128 << 20;
const MAX_UNASKED_MEMBERS: usize = 1024;

/// The statistics of each leaf of a line, if it is a tensor that can be read.
pub type Comparison = Vec<Option<Stats>>;

#[derive(Default)]
pub struct Reader {
    engine: Option<Engine>,
    pub checkpoint: Background<(), Arc<Checkpoint>>,
    pub listing: Background<View, Arc<Listing>>,
    pub lines: Background<(View, Arrangement), Arc<Lines>>,
    pub summary: Background<View, Summary>,
    /// By the leaf and the pane's width.
    pub text: Background<(SubjectId, u16), Vec<String>>,
    pub stats: Background<SubjectId, Stats>,
    pub heat_map: Background<SubjectId, HeatMap>,
    pub peak: Background<(SubjectId, Patch), u64>,
    pub page: Background<(SubjectId, Vec<Range<u64>>), Page>,
    /// By the line's first leaf.
    pub comparison: Background<(View, Arrangement, usize), Comparison>,
}

impl Browser {
    /// Takes in what has been read, cancels what is no longer needed, and starts what now is.
    pub(super) fn refresh(&mut self) -> anyhow::Result<()> {
        let engine = self.reader.engine.get_or_insert_with(|| self.input.engine()).clone();
        self.read_structure(&engine)?;
        self.follow_selection();
        self.seek_peak(&engine)?;
        self.read_subject(&engine)?;
        self.read_comparison(&engine)
    }

    pub(super) fn is_busy(&self) -> bool {
        let Reader {
            checkpoint,
            listing,
            lines,
            summary,
            text,
            stats,
            heat_map,
            peak,
            page,
            comparison,
            ..
        } = &self.reader;
        let structure = checkpoint.is_busy() || listing.is_busy() || lines.is_busy();
        let values = text.is_busy() || stats.is_busy() || heat_map.is_busy() || page.is_busy();
        structure || values || summary.is_busy() || peak.is_busy() || comparison.is_busy()
    }

    /// Whether the selected line's tensors are to be compared.
    pub(super) fn compares(&self) -> bool {
        self.tree().is_some_and(|tree| match self.shown_panel() {
            Some(Panel::Overview) => {
                (2..=MAX_UNASKED_MEMBERS).contains(&tree.members().len())
                    && tree.line().outline.bytes <= MAX_UNASKED_BYTES
            }
            panel => panel == Some(Panel::Compare),
        })
    }

    fn read_structure(&mut self, engine: &Engine) -> anyhow::Result<()> {
        let reader = &mut self.reader;
        let input = self.input.clone();
        let view = self.scope.view;
        reader.checkpoint.want(engine, Some(((), move |_: &Job| input.open().map(Arc::new))))?;
        if let Some(error) = reader.checkpoint.error() {
            return Err(error.clone().into());
        }
        let opened = reader.checkpoint.ready().map(|it| (it.clone(), self.scope.clone()));
        let list = opened.clone().map(|(checkpoint, scope)| {
            (view, move |_: &Job| Listing::of(&checkpoint, &scope).map(Arc::new))
        });
        reader.listing.want(engine, list)?;

        let arrange = reader.listing.ready().cloned().map(|listing| {
            let arrangement = self.arrangement.clone();
            ((view, arrangement.clone()), move |_: &Job| {
                Lines::new(listing, arrangement).map(Arc::new)
            })
        });
        reader.lines.want(engine, arrange)?;
        if let Some(lines) = reader.lines.ready()
            && !self.last_tree.as_ref().is_some_and(|tree| Arc::ptr_eq(&tree.lines, lines))
        {
            self.last_tree = Some(Tree::new(lines.clone(), self.last_tree.take()));
        }

        // With many tensors, this would hold the tree up.
        let ready = if self.tree().is_some() { opened } else { None };
        let sum_up =
            ready.map(|(checkpoint, scope)| (view, move |_: &Job| summary(&checkpoint, &scope)));
        Ok(self.reader.summary.want(engine, sum_up)?)
    }

    fn seek_peak(&mut self, engine: &Engine) -> anyhow::Result<()> {
        let seek = self.sought.clone().zip(self.subject.as_ref()).and_then(|(patch, subject)| {
            let entry = subject.part.clone()?;
            Some(((subject.id.clone(), patch.clone()), move |job: &Job| patch.peak(&entry, job)))
        });
        self.reader.peak.want(engine, seek)?;
        if let Some(&element) = self.reader.peak.ready() {
            self.measures.get_mut().grid.cursor = element;
            self.sought = None;
        }
        Ok(())
    }

    fn read_subject(&mut self, engine: &Engine) -> anyhow::Result<()> {
        let reader = &mut self.reader;
        let measures = self.measures.get_mut();
        let subject = self.subject.as_ref();
        let spell = subject.filter(|subject| subject.part.is_none()).map(|subject| {
            let value = subject.value.clone();
            let width = measures.detail.width;
            ((subject.id.clone(), width), move |_: &Job| Ok(text::rows_of(&value, width.into())))
        });
        reader.text.want(engine, spell)?;

        let tensor_for = |panels: &[Panel]| {
            if !panels.contains(&self.panel) {
                return None;
            }
            Some((subject?.id.clone(), subject?.part.clone()?))
        };
        let measure = tensor_for(&[Panel::Overview])
            .map(|(id, entry)| (id, move |job: &Job| stats(&job.engine, entry)));
        reader.stats.want(engine, measure)?;
        let map = tensor_for(&[Panel::Overview, Panel::Map]).map(|(id, entry)| {
            (id, move |job: &Job| job.engine.heat_map(&entry.tensor, MAP_SIDE, MAP_SIDE))
        });
        reader.heat_map.want(engine, map)?;
        // The grid is fitted to a new tensor only when that is drawn.
        let is_fitted = |entry: &Entry| entry.tensor.element_count() == measures.grid.count;
        let page = tensor_for(&[Panel::Values]).filter(|it| is_fitted(&it.1)).map(|(id, entry)| {
            let runs = measures.grid.page();
            ((id, runs.clone()), move |job: &Job| Page::read(&entry, runs, job))
        });
        Ok(reader.page.want(engine, page)?)
    }

    fn read_comparison(&mut self, engine: &Engine) -> anyhow::Result<()> {
        let tree = if self.compares() { self.tree() } else { None };
        let compare = tree.map(|tree| {
            let lines = tree.lines.clone();
            let at = tree.at();
            let key = (lines.listing.view, lines.arrangement.clone(), tree.members()[0]);
            (key, move |job: &Job| {
                compare(&job.engine, &lines.listing, &lines.all[at].outline.leaves)
            })
        });
        Ok(self.reader.comparison.want(engine, compare)?)
    }
}

fn summary(checkpoint: &Checkpoint, scope: &Scope) -> Result<Summary> {
    let mut summary = checkpoint.summary(scope.clone())?;
    let tensors = checkpoint.tensors(scope.clone())?;
    summary.notes.extend(checkpoint.quantization_note(&tensors.entries, scope));
    Ok(summary)
}

fn stats(engine: &Engine, entry: Entry) -> Result<Stats> {
    let mut options = StatsOptions::default();
    options.histogram = NonZero::new(BINS);
    let mut statistics = engine.stats(&[entry], &options)?;
    statistics.tensors.pop().ok_or_else(|| statistics.errors.remove(0))
}

fn compare(engine: &Engine, listing: &Listing, leaves: &[usize]) -> Result<Comparison> {
    let entry = |&leaf: &usize| {
        Some(Entry::new(listing.name(leaf), listing.leaves[leaf].value.as_tensor()?.clone()))
    };
    let entries: Vec<Entry> = leaves.iter().filter_map(entry).collect();
    let mut read = engine.stats(&entries, &StatsOptions::default())?.tensors.into_iter().peekable();
    Ok(leaves.iter().map(|&leaf| read.next_if(|stats| stats.name == listing.name(leaf))).collect())
}
