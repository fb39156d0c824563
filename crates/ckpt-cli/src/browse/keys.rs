//! From keys and the mouse to actions.

use ratatui::crossterm::event::{
    Event, KeyCode, KeyEvent, KeyModifiers, MouseButton, MouseEvent, MouseEventKind,
};
use ratatui::layout::Position;

use super::Browser;
use super::action::Motion::{Down, PagesDown, Right};
use super::action::{ALL_THE_WAY, Action};
use super::state::{Focus, Panel, Question};

const WHEEL_ROWS: i64 = 3;

/// What `?` shows.
pub const HELP: &[(&str, &str)] = &[
    ("↑ ↓  k j", "Move"),
    ("← →  h l", "Close or open a branch; move across the values"),
    ("PgUp PgDn  ^B ^F", "Move by a page"),
    ("Home End  g G", "Go to the top or the bottom"),
    ("0 $", "Go to the first or the last column"),
    ("- +", "Close or open all branches"),
    ("Enter  Tab", "Go into the right pane, and back"),
    ("1 2 3 4", "Overview, heat map, values, compare the layers"),
    ("[ ]  { }", "Previous or next layer of a folded line; by ten"),
    (":", "Take a slice, as in NumPy: 0, 2:8"),
    ("< >  , .", "Previous or next slice"),
    ("/", "Filter by parts of names, or by globs"),
    ("Esc", "Leave the right pane, the slice or the filter"),
    ("v", "View: model, optimizer, stored"),
    ("s", "Sort: as stored, by name, by size"),
    ("f", "Fold the layers, or list each"),
    ("z", "Hide or show the tree"),
    ("Mouse", "Click to select, wheel to scroll, Shift to copy"),
    ("?  q  ^Z", "This list, quit, suspend"),
];

impl Browser {
    pub(super) fn action_for(&self, event: &Event) -> Option<Action> {
        match *event {
            Event::Key(KeyEvent { code: KeyCode::Char(letter), modifiers, .. })
                if modifiers.contains(KeyModifiers::CONTROL) =>
            {
                control(letter, self.prompt.is_some())
            }
            Event::Key(key) if self.prompt.is_some() => typing(key.code),
            Event::Key(key) if self.shows_help => match command(key.code) {
                motion @ Some(Action::Move(_)) => motion,
                _ => Some(Action::Help),
            },
            Event::Key(key) => command(key.code),
            Event::Mouse(mouse) => self.pointing(mouse),
            _ => None,
        }
    }

    fn pointing(&self, MouseEvent { kind, column, row, modifiers }: MouseEvent) -> Option<Action> {
        let place = Position::new(column, row);
        let measures = self.measures.borrow();
        let pane = if measures.tree.contains(place) { Focus::Tree } else { Focus::Detail };
        let wheel = |motion| Some(Action::Wheel(pane, motion));
        match kind {
            MouseEventKind::Down(MouseButton::Left) => {
                measures.targets.iter().rfind(|(area, _)| area.contains(place)).map(|it| it.1)
            }
            MouseEventKind::ScrollUp if !modifiers.is_empty() => wheel(Right(-1)),
            MouseEventKind::ScrollDown if !modifiers.is_empty() => wheel(Right(1)),
            MouseEventKind::ScrollUp => wheel(Down(-WHEEL_ROWS)),
            MouseEventKind::ScrollDown => wheel(Down(WHEEL_ROWS)),
            MouseEventKind::ScrollLeft => wheel(Right(-1)),
            MouseEventKind::ScrollRight => wheel(Right(1)),
            _ => None,
        }
    }
}

fn control(letter: char, is_typing: bool) -> Option<Action> {
    Some(match letter {
        'c' => Action::Interrupt,
        'z' => Action::Suspend,
        'h' => Action::Erase,
        'u' | 'w' if is_typing => Action::EraseAll,
        'b' | 'u' => Action::Move(PagesDown(-1)),
        'f' | 'd' => Action::Move(PagesDown(1)),
        'p' => Action::Move(Down(-1)),
        'n' => Action::Move(Down(1)),
        _ => return None,
    })
}

fn typing(key: KeyCode) -> Option<Action> {
    match key {
        KeyCode::Char(character) => Some(Action::Type(character)),
        KeyCode::Backspace => Some(Action::Erase),
        KeyCode::Enter | KeyCode::Esc | KeyCode::Up | KeyCode::Down => command(key),
        _ => None,
    }
}

fn command(key: KeyCode) -> Option<Action> {
    use KeyCode::Char;
    Some(match key {
        KeyCode::Up | Char('k') => Action::Move(Down(-1)),
        KeyCode::Down | Char('j') => Action::Move(Down(1)),
        KeyCode::Left | Char('h') => Action::Move(Right(-1)),
        KeyCode::Right | Char('l') => Action::Move(Right(1)),
        KeyCode::PageUp => Action::Move(PagesDown(-1)),
        KeyCode::PageDown => Action::Move(PagesDown(1)),
        KeyCode::Home | Char('g') => Action::Move(Down(-ALL_THE_WAY)),
        KeyCode::End | Char('G') => Action::Move(Down(ALL_THE_WAY)),
        Char('0' | '^') => Action::Move(Right(-ALL_THE_WAY)),
        Char('$') => Action::Move(Right(ALL_THE_WAY)),
        Char('-') => Action::OpenAll(false),
        Char('+' | '=') => Action::OpenAll(true),
        KeyCode::Enter | Char(' ') => Action::Enter,
        KeyCode::Tab | KeyCode::BackTab => Action::SwitchFocus,
        KeyCode::Esc => Action::Back,
        Char('1') => Action::Show(Panel::Overview),
        Char('2') => Action::Show(Panel::Map),
        Char('3') => Action::Show(Panel::Values),
        Char('4') => Action::Show(Panel::Compare),
        Char('[') => Action::StepMember(-1),
        Char(']') => Action::StepMember(1),
        Char('{') => Action::StepMember(-10),
        Char('}') => Action::StepMember(10),
        Char('<' | ',') => Action::StepPlane(-1),
        Char('>' | '.') => Action::StepPlane(1),
        Char(':') => Action::Ask(Question::Slice),
        Char('/') => Action::Ask(Question::Filter),
        Char('v') => Action::NextView,
        Char('s') => Action::NextSort,
        Char('f') => Action::ToggleFold,
        Char('z') => Action::Zoom,
        Char('?') | KeyCode::F(1) => Action::Help,
        Char('q') => Action::Quit,
        _ => return None,
    })
}
