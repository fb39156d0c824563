//! Taking the terminal over, and giving it back however the program ends.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::style::Print;
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use ratatui::{Frame, Terminal};

/// Clicks and the wheel. crossterm's own command also asks for every move, which SSH would carry.
const MOUSE_ON: &str = "\x1b[?1000h\x1b[?1006h";
const MOUSE_OFF: &str = "\x1b[?1006l\x1b[?1000l";
const LISTENER_PATIENCE: Duration = Duration::from_millis(100);

pub struct Screen {
    /// Its `drop` panics if the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    events: mpsc::Receiver<io::Result<Event>>,
    is_over: Arc<AtomicBool>,
}

/// Runs `show` on the alternate screen. A panic's message waits until it can be read.
pub fn with_screen<T>(show: impl FnOnce(&mut Screen) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let usual_hook = panic::take_hook();
    let (sender, panics) = mpsc::channel();
    panic::set_hook(Box::new(move |info| {
        let _ = sender.send((info.to_string(), Backtrace::capture()));
    }));
    let result = panic::catch_unwind(AssertUnwindSafe(|| show(&mut Screen::new()?)));
    panic::set_hook(usual_hook);
    for (message, backtrace) in panics.try_iter() {
        let _ = writeln!(io::stderr(), "ckpt {message}");
        if backtrace.status() == BacktraceStatus::Captured {
            let _ = writeln!(io::stderr(), "{backtrace}");
        }
    }
    result.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

impl Screen {
    fn new() -> io::Result<Self> {
        let is_over = ckpt::signals::catch_endings()?;
        let backend = CrosstermBackend::new(BufWriter::with_capacity(64 << 10, io::stdout()));
        let (sender, events) = mpsc::channel();
        let screen = Self { terminal: ManuallyDrop::new(Terminal::new(backend)?), events, is_over };
        enter()?;
        // crossterm never returns from reading a terminal that has hung up, so it gets a thread.
        let is_over = screen.is_over.clone();
        std::thread::Builder::new().spawn(move || {
            while !is_over.load(Ordering::Relaxed) {
                let event = event::poll(LISTENER_PATIENCE)
                    .and_then(|is_there| is_there.then(event::read).transpose());
                // Windows also reports that a key is let go, which would count as a second press.
                let event = event.map(|event| event.filter(|event| !event.is_key_release()));
                if event.transpose().is_some_and(|event| sender.send(event).is_err()) {
                    break;
                }
            }
        })?;
        Ok(screen)
    }

    /// Whether a signal has come, or the terminal has gone without one.
    pub fn is_interrupted(&self) -> bool {
        self.is_over.load(Ordering::Relaxed) || !io::stdin().is_terminal()
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame<'_>)) -> io::Result<()> {
        self.terminal.draw(draw).map(drop)
    }

    /// All that have come, so that frames never lag behind a key that is held down.
    pub fn events(&self, wait: Duration) -> io::Result<Vec<Event>> {
        self.events.recv_timeout(wait).into_iter().chain(self.events.try_iter()).collect()
    }

    /// Goes back to the shell, until `fg`.
    pub fn suspend(&mut self) -> io::Result<()> {
        leave()?;
        ckpt::signals::suspend()?;
        enter()?;
        // A resize makes the next frame be drawn whole.
        let area = self.terminal.size()?.into();
        self.terminal.resize(area)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        // This fails only if there is no terminal left to restore.
        let _ = leave();
    }
}

fn enter() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen, Print(MOUSE_ON))
}

fn leave() -> io::Result<()> {
    execute!(io::stdout(), Print(MOUSE_OFF), LeaveAlternateScreen, cursor::Show)
        .and(terminal::disable_raw_mode())
}
