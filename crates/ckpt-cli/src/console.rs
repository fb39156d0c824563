//! The two streams: results go to stdout, and notes and errors to stderr.

use std::fmt;
use std::io::{self, BufWriter, StdoutLock, Write};

use anstream::ColorChoice;
use anstyle::Style;
use ckpt::{Checkpoint, Entry, ErrorKind, Note, Severity, Traffic};
use serde::Serialize;

use crate::Status;
use crate::pipe::Pipe;
use crate::render::escape::{self, escaped};
use crate::render::style;
use crate::render::units::{counted, size};

/// A damaged set of shards can have a thousand things wrong, all alike.
const MAX_ERRORS: usize = 10;

pub struct Console {
    pub json: bool,
    pub quiet: bool,
    out: BufWriter<Pipe<StdoutLock<'static>>>,
    colour: bool,
    status: Status,
    reported: Vec<ckpt::Error>,
}

/// Text for a terminal: control characters escaped, and styled if there is colour.
pub struct Painted<'a>(Style, &'a str);

impl Painted<'_> {
    /// As `write!`, whose machinery would take most of a long listing's time.
    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        match self.0.is_plain() {
            true => out.write_all(escaped(self.1).as_bytes()),
            false => write!(out, "{self}"),
        }
    }
}

impl fmt::Display for Painted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{0}{1}{0:#}", self.0, escaped(self.1))
    }
}

impl Console {
    pub fn new(json: bool, quiet: bool) -> Self {
        let colour = anstream::AutoStream::choice(&io::stdout()) != ColorChoice::Never;
        let out = BufWriter::with_capacity(64 << 10, Pipe::new(io::stdout().lock()));
        Self { json, quiet, out, colour, status: Status::Fine, reported: Vec::new() }
    }

    pub fn has_colour(&self) -> bool {
        self.colour
    }

    pub fn status(&self) -> Status {
        self.status
    }

    /// Makes the exit code 1, unless something worse has happened.
    pub fn answer_no(&mut self) {
        self.status = self.status.max(Status::Negative);
    }

    /// Makes the exit code say that the work is unfinished, unless it tells of a failure already.
    pub fn give_up(&mut self) {
        if self.status == Status::Fine {
            self.status = Status::Unread;
        }
    }

    pub fn paint<'a>(&self, style: Style, text: &'a str) -> Painted<'a> {
        Painted(if self.has_colour() { style } else { Style::new() }, text)
    }

    pub fn out(&mut self) -> &mut impl Write {
        &mut self.out
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    /// Writes `value` as JSON, with no line break after it.
    pub fn write_json(&mut self, value: &impl Serialize) -> io::Result<()> {
        Ok(value
            .serialize(&mut serde_json::Serializer::with_formatter(&mut self.out, escape::Json))?)
    }

    pub fn print_json(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.write_json(value).and_then(|()| writeln!(self.out))
    }

    /// A line on stderr with no label, such as a total.
    pub fn aside(&mut self, message: &str) {
        if !self.quiet {
            self.write_to_stderr(Painted(style::FAINT, message));
        }
    }

    pub fn traffic(&mut self, traffic: Traffic) {
        let Traffic { requests, redirects, retries, bytes_received, bytes_sent, .. } = traffic;
        let line = format!(
            "{} ({redirects} redirected, {retries} retried), {} received, {} sent",
            counted(requests as usize, "request"),
            size(bytes_received),
            size(bytes_sent)
        );
        self.say(style::NOTE, "network: ", &line);
    }

    pub fn note(&mut self, message: &str) {
        if !self.quiet {
            self.say(style::NOTE, "note: ", message);
        }
    }

    pub fn warn(&mut self, message: &str) {
        self.say(style::WARNING, "warning: ", message);
    }

    pub fn notes<'a>(&mut self, notes: impl IntoIterator<Item = &'a Note>) {
        for Note { severity, message, .. } in notes {
            if *severity == Severity::Note { self.note(message) } else { self.warn(message) }
        }
    }

    /// Reports an error that sets the exit code, though the command may go on.
    pub fn error(&mut self, error: &ckpt::Error) {
        if self.reported.contains(error) || self.reported.len() > MAX_ERRORS {
            return;
        }
        let repeats_help = self.reported.last().is_some_and(|last| last.help() == error.help());
        self.reported.push(error.clone());
        match self.reported.len() {
            ..=MAX_ERRORS => self.fail(
                error.kind().into(),
                &error.to_string(),
                if repeats_help { None } else { error.help() },
            ),
            _ => self.fail(error.kind().into(), "there are more errors, which are not shown", None),
        }
    }

    /// Reports what is wrong with a checkpoint of which the sound part has been shown.
    pub fn problems(&mut self, checkpoint: &Checkpoint) {
        checkpoint.problems().iter().for_each(|problem| self.error(problem));
    }

    /// Reports the tensors that cannot be read, unless a problem of the checkpoint's says why.
    pub fn faults(&mut self, checkpoint: &Checkpoint, entries: &[Entry]) {
        let problems = checkpoint.problems();
        let faults = entries
            .iter()
            .filter(|entry| entry.tensor.fault().is_some_and(|fault| !problems.contains(fault)))
            .filter_map(Entry::fault);
        let (sound, damaged): (Vec<_>, Vec<_>) = faults
            .partition(|fault| matches!(fault.kind(), ErrorKind::NoData | ErrorKind::Unsupported));
        // A listing with no values at all has a note of its own.
        if let Some(first) = sound.first()
            && (sound.len() < entries.len() || checkpoint.notes().is_empty())
        {
            self.warn(&format!(
                "{} cannot be read, such as {first}",
                counted(sound.len(), "tensor")
            ));
        }
        damaged.iter().for_each(|fault| self.error(fault));
    }

    pub fn fail(&mut self, status: Status, message: &str, help: Option<&str>) {
        self.status = self.status.max(status);
        self.say(style::ERROR, "error: ", message);
        if let Some(help) = help {
            self.say(style::NOTE, "help: ", help);
        }
    }

    fn say(&mut self, style: Style, label: &str, message: &str) {
        self.write_to_stderr(format_args!("{}{}", Painted(style, label), escaped(message)));
    }

    fn write_to_stderr(&mut self, line: impl fmt::Display) {
        // Results come first. If either stream is closed, the exit code still tells.
        let _ = self.out.flush();
        let _ = anstream::stderr().write_all(format!("{line}\n").as_bytes());
    }
}
