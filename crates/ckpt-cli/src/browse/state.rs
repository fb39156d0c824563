//! All that the screen shows.

use std::cell::RefCell;
use std::sync::Arc;

use ckpt::{Checkpoint, Entry, Scope, Tensor, Value, View};
use ratatui::layout::Rect;

use super::action::Action;
use super::grid::Grid;
use super::lines::{Arrangement, Sort};
use super::patch::Patch;
use super::reader::Reader;
use super::tree::Tree;
use crate::args::Input;

pub const VIEWS: [(View, &str); 3] =
    [(View::Model, "model"), (View::Optimizer, "optimizer"), (View::Stored, "stored")];

pub struct Browser {
    pub has_colour: bool,
    pub(super) input: Arc<Input>,
    pub(super) scope: Scope,
    pub(super) arrangement: Arrangement,
    pub(super) reader: Reader,
    /// That of an earlier view stays until the next is ready, to pass its selection on.
    pub(super) last_tree: Option<Tree>,
    pub(super) subject: Option<Subject>,
    /// Where the map was clicked, until the peak there is found.
    pub(super) sought: Option<Patch>,
    pub(super) focus: Focus,
    pub(super) panel: Panel,
    pub(super) is_zoomed: bool,
    pub(super) shows_help: bool,
    pub(super) prompt: Option<Prompt>,
    /// Why the last key did nothing.
    pub(super) complaint: Option<String>,
    pub(super) measures: RefCell<Measures>,
}

/// The selected leaf.
pub struct Subject {
    pub id: SubjectId,
    pub value: Value,
    /// If it is a tensor, the slice of it that is shown.
    pub part: Option<Entry>,
}

#[derive(Clone, PartialEq)]
pub struct SubjectId {
    pub view: View,
    pub leaf: usize,
    /// What goes between the brackets, or nothing for the whole.
    pub slice: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Focus {
    Tree,
    Detail,
}

/// What is shown of a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Panel {
    Overview,
    Map,
    Values,
    Compare,
}

pub struct Prompt {
    pub question: Question,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Question {
    Filter,
    Slice,
}

/// What depends on the size of the screen, and so is settled in drawing.
#[derive(Default)]
pub struct Measures {
    pub tree: Rect,
    pub detail: Rect,
    /// The first row that shows, of the tree, the right pane's text or list, and the help.
    pub tree_top: usize,
    pub detail_top: usize,
    pub help_top: usize,
    pub grid: Grid,
    /// What a click does. Later ones are on top.
    pub targets: Vec<(Rect, Action)>,
}

impl Browser {
    pub fn new(input: Input, scope: Scope) -> Self {
        Self {
            has_colour: false,
            reader: Reader::default(),
            input: Arc::new(input),
            scope,
            arrangement: Arrangement { filter: String::new(), sort: Sort::Stored, fold: true },
            last_tree: None,
            subject: None,
            sought: None,
            focus: Focus::Tree,
            panel: Panel::Overview,
            is_zoomed: false,
            shows_help: false,
            prompt: None,
            complaint: None,
            measures: RefCell::default(),
        }
    }

    /// It is `None` while it is being opened.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.reader.checkpoint.ready().map(Arc::as_ref)
    }

    pub(super) fn tree(&self) -> Option<&Tree> {
        self.last_tree.as_ref().filter(|tree| tree.lines.listing.view == self.scope.view)
    }

    pub(super) fn tree_mut(&mut self) -> Option<&mut Tree> {
        self.last_tree.as_mut().filter(|tree| tree.lines.listing.view == self.scope.view)
    }

    /// The panel on screen, if a tensor is.
    pub(super) fn shown_panel(&self) -> Option<Panel> {
        self.subject.as_ref()?.part.as_ref().map(|_| self.panel)
    }

    /// Makes the subject what the tree has selected. A tensor of the same shape keeps the slice and
    /// the place among the values, so that layers can be flicked through.
    pub(super) fn follow_selection(&mut self) {
        let before = self.subject.take();
        let selected = self.tree().and_then(|tree| Some((&tree.lines.listing, tree.leaf()?)));
        let Some((listing, leaf)) = selected else { return };
        let view = listing.view;
        let value = listing.leaves[leaf].value.clone();
        if before.as_ref().is_some_and(|before| (before.id.view, before.id.leaf) == (view, leaf)) {
            self.subject = before;
            return;
        }
        let part = value.as_tensor().map(|tensor| Entry::new(listing.key(leaf), tensor.clone()));
        let alike = before.filter(|before| shape(&before.value) == shape(&value));
        let mut subject =
            Subject { id: SubjectId { view, leaf, slice: String::new() }, value, part };
        if alike.is_none_or(|before| subject.take_slice(&before.id.slice).is_err()) {
            self.measures.get_mut().grid = Grid::default();
        }
        self.subject = Some(subject);
    }
}

fn shape(value: &Value) -> Option<&[u64]> {
    value.as_tensor().map(Tensor::shape)
}

impl Subject {
    pub fn take_slice(&mut self, slice: &str) -> ckpt::Result<()> {
        let (Some(whole), Some(part)) = (self.value.as_tensor(), &mut self.part) else {
            return Ok(());
        };
        part.tensor =
            if slice.is_empty() { whole.clone() } else { whole.slice(&slice.parse()?)? };
        slice.clone_into(&mut self.id.slice);
        Ok(())
    }
}
