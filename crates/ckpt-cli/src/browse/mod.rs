//! `ckpt browse`. Events become [`action::Action`]s, those change a [`Browser`], and `draw` shows it.
//!
//! This thread never reads from the checkpoint. Each turn of the loop says what the screen needs,
//! and `background` starts or cancels threads to match.

mod action;
mod background;
mod command;
mod draw;
mod grid;
mod keys;
mod lines;
mod patch;
mod pause;
mod reader;
mod slice;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod update;

use std::time::{Duration, Instant};

use self::action::Action;
pub use self::command::Browse;
use self::state::Browser;
use self::terminal::Screen;

/// How soon to look for results. Most come at once, and a progress figure needs few frames.
const SHORTEST_WAIT: Duration = Duration::from_millis(5);
const LONGEST_WAIT: Duration = Duration::from_millis(100);

enum Ending {
    Quit,
    Interrupted,
}

/// Shows `browser` until the user leaves, or the checkpoint fails to open.
fn run(browser: &mut Browser) -> anyhow::Result<Ending> {
    pause::listen();
    terminal::with_screen(|screen| converse(screen, browser))
}

fn converse(screen: &mut Screen, browser: &mut Browser) -> anyhow::Result<Ending> {
    let mut is_stale = true;
    let mut last_event = Instant::now();
    while !screen.is_interrupted() {
        browser.refresh()?;
        if is_stale {
            is_stale = browser.is_busy();
            screen.draw(|frame| draw::frame(frame, browser))?;
            // Only drawing finds out how many values fit.
            browser.refresh()?;
        }
        is_stale |= browser.is_busy();
        for event in screen.events((last_event.elapsed() / 4).clamp(SHORTEST_WAIT, LONGEST_WAIT))? {
            is_stale = true;
            last_event = Instant::now();
            match browser.action_for(&event) {
                Some(Action::Quit) => return Ok(Ending::Quit),
                Some(Action::Interrupt) => return Ok(Ending::Interrupted),
                Some(Action::Suspend) => screen.suspend()?,
                Some(action) => browser.apply(action),
                None => {}
            }
        }
    }
    Ok(Ending::Interrupted)
}
