//! What a page is made of, and how that becomes HTML.

use base64::prelude::{BASE64_STANDARD, Engine};
use ckpt::{Checked, Note, Severity};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, HtmlEscape, UndefinedBehavior, Value, context, escape_formatter};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::figure::{Chart, HeatMap, Table, Treemap};
use super::flags::{Concern, Flagged};
use super::notice::{Level, Notice};
use super::run::Alarms;
use crate::render::escape::escaped_lines;
use crate::render::findings;
use crate::render::units::{counted, grouped, rounded};

const STYLE: &str = include_str!("templates/page.css");
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("templates/scrolling.js"),
    include_str!("templates/tables.js"),
    include_str!("templates/tips.js"),
    include_str!("templates/page.js"),
);
/// Room for a chat template. A file can hold a name or a string of any length.
const MAX_TEXT_CHARS: usize = 8000;

#[derive(Serialize)]
pub struct Page {
    pub kind: Kind,
    pub title: String,
    pub subtitle: String,
    pub verdicts: Vec<Verdict>,
    /// The one thing to look at first, if there is one.
    pub banner: Option<String>,
    /// The same for programs.
    #[serde(skip)]
    pub alarms: Alarms,
    /// The template gets them from `all_notices`.
    #[serde(skip)]
    pub notices: Vec<Notice>,
    /// What the command also prints, since it is about how it was called.
    #[serde(skip)]
    pub warnings: Vec<Note>,
    pub tiles: Vec<Tile>,
    pub sections: Vec<Section>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Checkpoint,
    Comparison,
    Run,
}

#[derive(Serialize)]
pub struct Verdict {
    pub path: String,
    pub sound: bool,
    /// Whether it has a warning, or a tensor that is gravely flagged.
    pub is_doubtful: bool,
    pub words: String,
}

/// A headline figure.
#[derive(Serialize)]
pub struct Tile {
    pub value: String,
    pub label: String,
}

#[derive(Default, Serialize)]
pub struct Section {
    /// One word, for the menu and the anchor.
    pub id: &'static str,
    pub title: String,
    pub caption: String,
    pub blocks: Vec<Block>,
    /// What it has no room for.
    pub omitted: Vec<String>,
}

#[derive(Serialize)]
#[serde(tag = "kind", content = "data", rename_all = "snake_case")]
pub enum Block {
    /// Lists side by side.
    Facts(Vec<Facts>),
    Findings(Facts),
    /// A list that opens on a click.
    Fold {
        facts: Facts,
        is_open: bool,
    },
    Treemap(Treemap),
    HeatMap(HeatMap),
    Charts(Vec<Chart>),
    Table(Table),
}

/// Labels, each with a few lines.
#[derive(Default, Serialize)]
pub struct Facts {
    pub title: String,
    pub rows: Vec<(String, Vec<String>)>,
}

impl Verdict {
    pub fn of(checked: &Checked, quick: bool) -> Self {
        let words = findings::verdict(checked, quick);
        let is_doubtful = checked.findings.iter().any(|it| it.severity == Severity::Warning);
        Self { path: checked.path.clone(), sound: checked.sound, is_doubtful, words }
    }
}

impl Tile {
    /// A count in few characters: `4.1B`, or `12,944`.
    pub fn count(number: u64) -> String {
        rounded(number).unwrap_or_else(|| grouped(number))
    }

    /// Those of `tiles` that have a value.
    pub fn all(tiles: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Vec<Self> {
        let tile =
            |(label, value): (&str, _)| Some(Self { value: value?, label: label.to_owned() });
        tiles.into_iter().filter_map(tile).collect()
    }
}

impl Section {
    pub fn new(id: &'static str, title: impl Into<String>, caption: impl Into<String>) -> Self {
        Self { id, title: title.into(), caption: caption.into(), ..Self::default() }
    }

    pub fn with(mut self, block: Block) -> Self {
        self.blocks.push(block);
        self
    }

    pub fn omitting(mut self, what: impl IntoIterator<Item = String>) -> Self {
        self.omitted.extend(what);
        self
    }
}

impl Page {
    pub fn new(kind: Kind, title: String, subtitle: String) -> Self {
        Self {
            kind,
            title,
            subtitle,
            verdicts: Vec::new(),
            banner: None,
            alarms: Alarms::default(),
            notices: Vec::new(),
            warnings: Vec::new(),
            tiles: Vec::new(),
            sections: Vec::new(),
        }
    }

    /// Adds a checkpoint's verdict, and returns what else the top should say of it.
    pub fn judge(
        &mut self,
        checked: &Checked,
        flagged: &[Flagged<'_>],
        quick: bool,
    ) -> Vec<Notice> {
        let grave = flagged.iter().filter(|it| it.concern != Concern::Slight).count();
        let mut verdict = Verdict::of(checked, quick);
        if verdict.sound && grave > 0 {
            verdict.is_doubtful = true;
            verdict.words = format!("undamaged, but {} flagged", counted(grave, "tensor"));
        }
        self.verdicts.push(verdict);
        Notice::of_check(checked).into_iter().chain(Notice::of_flags(flagged)).collect()
    }

    /// The gravest first, with a line for each section that leaves something out.
    fn all_notices(&self) -> Vec<Notice> {
        let left_out = |section: &Section| {
            let (first, others) = section.omitted.split_first()?;
            let more = if others.is_empty() { "" } else { ", and more" };
            let text = format!("Left out of “{}”: {first}{more}.", section.title);
            Some(Notice::new(Level::Limit, text).see(section.id))
        };
        let mut all = self.notices.clone();
        all.extend(self.sections.iter().filter_map(left_out));
        all.sort_by_key(|notice| notice.level);
        all
    }

    /// Everything that is left out, each after its section's name.
    pub fn omitted(&self) -> Vec<String> {
        let of_section = |section: &Section| {
            Vec::from_iter(section.omitted.iter().map(|what| format!("{}: {what}", section.id)))
        };
        self.sections.iter().flat_map(of_section).collect()
    }

    pub fn html(&self) -> Result<String, minijinja::Error> {
        let mut templates = Environment::new();
        templates
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.set_formatter(|out, state, value| match value.as_str() {
            Some(text) if !value.is_safe() => escape_formatter(out, state, &legible(text).into()),
            _ => escape_formatter(out, state, value),
        });
        templates.add_filter("breakable", |name: &str| {
            Value::from_safe_string(HtmlEscape(&legible(name)).to_string().replace('.', ".<wbr>"))
        });
        templates.add_template("page.html", include_str!("templates/page.html"))?;
        templates.add_template("blocks.html", include_str!("templates/blocks.html"))?;
        templates.get_template("page.html")?.render(context! {
            page => Serde(self),
            notices => Serde(self.all_notices()),
            style => STYLE,
            script => SCRIPT,
            script_hash => BASE64_STANDARD.encode(Sha256::digest(SCRIPT)),
            version => env!("CARGO_PKG_VERSION"),
        })
    }
}

/// Escaping keeps text from acting on the browser. This keeps it from hiding or reordering itself,
/// and from filling the page.
fn legible(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}… ({} bytes)", escaped_lines(&text[..end]), text.len()),
        None => escaped_lines(text).into_owned(),
    }
}

/// The last part of a path, as a title.
pub fn short_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or(path)
}
