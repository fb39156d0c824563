//! What each action does.

use super::action::{Action, Motion, moved};
use super::lines::Sort;
use super::patch::Patch;
use super::state::{Focus, Panel, Prompt, Question, VIEWS};
use super::tree::Tree;
use super::{Browser, slice};

impl Browser {
    pub(super) fn apply(&mut self, action: Action) {
        let place = |browser: &Self| browser.tree().map(|tree| (tree.at(), tree.member()));
        let before = place(self);
        self.complaint = None;
        self.sought = None;
        self.act(action);
        self.follow_selection();
        if place(self) != before && self.shown_panel() != Some(Panel::Compare) {
            self.measures.get_mut().detail_top = 0;
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Quit | Action::Interrupt | Action::Suspend => {}
            Action::Move(motion) => self.move_in(self.focus, motion),
            // Sideways in the tree would close branches.
            Action::Wheel(Focus::Tree, Motion::Right(_)) => {}
            Action::Wheel(pane, motion) => self.move_in(pane, motion),
            Action::Enter => self.enter(),
            Action::Back => self.back(),
            Action::SwitchFocus => self.switch_focus(),
            Action::Show(panel) => {
                self.panel = panel;
                if matches!(panel, Panel::Overview | Panel::Map) {
                    self.focus = Focus::Tree;
                }
            }
            Action::Zoom => self.is_zoomed ^= true,
            Action::Help => self.shows_help ^= true,
            Action::NextView => {
                let at = VIEWS.iter().position(|(view, _)| *view == self.scope.view).unwrap_or(0);
                self.act(Action::SetView(VIEWS[(at + 1) % VIEWS.len()].0));
            }
            Action::SetView(view) => {
                self.scope.view = view;
                self.focus = Focus::Tree;
            }
            Action::NextSort => {
                self.arrangement.sort = match self.arrangement.sort {
                    Sort::Stored => Sort::Name,
                    Sort::Name => Sort::Size,
                    Sort::Size => Sort::Stored,
                }
            }
            Action::ToggleFold => self.arrangement.fold ^= true,
            Action::OpenAll(open) => self.in_tree(|tree| tree.open_all(open)),
            Action::StepMember(distance) => self.in_tree(|tree| tree.step_member(distance)),
            Action::StepPlane(distance) => self.step_plane(distance),
            Action::Ask(question) => self.ask(question),
            Action::Type(character) => self.edit(|text| text.push(character)),
            Action::Erase => self.edit(|text| _ = text.pop()),
            Action::EraseAll => self.edit(String::clear),
            Action::PickRow(row) => {
                self.focus = Focus::Tree;
                self.prompt = None;
                self.in_tree(|tree| match tree.row == row {
                    true => tree.toggle(),
                    false => tree.step(row as i64 - tree.row as i64),
                });
            }
            Action::PickMember(member) => self.in_tree(|tree| tree.pick_member(member)),
            Action::PickElement(element) => {
                self.focus = Focus::Detail;
                self.panel = Panel::Values;
                self.measures.get_mut().grid.cursor = element;
            }
            Action::PickPeak(cell) => {
                self.sought = self.reader.heat_map.ready().and_then(|map| Patch::under(map, cell));
                if let Some(patch) = &self.sought {
                    self.act(Action::PickElement(patch.first()));
                }
            }
        }
    }

    fn in_tree(&mut self, change: impl FnOnce(&mut Tree)) {
        self.tree_mut().map(change);
    }

    fn move_in(&mut self, pane: Focus, motion: Motion) {
        let panel = self.shown_panel();
        let measures = self.measures.get_mut();
        let rows = motion.rows(measures.detail.height.saturating_sub(2).into());
        // Drawing stops a text from scrolling past its end.
        let scroll = |top: &mut usize| *top = moved(*top, rows, usize::MAX);
        match (pane, panel, motion) {
            _ if self.shows_help => scroll(&mut measures.help_top),
            (Focus::Tree, _, Motion::Right(..0)) => self.in_tree(Tree::go_out),
            (Focus::Tree, _, Motion::Right(_)) if self.is_on_a_branch() => {
                self.in_tree(Tree::go_in)
            }
            (Focus::Tree, _, Motion::Right(_)) => {}
            (Focus::Tree, ..) => self.in_tree(|tree| tree.step(rows)),
            (Focus::Detail, Some(Panel::Values), _) => self.measures.get_mut().grid.step(motion),
            (Focus::Detail, Some(Panel::Compare), _) => self.in_tree(|tree| tree.step_member(rows)),
            (Focus::Detail, Some(_), _) => self.in_tree(|tree| tree.step_member(rows.signum())),
            (Focus::Detail, None, _) => scroll(&mut self.measures.get_mut().detail_top),
        }
    }

    fn is_on_a_branch(&self) -> bool {
        self.tree().is_some_and(|tree| tree.lines.is_branch(tree.at()))
    }

    fn switch_focus(&mut self) {
        self.focus = if self.focus == Focus::Tree { Focus::Detail } else { Focus::Tree };
        // These have nothing to move through.
        if self.focus == Focus::Detail
            && matches!(self.shown_panel(), Some(Panel::Overview | Panel::Map))
        {
            self.panel = Panel::Values;
        }
    }

    fn enter(&mut self) {
        match self.prompt.take() {
            Some(Prompt { question: Question::Filter, .. }) => {}
            Some(prompt) => {
                self.take_slice(prompt.text.trim().trim_start_matches('[').trim_end_matches(']'));
                self.prompt = self.complaint.is_some().then_some(prompt);
            }
            None if self.focus == Focus::Tree && self.is_on_a_branch() => {
                self.in_tree(Tree::toggle)
            }
            None => self.switch_focus(),
        }
    }

    fn back(&mut self) {
        let is_sliced = self.subject.as_ref().is_some_and(|subject| !subject.id.slice.is_empty());
        match self.prompt.take().map(|prompt| prompt.question) {
            Some(Question::Slice) => {}
            None if self.focus == Focus::Detail => self.focus = Focus::Tree,
            None if self.is_zoomed => self.is_zoomed = false,
            None if is_sliced => self.take_slice(""),
            Some(Question::Filter) | None => self.arrangement.filter.clear(),
        }
    }

    fn ask(&mut self, question: Question) {
        let text = match (question, &self.subject) {
            (Question::Filter, _) => {
                self.focus = Focus::Tree;
                self.is_zoomed = false;
                self.arrangement.filter.clone()
            }
            (Question::Slice, Some(subject)) if subject.part.is_some() => subject.id.slice.clone(),
            (Question::Slice, _) => {
                self.complaint = Some("select a tensor to slice".to_owned());
                return;
            }
        };
        self.prompt = Some(Prompt { question, text });
    }

    fn edit(&mut self, change: impl FnOnce(&mut String)) {
        let Some(prompt) = &mut self.prompt else { return };
        change(&mut prompt.text);
        if prompt.question == Question::Filter {
            self.arrangement.filter.clone_from(&prompt.text);
        }
    }

    fn step_plane(&mut self, distance: i64) {
        let next = self.subject.as_ref().and_then(|subject| {
            slice::stepped(&subject.id.slice, subject.value.as_tensor()?.shape(), distance)
        });
        match next {
            Some(slice) => self.take_slice(&slice),
            None => self.complaint = Some("there is no slice that way".to_owned()),
        }
    }

    fn take_slice(&mut self, slice: &str) {
        if let Some(Err(error)) = self.subject.as_mut().map(|subject| subject.take_slice(slice)) {
            self.complaint = Some(error.to_string());
        }
    }
}
